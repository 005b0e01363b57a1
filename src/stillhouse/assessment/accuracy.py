"""Scores a model on images that the user holds."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from stillhouse.assessment.datasets import Dataset
from stillhouse.assessment.inference import Model, likeliest, logits_in_batches
from stillhouse.images.files import PictureSet
from stillhouse.models.classifier import Description, class_logits
from stillhouse.progress import Progress

_Z = NormalDist().inv_cdf(0.975)
_WORST_SHOWN = 5


@dataclass(frozen=True)
class Interval:
    """The 95% Wilson interval of a percentage."""

    low: float
    high: float


@dataclass(frozen=True)
class ClassScore:
    name: str
    images: int
    top1: float
    interval: Interval


@dataclass(frozen=True)
class Scores:
    """Percentages. A figure is None where the data cannot give it. `labels` says how they were matched."""

    images: int
    top1: float | None
    top5: float | None
    agreement: float | None
    teacher_top1: float | None
    intervals: dict[str, Interval]
    worst_classes: list[ClassScore]
    labels: str | None = None


def run_model(model: Callable[[Tensor], Tensor], description: Description, pictures: PictureSet) -> Tensor:
    """The logits of every image, for a set small enough that they fit in memory."""
    batches = logits_in_batches([Model(model, description)], pictures, Progress(quiet=True), "")
    return torch.cat([logits for _, (logits,) in batches])


def agreeing(logits: Tensor, others: Tensor, multi_label: bool) -> Tensor:
    """For each image, whether the answers are the same: with several labels an image, all of them."""
    if multi_label:
        return ((logits > 0) == (others > 0)).all(1)
    return class_logits(logits).argmax(1) == class_logits(others).argmax(1)


def _percent(hits: int, count: int) -> float:
    return round(100 * hits / count, 2)


def _interval(hits: int, count: int) -> Interval:
    centre = (hits + _Z**2 / 2) / (count + _Z**2)
    reach = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4) / (count + _Z**2)
    return Interval(round(100 * max(0.0, centre - reach), 2), round(100 * (centre + reach), 2))


def _are_right(guesses: Tensor, truth: np.ndarray) -> np.ndarray:
    """For each image and guess. The truth is a class an image, or a row of 0s and 1s."""
    return guesses.numpy() == truth[:, None] if truth.ndim == 1 else np.take_along_axis(truth, guesses.numpy(), 1)


def _by_class(truth: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(truth, minlength=classes) if truth.ndim == 1 else truth.sum(0)


def score(model: Model, teacher: Model | None, dataset: Dataset, progress: Progress) -> Scores:
    """Keeps only counts, so that memory does not grow with images × classes."""
    description, count, labels = model.description, len(dataset.pictures), dataset.labels
    hits: Counter[str] = Counter()
    right = np.zeros(count, bool)
    models = [model, teacher] if teacher else [model]
    for images, (logits, *taught) in logits_in_batches(models, dataset.pictures, progress, "evaluating"):
        if taught:
            hits["agreement"] += int(agreeing(logits, taught[0], description.multi_label).sum())
        if labels is None:
            continue
        truth = labels.classes[images]
        guesses = _are_right(likeliest(logits, 5), truth)
        right[images] = guesses[:, 0]
        hits["top1"] += int(guesses[:, 0].sum())
        if description.class_count > 5:
            hits["top5"] += int(guesses.any(1).sum())
        if taught:
            hits["teacher_top1"] += int(_are_right(likeliest(taught[0], 1), truth).sum())
    figures = {name: _percent(value, count) for name, value in hits.items()}
    return Scores(
        count,
        figures.get("top1"),
        figures.get("top5"),
        figures.get("agreement"),
        figures.get("teacher_top1"),
        {name: _interval(value, count) for name, value in hits.items()},
        _worst_classes(labels.classes, right, description) if labels else [],
        labels.explanation if labels else None,
    )


def _worst_classes(truth: np.ndarray, right: np.ndarray, description: Description) -> list[ClassScore]:
    images, hits = (_by_class(each, description.class_count).tolist() for each in (truth, truth[right]))
    present = [index for index, count in enumerate(images) if count]
    worst = sorted(present, key=lambda index: (hits[index] / images[index], -images[index]))[:_WORST_SHOWN]
    names = description.class_names
    return [ClassScore(names[i], images[i], _percent(hits[i], images[i]), _interval(hits[i], images[i])) for i in worst]
