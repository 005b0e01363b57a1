"""The student that a run starts from: carved out of the teacher, or an architecture that the user names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from stillhouse.cuts import sharing, targets
from stillhouse.cuts.carver import KINDS, Carver
from stillhouse.cuts.cost_model import measure_cost_model
from stillhouse.cuts.refit import refit
from stillhouse.cuts.rescale import Rescale
from stillhouse.errors import InputError
from stillhouse.graph.folding import fold
from stillhouse.graph.hardware import Hardware
from stillhouse.graph.structure import Graph
from stillhouse.runtime.target import Target
from stillhouse.settings.options import CarvingOptions


@dataclass(frozen=True)
class Student:
    """`shared` tensors stay fixed. `plan` is the record of its cuts, if it was carved."""

    graph: Graph
    shared: list[str]
    plan: dict[str, Any] | None


@dataclass(frozen=True)
class Goal:
    """A speed, a size, or the record of an earlier plan."""

    speedup: float | None = None
    shrink: float | None = None
    plan: dict[str, Any] | None = None


def _wanted(teacher: Graph, share: Sequence[str], must_share: bool) -> set[str]:
    if share:
        return sharing.matching(teacher, share)
    return sharing.stem_and_classifier(teacher) if must_share else set()


def _check_sharing(shared: set[str], graph: Graph, must_share: bool) -> None:
    if graph.learned <= shared:
        raise InputError("--share takes in every weight, which leaves the student nothing to learn")
    if must_share and not shared & graph.learned:
        raise InputError("--method balanced must share part of the teacher's weights: name some that fit with --share")


def named_student(student: Graph, teacher: Graph, share: Sequence[str], must_share: bool, trained: bool) -> Student:
    """A `trained` student keeps its own weights: once batch norm is folded in, a namesake is no longer a match."""
    shared = _wanted(teacher, share, must_share)
    if not share:
        shared = sharing.whole_layers(shared, student, teacher)
    else:
        # A pattern may well name layers that a shallower student lacks.
        misfits = shared - sharing.same_shape(student, teacher)
        shared -= misfits
        if faults := misfits & student.tensors.keys() if shared else misfits:
            raise InputError(f"--share names {min(faults)}, and the student has no tensor of that name and shape")
    _check_sharing(shared, student, must_share)
    return Student(sharing.start_from_teacher(student, teacher, shared if trained else None), sorted(shared), None)


class Carving:
    """Refuses an impossible goal at once, before any images are needed."""

    def __init__(self, teacher: Graph, goal: Goal, target: Target, options: CarvingOptions, must_share: bool) -> None:
        self.teacher, self.goal, self.options = teacher, goal, options
        self.wanted = _wanted(teacher, options.share, must_share)
        _check_sharing(self.wanted, teacher, must_share)
        # What the user names is never cut. The default classifier gives way where its inputs are thinned.
        protected = self.wanted if options.share else self.wanted & sharing.stem(teacher)
        self.timer = targets.Timer(teacher, target) if goal.speedup and not goal.plan else None
        self.costs = measure_cost_model(target) if self.timer else targets.MACS
        kinds = [kind for kind in KINDS if options.rescale or kind is not Rescale]
        multiple = goal.plan["multiple"] if goal.plan else self.costs.multiple
        self.carver = Carver(fold(teacher, leave=self.wanted), kinds, protected, multiple)
        if goal.plan:
            self.carver.from_record(goal.plan)
        elif goal.shrink:
            targets.check_shrink(self.carver, goal.shrink)
        elif goal.speedup and self.timer:
            targets.check_speedup(self.carver, goal.speedup, self.costs, self.timer)

    def carve(self, images: Tensor, hardware: Hardware, batch: int) -> Student:
        """`images` are bytes."""
        carver, goal = self.carver, self.goal
        carver.price(images, hardware, batch)
        if goal.plan:
            plan = carver.from_record(goal.plan)
        elif goal.speedup and self.timer:
            plan = targets.cuts_for_speedup(carver, goal.speedup, self.costs, self.timer)
        else:
            plan = targets.cuts_for_shrink(carver, goal.shrink or 1.0)
        draft = carver.draft(plan)
        graph = draft.without_refit()
        shared = self.wanted if self.options.share else sharing.whole_layers(self.wanted, graph, self.teacher)
        graph = refit(draft, images, shared) if self.options.refit else graph
        return Student(graph, sorted(sharing.still_equal(shared, graph, self.teacher)), carver.to_record(plan))
