"""Carves candidates out of the teacher: prices the cuts on stand-ins, then plans, refits and judges each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from stillhouse.carving import sharing
from stillhouse.carving.carver import KINDS, Carver, Reshaping
from stillhouse.carving.cost_model import measure_cost_model
from stillhouse.carving.refit import refit
from stillhouse.carving.search import Search
from stillhouse.carving.students import Student
from stillhouse.carving.targets import MACS, Aim, Confirmed, SizeAim, SpeedAim, Timer, all_in_int8
from stillhouse.cuts.protocol import Plan
from stillhouse.cuts.quantise import Quantise
from stillhouse.cuts.rescale import Rescale
from stillhouse.graph.folding import fold
from stillhouse.graph.structure import INPUT, Graph
from stillhouse.runtime.int8 import Int8
from stillhouse.runtime.ranges import record_ranges
from stillhouse.runtime.target import Target
from stillhouse.settings.options import CarvingOptions
from stillhouse.stand_ins.held_out import Errors, Judge
from stillhouse.stand_ins.recentring import Recentring


@dataclass(frozen=True)
class Goal:
    """A speed, a size, or the record of an earlier plan. With none, the caller will name speeds."""

    speedup: float | None = None
    shrink: float | None = None
    plan: dict[str, Any] | None = None


@dataclass(frozen=True)
class Candidate:
    student: Student
    errors: Errors
    speedup: float | None


class Brief:
    """What is to be carved. It refuses an impossible goal at once, before any images are needed."""

    def __init__(self, teacher: Graph, goal: Goal, target: Target, options: CarvingOptions, must_share: bool) -> None:
        self.teacher, self.goal, self.options = teacher, goal, options
        self.wanted = sharing.wanted(teacher, options.share, must_share)
        sharing.check(self.wanted, teacher, must_share)
        # What the user names is never cut. The default classifier gives way where its inputs are thinned.
        self._protected = self.wanted if options.share else self.wanted & sharing.stem(teacher)
        self.folded = fold(teacher, leave=self.wanted)
        self.timer = None if goal.shrink or goal.plan else Timer(teacher, target)
        self._may_quantise = bool(self.timer) and options.int8 is not False
        self.int8 = bool(self.timer and self._may_quantise and self.timer.int8_pays(Carver(self.folded, [Quantise])))
        self.costs = measure_cost_model(target, self.int8) if self.timer else MACS

    def carver(self, graph: Graph) -> Carver:
        if self.goal.plan:
            return Carver(graph, KINDS, self._protected, self.goal.plan["multiple"])
        left_out = {Rescale: not self.options.rescale, Quantise: not self._may_quantise}
        return Carver(graph, [kind for kind in KINDS if not left_out.get(kind)], self._protected, self.costs.multiple)

    def aim(self, carver: Carver, speedup: float | None) -> SizeAim | SpeedAim:
        if self.timer and speedup:
            return SpeedAim(carver, speedup, self.costs, self.timer, self.int8)
        return SizeAim(carver, self.goal.shrink or 1.0)

    def check(self) -> None:
        if self.goal.plan:
            self.carver(self.folded).from_record(self.goal.plan)
        elif self.goal.speedup or self.goal.shrink:
            self.aim(self.carver(self.folded), self.goal.speedup).check()


class Carving:
    def __init__(self, brief: Brief, images: Tensor, priced: int, recentring: Recentring, judge: Judge) -> None:
        """`images` are bytes. The cuts are priced on so many of them, and refitted on all."""
        self.brief, self.recentring, self.images, self.judge = brief, recentring, images, judge
        self.carver = brief.carver(self.recentring.applied(brief.folded))
        self.carver.price(images[:priced], max(judge.batch // 2, 1))
        self._search = Search(self.carver, judge, self._error_of_guide)

    def candidates(self, speedup: float | None, tries: int, hurry: Callable[[], bool]) -> list[Candidate]:
        """For `speedup` or, without one, for the brief's own goal."""
        if plan := self.brief.goal.plan:
            return [self.candidate(self.carver.from_record(plan), None)]
        aim: Aim = self.brief.aim(self.carver, speedup)
        found: list[Candidate] = []

        def build(confirmed: Confirmed) -> Errors:
            found.append(self.candidate(confirmed.offer.plan, confirmed.gain if speedup else None))
            return found[-1].errors

        self._search.run(aim, build, tries, hurry)
        return found

    def simple_candidates(self) -> list[Candidate]:
        """Every layer in int8, and an image of about two thirds the side, each with no other cut."""
        plans, timer, cuts = [], self.brief.timer, self.carver.cuts
        if Quantise.key in cuts:
            plans.append(all_in_int8(self.carver))
        if Rescale.key in cuts and (sides := cuts[Rescale.key].places[INPUT].depths):
            plans.append({Rescale.key: {INPUT: sides[len(sides) // 2]}})
        plans = [plan for plan in plans if self.carver.reshaped(self.carver.reshaping_of(plan))]
        return [self.candidate(plan, timer.speedup(self.carver.draft(plan))) for plan in plans] if timer else []

    def candidate(self, plan: Plan, speedup: float | None) -> Candidate:
        brief, carver, back = self.brief, self.carver, self.recentring.inverse()
        draft = carver.draft(plan)
        graph = draft.without_refit(shapes_only=brief.options.refit)
        shared = brief.wanted if brief.options.share else sharing.whole_layers(brief.wanted, graph, brief.teacher)
        is_fitted = any(plan.get(key) and not cut.reshapes and key != Quantise.key for key, cut in carver.cuts.items())
        graph = refit(draft, self.images, shared) if brief.options.refit and is_fitted else graph
        shared = sharing.still_equal(shared, graph, carver.graph)
        layers = draft.int8_layers(graph)
        int8 = Int8(layers, record_ranges(graph, self.images)) if layers else None
        graph = sharing.start_from_teacher(back.applied(graph, draft.kept), brief.teacher, shared)
        student = Student(graph, sorted(shared), carver.to_record(plan), carver.describe(plan), draft.kept, int8)
        guide = back.applied(draft.reference) if any(carver.reshaping_of(plan)) else None
        return Candidate(student, self.judge.errors(graph, int8, guide), speedup)

    def _error_of_guide(self, reshaping: Reshaping) -> float:
        reshaped = self.carver.reshaped(reshaping)
        assert reshaped is not None
        return self.judge.error_of_guide(self.recentring.inverse().applied(reshaped[0].graph))
