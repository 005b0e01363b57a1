"""What every kind of cut answers: where it applies, what each depth saves and loses, and the graph afterwards."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from torch import Tensor

from stillhouse.cuts.sensitivity import Change, Site
from stillhouse.graph.cost import Call, Shapes
from stillhouse.graph.structure import Graph, Node

Depths = dict[str, int]  # For each place that is cut.
Plan = dict[str, Depths]  # For each kind's key.
Prices = dict[str, dict[int, float]]  # By place and depth.

NARROW = "#narrow"  # Ends the name of the first half of a split layer.
_LEVELS = 16


@dataclass(frozen=True)
class Place:
    """`depths` run from the mildest to the deepest, and so fall. `nodes` are those whose cost they change."""

    depths: list[int]
    nodes: frozenset[str]


class Split(Protocol):
    """Makes two layers of one, with their weights in `values`. It may look at the layer's input, if that is there."""

    def __call__(self, layer: Node, values: dict[str, Tensor], shapes_only: bool = False) -> tuple[Node, Node]: ...


@dataclass(frozen=True)
class Draft:
    """A student before its refit. Results that survive keep their names, so that they can be set against `reference`.

    `reference` is the teacher with the reshaping cuts alone. `kept` gives, for each thinned result, its dimension and
    which of the teacher's indices remain. `splits` wait for the refit, which has better weights to split.
    """

    graph: Graph
    reference: Graph
    kept: dict[str, tuple[int, Tensor]] = field(default_factory=dict)
    splits: dict[str, Split] = field(default_factory=dict)
    int8: frozenset[str] = frozenset()

    def int8_layers(self, graph: Graph) -> list[str]:
        """Those that remain in a graph made from this draft. Both halves of a split layer count."""
        return [layer.name for layer in graph.layers() if layer.name.removesuffix(NARROW) in self.int8]

    def without_refit(self, shapes_only: bool = False) -> Graph:
        """With `shapes_only`, the weights are good for nothing but counting and timing."""
        tensors, nodes = dict(self.graph.tensors), list[Node]()
        for node in self.graph.nodes:
            nodes += self.splits[node.name](node, tensors, shapes_only) if node.name in self.splits else [node]
        return self.graph.edited(nodes, tensors)


class Cut(ABC):
    key: ClassVar[str]  # In a run's plan.
    # It changes the shapes of many results. So each depth is priced by trying it, and the rest are planned within it.
    reshapes: ClassVar[bool] = False
    # Its nodes go, and with them any other cuts there.
    removes: ClassVar[bool] = False

    def __init__(self, graph: Graph, shapes: Shapes, protected: Collection[str], multiple: int) -> None:
        """Tensors in `protected` keep their shapes, and new widths are multiples of `multiple`."""
        self.graph, self.shapes, self.protected, self.multiple = graph, shapes, protected, multiple
        self.places = self.find_places()

    @abstractmethod
    def find_places(self) -> dict[str, Place]: ...

    def sites(self) -> Mapping[Hashable, Site | Change]:
        """What `price` needs measured: the moments of a site, or the error of a change."""
        return {}

    def price(self, measured: Mapping[Hashable, Any], /) -> Prices:
        return {}

    def recost(self, node: Node, calls: list[Call], depths: Depths, shapes: Shapes) -> list[Call]:
        """What a runtime has to do for the node, once this cut is made too."""
        return calls

    @abstractmethod
    def apply(self, draft: Draft, depths: Depths) -> Draft | None:
        """None where the graph turns out not to allow it. It must work unpriced too, though less well."""

    @abstractmethod
    def describe(self, depths: Depths) -> str:
        """A few words for the user."""

    def to_record(self, depths: Depths) -> Any:
        return depths

    def from_record(self, stored: Any) -> Depths:
        return {place: int(depth) for place, depth in stored.items()}

    def is_free(self, nodes: Collection[Node]) -> bool:
        return not any(tensor in self.protected for node in nodes for tensor in node.inputs)


def smaller_widths(whole: int, multiple: int) -> list[int]:
    """The widths to consider, largest first."""
    step = -(-whole // (_LEVELS * multiple)) * multiple
    return list(range(step, whole, step))[::-1]
