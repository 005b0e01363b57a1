"""Every kind of cut together on one teacher: their prices, the best plan for a cost, and the graph that it gives."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, TypeVar

import torch
from torch import Tensor

from stillhouse.cuts.cost_model import CostModel, calls_of
from stillhouse.cuts.drop import Drop
from stillhouse.cuts.factor import Factor
from stillhouse.cuts.planner import Offer, Planner
from stillhouse.cuts.protocol import Cut, Draft, Errors, Plan
from stillhouse.cuts.quantise import Quantise
from stillhouse.cuts.rescale import Rescale
from stillhouse.cuts.sensitivity import measure
from stillhouse.cuts.thin import Thin
from stillhouse.cuts.tokens import Tokens
from stillhouse.errors import InputError
from stillhouse.graph.cost import Shapes
from stillhouse.graph.hardware import Hardware
from stillhouse.graph.network import value_shapes
from stillhouse.graph.structure import Graph
from stillhouse.models.logits import logit_error

# In the order in which they apply.
KINDS: tuple[type[Cut], ...] = (Rescale, Tokens, Thin, Factor, Drop, Quantise)
_EVEN_SIDE = 80

Kind = TypeVar("Kind", bound=Cut)
Reshaping = tuple[tuple[str, str, int], ...]  # A key, a place and a depth for each reshaping cut that is made.


class Carver:
    def __init__(
        self, graph: Graph, kinds: Sequence[type[Cut]] = KINDS, protected: Collection[str] = (), multiple: int = 2
    ) -> None:
        """`graph` has its batch norms folded."""
        self.graph, self.shapes, self.multiple = graph, value_shapes(graph), multiple
        self.cuts = {kind.key: kind(graph, self.shapes, protected, multiple) for kind in kinds}
        self.errors: dict[str, Errors] = {}
        self._reshaped: dict[Reshaping, tuple[Draft, Shapes] | None] = {(): (Draft(graph, graph), self.shapes)}
        self._trials: dict[Reshaping, Tensor] = {}

    def cut(self, kind: type[Kind]) -> Kind:
        return next(cut for cut in self.cuts.values() if isinstance(cut, kind))

    def price(self, images: Tensor, hardware: Hardware, batch: int) -> None:
        """`images` are bytes."""
        sites = {key: cut.sites() for key, cut in self.cuts.items()}
        every = {(key, name): site for key, own in sites.items() for name, site in own.items()}
        moments = measure(self.graph, images[: 4 * batch], every, batch)
        for key, cut in self.cuts.items():
            self.errors[key] = cut.price({name: moments[key, name] for name in sites[key]})
        self._images, self._hardware, self._batch = images[: 2 * batch], hardware, batch

    def whole(self, costs: CostModel) -> float:
        return sum(costs.of(call) for node in self.graph.nodes for call in calls_of(node, self.shapes))

    def best(self, target: float, costs: CostModel, measure: CostModel | None = None) -> Offer:
        """The least error at a cost of `target` or, where nothing reaches that, the least cost."""
        offers: list[Offer] = []
        for reshaping in filter(self._reshape, self._reshapings()):
            error = self._error_of(reshaping)
            if any(offer.cost <= target and offer.error < error for offer in offers):
                break
            offer = self._plan(reshaping, self.errors, target, costs, measure)
            offers.append(replace(offer, error=offer.error + error))
            if all(self.cuts[key].reshapes for key in offer.plan):
                break
        return min(offers, key=lambda offer: (max(offer.cost, target), offer.error))

    def smallest(self, costs: CostModel) -> Offer:
        """The deepest cuts there are, whatever their error. Each kind waits for those before it."""
        errors = {
            key: {name: dict.fromkeys(place.depths[-1:], 1e6**order) for name, place in cut.places.items()}
            for order, (key, cut) in enumerate(self.cuts.items())
        }
        return self._plan(next(filter(self._reshape, reversed(list(self._reshapings())))), errors, 0.0, costs)

    def draft(self, plan: Plan) -> Draft:
        reshaped = self._reshape(
            tuple((key, *each) for key, cut in self.cuts.items() if cut.reshapes for each in plan.get(key, {}).items())
        )
        draft = reshaped and reshaped[0]
        for key, cut in self.cuts.items():
            if draft and plan.get(key) and not cut.reshapes:
                draft = cut.apply(draft, plan[key])
        if not draft:
            raise _misfit()
        return draft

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
        errors: dict[str, Errors],
        target: float,
        costs: CostModel,
        measure: CostModel | None = None,
    ) -> Offer:
        reshaped = self._reshape(reshaping)
        assert reshaped is not None
        others = [cut for cut in self.cuts.values() if not cut.reshapes]
        offer = Planner(reshaped[0].graph, reshaped[1], others, errors, costs).plan(target, measure)
        return replace(offer, plan={key: {place: depth} for key, place, depth in reshaping} | offer.plan)

    def _reshapings(self) -> Iterator[Reshaping]:
        """Every way to combine them, from none to the deepest."""
        choices = [
            [None, *((key, name, depth) for depth in place.depths)]
            for key, cut in self.cuts.items()
            if cut.reshapes
            for name, place in cut.places.items()
        ]
        return (tuple(filter(None, chosen)) for chosen in product(*choices))

    def _reshape(self, reshaping: Reshaping) -> tuple[Draft, Shapes] | None:
        if reshaping not in self._reshaped:
            before, (key, place, depth) = self._reshape(reshaping[:-1]), reshaping[-1]
            draft = before and self.cuts[key].apply(before[0], {place: depth})
            self._reshaped[reshaping] = (draft, value_shapes(draft.graph)) if draft else None
        return self._reshaped[reshaping]

    def _error_of(self, reshaping: Reshaping) -> float:
        if not reshaping:
            return 0.0
        # With many small images, training mends other cuts better than it mends resizing. A few large ones mend
        # little, and show only part of the harm that other cuts do.
        weight = min((_EVEN_SIDE / min(self.graph.input_shape[1:])) ** 2, 2.0)
        return weight * float(logit_error(self._trial(reshaping), self._trial(())))

    @torch.no_grad()
    def _trial(self, reshaping: Reshaping) -> Tensor:
        if reshaping not in self._trials:
            reshaped, hardware = self._reshape(reshaping), self._hardware
            assert reshaped is not None
            network = hardware.frozen(reshaped[0].graph)
            with hardware.autocast():
                logits = [network(hardware.floats(chunk)).float() for chunk in self._images.split(self._batch)]
            self._trials[reshaping] = torch.cat(logits)
        return self._trials[reshaping]


def _misfit() -> InputError:
    return InputError("the cuts in --plan do not fit this teacher with these options")
