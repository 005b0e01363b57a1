"""A network as plain data: nodes in running order, and named tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

INPUT = "image"


@dataclass(frozen=True)
class Ref:
    """An argument that is the input, an earlier node's result or a stored tensor."""

    name: str


@dataclass(frozen=True)
class PerImage:
    """A size that is `count` times the number of images in the batch."""

    count: int


def map_leaves(value: Any, convert: Callable[[Any], Any]) -> Any:
    return [map_leaves(item, convert) for item in value] if isinstance(value, list | tuple) else convert(value)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


@dataclass(frozen=True)
class Node:
    """One operator call. `args` are keyed by the names in the operator's ATen schema."""

    name: str
    op: str
    args: dict[str, Any]

    @property
    def inputs(self) -> list[str]:
        return [leaf.name for leaf in leaves(list(self.args.values())) if isinstance(leaf, Ref)]

    def ref(self, argument: str) -> str | None:
        value = self.args.get(argument)
        return value.name if isinstance(value, Ref) else None

    def __getitem__(self, argument: str) -> str:
        """The name that a tensor argument refers to."""
        return self.args[argument].name

    def with_args(self, /, **changes: Any) -> "Node":
        return replace(self, args=self.args | changes)

    def renamed(self, names: dict[str, str]) -> "Node":
        def rename(leaf: Any) -> Any:
            return Ref(names.get(leaf.name, leaf.name)) if isinstance(leaf, Ref) else leaf

        args = {key: map_leaves(value, rename) for key, value in self.args.items()}
        return Node(names.get(self.name, self.name), self.op, args)


@dataclass(frozen=True)
class Graph:
    """Images in [0, 1] to logits. Edits make a new graph; a stored tensor has exactly one reader."""

    input_shape: tuple[int, int, int]
    nodes: list[Node]
    tensors: dict[str, Tensor]
    learned: frozenset[str] = field(default_factory=frozenset)

    @property
    def output(self) -> str:
        return self.nodes[-1].name

    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    def readers(self) -> dict[str, list[Node]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                readers[name].append(node)
        return readers

    def layers(self) -> list[Node]:
        """The convolutions and linear layers that have stored weights."""
        return [n for n in self.nodes if n.op in ("conv2d", "linear") and n.ref("weight") in self.tensors]

    def label(self, layer: Node) -> str:
        """What the teacher's author calls a layer."""
        return layer["weight"].removesuffix(".weight")

    def ending_at(self, output: str) -> "Graph":
        """Only the nodes and tensors that `output` needs."""
        needed, kept = {output}, []
        for node in reversed(self.nodes):
            if node.name in needed:
                kept.append(node)
                needed.update(node.inputs)
        tensors = {name: tensor for name, tensor in self.tensors.items() if name in needed}
        return Graph(self.input_shape, kept[::-1], tensors, self.learned & needed)

    def edited(self, nodes: list[Node] | None = None, tensors: dict[str, Tensor] | None = None) -> "Graph":
        """With other nodes, and some tensors replaced or added. Added tensors are learned ones."""
        tensors = tensors or {}
        learned = self.learned | (tensors.keys() - self.tensors.keys())
        graph = Graph(self.input_shape, nodes or self.nodes, self.tensors | tensors, learned)
        return graph.ending_at(graph.output)
