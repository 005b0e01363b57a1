"""Rewrites a graph one node at a time."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from stillhouse.graph.structure import Graph, Node, Ref


class Editor:
    """A rule sees each node in turn, with all before it already rewritten.

    It returns a node to take that one's place, the name of a result that is the same, or None to keep it.
    `shapes` are those for one image, and are kept up to date.
    """

    def __init__(self, graph: Graph, shapes: dict[str, tuple[int, ...]]) -> None:
        self.graph, self.shapes = graph, shapes
        self.tensors = dict(graph.tensors)
        self.nodes: dict[str, Node] = {}
        self.reads: Counter[str] = Counter()

    def apply(self, rule: Callable[["Editor", Node], Node | str | None]) -> None:
        self.nodes, same = {}, dict[str, str]()
        self.reads = Counter(name for node in self.graph.nodes for name in set(node.inputs))
        for node in self.graph.nodes:
            node = node.renamed(same)
            result = rule(self, node) or node
            if isinstance(result, str):
                same[node.name] = result
                self.reads[result] += self.reads[node.name] - 1
            else:
                self.nodes[node.name] = Node(node.name, result.op, result.args)
        graph = Graph(self.graph.input_shape, list(self.nodes.values()), self.tensors)
        self.graph = graph.ending_at(same.get(self.graph.output, self.graph.output))
        self.tensors = dict(self.graph.tensors)

    def add(self, op: str, args: dict[str, Any], shape: Sequence[int]) -> Ref:
        name = f"{op.partition('.')[0]}:+{len(self.shapes)}"
        self.nodes[name], self.shapes[name], self.reads[name] = Node(name, op, args), tuple(shape), 1
        return Ref(name)

    def store(self, name: str, tensor: Tensor) -> Ref:
        self.tensors[name], self.shapes[name] = tensor.contiguous(), tuple(tensor.shape)
        return Ref(name)

    def maker(self, argument: Any, *ops: str) -> Node | None:
        """The node that gives an argument, if it is one of `ops`."""
        node = self.nodes.get(argument.name) if isinstance(argument, Ref) else None
        return node if node and node.op in ops else None

    def constant(self, argument: Any) -> Tensor | None:
        return self.tensors.get(argument.name) if isinstance(argument, Ref) else None

    def varying(self, node: Node) -> list[str]:
        return [name for name in node.inputs if name not in self.tensors]
