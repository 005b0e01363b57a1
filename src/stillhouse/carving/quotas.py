"""Finds cuts that meet `--shrink` or `--speedup`, and confirms them on the real graph."""

from dataclasses import replace
from typing import Protocol

from stillhouse.carving.carver import Carver, Route
from stillhouse.carving.cost_model import CostModel
from stillhouse.carving.planner import PricedPlan
from stillhouse.carving.timer import Timer
from stillhouse.errors import InputError
from stillhouse.graph.cost import count_macs

# Timings vary from one clock to the next, and the promise is "at least".
_MARGIN, _ENOUGH_MARGIN, _TOO_MUCH_MARGIN = 1.08, 1.05, 1.11
_ATTEMPTS, _OVERSHOOT = 6, 1.2
MACS = CostModel(multiple=2)
# In MACs. Counting these as well favours fewer, wider layers, which train and run faster at the same MACs.
_OVERHEADS = CostModel(element=10.0, call=5e4)


class Quota(Protocol):
    """A speed or a size that a plan has to reach."""

    def check(self) -> None:
        """Raises `InputError` if it is out of reach."""

    def foresee(self, route: Route) -> tuple[PricedPlan, float]:
        """By the cost model alone: the plan, and its cost as a multiple of what is allowed."""

    def confirm(self, route: Route) -> PricedPlan | None: ...

    def last_resort(self) -> PricedPlan:
        """The deepest cuts there are. Raises `InputError` if even they fall short."""


def most_shrink(carver: Carver) -> float:
    """Rounded down, so that asking for it succeeds."""
    return int(9.8 * carver.whole(MACS) / max(carver.smallest(MACS, int8=False).cost, 1)) / 10


class SizeQuota:
    def __init__(self, carver: Carver, shrink: float) -> None:
        self.carver, self.shrink, self._whole = carver, shrink, carver.whole(MACS)
        # In a very small model, calls must not outweigh the MACs that the user asked about.
        self._steering = replace(_OVERHEADS, call=min(_OVERHEADS.call, self._whole / 3 / len(carver.graph.nodes)))
        self._plans: dict[Route, PricedPlan] = {}

    def check(self) -> None:
        if self.shrink > (most := most_shrink(self.carver)):
            raise self._refusal(most)

    def foresee(self, route: Route) -> tuple[PricedPlan, float]:
        if route not in self._plans:
            self._plans[route] = self._plan(route, self._steering, 1.0)
        return self._plans[route], self._plans[route].cost * self.shrink / self._whole

    def confirm(self, route: Route) -> PricedPlan | None:
        for slack in (1.0, 0.99, 0.9):
            priced = self.foresee(route)[0] if slack == 1 else self._plan(route, MACS, slack)
            if self._gain(priced) >= self.shrink:
                return priced
        return None

    def last_resort(self) -> PricedPlan:
        priced = self.carver.smallest(MACS, int8=False)
        if (reached := self._gain(priced)) < self.shrink:
            raise self._refusal(int(10 * reached) / 10)
        return priced

    def _gain(self, priced: PricedPlan) -> float:
        return self._whole / count_macs(self.carver.draft(priced.plan).without_refit(shapes_only=True))

    def _refusal(self, most: float) -> InputError:
        return InputError(f"--shrink {self.shrink:g} is out of reach: the most for this teacher is {max(most, 1.0)}")

    def _plan(self, route: Route, costs: CostModel, slack: float) -> PricedPlan:
        return self.carver.best(route, slack * self._whole / self.shrink, costs, measure=MACS)


class SpeedQuota:
    def __init__(self, carver: Carver, speedup: float, costs: CostModel, timer: Timer, int8: bool) -> None:
        self.carver, self.asked, self.costs, self.timer, self.int8 = carver, speedup, costs, timer, int8
        self.speedup, self._whole, self._fastest = speedup, carver.whole(costs), 1.0
        self._plans: dict[tuple[Route, float], PricedPlan] = {}

    @property
    def _allowed(self) -> float:
        return self._whole / (self.speedup * _MARGIN)

    def correct_by(self, measured: float) -> None:
        """A real file was so fast. Later outlines must make up for what it lacked, or for less if it had too much."""
        self.speedup = max(self.speedup * min(self.asked * _ENOUGH_MARGIN / measured, 1.5), self.asked)

    def was_overcorrected(self, measured: float) -> bool:
        return self.speedup > self.asked and measured > self.asked * _OVERSHOOT

    def check(self) -> None:
        """The smallest graph is timed only where the cost model leaves doubt."""
        if self.carver.smallest(self.costs, self.int8).cost > 0.3 * self._allowed or self.timer.beats_int8:
            self.last_resort()

    def foresee(self, route: Route) -> tuple[PricedPlan, float]:
        # In steps, so that a small correction does not call for every plan to be made again.
        target = self._allowed * max(round(self.timer.correction(route) * 20), 1) / 20
        if (route, target) not in self._plans:
            self._plans[route, target] = self.carver.best(route, target, self.costs)
        return self._plans[route, target], self._plans[route, target].cost / target

    def confirm(self, route: Route) -> PricedPlan | None:
        met: list[tuple[PricedPlan, float]] = []
        target, tried = self._allowed * self.timer.correction(route), []
        for attempt in range(_ATTEMPTS):
            priced = self.carver.best(route, target, self.costs)
            if priced.plan in tried:
                break
            tried.append(priced.plan)
            measured = self.timer.of_draft(self.carver.draft(priced.plan), self.speedup * _ENOUGH_MARGIN)
            self._fastest = max(self._fastest, measured)
            if measured >= self.speedup * _ENOUGH_MARGIN:
                met.append((priced, measured))
                if measured <= self.speedup * _TOO_MUCH_MARGIN or len(met) > 2:
                    break
            # Each miss aims a little further past the target.
            past = 1 if met else 1 + 0.02 * attempt
            target = priced.cost * (measured / (self.speedup * _MARGIN * past)) ** (1 if met else 1.3)
        if not met:
            return None
        mildest, measured = min(met, key=lambda each: (each[0].price, each[1]))
        self.timer.corrections[route] = mildest.cost * measured / self._whole
        return mildest

    def last_resort(self) -> PricedPlan:
        priced = self.carver.smallest(self.costs, self.int8)
        measured = self.timer.of_draft(self.carver.draft(priced.plan))
        if measured < self.asked * _ENOUGH_MARGIN:
            safe = max(int(max(measured, self._fastest) / _MARGIN**2 * 10) / 10, 1.0)
            over = ", over its own int8 file," * self.timer.beats_int8
            raise InputError(
                f"--speedup {self.asked:g} is out of reach: the most for this teacher{over} on this machine is {safe}"
            )
        return priced
