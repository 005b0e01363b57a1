"""Takes cuts one at a time, by the error that each adds against the cost that it saves. It knows no kind by name."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf

from stillhouse.carving.cost_model import CostModel, calls_of
from stillhouse.cuts.protocol import Cut, Plan, Prices
from stillhouse.graph.cost import Shapes
from stillhouse.graph.structure import Graph

Move = tuple[str, str]  # A kind's key, and a place.


@dataclass(frozen=True)
class PricedPlan:
    """`price` is the error that the cuts are expected to add, apart from those that were given."""

    plan: Plan
    cost: float
    price: float


class Planner:
    def __init__(
        self, graph: Graph, shapes: Shapes, cuts: Sequence[Cut], errors: Mapping[str, Prices], costs: CostModel
    ) -> None:
        self.nodes, self.shapes, self.errors, self.costs = graph.by_name(), shapes, errors, costs
        self.cuts = {cut.key: cut for cut in cuts}
        self.calls = {name: calls_of(node, shapes) for name, node in self.nodes.items()}
        self.touched = {
            (key, place): cut.places[place].nodes for key, cut in self.cuts.items() for place in errors.get(key, ())
        }
        self.chosen: Plan = {key: {} for key in self.cuts}
        self.gone: set[str] = set()

    def plan(
        self, target: float, measure: CostModel | None = None, given: Plan | None = None, most_price: float = -inf
    ) -> PricedPlan:
        """Cuts that bring the cost to `target` or, failing that, as low as it goes. A planner makes one plan.

        With `measure`, the planner's own cost model chooses the cuts, and `measure` says when they are enough.
        The cuts in `given` are made first, needed or not. Past the target, it goes on while the price stays under
        `most_price`.
        """
        measure = measure or self.costs
        self.chosen |= {key: dict(depths) for key, depths in (given or {}).items()}
        for key in (key for key, cut in self.cuts.items() if cut.removes):
            self.gone.update(*(self.cuts[key].places[place].nodes for place in self.chosen[key]))
        whole, own_whole = self._cost_of(self.nodes, measure), self._cost_of(self.nodes, self.costs)
        cost, total_error = whole, 0.0
        options = {move: list(self._deeper(move)) for move in self.touched}
        while (excess := cost - target) > 0 or total_error < most_price:
            # Saving more than is still needed earns nothing.
            needed = excess * own_whole / whole if excess > 0 and most_price < 0 else inf
            ratios = (
                (error / min(saving, needed), -saving, move, depth, error)
                for move, steps in options.items()
                for depth, error, saving in steps
                if saving > 0 and (excess > 0 or total_error + error <= most_price)
            )
            ratio, _, move, depth, error = min(ratios, default=(inf, 0, ("", ""), 0, 0))
            if ratio == inf:
                break
            before = self._cost_of(self.touched[move], measure)
            self._make(move, depth)
            total_error += error
            cost -= before - self._cost_of(self.touched[move], measure)
            for other, nodes in self.touched.items():
                if not nodes.isdisjoint(self.touched[move]):
                    options[other] = list(self._deeper(other))
        return PricedPlan({key: depths for key, depths in self.chosen.items() if depths}, cost, total_error)

    def _cost_of(self, names: Iterable[str], costs: CostModel) -> float:
        total = 0.0
        for name in sorted(names):
            if (calls := self.calls[name]) and name not in self.gone:
                for key, depths in self.chosen.items():
                    if depths:
                        calls = self.cuts[key].recost(self.nodes[name], calls, depths, self.shapes)
                total += sum(map(costs.of, calls))
        return total

    def _error_so_far(self, key: str, place: str) -> float:
        return self.errors[key][place][self.chosen[key][place]] if place in self.chosen[key] else 0.0

    def _deeper(self, move: Move) -> Iterator[tuple[int, float, float]]:
        """Each deeper form of a cut: its depth, the error added and the cost saved."""
        key, place = move
        if place in self.gone:
            return
        nodes, chosen = self.touched[move], self.chosen[key]
        before = self._cost_of(nodes, self.costs)
        if self.cuts[key].removes:
            spent = sum(self._error_so_far(other, name) for name in sorted(nodes) for other in self.cuts)
            yield from ((depth, max(error - spent, 0.0), before) for depth, error in self.errors[key][place].items())
            return
        current, spent = chosen.get(place), self._error_so_far(key, place)
        for depth, error in self.errors[key][place].items():
            if current is None or depth < current:
                chosen[place] = depth
                yield depth, error - spent, before - self._cost_of(nodes, self.costs)
        chosen.pop(place, None)
        if current is not None:
            chosen[place] = current

    def _make(self, move: Move, depth: int) -> None:
        key, place = move
        if self.cuts[key].removes:
            self.gone |= self.touched[move]
            for other, depths in self.chosen.items():
                for name in () if self.cuts[other].removes else self.touched[move]:
                    depths.pop(name, None)
        self.chosen[key][place] = depth
