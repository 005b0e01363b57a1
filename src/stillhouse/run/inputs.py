"""Opens and checks what a run is given, before any work is done."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from stillhouse.carving.carved import CarvedStudents
from stillhouse.carving.students import Student, named_student
from stillhouse.carving.timer import Timer
from stillhouse.errors import InputError
from stillhouse.graph.hardware import Hardware
from stillhouse.graph.structure import Graph
from stillhouse.images.files import Images
from stillhouse.limits import check_model_size
from stillhouse.models.classifier import Classifier
from stillhouse.models.loading import ModelSpec, load_teacher
from stillhouse.run.storage.folder import ONNX_FILE, read_record
from stillhouse.runtime.target import Target
from stillhouse.selection.check_images import read_check_images
from stillhouse.selection.held_out import HeldOut
from stillhouse.settings.goal import Goal
from stillhouse.settings.options import CarvingOptions, Settings, flag
from stillhouse.stand_ins.normalisation import check_normalisation
from stillhouse.stand_ins.own_images import OwnImages
from stillhouse.stand_ins.teacher import Teacher

_INT8_OPERATORS = {"DequantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul", "MatMulInteger"}


@dataclass(frozen=True)
class Inputs:
    """`source` is where students come from: the teacher's own weights, or the one that the user named."""

    teacher: Teacher
    source: CarvedStudents | Student
    goal: Goal
    timer: Timer
    own: OwnImages
    check: HeldOut | None
    settings: Settings


class Opened:
    """The teacher and the user's images. `images` and `check` are those in memory."""

    def __init__(
        self, spec: ModelSpec, settings: Settings, images: Images | None = None, check: Images | None = None
    ) -> None:
        self.spec, self.target = spec, Target(settings.target_batch, settings.target_threads, settings.runtime)
        self.classifier: Classifier = load_teacher(spec, settings)
        check_model_size(sum(tensor.nbytes for tensor in self.classifier.graph.tensors.values()))
        description, check = self.classifier.description, settings.check_images if check is None else check
        self.own = OwnImages([*settings.images, *([] if images is None else [images])], description)
        self.check = (
            None if check is None else read_check_images(check, description, self.own, settings.target_agreement)
        )

    def goal(self, settings: Settings, plan: dict[str, Any] | None = None, ladder: Sequence[float] = ()) -> Goal:
        if plan or ladder:
            return Goal(plan=plan, ladder=tuple(ladder))
        is_promise = bool(settings.target_agreement and self.check)
        return Goal(
            settings.speedup, settings.shrink, None, settings.target_loss, settings.target_agreement, is_promise
        )

    def inputs(
        self, goal: Goal, settings: Settings, hardware: Hardware, named: Graph | None = None, trained: bool = False
    ) -> Inputs:
        """A `named` student is `trained` if it came with weights of its own."""
        classifier, must_share = self.classifier, settings.method == "balanced"
        check_normalisation(classifier)
        teacher, timer = Teacher(classifier, hardware), Timer(classifier.graph, self.target, _int8_file(self.spec))
        source: CarvedStudents | Student
        if named is None:
            source = CarvedStudents(classifier, goal, timer, settings.part(CarvingOptions), must_share)
        else:
            source = named_student(named, classifier.graph, settings.share, must_share, trained)
        return Inputs(teacher, source, goal, timer, self.own, self.check, settings)


def _int8_file(spec: ModelSpec) -> onnx.ModelProto | None:
    """The file that the user has, where the teacher is an int8 file or a run that ships one."""
    if not isinstance(spec, str | Path):
        return None
    path = Path(spec, ONNX_FILE) if Path(spec).is_dir() else Path(spec)
    if path.suffix.lower() != ".onnx" or not path.is_file() or (path.is_symlink() and Path(spec).is_dir()):
        return None
    operators = {node.op_type for node in onnx.load(path, load_external_data=False).graph.node}
    return onnx.load(path) if operators & {*_INT8_OPERATORS, "ConvInteger"} else None


def earlier_plan(settings: Settings) -> tuple[dict[str, Any] | None, tuple[int, int], bool]:
    """Of the run in `--plan`: its cuts, its batch sizes, and whether int8 was asked for beside the cuts."""
    assert settings.plan is not None
    record = read_record(settings.plan)
    try:
        plan = record["plan"] and {
            "cuts": dict(record["plan"]["cuts"]),
            "multiple": max(int(record["plan"]["multiple"]), 1),
        }
        batches = int(record["schedule"]["batch"]), int(record["schedule"]["synthesis_batch"])
        other = [
            name for name in ("shrink", "speedup") if getattr(settings, name) not in (None, record["settings"][name])
        ]
        int8 = bool(record["settings"].get("int8")) and any(cut.startswith("int8") for cut in record.get("cuts", ()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"the plan in {settings.plan} is damaged") from error
    if plan is None and settings.student is None:
        raise InputError(f"{settings.plan} was not carved, so it has no cuts: give its --student as well")
    if plan and settings.int8 is False:
        plan["cuts"].pop("int8", None)
    if other and record["settings"]["plan"] is None:
        raise InputError(f"--plan {settings.plan} was made for another target: leave out {flag(other[0])}")
    return plan, batches, int8
