"""The student that a run starts from: carved out of the teacher, or an architecture that the user names."""

from dataclasses import asdict, dataclass
from typing import Any

from pydantic import TypeAdapter
from torch import Tensor

from stillhouse.cuts import sharing, targets
from stillhouse.cuts.choices import Choices
from stillhouse.cuts.factoring import full_rank
from stillhouse.cuts.options import dissect, price
from stillhouse.cuts.planning import Cuts
from stillhouse.cuts.refit import refit
from stillhouse.cuts.tariff import measure_tariff
from stillhouse.errors import InputError
from stillhouse.graph import encoding
from stillhouse.graph.folding import fold
from stillhouse.graph.hardware import Hardware
from stillhouse.graph.structure import Graph
from stillhouse.settings.options import Settings


@dataclass(frozen=True)
class Plan:
    """The cuts, and the multiple to which their channel counts were rounded."""

    cuts: Cuts
    multiple: int


@dataclass(frozen=True)
class Start:
    graph: Graph
    shared: list[str]
    plan: Plan | None

    def state_dict(self) -> dict[str, Any]:
        plan = asdict(self.plan) if self.plan else None
        return {
            "graph": encoding.encode(self.graph),
            "tensors": self.graph.tensors,
            "shared": self.shared,
            "plan": plan,
        }

    @staticmethod
    def restored(state: dict[str, Any]) -> "Start":
        plan = state["plan"] and TypeAdapter(Plan).validate_python(state["plan"])
        return Start(encoding.decode(state["graph"], state["tensors"]), state["shared"], plan)


def _wanted(teacher: Graph, settings: Settings) -> set[str]:
    if settings.share:
        return sharing.matching(teacher, settings.share)
    return sharing.stem_and_classifier(teacher) if settings.method == "balanced" else set()


def _check_sharing(shared: set[str], graph: Graph, settings: Settings) -> None:
    if graph.learned <= shared:
        raise InputError("--share takes in every weight, which leaves the student nothing to learn")
    if settings.method == "balanced" and not shared & graph.learned:
        raise InputError("--method balanced must share part of the teacher's weights: name some that fit with --share")


def named_student(student: Graph, teacher: Graph, settings: Settings, trained: bool = False) -> Start:
    """A `trained` student keeps its own weights: once batch norm is folded in, a namesake is no longer a match."""
    shared = _wanted(teacher, settings)
    if not settings.share:
        shared = sharing.whole_layers(shared, student, teacher)
    else:
        # A pattern may well name layers that a shallower student lacks.
        misfits = shared - sharing.same_shape(student, teacher)
        shared -= misfits
        if faults := misfits & student.tensors.keys() if shared else misfits:
            raise InputError(f"--share names {min(faults)}, and the student has no tensor of that name and shape")
    _check_sharing(shared, student, settings)
    return Start(sharing.start_from_teacher(student, teacher, shared if trained else None), sorted(shared), None)


class Carver:
    def __init__(self, teacher: Graph, settings: Settings, plan: Plan | None) -> None:
        self.teacher, self.settings, self.plan = teacher, settings, plan
        self.wanted = _wanted(teacher, settings)
        _check_sharing(self.wanted, teacher, settings)
        # What the user names is never cut. The default classifier gives way where its inputs are thinned.
        protected = self.wanted if settings.share else self.wanted & sharing.stem(teacher)
        self.anatomy = dissect(fold(teacher, leave=self.wanted), protected)
        self.choices = Choices(self.anatomy, settings.rescale, protected)
        self.stopwatch: targets.Stopwatch | None = None
        self.multiple = plan.multiple if plan else targets.MACS.multiple

    def check_target(self) -> None:
        """Refuses an impossible target, before any images are needed."""
        settings = self.settings
        if self.plan:
            self._check_plan(self.plan.cuts)
        elif settings.shrink:
            targets.check_shrink(self.choices, settings.shrink)
        elif settings.speedup:
            self.tariff, self.stopwatch = measure_tariff(), targets.Stopwatch(self.teacher)
            self.multiple = self.tariff.multiple
            targets.check_speedup(self.choices, settings.speedup, self.tariff, self.stopwatch)

    def _check_plan(self, cuts: Cuts) -> None:
        anatomy = self.anatomy
        widths = {group.layer: len(group.units) for group in anatomy.units.groups}
        ranks = {layer.name: full_rank(anatomy.shapes[layer["weight"]]) for layer in anatomy.factorable}
        if not (
            all(0 < width < widths.get(name, 0) for name, width in cuts.widths.items())
            and all(0 < rank < ranks.get(name, 0) for name, rank in cuts.ranks.items())
            and set(cuts.dropped) <= {block.join for block in anatomy.blocks}
            and self.choices.at(cuts.size)
        ):
            raise InputError("the cuts in --plan do not fit this teacher with these shared tensors")

    def carve(self, images: Tensor, hardware: Hardware, batch: int) -> Start:
        """`images` are bytes."""
        choices, settings = self.choices, self.settings
        options = price(self.anatomy, images[: 4 * batch], batch, self.multiple)
        choices.use_images(images[: 2 * batch], hardware, batch)
        if self.plan:
            cuts = self.plan.cuts
        elif self.stopwatch and settings.speedup:
            cuts = targets.cuts_for_speedup(choices, options, settings.speedup, self.tariff, self.stopwatch)
        else:
            cuts = targets.cuts_for_shrink(choices, options, settings.shrink or 1.0)
        carved, anatomy = choices.carved(options, cuts), choices.at(cuts.size)
        assert anatomy is not None
        shared = self.wanted if settings.share else sharing.whole_layers(self.wanted, carved.graph, self.teacher)
        graph = refit(anatomy.graph, carved, images, shared) if settings.refit else carved.graph
        return Start(graph, sorted(sharing.still_equal(shared, graph, self.teacher)), Plan(cuts, self.multiple))
