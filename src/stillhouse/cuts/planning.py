"""Chooses cuts, one at a time, by the error that each adds against the cost that it saves."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import inf, prod

from stillhouse.cuts.factoring import column_count
from stillhouse.cuts.options import Anatomy, Options
from stillhouse.cuts.units import dense_layers
from stillhouse.graph.cost import node_macs
from stillhouse.graph.structure import Node

_FREE = frozenset({"reshape", "relu", "hardtanh", "relu6"})  # A runtime fuses these away.


@dataclass(frozen=True)
class Tariff:
    """What a node costs. The default counts MACs alone; latency has its own measured rates."""

    dense_mac: float = 1.0
    depthwise_mac: float = 1.0
    element: float = 0.0
    call: float = 0.0
    multiple: int = 1


@dataclass
class Cuts:
    """Units kept for each thinned group, the rank of each factored layer, the blocks dropped, and the image's size."""

    widths: dict[str, int] = field(default_factory=dict)
    ranks: dict[str, int] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    size: tuple[int, int] | None = None


@dataclass(frozen=True)
class Offer:
    cuts: Cuts
    cost: float
    error: float


Move = tuple[str, str]


class Planner:
    def __init__(self, anatomy: Anatomy, options: Options, tariff: Tariff) -> None:
        self.anatomy, self.options, self.tariff = anatomy, options, tariff
        self.nodes, self.blocks = anatomy.graph.by_name(), {block.join: block for block in anatomy.blocks}
        self.dense = {layer.name for layer in dense_layers(anatomy.graph)}
        self.widths = {group.layer: len(group.units) for group in anatomy.units.groups}
        owner = {unit: group.layer for group in anatomy.units.groups for unit in group.units.tolist()}
        # For each result, the share of its elements that belongs to each group.
        self.shares: dict[str, dict[str, float]] = defaultdict(dict)
        for name, axis in anatomy.units.results.items():
            counts = Counter(owner[unit] for unit in axis.units.tolist() if unit in owner)
            self.shares[name] = {group: count / len(axis.units) for group, count in counts.items()}
        self.touched: dict[Move, set[str]] = defaultdict(set)
        for node in self.nodes.values():
            for group in {*self.shares[node.name], *self.shares[node.ref("input") or node.name]}:
                self.touched["thin", group].add(node.name)
        self.touched |= {("factor", name): {name} for name in options.factoring}
        self.touched |= {("drop", join): {join, *block.nodes} for join, block in self.blocks.items()}
        self.macs = {node.name: node_macs(node, anatomy.shapes) for node in self.nodes.values()}
        self.cuts = Cuts()
        self.gone: set[str] = set()

    def whole(self, tariff: Tariff) -> float:
        """The cost with no cuts."""
        self.cuts, self.gone = Cuts(), set()
        return self._cost_of(self.nodes, tariff)

    def plan(self, target: float, measure: Tariff | None = None) -> Offer:
        """Cuts that bring the cost to `target` or, failing that, as low as it goes.

        With `measure`, the planner's own tariff chooses the cuts, and `measure` says when they are enough.
        """
        measure = measure or self.tariff
        whole, own_whole = self.whole(measure), self.whole(self.tariff)
        excess, total_error = whole - target, 0.0
        moves = [("thin", name) for name in self.options.thinning] + [m for m in self.touched if m[0] != "thin"]
        offers = {move: list(self._offers(move)) for move in moves}
        while excess > 0:
            # Saving more than is still needed earns nothing.
            ratios = (
                (error / min(saving, excess * own_whole / whole), -saving, move, size, error)
                for move, steps in offers.items()
                for size, error, saving in steps
                if saving > 0
            )
            ratio, _, move, size, error = min(ratios, default=(inf, 0, ("", ""), 0, 0))
            if ratio == inf:
                break
            before = self._cost_of(self.touched[move], measure)
            self._make(move, size)
            total_error += error
            excess -= before - self._cost_of(self.touched[move], measure)
            for other in moves:
                if not self.touched[other].isdisjoint(self.touched[move]):
                    offers[other] = list(self._offers(other))
        return Offer(self.cuts, target + excess, total_error)

    def _kept(self, result: str) -> float:
        widths = self.cuts.widths
        return 1 - sum(
            share * (1 - widths[g] / self.widths[g]) for g, share in self.shares[result].items() if g in widths
        )

    def _cost_of(self, names: Iterable[str], tariff: Tariff) -> float:
        return sum(self._cost(self.nodes[name], tariff) for name in sorted(names))

    def _cost(self, node: Node, tariff: Tariff) -> float:
        if node.name in self.gone or node.op in _FREE:
            return 0.0
        shapes = self.anatomy.shapes
        macs, kept = self.macs[node.name], self._kept(node.name)
        overhead = tariff.call + tariff.element * prod(shapes[node.name]) * kept
        if node.name not in self.dense:
            return overhead + macs * kept * (tariff.depthwise_mac if node.op == "conv2d" else tariff.dense_mac)
        kept_in, rank = self._kept(node["input"]), self.cuts.ranks.get(node.name)
        if rank is None:
            return overhead + tariff.dense_mac * macs * kept_in * kept
        (outputs, *fan_in), columns = shapes[node["weight"]], column_count(shapes[node["weight"]])
        read = prod(shapes[node.name]) / outputs * rank
        # Only the second layer strides across.
        narrow = read * shapes[node["input"]][-1] / shapes[node.name][-1] if columns > 1 else read
        both = narrow * prod(fan_in) / columns * kept_in + read * columns * outputs * kept
        return overhead + tariff.dense_mac * both + tariff.call + tariff.element * narrow

    def _table(self, kind: str) -> tuple[dict[str, int], dict[str, dict[int, float]]]:
        return (
            (self.cuts.widths, self.options.thinning) if kind == "thin" else (self.cuts.ranks, self.options.factoring)
        )

    def _error_so_far(self, kind: str, name: str) -> float:
        chosen, errors = self._table(kind)
        return errors[name][chosen[name]] if name in chosen else 0.0

    def _offers(self, move: Move) -> Iterator[tuple[int, float, float]]:
        """Each deeper form of a cut: its size, the error added and the cost saved."""
        kind, name = move
        if name in self.gone:
            return
        nodes = sorted(self.touched[move])
        before = self._cost_of(nodes, self.tariff)
        if kind == "drop":
            spent = sum(self._error_so_far(k, node) for node in nodes for k in ("thin", "factor"))
            yield 0, max(self.options.dropping[name] - spent, 0.0), before
            return
        chosen, errors = self._table(kind)
        current, spent = chosen.get(name), self._error_so_far(kind, name)
        for size, error in errors[name].items():
            if current is None or size < current:
                chosen[name] = size
                yield size, error - spent, before - self._cost_of(nodes, self.tariff)
        chosen.pop(name, None)
        if current is not None:
            chosen[name] = current

    def _make(self, move: Move, size: int) -> None:
        kind, name = move
        if kind != "drop":
            self._table(kind)[0][name] = size
            return
        self.cuts.dropped.append(name)
        self.gone |= self.touched[move]
        for gone in self.touched[move]:
            self.cuts.widths.pop(gone, None)
            self.cuts.ranks.pop(gone, None)
