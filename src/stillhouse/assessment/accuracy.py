"""Scores a model on images that the user holds."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from stillhouse.assessment.datasets import Dataset
from stillhouse.assessment.inference import Model, likeliest, logits_in_batches
from stillhouse.assessment.intervals import Interval, paired, percent, wilson
from stillhouse.images.files import PictureSet
from stillhouse.models.classifier import Description, top_class
from stillhouse.models.logits import agreeing, expected_losses
from stillhouse.progress import Progress

_WORST_SHOWN = 5

# Under the name of each figure, its value from 0 to 1 for each image of a batch.
Measures = dict[str, np.ndarray]


@dataclass(frozen=True)
class ClassScore:
    name: str
    images: int
    top1: float
    interval: Interval
    teacher_top1: float | None = None


@dataclass(frozen=True)
class ClassLoss:
    """A class beside the teacher. `interval` is that of `loss` or, without labels, of `expected_loss`."""

    name: str
    images: int
    expected_loss: float
    agreement: float
    loss: float | None
    top1: float | None
    teacher_top1: float | None
    interval: Interval


@dataclass(frozen=True)
class Scores:
    """Percentages, and losses in points. A figure is None where the data cannot give it.

    `labels` says how they were matched. `class_losses` has every class that has images, with the largest loss first.
    `failures` names each limit that was given and missed.
    """

    images: int
    top1: float | None
    top5: float | None
    agreement: float | None
    teacher_top1: float | None
    intervals: dict[str, Interval]
    worst_classes: list[ClassScore]
    labels: str | None = None
    expected_loss: float | None = None
    loss: float | None = None
    class_losses: list[ClassLoss] = field(default_factory=list)
    passed: bool = True
    failures: list[str] = field(default_factory=list)


def run_model(model: Callable[[Tensor], Tensor], description: Description, pictures: PictureSet) -> Tensor:
    """The logits of every image, for a set small enough that they fit in memory."""
    batches = logits_in_batches([Model(model, description)], pictures, Progress(quiet=True), "")
    return torch.cat([logits for _, (logits,) in batches])


def score(model: Model, teacher: Model | None, dataset: Dataset, progress: Progress) -> Scores:
    """Keeps only sums, so that memory does not grow with images × classes."""
    description, count, labels = model.description, len(dataset.pictures), dataset.labels
    sums: dict[str, float] = defaultdict(float)
    class_sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(description.class_count))
    models = [model, teacher] if teacher else [model]
    for images, (logits, *others) in logits_in_batches(models, dataset.pictures, progress, "evaluating"):
        taught, truth = others[0] if others else None, labels.classes[images] if labels else None
        measures = {"images": np.ones(len(images))}
        if truth is not None:
            measures |= _against_labels(logits, taught, truth, description)
        if taught is not None:
            measures |= _against_teacher(logits, taught, description)
        for name, values in measures.items():
            sums[name] += float(values.sum(dtype=float))
        for name, values in _by_class(measures, logits, taught, truth, description).items():
            class_sums[name] += values
    figures, intervals = _figures(sums)
    classes = [
        (name, int(class_sums["images"][index]), *_figures({key: each[index] for key, each in class_sums.items()}))
        for index, name in enumerate(description.class_names)
        if class_sums["images"][index]
    ]
    worst = [ClassScore(n, size, f["top1"], i["top1"], f.get("teacher_top1")) for n, size, f, i in classes if labels]
    losses = [_class_loss(*each) for each in classes if teacher]
    return Scores(
        count,
        figures.get("top1"),
        figures.get("top5"),
        figures.get("agreement"),
        figures.get("teacher_top1"),
        intervals,
        sorted(worst, key=lambda each: (each.top1, -each.images))[:_WORST_SHOWN],
        labels.explanation if labels else None,
        figures.get("expected_loss"),
        figures.get("loss"),
        sorted(losses, key=lambda each: (-(each.loss or 0), -each.expected_loss, -each.images)),
    )


def _are_right(guesses: Tensor, truth: np.ndarray) -> np.ndarray:
    """For each image and guess. The truth is a class an image, or a row of 0s and 1s."""
    if truth.ndim == 1:
        return guesses.numpy() == truth[:, None]
    return np.take_along_axis(truth, guesses.numpy(), 1).astype(bool)


def _against_labels(logits: Tensor, taught: Tensor | None, truth: np.ndarray, description: Description) -> Measures:
    guesses = _are_right(likeliest(logits, 5), truth)
    measures = {"top1": guesses[:, 0]}
    if description.class_count > 5:
        measures["top5"] = np.asarray(guesses.any(1))
    if taught is not None:
        right = _are_right(likeliest(taught, 1), truth)[:, 0]
        measures |= {"teacher_top1": right, "lost": right & ~guesses[:, 0]}
    return measures


def _against_teacher(logits: Tensor, taught: Tensor, description: Description) -> Measures:
    return {
        "agreement": agreeing(logits, taught, description).numpy(),
        "expected_loss": expected_losses(logits, taught, description).numpy(),
    }


def _by_class(
    measures: Measures, logits: Tensor, taught: Tensor | None, truth: np.ndarray | None, description: Description
) -> dict[str, np.ndarray]:
    """The sums for each class. Without labels, an image is in the teacher's class, or has either model's labels."""
    if truth is None:
        assert taught is not None
        if description.multi_label:
            # Each label is a question of its own, so that one does not take the blame for another on the same image.
            given = ((logits > 0) | (taught > 0)).numpy()
            alone = _against_teacher(logits.reshape(-1, 1), taught.reshape(-1, 1), replace(description, logits=1))
            return {"images": given.sum(0)} | {n: (v.reshape(given.shape) * given).sum(0) for n, v in alone.items()}
        truth = top_class(taught).numpy()
    if truth.ndim == 1:
        return {name: np.bincount(truth, values, description.class_count) for name, values in measures.items()}
    return {name: values.astype(float) @ truth for name, values in measures.items()}


def _figures(sums: Mapping[str, float]) -> tuple[dict[str, float], dict[str, Interval]]:
    count, shares = int(sums["images"]), {name: sums[name] for name in sums if name not in ("images", "lost")}
    figures = {name: percent(total, count) for name, total in shares.items()}
    intervals = {name: wilson(total, count) for name, total in shares.items()}
    if "lost" in sums:
        net = sums["teacher_top1"] - sums["top1"]
        figures["loss"], intervals["loss"] = percent(net, count), paired(sums["lost"], sums["lost"] - net, count)
    return figures, intervals


def _class_loss(name: str, images: int, figures: dict[str, float], intervals: dict[str, Interval]) -> ClassLoss:
    return ClassLoss(
        name,
        images,
        figures["expected_loss"],
        figures["agreement"],
        figures.get("loss"),
        figures.get("top1"),
        figures.get("teacher_top1"),
        intervals.get("loss", intervals["expected_loss"]),
    )
