"""Turns plans into students: drafts the graph, refits it on stand-ins, and records the ranges for int8."""

from dataclasses import replace
from math import log

from torch import Tensor

from stillhouse.carving import sharing
from stillhouse.carving.carver import KINDS, Carver
from stillhouse.carving.cost_model import measure_cost_model
from stillhouse.carving.quotas import MACS, Quota, SizeQuota, SpeedQuota
from stillhouse.carving.refit import refit
from stillhouse.carving.safe_int8 import safe_int8
from stillhouse.carving.students import Student, Traits
from stillhouse.carving.timer import Timer
from stillhouse.cuts.protocol import NARROW, Plan
from stillhouse.cuts.quantise import Quantise
from stillhouse.cuts.rescale import Rescale
from stillhouse.errors import InputError
from stillhouse.graph.cost import count_macs
from stillhouse.graph.folding import fold
from stillhouse.graph.structure import INPUT, Graph
from stillhouse.models.classifier import Classifier
from stillhouse.settings.goal import Goal
from stillhouse.settings.options import CarvingOptions
from stillhouse.stand_ins.recentring import Recentring

# Where eight bits in every layer gain less, converting between layers would use up what some of them could gain.
_INT8_PAYS = 1.25

Weights = dict[str, Tensor]


class CarvedStudents:
    """All that can be cut from one teacher. It needs no images until `price`, and so refuses a goal early."""

    def __init__(
        self, teacher: Classifier, goal: Goal, timer: Timer, options: CarvingOptions, must_share: bool
    ) -> None:
        self.teacher, self.goal, self.timer, self.options = teacher.graph, goal, timer, options
        self.multi_label, self.wanted = (
            teacher.description.multi_label,
            sharing.wanted(teacher.graph, options.share, must_share),
        )
        sharing.check(self.wanted, self.teacher, must_share)
        self.folded, self.recentring = fold(self.teacher, leave=self.wanted), Recentring()
        self.int8_gain, self._may_quantise = 0.0, goal.is_timed and options.int8 is not False
        if self._may_quantise:
            rounding = Carver(self.folded, [Quantise])
            self.int8_gain = timer.of_draft(rounding.draft(rounding.all_in_int8()))
        self.int8_pays = self._may_quantise and (self.int8_gain >= _INT8_PAYS or timer.beats_int8)
        self.costs = measure_cost_model(timer.target, self.int8_pays) if goal.is_timed else MACS
        self.carver = self._carver(self.folded)

    def _carver(self, graph: Graph) -> Carver:
        if self.goal.plan:
            return Carver(graph, KINDS, self.wanted, self.goal.plan["multiple"])
        left_out = {Rescale: not self.options.rescale, Quantise: not (self._may_quantise or self.options.int8)}
        return Carver(graph, [kind for kind in KINDS if not left_out.get(kind)], self.wanted, self.costs.multiple)

    def quota(self) -> Quota | None:
        if self.goal.speedup:
            return SpeedQuota(self.carver, self.goal.speedup, self.costs, self.timer, self.int8_pays)
        return SizeQuota(self.carver, self.goal.shrink) if self.goal.shrink else None

    def check(self) -> None:
        if quota := self.quota():
            quota.check()
        elif self.goal.plan and self.carver.from_record(self.goal.plan).get(Rescale.key) and not self.options.rescale:
            raise InputError("the cuts in --plan shrink the image, so they cannot go with --no-rescale")

    def fit_to(self, images: Tensor, batch: int, recentring: Recentring, bfloat16: bool = False) -> None:
        """`images` are bytes, on which students are refitted and get their ranges from now on."""
        self.images, self.batch, self.recentring, self.bfloat16 = images, batch, recentring, bfloat16
        self.carver = self._carver(recentring.applied(self.folded))

    def price(self, count: int) -> None:
        self.carver.price(self.images[:count], max(self.batch // 2, 1))

    def simple_plans(self) -> list[Plan]:
        """What a user could do alone: every layer in int8, or an image of about two thirds the side."""
        plans, cuts = [self.carver.all_in_int8()] if self._may_quantise else [], self.carver.cuts
        if Rescale.key in cuts and (sides := cuts[Rescale.key].places[INPUT].depths):
            plans.append({Rescale.key: {INPUT: sides[len(sides) // 2]}})
        return [plan for plan in plans if self.carver.reshaped(self.carver.reshaping_of(plan))]

    def reshaped(self, plan: Plan, taught: Weights) -> Student:
        """In float, and with only the cuts that keep every weight."""
        graph = self.recentring.inverse().applied(self.carver.draft(self.carver.only_reshaping(plan)).graph)
        graph = graph.edited(tensors=taught)
        return Student(graph, sorted(self.wanted), traits=Traits(reshaped=self._log_gain(graph)))

    def student(self, plan: Plan, taught: Weights | None = None, refits: bool = True) -> Student:
        """`taught` are weights that have learned the plan's image size, to carve from in place of the teacher's."""
        carver, back, options = self.carver, self.recentring.inverse(), self.options
        base, refits = self.reshaped(plan, taught or {}), refits and options.refit
        draft = carver.draft(plan, self.recentring.applied(base.graph) if taught else None)
        graph, price = draft.without_refit(shapes_only=refits), carver.fitted_price(plan)
        shared = self.wanted if options.share else sharing.whole_layers(self.wanted, graph, self.teacher)
        if refits and carver.is_fitted(plan):
            graph = refit(draft, self.images, shared, self.batch, self.bfloat16)
        if options.int8 and not self.goal.is_timed and Quantise.key not in plan:
            plan = plan | {Quantise.key: self._safe_layers(graph)}
            draft = replace(draft, int8=frozenset(plan[Quantise.key]))
        layers = draft.int8_layers(graph)
        int8 = self.timer.target.int8(graph, layers, self.images) if layers else None
        graph = sharing.start_from_teacher(back.applied(graph, draft.kept), self.teacher, shared)
        traits = replace(base.traits, price=price, fitted=self._log_gain(graph) - base.traits.reshaped)
        return Student(graph, sorted(shared), carver.to_record(plan), carver.describe(plan), draft.kept, int8, traits)

    def float_twin(self, student: Student) -> Student:
        assert student.plan is not None
        plan = {key: depths for key, depths in self.carver.from_record(student.plan).items() if key != Quantise.key}
        return replace(student, int8=None, plan=self.carver.to_record(plan), cuts=self.carver.describe(plan))

    def _log_gain(self, graph: Graph) -> float:
        return log(count_macs(self.folded) / max(count_macs(graph), 1))

    def _safe_layers(self, graph: Graph) -> dict[str, int]:
        """By their weights, since a layer takes another name when a shared batch norm is folded into it."""
        safe = safe_int8(graph, self.images, self.batch, self.multi_label, self.timer.target).layers
        weights = {layer["weight"].removesuffix(NARROW) for layer in fold(graph).layers() if layer.name in safe}
        every, layers = self.carver.all_in_int8()[Quantise.key], self.carver.cut(Quantise).layers
        return {name: bits for name, bits in every.items() if layers[name]["weight"] in weights}
