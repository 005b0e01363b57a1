"""The Python interface. Its names are those of the command line.

Each function imports its own heavy parts, so that scoring a file does not wait for the code that distils.
"""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from stillhouse.assessment.accuracy import Scores, score
from stillhouse.assessment.datasets import Targets, open_dataset
from stillhouse.assessment.gate import Gate
from stillhouse.assessment.inference import Model
from stillhouse.assessment.predictions import Prediction, classify
from stillhouse.errors import InputError
from stillhouse.graph.cost import count_macs, count_parameters
from stillhouse.graph.network import Network
from stillhouse.images.files import Images, open_pictures, split_sets
from stillhouse.models.classifier import Description
from stillhouse.models.storage import file_inside, load_classifier
from stillhouse.progress import Progress
from stillhouse.run.storage.folder import ONNX_FILE, RECORD_FILE, REPORT_FILE, read_record
from stillhouse.settings.options import PreviewOptions, Settings, TeacherOptions, validated
from stillhouse.settings.presets import resolve_settings

if TYPE_CHECKING:
    from stillhouse.assessment.layers import Cuttable
    from stillhouse.models.loading import ModelSpec
    from stillhouse.run.exports.variants import Exported
    from stillhouse.selection.candidates import Row
    from stillhouse.selection.estimate import Estimate

AnyPath = str | PathLike[str]
AnyModel = AnyPath | nn.Module


@dataclass(frozen=True)
class Run:
    """A finished run. `record` is its `run.json`. It serves wherever its folder does."""

    path: Path
    record: dict[str, Any]
    min_agreement: float | None = None

    def __fspath__(self) -> str:
        return fspath(self.path)

    def __repr__(self) -> str:
        estimate = self.estimate
        lost = f"about {estimate.loss.expected:.1f} points lost, " if estimate.loss else ""
        trust = f"{estimate.verdict}, agreement {estimate.agreement:.0f}%"
        return f"<Run {self.path}: {self.speedup:.2f}x as fast, {lost}{trust}>"

    @property
    def loss(self) -> float | None:
        """The points of top-1 accuracy that the student is expected to lose. A run from before 0.3 has none."""
        return loss.expected if (loss := self.estimate.loss) else None

    @property
    def speedup(self) -> float:
        """How many times faster than the teacher the student was measured to be."""
        return self.record["speedup"]

    @property
    def onnx(self) -> Path:
        return self.path / ONNX_FILE

    @property
    def report(self) -> Path:
        return self.path / REPORT_FILE

    @property
    def estimate(self) -> Estimate:
        from stillhouse.selection.estimate import Estimate

        return Estimate.from_record(self.record["estimate"])

    @property
    def meets_min_agreement(self) -> bool:
        """Whether the low end reaches `min_agreement` and `target_agreement`, where they were given."""
        return self.estimate.low >= (self.min_agreement or 0)


def _spec(model: AnyModel) -> ModelSpec:
    if not isinstance(model, str | PathLike | nn.Module):
        raise InputError(f"a model is a name, a path, a Run or a module, not {type(model).__name__}")
    return model if isinstance(model, str | nn.Module) else Path(model)


def _as_shipped(model: AnyModel) -> ModelSpec:
    """A finished run stands for its ONNX file, whose answers are the ones that count."""
    spec = _spec(model)
    if isinstance(spec, nn.Module) or not Path(spec, RECORD_FILE).is_file():
        return spec
    read_record(Path(spec))  # Refuses a run from a later release.
    return file_inside(Path(spec), ONNX_FILE)


def distill(teacher: AnyModel, *, out: AnyPath, config: AnyPath | None = None, **options: Any) -> Run:
    """Make a student of `teacher` in the folder `out`. The options are those of `stillhouse distill`.

    `teacher` and `student` may be modules, and come back unchanged. `images` may be arrays, tensors or Pillow images.
    Raises `InputError` where the input is at fault.
    """
    options = {name: value.path if isinstance(value, Run) else value for name, value in options.items()}
    started, student = time.perf_counter(), None
    if options.get("student") is not None:
        student = _spec(options["student"])
        options["student"] = type(student).__name__ if isinstance(student, nn.Module) else str(student)
    in_memory, check = _in_memory(options)
    settings = resolve_settings(options, Path(config) if config else None)
    if in_memory is not None and not settings.arbitrary:
        raise InputError("images= would go unused: this method trains on synthesized images only")
    return distill_with(_spec(teacher), student, Path(out), settings, started, in_memory, check)


def _in_memory(options: dict[str, Any]) -> tuple[Images | None, Images | None]:
    """Takes `images` and `check_images` out of the options, unless they are paths."""
    images = None
    if options.get("images") is not None:
        options["images"], images = split_sets(options["images"])
    is_path = isinstance(options.get("check_images"), str | PathLike)
    return images, None if is_path else options.pop("check_images", None)


def distill_with(
    teacher: ModelSpec,
    student: ModelSpec | None,
    out: Path,
    settings: Settings,
    started: float,
    in_memory: Images | None = None,
    check: Images | None = None,
) -> Run:
    """`started` is the `time.perf_counter()` from which the budget counts. `in_memory` adds to the settings' images."""
    from stillhouse.run.job import run_job

    record = run_job(
        teacher, settings.student if student is None else student, out, settings, started, in_memory, check
    )
    return Run(out, record, max(settings.min_agreement or 0, settings.target_agreement or 0) or None)


def preview(teacher: AnyModel, **options: Any) -> list[Row]:
    """What each speed would cost, with no training, slowest first. The options are those of `stillhouse preview`."""
    from stillhouse.run.preview import preview as preview_of

    images, check = _in_memory(options)
    settings = resolve_settings(dict(validated(PreviewOptions, options)))
    return preview_of(_spec(teacher), settings, images, check)


def load(run: AnyPath) -> nn.Module:
    """The student of a run, in evaluation mode: images in [0, 1] in, logits out. Opening it runs no code."""
    return Network(load_classifier(Path(run)).graph)


def evaluate(
    model: AnyModel,
    data: Images,
    *,
    targets: Targets | None = None,
    teacher: AnyModel | None = None,
    teacher_weights: AnyPath | None = None,
    ignore_labels: bool = False,
    max_loss: float | None = None,
    min_agreement: float | None = None,
    quiet: bool = False,
    **options: Any,
) -> Scores:
    """Score `model` on labelled images, or against `teacher` on any. The options go to whichever needs them.

    `targets` gives the class of each image in memory, by index or name. (`labels` names the model's classes.)
    A model that misses `max_loss` or `min_agreement` raises nothing: see `passed` and `failures` in the result.
    """
    from stillhouse.models.loading import divide_options, load_scorer

    if ignore_labels and teacher is None:
        raise InputError("--ignore-labels leaves only agreement to measure: give --teacher")
    gate = validated(Gate, {"max_loss": max_loss, "min_agreement": min_agreement})
    if teacher is None and gate != Gate():
        raise InputError("--max-loss and --min-agreement compare the model with its teacher: give --teacher")
    _check_class_names(options.get("labels"))
    spec, given, reference = _as_shipped(model), validated(TeacherOptions, options), None
    if teacher is not None:
        teacher_spec, weights = _as_shipped(teacher), Path(teacher_weights) if teacher_weights else None
        given, for_teacher = divide_options(spec, teacher_spec, given, weights)
        reference = Model(*load_scorer(teacher_spec, for_teacher))
    scored = Model(*load_scorer(spec, given))
    if reference:
        scored = Model(scored.logits_of, _with_shared_classes(scored.description, reference.description))
    dataset = open_dataset(data, targets, scored.description, teacher is None, ignore_labels)
    with Progress(quiet) as progress:
        if dataset.note:
            progress.note(dataset.note)
        return gate.judged(score(scored, reference, dataset, progress), scored.description.multi_label)


def _check_class_names(labels: Any) -> None:
    if hasattr(labels, "__iter__") and not all(isinstance(name, str) for name in labels):
        raise InputError("labels= names the model's classes: give the class of each image as targets=")


def _with_shared_classes(model: Description, teacher: Description) -> Description:
    """Answers are compared by index, so both models must number their classes alike."""
    if model.logits != teacher.logits:
        raise InputError(f"the model has {model.logits} outputs and the teacher {teacher.logits}")
    if model.classes != teacher.classes and sorted(model.classes or ()) == sorted(teacher.classes or ()):
        raise InputError("the model and the teacher have the same class names in different orders")
    return replace(model, classes=model.classes or teacher.classes)


def predict(model: AnyModel, images: Images, *, top: int = 5, quiet: bool = False, **options: Any) -> list[Prediction]:
    """Classify image files, folders, an `.npz` or images in memory, with the model's own resizing and cropping."""
    from stillhouse.models.loading import load_scorer

    if top < 1:
        raise InputError("--top is at least 1")
    if isinstance(images, str | PathLike) and Path(images).suffix.lower() != ".npz":
        images = [images]
    classifier = Model(*load_scorer(_as_shipped(model), validated(TeacherOptions, options)))
    pictures = open_pictures(images, in_order=True, for_grey_model=classifier.description.input_shape[0] == 1)
    with Progress(quiet or len(pictures) == 1) as progress:
        return classify(classifier, pictures, top, progress)


@dataclass(frozen=True)
class Inspection:
    description: Description
    macs: int
    parameters: int
    batch_norms: int
    cuttable: Cuttable


def inspect(teacher: AnyModel, **options: Any) -> Inspection:
    """What was understood of a teacher: its input, classes and cost, and what can be cut."""
    from stillhouse.assessment.layers import cuttable
    from stillhouse.models.loading import load_teacher
    from stillhouse.stand_ins.statistics import remembered_inputs

    classifier = load_teacher(_spec(teacher), validated(TeacherOptions, options))
    graph = classifier.graph
    return Inspection(
        classifier.description,
        count_macs(graph),
        count_parameters(graph),
        len(remembered_inputs(graph)),
        cuttable(graph),
    )


def export(
    run: AnyPath,
    *,
    int8: bool | None = None,
    symmetric: bool = False,
    own_size: bool = False,
    opset: int | None = None,
    batch: int | None = None,
    like_teacher: bool = False,
    out: AnyPath | None = None,
) -> Exported:
    """Write another ONNX file of a run's student, and measure it against `student.onnx`."""
    from stillhouse.run.exports.variants import export_run

    path = Path(out) if out else None
    return export_run(Path(run), int8, opset, batch, like_teacher, path, symmetric=symmetric, own_size=own_size)
