"""Finds cuts that meet `--shrink` or `--speedup`, and confirms them on the real graph."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import onnx

from stillhouse.carving.carver import Carver, Reshaping
from stillhouse.carving.cost_model import CostModel
from stillhouse.carving.planner import Offer
from stillhouse.cuts.protocol import Draft, Plan
from stillhouse.cuts.quantise import Quantise
from stillhouse.errors import InputError
from stillhouse.graph.cost import count_macs
from stillhouse.graph.structure import Graph
from stillhouse.runtime.onnx_file import graph_to_onnx, outline_to_onnx
from stillhouse.runtime.target import Target, steady_latencies

# Timings vary from one clock to the next, and the promise is "at least".
_MARGIN, _ENOUGH_MARGIN, _TOO_MUCH_MARGIN = 1.08, 1.05, 1.11
_ATTEMPTS, _HOPE = 6, 0.05
# Where eight bits in every layer gain less, converting between layers would use up what some of them could gain.
_INT8_PAYS = 1.25
# A layer whose price is lower runs in int8 even where the speed does not call for it.
_NEXT_TO_FREE = 0.02
MACS = CostModel(multiple=2)
# In MACs. Counting these as well favours fewer, wider layers, which train and run faster at the same MACs.
_OVERHEADS = CostModel(element=10.0, call=5e4)


class Means(NamedTuple):
    """One way to the goal. The other cuts are planned within it."""

    reshaping: Reshaping
    int8: bool


@dataclass(frozen=True)
class Confirmed:
    offer: Offer
    gain: float  # As measured: the speed-up, or how many times fewer MACs.


class Aim(Protocol):
    @property
    def precisions(self) -> tuple[bool, ...]:
        """The values of `Means.int8` that are worth trying."""

    def foresee(self, means: Means) -> tuple[Offer, float]:
        """By the cost model alone: the plan, and its cost as a multiple of what is allowed."""

    def confirm(self, means: Means) -> Confirmed | None: ...

    def last_resort(self) -> Confirmed:
        """The deepest cuts there are. Raises `InputError` if even they fall short."""


def most_shrink(carver: Carver) -> float:
    """Rounded down, so that asking for it succeeds."""
    return int(9.8 * carver.whole(MACS) / max(carver.smallest(MACS).cost, 1)) / 10


class SizeAim:
    def __init__(self, carver: Carver, shrink: float) -> None:
        self.carver, self.shrink, self.precisions = carver, shrink, (False,)
        self._whole = carver.whole(MACS)
        # In a very small model, calls must not outweigh the MACs that the user asked about.
        self._steering = replace(_OVERHEADS, call=min(_OVERHEADS.call, self._whole / 3 / len(carver.graph.nodes)))
        self._offers: dict[Means, Offer] = {}

    def check(self) -> None:
        if self.shrink > (most := most_shrink(self.carver)):
            raise self._refusal(most)

    def foresee(self, means: Means) -> tuple[Offer, float]:
        if means not in self._offers:
            self._offers[means] = self._offer(means, self._steering, 1.0)
        return self._offers[means], self._offers[means].cost * self.shrink / self._whole

    def confirm(self, means: Means) -> Confirmed | None:
        for slack in (1.0, 0.99, 0.9):
            offer = self.foresee(means)[0] if slack == 1 else self._offer(means, MACS, slack)
            if (reached := self._gain(offer)) >= self.shrink:
                return Confirmed(offer, reached)
        return None

    def last_resort(self) -> Confirmed:
        offer = self.carver.smallest(MACS, Quantise.key)
        if (reached := self._gain(offer)) < self.shrink:
            raise self._refusal(int(10 * reached) / 10)
        return Confirmed(offer, reached)

    def _gain(self, offer: Offer) -> float:
        return self._whole / count_macs(self.carver.draft(offer.plan).without_refit(shapes_only=True))

    def _refusal(self, most: float) -> InputError:
        return InputError(f"--shrink {self.shrink:g} is out of reach: the most for this teacher is {max(most, 1.0)}")

    def _offer(self, means: Means, costs: CostModel, slack: float) -> Offer:
        return self.carver.best(means.reshaping, slack * self._whole / self.shrink, costs, Quantise.key, MACS)


class Timer:
    """Times drafts against the teacher, and learns how far off the cost model is."""

    def __init__(self, teacher: Graph, target: Target) -> None:
        self.target, self._file = target, graph_to_onnx(teacher)
        self._teacher = target.runner(self._file)
        # The modelled cost that gave a speed-up, as a share of what it should have been.
        self.corrections: dict[Means, float] = {}

    def correction(self, means: Means) -> float:
        """That of the nearest means that was timed, and more hopeful further off, so that those get timed too."""

        def steps(other: Means) -> int:
            apart = sum(abs(a - b) for a, b in zip(means.reshaping, other.reshaping, strict=True))
            return apart + (means.int8 != other.int8)

        nearest = min(self.corrections, key=lambda other: (other.int8 != means.int8, steps(other)), default=None)
        if nearest is None:
            return 1.0
        return min(self.corrections[nearest] * (1 + _HOPE * steps(nearest)), max(self.corrections[nearest], 1.0))

    def speedup(self, draft: Draft, enough: float = math.inf) -> float:
        """Among many tries one is lucky, so a figure that is `enough` must hold a second time, in new sessions."""
        graph = draft.without_refit(shapes_only=True)
        file = outline_to_onnx(graph, draft.int8_layers(graph))
        if (first := self._ratio(file, 0.3)) < enough:
            return first
        self._teacher = self.target.runner(self._file)
        return min(first, self._ratio(file, 0.6))

    def _ratio(self, file: onnx.ModelProto, seconds: float) -> float:
        teacher_seconds, student_seconds = steady_latencies([self._teacher, self.target.runner(file)], seconds)
        return teacher_seconds / student_seconds

    def int8_pays(self, carver: Carver) -> bool:
        return self.speedup(carver.draft(all_in_int8(carver))) >= _INT8_PAYS


def all_in_int8(carver: Carver) -> Plan:
    return {Quantise.key: {name: place.depths[0] for name, place in carver.cut(Quantise).places.items()}}


class SpeedAim:
    def __init__(self, carver: Carver, speedup: float, costs: CostModel, timer: Timer, int8: bool) -> None:
        self.carver, self.speedup, self.costs, self.timer = carver, speedup, costs, timer
        self.precisions = (True, False) if int8 else (False,)
        self._allowed, self._fastest = carver.whole(costs) / (speedup * _MARGIN), 1.0
        self._offers: dict[tuple[Means, float], Offer] = {}

    def check(self) -> None:
        """The smallest graph is timed only where the cost model leaves doubt."""
        if self._smallest().cost > 0.3 * self._allowed:
            self.last_resort()

    def foresee(self, means: Means) -> tuple[Offer, float]:
        # In steps, so that a small correction does not call for every plan to be made again.
        target = self._allowed * max(round(self.timer.correction(means) * 20), 1) / 20
        if (means, target) not in self._offers:
            self._offers[means, target] = self._offer(means, target)
        return self._offers[means, target], self._offers[means, target].cost / target

    def confirm(self, means: Means) -> Confirmed | None:
        met: list[Confirmed] = []
        target, tried = self._allowed * self.timer.correction(means), []
        for attempt in range(_ATTEMPTS):
            offer = self._offer(means, target)
            if offer.plan in tried:
                break
            tried.append(offer.plan)
            measured = self.timer.speedup(self.carver.draft(offer.plan), self.speedup * _ENOUGH_MARGIN)
            self._fastest = max(self._fastest, measured)
            if measured >= self.speedup * _ENOUGH_MARGIN:
                met.append(Confirmed(offer, measured))
                if measured <= self.speedup * _TOO_MUCH_MARGIN or len(met) > 2:
                    break
            # Each miss aims a little further past the target.
            past = 1 if met else 1 + 0.02 * attempt
            target = offer.cost * (measured / (self.speedup * _MARGIN * past)) ** (1 if met else 1.3)
        if not met:
            return None
        mildest = min(met, key=lambda each: each.offer.error)
        self.timer.corrections[means] = mildest.offer.cost * mildest.gain / (self._allowed * self.speedup * _MARGIN)
        return mildest

    def last_resort(self) -> Confirmed:
        offer = self._smallest()
        measured = self.timer.speedup(self.carver.draft(offer.plan))
        if measured < self.speedup * _ENOUGH_MARGIN:
            safe = max(int(max(measured, self._fastest) / _MARGIN**2 * 10) / 10, 1.0)
            raise InputError(
                f"--speedup {self.speedup:g} is out of reach: the most for this teacher on this machine is {safe}"
            )
        return Confirmed(offer, measured)

    def _smallest(self) -> Offer:
        return self.carver.smallest(self.costs, "" if True in self.precisions else Quantise.key)

    def _offer(self, means: Means, target: float) -> Offer:
        if not means.int8:
            return self.carver.best(means.reshaping, target, self.costs, without=Quantise.key)
        prices = self.carver.errors[Quantise.key]
        free = {name: bits for name, each in prices.items() for bits, error in each.items() if error < _NEXT_TO_FREE}
        return self.carver.best(means.reshaping, target, self.costs, given={Quantise.key: free})
