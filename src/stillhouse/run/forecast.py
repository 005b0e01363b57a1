"""Foretells the speed and the risk of a route to the goal, and learns from every student that is measured.

It decides only what is built next. A risk is in points: that of the teacher's own answers, plus a part for the smaller
image, a part for int8, and a part for the cuts that are fitted.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from stillhouse.carving.carved import CarvedStudents, Weights
from stillhouse.carving.carver import Reshaping, Route
from stillhouse.carving.planner import PricedPlan
from stillhouse.carving.students import Traits
from stillhouse.cuts.protocol import Plan
from stillhouse.cuts.quantise import Quantise
from stillhouse.cuts.rescale import Rescale
from stillhouse.graph.structure import INPUT
from stillhouse.run.price_curve import Point, PriceCurve
from stillhouse.selection.choosing import Rank, rank, risk
from stillhouse.selection.judge import Judge

# A plan aims this far inside an allowance, and gains at least this much.
_AIM, _LEAST_GAIN = 0.9, 1.1
# By made-up images, the risk of fitted cuts grows as this power of their price.
_MADE_UP_POWER = 0.6
_UNREACHABLE, _MOST_MENDED, _MOST_SURPRISE = 1e6, 0.15, 4.0


@dataclass
class Learned:
    """For the checkpoint. Training leaves the share `mended` of a smaller image's risk, and `recovered` of the rest.

    `measured` has the carved students, by whether they run in int8.
    `taught` has the weights that learned each image size, with the traits of the student that had them.
    """

    mended: float
    recovered: float
    measured: dict[bool, list[Point]] = field(default_factory=lambda: {False: [], True: []})
    all_in_int8: float = 0.0
    reshaping_risks: dict[Reshaping, float] = field(default_factory=dict)
    taught: dict[int, tuple[Weights, Traits]] = field(default_factory=dict)


class Prospect(NamedTuple):
    """`risk` is what is expected after any training."""

    route: Route
    priced: PricedPlan
    speedup: float | None
    risk: float


def side_of(plan: Plan) -> int:
    """Of the image inside the student, or 0 where it is the teacher's."""
    return plan.get(Rescale.key, {}).get(INPUT, 0)


def only_the_size(plan: Plan) -> Plan:
    return {Rescale.key: plan[Rescale.key]} if side_of(plan) else {}


class Forecast:
    def __init__(self, students: CarvedStudents, judge: Judge, measure: Callable[..., float], learned: Learned) -> None:
        """`measure` gives the risk of a float student quickly."""
        self.students, self.goal, self.measure, self.learned = students, students.goal, measure, learned
        self.floor = risk(judge.of_the_teacher(), self.goal)
        self._power = 1.0 if judge.is_real else _MADE_UP_POWER
        self.quota, self.will_train = students.quota(), True
        self.confirmed: dict[Route, PricedPlan] = {}
        self.barred: set[Route] = set()
        self._plans: dict[tuple[Route, float], PricedPlan] = {}

    def best(self, allowed: float | None) -> Prospect | None:
        precisions = (True, False) if self.students.int8_pays else (False,)
        found = [each for int8 in precisions for each in self._walk(int8, allowed) if each.risk < _UNREACHABLE]
        return min(found, key=lambda each: self._rank(each, allowed), default=None)

    def after_training(self, plan: Plan, risked: float) -> float:
        """Of a student that was measured at `risked`."""
        fixed, reshaped = self._parts(plan)
        fitted = max(risked - fixed - reshaped, 0.0)
        return risked - reshaped * (1 - self._mended(plan)) - fitted * (1 - self._recovered)

    def note_carved(self, plan: Plan, speedup: float | None, risked: float) -> None:
        carver, route = self.students.carver, self.route_of(plan)
        self.note_speed(plan, speedup)
        if (price := carver.price_of(plan) - self._free_price(route)) > 1e-3 and carver.is_fitted(plan):
            # A student no worse than its parts says that the price is low, and not that there is none.
            own = PriceCurve(self.learned.measured[route.int8], self._power)
            least = own.risk_at(price) / _MOST_SURPRISE**self._power
            self.learned.measured[route.int8].append((price, max(risked - sum(self._parts(plan)), least)))

    def note_speed(self, plan: Plan, speedup: float | None) -> None:
        if speedup:
            carver, costs = self.students.carver, self.students.costs
            self.students.timer.corrections[self.route_of(plan)] = (
                carver.cost_of(plan, costs) * speedup / carver.whole(costs)
            )

    def note_trained(self, plan: Plan, before: float, after: float) -> None:
        fixed, reshaped = self._parts(plan)
        is_untaught = self.is_untaught(plan)
        base = fixed + reshaped * (not is_untaught)
        share = min(max((after - base) / max(before - base, 1e-6), _MOST_MENDED), 1.0)
        if is_untaught:
            self.learned.mended = share
        if self.students.carver.is_fitted(plan):
            self.learned.recovered = share

    def note_taught(self, plan: Plan, weights: Weights, traits: Traits) -> None:
        carver, learned = self.students.carver, self.learned
        learned.taught[side_of(plan)] = weights, traits
        if weights:
            risks = learned.reshaping_risks.items()
            learned.reshaping_risks = {each: r for each, r in risks if side_of(carver.plan_of(each)) != side_of(plan)}

    def is_untaught(self, plan: Plan) -> bool:
        return bool(side_of(plan)) and side_of(plan) not in self.learned.taught

    def route_of(self, plan: Plan) -> Route:
        return Route(self.students.carver.reshaping_of(plan), bool(plan.get(Quantise.key)) and self.goal.is_timed)

    @property
    def _recovered(self) -> float:
        return self.learned.recovered if self.will_train else 1.0

    def _curve(self, route: Route) -> PriceCurve:
        measured = self.learned.measured
        return PriceCurve(measured[route.int8] or measured[not route.int8], self._power)

    def _mended(self, plan: Plan) -> float:
        if not self.will_train:
            return 1.0
        if self.is_untaught(plan):
            return self.learned.mended
        # A size that teaching helped goes on gaining while the student is trained.
        return max(self._recovered, self.learned.mended)

    def _free_price(self, route: Route) -> float:
        return self.students.carver.price_of(self.students.carver.next_to_free()) if route.int8 else 0.0

    def _parts(self, plan: Plan) -> tuple[float, float]:
        return self._parts_of(self.route_of(plan))

    def _parts_of(self, route: Route) -> tuple[float, float]:
        """The risk that training hardly changes, which includes that of fewer tokens, and that of the smaller image."""
        carver = self.students.carver
        size_alone = carver.reshaping_of(only_the_size(carver.plan_of(route.reshaping)))
        whole, of_size = self._reshaping_risk(route.reshaping), self._reshaping_risk(size_alone)
        share = self._free_price(route) / max(carver.price_of(carver.all_in_int8()), 1e-9) if route.int8 else 0.0
        return self.floor + share * self.learned.all_in_int8 + max(whole - of_size, 0.0), min(whole, of_size)

    def _reshaping_risk(self, reshaping: Reshaping) -> float:
        risks = self.learned.reshaping_risks
        if reshaping not in risks:
            plan = self.students.carver.plan_of(reshaping)
            risks[reshaping] = max(self.measure(plan) - self.floor, 0.0) if plan else 0.0
        return risks[reshaping]

    def _rank(self, prospect: Prospect, allowed: float | None) -> Rank:
        return rank(prospect.speedup, prospect.risk, self.goal, allowed)

    def _walk(self, int8: bool, allowed: float | None) -> Iterator[Prospect]:
        """Downhill over the reshapings. Trying them all would take longer than building a student."""
        carver, seen = self.students.carver, dict[Reshaping, Prospect]()
        waiting = [tuple(0 for _ in carver.deepest), tuple(count // 2 for count in carver.deepest)]
        while waiting:
            seen |= {each: self._prospect(Route(each, int8), allowed) for each in waiting if carver.reshaped(each)}
            here = min(seen, key=lambda each: self._rank(seen[each], allowed))
            # Two steps along the image's side, since a size that divides badly can be worse than both its neighbours.
            reach = [2 if axis == 0 and len(here) == 1 else 1 for axis in range(len(here))]
            sides = zip(here, reach, carver.deepest, strict=True)
            around = product(*(range(max(n - far, 0), min(n + far, most) + 1) for n, far, most in sides))
            waiting = [each for each in around if each not in seen and carver.reshaped(each)]
            if not waiting and all(Route(each, int8) in self.barred for each in seen):
                # Whatever was tried here missed the goal, so go deeper.
                deeper = tuple(min(n + 1, most) for n, most in zip(max(seen, key=sum), carver.deepest, strict=True))
                waiting = [deeper] if deeper not in seen and carver.reshaped(deeper) else []
        yield from (each for each in seen.values() if each.route not in self.barred)

    def _prospect(self, route: Route, allowed: float | None) -> Prospect:
        carver, costs = self.students.carver, self.students.costs
        if self.quota:
            priced, excess = (self.confirmed[route], 1.0) if route in self.confirmed else self.quota.foresee(route)
            if excess > 1.001:
                return Prospect(route, priced, None, _UNREACHABLE * excess)
        fixed, reshaped = self._parts_of(route)
        base = fixed + reshaped * self._mended(carver.plan_of(route.reshaping))
        curve = self._curve(route)
        if self.quota:
            return Prospect(route, priced, None, base + self._recovered * curve.risk_at(priced.price))
        assert allowed is not None
        room = self.floor + _AIM * (allowed - self.floor) - base
        # To two figures, so that a small correction does not call for every plan to be made again.
        most = float(f"{curve.price_for(room / self._recovered):.1e}")
        if (route, most) not in self._plans:
            self._plans[route, most] = carver.best(route, carver.whole(costs) / _LEAST_GAIN, costs, most_price=most)
        priced = self._plans[route, most]
        speedup = carver.whole(costs) / priced.cost * self.students.timer.correction(route)
        return Prospect(route, priced, speedup, base + self._recovered * curve.risk_at(priced.price))
