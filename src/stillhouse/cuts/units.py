"""Finds what can be thinned.

Every output channel of every layer gets a label, and the labels flow through the graph as the values would. Labels
that an operator ties together become one *unit*: a channel with its depthwise filter and its gate, or a whole
attention head. Units that reach anything we cannot follow, or a residual sum, are fixed.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from stillhouse.graph.network import evaluate_node, value_shapes
from stillhouse.graph.operators import ELEMENTWISE, REDUCTIONS, SPATIAL
from stillhouse.graph.structure import Graph, Node

FIXED = 0


@dataclass(frozen=True)
class Axis:
    """The unit of each index along one dimension of a tensor or result."""

    dim: int
    units: Tensor


@dataclass(frozen=True)
class Group:
    """The units of one layer's output. `readings` are the results in which later layers read them."""

    layer: str
    units: Tensor
    readings: tuple[str, ...]
    heads: bool


@dataclass(frozen=True)
class Units:
    count: int
    groups: list[Group]
    results: dict[str, Axis]
    tensors: dict[str, list[Axis]]


def is_depthwise(node: Node, graph: Graph) -> bool:
    if node.op != "conv2d" or node.args["groups"] == 1 or node.ref("weight") not in graph.tensors:
        return False
    return graph.tensors[node["weight"]].shape[:2] == (node.args["groups"], 1)


def dense_layers(graph: Graph) -> list[Node]:
    return [
        layer
        for layer in graph.layers()
        if layer.args.get("groups", 1) == 1 and layer.ref("bias") in (None, *graph.tensors)
    ]


def channel_dim(layer: Node, ndim: int) -> int:
    return 1 if layer.op == "conv2d" else ndim - 1


def _compress(labels: Tensor) -> Tensor:
    for dim in range(labels.ndim):
        if labels.shape[dim] > 1 and (labels == labels.narrow(dim, 0, 1)).all():
            labels = labels.narrow(dim, 0, 1)
    return labels.contiguous()


class _Flow:
    def __init__(self, graph: Graph, protected: Collection[str]) -> None:
        self.graph, self.shapes = graph, value_shapes(graph)
        self.dense = {layer.name for layer in dense_layers(graph)}
        self.count = 1
        self.labels: dict[str, Tensor] = {}
        self.ties: list[Tensor] = [torch.zeros(2, 1, dtype=torch.long)]
        self.allowed: list[tuple[str, set[int]]] = []
        # A stored tensor, its dimension (None: by broadcasting), and the result whose units it follows.
        self.followers: list[tuple[str, int | None, str]] = []
        self.attended: set[str] = set()
        for node in graph.nodes:
            labels = self._follow(node)
            if labels is None:
                self._fix(node.inputs)
            else:
                self.labels[node.name] = _compress(labels)
        self._fix([graph.output, *(result for tensor, _, result in self.followers if tensor in protected)])

    def of(self, name: str) -> Tensor:
        return self.labels.get(name, torch.zeros([1] * len(self.shapes[name]), dtype=torch.long))

    def _tie(self, first: Tensor, second: Tensor) -> None:
        self.ties.append(torch.stack([part.flatten() for part in torch.broadcast_tensors(first, second)]))

    def _fix(self, names: Iterable[str]) -> None:
        for name in names:
            self._tie(self.of(name), torch.tensor(FIXED))

    def _only_along(self, name: str, dims: Iterable[int]) -> None:
        self.allowed.append((name, set(dims)))

    def _not_along(self, name: str, dims: Iterable[int]) -> None:
        ndim = len(self.shapes[name])
        self._only_along(name, set(range(ndim)) - {dim % ndim for dim in dims})

    def _follow(self, node: Node) -> Tensor | None:
        varying = [name for name in node.inputs if name not in self.graph.tensors]
        stored = [name for name in node.inputs if name in self.graph.tensors]
        if node.name in self.dense:
            return self._layer(node, stored)
        if not any(name in self.labels for name in varying):
            return None
        if node.op in ELEMENTWISE:
            return self._elementwise(node, varying, stored)
        if node.op in ("matmul", "scaled_dot_product_attention"):
            return self._attention(node, varying, stored)
        if node.op == "cat":
            dim = node.args["dim"] % len(self.shapes[node.name])
            self._only_along(node.name, [dim])
            return torch.cat([self.of(name).expand(self.shapes[name]) for name in node.inputs], dim)
        if len(varying) > 1:
            return None
        if node.op in ("batch_norm", "prelu") or is_depthwise(node, self.graph):
            self._only_along(varying[0], [1])
            self.followers += [(name, 0, node.name) for name in stored if self.graph.tensors[name].numel() > 1]
            return self._unless_varying(varying[0], range(2, len(self.shapes[node.name])))
        return self._rearranged(node, varying[0])

    def _layer(self, node: Node, stored: list[str]) -> Tensor:
        shape = self.shapes[node.name]
        dim = channel_dim(node, len(shape))
        self._only_along(node["input"], [dim])
        self.followers += [(node["weight"], 1, node["input"]), *((name, 0, node.name) for name in stored)]
        self.count += shape[dim]
        return torch.arange(self.count - shape[dim], self.count).view(
            [-1 if d == dim else 1 for d in range(len(shape))]
        )

    def _elementwise(self, node: Node, varying: list[str], stored: list[str]) -> Tensor | None:
        first, *others = (self.of(name) for name in varying)
        if any(other.ndim != len(self.shapes[node.name]) for other in (first, *others)):
            return None
        for other in others:
            # The residual stream stays whole, so that the student's features line up with the teacher's.
            if node.op == "add.Tensor" and not torch.equal(first, other):
                return None
            self._tie(first, other)
        self.followers += [(name, None, node.name) for name in stored]
        return first

    def _attention(self, node: Node, varying: list[str], stored: list[str]) -> Tensor | None:
        if len(varying) < 2 or {len(self.shapes[name]) for name in varying} != {len(self.shapes[node.name])}:
            return None
        heads = self.of(varying[0])[..., :1, :1]
        for name in varying:
            self._tie(self.of(name), heads)
        self.followers += [(name, None, node.name) for name in stored]
        self.attended.add(node.name)
        return heads

    def _unless_varying(self, name: str, dims: Iterable[int]) -> Tensor | None:
        return None if any(self.of(name).shape[dim] > 1 for dim in dims) else self.of(name)

    def _rearranged(self, node: Node, source: str) -> Tensor | None:
        if node.op in SPATIAL:
            return self._unless_varying(source, (-1, -2))
        if node.op == "pad":
            padded = [-1 - index // 2 for index, amount in enumerate(node.args["pad"]) if amount]
            return self._unless_varying(source, padded)
        if node.op in ("softmax.int", "log_softmax.int"):
            return self._unless_varying(source, [node.args["dim"]])
        if node.op in ("flip", "roll"):
            return self._unless_varying(source, node.args["dims"])
        if node.op in REDUCTIONS and node.args.get("dim"):
            labels = self._unless_varying(source, node.args["dim"])
            return labels if labels is None or node.args["keepdim"] else labels.squeeze(node.args["dim"])
        if node.op == "select.int" or (node.op == "slice.Tensor" and node.args["step"] != 1):
            self._not_along(source, [node.args["dim"]])
        if node.op in ("reshape", "permute", "select.int", "slice.Tensor", "expand"):
            return evaluate_node(node, {source: self.of(source).expand(self.shapes[source])}, 1)
        return None

    def resolve(self) -> tuple[Tensor, dict[str, Axis]]:
        """The unit of each label, and the one axis of each result along which its units differ."""
        ties = torch.cat(self.ties, 1).numpy()
        links = coo_array((np.ones(ties.shape[1], bool), (ties[0], ties[1])), shape=(self.count, self.count))
        unit_of = torch.from_numpy(connected_components(links, directed=False)[1]).long()
        allowed = {name: set(range(labels.ndim)) for name, labels in self.labels.items()}
        for name, permitted in self.allowed:
            allowed[name] = allowed.get(name, set()) & permitted
        while True:
            axes, settled = {}, True
            for name, labels in self.labels.items():
                units = _compress(unit_of[labels])
                dims = [dim for dim, size in enumerate(units.shape) if size > 1]
                if len(dims) == 1 and dims[0] in allowed[name]:
                    axes[name] = Axis(dims[0], units.flatten())
                elif units.any():
                    unit_of[torch.isin(unit_of, units)] = FIXED
                    settled = False
            if settled:
                return unit_of, axes


def find_units(graph: Graph, protected: Collection[str] = ()) -> Units:
    """Tensors in `protected` keep their shapes."""
    flow = _Flow(graph, protected)
    unit_of, results = flow.resolve()
    tensors = defaultdict(list)
    for tensor, dim, result in flow.followers:
        if axis := results.get(result):
            dim = axis.dim - len(flow.shapes[result]) + graph.tensors[tensor].ndim if dim is None else dim
            if dim >= 0 and graph.tensors[tensor].shape[dim] > 1:
                tensors[tensor].append(Axis(dim, axis.units))

    def holding(names: Iterable[str], units: Tensor) -> tuple[str, ...]:
        return tuple(name for name in names if name in results and torch.isin(results[name].units, units).any())

    groups, taken = [], torch.tensor([FIXED])
    read = dict.fromkeys(layer["input"] for layer in dense_layers(graph))
    for layer in dense_layers(graph):
        if layer.name in results:
            units = results[layer.name].units.unique()
            units = units[~torch.isin(units, taken)]
            taken = torch.cat([taken, units])
            if len(units) > 1 and (readings := holding(read, units)):
                groups.append(Group(layer.name, units, readings, bool(holding(flow.attended, units))))
    return Units(int(unit_of.max()) + 1, groups, results, dict(tensors))
