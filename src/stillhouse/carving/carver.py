"""Every kind of cut together on one teacher: their prices, the best plan for a cost, and the graph that it gives."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product
from math import inf
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from stillhouse.carving.cost_model import CostModel, calls_of
from stillhouse.carving.planner import Planner, PricedPlan
from stillhouse.cuts.drop import Drop
from stillhouse.cuts.factor import Factor
from stillhouse.cuts.protocol import Cut, Draft, Plan, Prices
from stillhouse.cuts.quantise import Quantise
from stillhouse.cuts.rescale import Rescale
from stillhouse.cuts.sensitivity import measure
from stillhouse.cuts.thin import Thin
from stillhouse.cuts.tokens import Tokens
from stillhouse.errors import InputError
from stillhouse.graph.cost import Shapes
from stillhouse.graph.network import value_shapes
from stillhouse.graph.structure import Graph

# In the order in which they apply.
KINDS: tuple[type[Cut], ...] = (Rescale, Tokens, Thin, Factor, Drop, Quantise)

Kind = TypeVar("Kind", bound=Cut)
# For each place of the reshaping cuts, how many depths down it goes. With 0, it is left alone.
Reshaping = tuple[int, ...]
# A layer whose price is lower runs in int8 even where the speed does not call for it.
_NEXT_TO_FREE = 0.02


class Route(NamedTuple):
    """An image size, a count of tokens and a precision. The other cuts are planned within it."""

    reshaping: Reshaping
    int8: bool


class Carver:
    def __init__(
        self, graph: Graph, kinds: Sequence[type[Cut]] = KINDS, protected: Collection[str] = (), multiple: int = 2
    ) -> None:
        """`graph` has its batch norms folded."""
        self.graph, self.shapes, self.multiple = graph, value_shapes(graph), multiple
        self.cuts = {kind.key: kind(graph, self.shapes, protected, multiple) for kind in kinds}
        self.errors: dict[str, Prices] = {}
        self._axes = [
            (key, name, place.depths) for key, c in self.cuts.items() if c.reshapes for name, place in c.places.items()
        ]
        self.deepest: Reshaping = tuple(len(depths) for _, _, depths in self._axes)
        self._reshaped: dict[Reshaping, tuple[Draft, Shapes] | None] = {(): (Draft(graph, graph), self.shapes)}

    def cut(self, kind: type[Kind]) -> Kind:
        return next(cut for cut in self.cuts.values() if isinstance(cut, kind))

    def price(self, images: Tensor, batch: int) -> None:
        """`images` are bytes."""
        sites = {key: cut.sites() for key, cut in self.cuts.items()}
        every: dict[Any, Any] = {(key, name): site for key, own in sites.items() for name, site in own.items()}
        measured = measure(self.graph, images, every, batch)
        for key, cut in self.cuts.items():
            self.errors[key] = cut.price({name: measured[key, name] for name in sites[key]})

    def whole(self, costs: CostModel) -> float:
        return sum(costs.of(call) for node in self.graph.nodes for call in calls_of(node, self.shapes))

    def reshaped(self, reshaping: Reshaping) -> tuple[Draft, Shapes] | None:
        """None where the graph does not allow it."""
        if reshaping not in self._reshaped:
            before, (key, place, depths) = self.reshaped(reshaping[:-1]), self._axes[len(reshaping) - 1]
            if before and reshaping[-1]:
                draft = self.cuts[key].apply(before[0], {place: depths[reshaping[-1] - 1]})
                before = (draft, value_shapes(draft.graph)) if draft else None
            self._reshaped[reshaping] = before
        return self._reshaped[reshaping]

    def best(
        self, route: Route, target: float, costs: CostModel, measure: CostModel | None = None, most_price: float = -inf
    ) -> PricedPlan:
        """The lowest price at a cost of `target` or, where nothing reaches that, the least cost. See `Planner.plan`."""
        errors = {key: each for key, each in self.errors.items() if route.int8 or key != Quantise.key}
        given = self.next_to_free() if route.int8 else None
        return self._plan(route.reshaping, errors, target, costs, measure, given, most_price)

    def smallest(self, costs: CostModel, int8: bool) -> PricedPlan:
        """The deepest cuts there are, whatever their error. Each kind waits for those before it."""
        errors = {
            key: {name: dict.fromkeys(place.depths[-1:], 1e6**order) for name, place in cut.places.items()}
            for order, (key, cut) in enumerate(self.cuts.items())
            if int8 or key != Quantise.key
        }
        deepest_first = product(*(range(count, -1, -1) for count in self.deepest))
        return self._plan(next(filter(self.reshaped, deepest_first)), errors, 0.0, costs)

    def all_in_int8(self) -> Plan:
        return {Quantise.key: {name: place.depths[0] for name, place in self.cut(Quantise).places.items()}}

    def next_to_free(self) -> Plan:
        """The layers that lose least in int8."""
        prices = self.errors[Quantise.key].items()
        return {Quantise.key: {at: bits for at, each in prices for bits in each if each[bits] < _NEXT_TO_FREE}}

    def make_int8_next_to_free(self) -> None:
        """For where it was measured to be harmless. Its prices leave out that channels are evened out first."""
        prices = self.errors[Quantise.key]
        share = _NEXT_TO_FREE / max(self.price_of(self.all_in_int8()), _NEXT_TO_FREE) / 2
        self.errors[Quantise.key] = {at: {bits: share * each[bits] for bits in each} for at, each in prices.items()}

    def price_of(self, plan: Plan) -> float:
        return sum(self.errors.get(key, {}).get(at, {}).get(n, 0.0) for key in plan for at, n in plan[key].items())

    def cost_of(self, plan: Plan, costs: CostModel) -> float:
        others = {key: depths for key, depths in plan.items() if not self.cuts[key].reshapes}
        return self._plan(self.reshaping_of(plan), {}, inf, costs, given=others).cost

    def fitted_price(self, plan: Plan) -> float:
        return self.price_of(self._fitted(plan))

    def is_fitted(self, plan: Plan) -> bool:
        """Whether it has cuts that change the weights."""
        return any(self._fitted(plan).values())

    def _fitted(self, plan: Plan) -> Plan:
        return {key: depths for key, depths in plan.items() if not self.cuts[key].reshapes and key != Quantise.key}

    def only_reshaping(self, plan: Plan) -> Plan:
        return {key: depths for key, depths in plan.items() if self.cuts[key].reshapes}

    def reshaping_of(self, plan: Plan) -> Reshaping:
        return tuple(depths.index(plan[key][at]) + 1 if key in plan else 0 for key, at, depths in self._axes)

    def plan_of(self, reshaping: Reshaping) -> Plan:
        return {key: {at: depths[n - 1]} for (key, at, depths), n in zip(self._axes, reshaping, strict=True) if n}

    def draft(self, plan: Plan, reshaped: Graph | None = None) -> Draft:
        """`reshaped` takes the place of the teacher with the plan's reshaping cuts: the same graph, other weights."""
        own = self.reshaped(self.reshaping_of(plan))
        draft = Draft(reshaped, reshaped) if reshaped else own[0] if own else None
        for key, cut in self.cuts.items():
            if draft and plan.get(key) and not cut.reshapes:
                draft = cut.apply(draft, plan[key])
        if not draft:
            raise _misfit()
        return draft

    def describe(self, plan: Plan) -> list[str]:
        """What most changes how the student is used comes first."""
        order = sorted(self.cuts, key=lambda key: (not self.cuts[key].reshapes, key != Quantise.key))
        return [self.cuts[key].describe(plan[key]) for key in order if plan.get(key)]

    def to_record(self, plan: Plan) -> dict[str, Any]:
        cuts = {key: cut.to_record(plan.get(key, {})) for key, cut in self.cuts.items()}
        return {"cuts": cuts, "multiple": self.multiple}

    def from_record(self, record: dict[str, Any]) -> Plan:
        try:
            plan = {key: self.cuts[key].from_record(stored) for key, stored in record["cuts"].items() if stored}
            if all(depth in self.cuts[key].places[at].depths for key in plan for at, depth in plan[key].items()):
                self.draft(plan)
                return plan
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise _misfit() from error
        raise _misfit()

    def _plan(
        self,
        reshaping: Reshaping,
        errors: dict[str, Prices],
        target: float,
        costs: CostModel,
        measure: CostModel | None = None,
        given: Plan | None = None,
        most_price: float = -inf,
    ) -> PricedPlan:
        reshaped = self.reshaped(reshaping)
        assert reshaped is not None
        others = [cut for cut in self.cuts.values() if not cut.reshapes]
        priced = Planner(reshaped[0].graph, reshaped[1], others, errors, costs).plan(target, measure, given, most_price)
        return replace(priced, plan=self.plan_of(reshaping) | priced.plan)


def _misfit() -> InputError:
    return InputError("the cuts in --plan do not fit this teacher with these options")
