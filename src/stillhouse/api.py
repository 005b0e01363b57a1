"""The Python interface. Its names are those of the command line."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stillhouse.assessment import accuracy
from stillhouse.assessment.datasets import open_dataset
from stillhouse.assessment.estimate import Estimate
from stillhouse.assessment.layers import Cuttable, cuttable
from stillhouse.errors import InputError
from stillhouse.graph.cost import count_macs, count_parameters
from stillhouse.graph.network import Network
from stillhouse.images.files import PictureSet, find_pictures
from stillhouse.models.classifier import Description
from stillhouse.models.loading import ModelSpec, divide_options, load_scorer, load_teacher
from stillhouse.models.storage import load_classifier
from stillhouse.run.exports import Exported, export_run
from stillhouse.run.folder import ONNX_FILE, REPORT_FILE
from stillhouse.run.job import run_job
from stillhouse.settings.options import Settings, TeacherOptions, validated
from stillhouse.settings.presets import resolve_settings
from stillhouse.stand_ins.statistics import remembered_inputs

AnyPath = str | PathLike[str]


@dataclass(frozen=True)
class Run:
    """A finished run. `record` is its `run.json`."""

    path: Path
    record: dict[str, Any]
    min_agreement: float | None = None

    @property
    def onnx(self) -> Path:
        return self.path / ONNX_FILE

    @property
    def report(self) -> Path:
        return self.path / REPORT_FILE

    @property
    def estimate(self) -> Estimate:
        return Estimate(**self.record["estimate"])

    @property
    def meets_min_agreement(self) -> bool:
        return self.estimate.low >= (self.min_agreement or 0)


def distill(teacher: ModelSpec, *, out: AnyPath, config: AnyPath | None = None, **options: Any) -> Run:
    """Make a student of `teacher` in the folder `out`. The options are those of `stillhouse distill`.

    `teacher` and `student` may be modules, and come back unchanged. Raises `InputError` where the input is at fault.
    """
    started, student = time.monotonic(), options.get("student")
    if student is not None:
        options["student"] = type(student).__name__ if isinstance(student, nn.Module) else str(student)
    settings = resolve_settings(options, Path(config) if config else None)
    return distill_with(teacher, student, Path(out), settings, started)


def distill_with(teacher: ModelSpec, student: ModelSpec | None, out: Path, settings: Settings, started: float) -> Run:
    """`started` is the `time.monotonic()` from which the budget counts."""
    record = run_job(teacher, settings.student if student is None else student, out, settings, started)
    return Run(out, record, settings.min_agreement)


def load(run: AnyPath) -> nn.Module:
    """The student of a run, in evaluation mode: images in [0, 1] in, logits out. Opening it runs no code."""
    return Network(load_classifier(Path(run)).graph)


def evaluate(
    model: ModelSpec,
    data: AnyPath,
    *,
    teacher: ModelSpec | None = None,
    teacher_weights: AnyPath | None = None,
    **options: Any,
) -> accuracy.Scores:
    """Score `model` on labelled images, or against `teacher` on any. The options go to whichever needs them."""
    given = validated(TeacherOptions, options)
    if teacher is not None:
        given, for_teacher = divide_options(model, teacher, given, Path(teacher_weights) if teacher_weights else None)
    scorer, description = load_scorer(model, given)
    dataset = open_dataset(Path(data), description, labels_needed=teacher is None)
    taught = None
    if teacher is not None:
        teacher_scorer, teacher_description = load_scorer(teacher, for_teacher)
        if teacher_description.logits != description.logits:
            raise InputError(f"the model has {description.logits} outputs and the teacher {teacher_description.logits}")
        taught = accuracy.run_model(teacher_scorer, teacher_description, dataset.pictures)
    return accuracy.score(
        accuracy.run_model(scorer, description, dataset.pictures), dataset.labels, taught, description
    )


@dataclass(frozen=True)
class Guess:
    label: str
    index: int
    probability: float


@dataclass(frozen=True)
class Prediction:
    """The likeliest class, and in `top` the likeliest few."""

    image: str
    label: str
    index: int
    probability: float
    top: list[Guess]


def predict(model: ModelSpec, images: AnyPath | Sequence[AnyPath], *, top: int = 5, **options: Any) -> list[Prediction]:
    """Classify image files, or folders of them, with the model's own resizing and cropping."""
    paths = [Path(images)] if isinstance(images, str | PathLike) else [Path(each) for each in images]
    files = [file for path in paths for file in (find_pictures(path) if path.is_dir() else [path])]
    if not files or top < 1:
        raise InputError("there are no images to classify" if not files else "--top is at least 1")
    scorer, description = load_scorer(model, validated(TeacherOptions, options))
    probabilities = description.probabilities(accuracy.run_model(scorer, description, PictureSet(files)))
    best, names = torch.topk(probabilities, min(top, description.class_count)), description.class_names
    predictions = []
    for file, values, indices in zip(files, best.values.tolist(), best.indices.tolist(), strict=True):
        guesses = [Guess(names[index], index, round(value, 6)) for value, index in zip(values, indices, strict=True)]
        predictions.append(Prediction(str(file), guesses[0].label, guesses[0].index, guesses[0].probability, guesses))
    return predictions


@dataclass(frozen=True)
class Inspection:
    description: Description
    macs: int
    parameters: int
    batch_norms: int
    cuttable: Cuttable


def inspect(teacher: ModelSpec, **options: Any) -> Inspection:
    """What was understood of a teacher: its input, classes and cost, and what can be cut."""
    classifier = load_teacher(teacher, validated(TeacherOptions, options))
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
    int8: bool = False,
    opset: int | None = None,
    batch: int | None = None,
    like_teacher: bool = False,
    out: AnyPath | None = None,
) -> Exported:
    """Write another ONNX file of a run's student, and measure it against `student.onnx`."""
    return export_run(Path(run), int8, opset, batch, like_teacher, Path(out) if out else None)
