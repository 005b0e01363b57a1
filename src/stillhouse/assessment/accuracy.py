"""Scores a model on images that the user holds."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from scipy.stats import binomtest
from torch import Tensor

from stillhouse.images.files import PictureSet
from stillhouse.models.classifier import Description, class_logits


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
    """Percentages. A figure is None where the data cannot give it."""

    images: int
    top1: float | None
    top5: float | None
    agreement: float | None
    teacher_top1: float | None
    intervals: dict[str, Interval]
    worst_classes: list[ClassScore]


def run_model(model: Callable[[Tensor], Tensor], description: Description, pictures: PictureSet) -> Tensor:
    """The logits of every image. An unreadable one is an error: leaving it out would change the score."""
    batch = max(1, min(256, 2**21 // prod(description.input_shape)))
    logits = []
    with torch.no_grad():
        for indices in torch.arange(len(pictures)).split(batch):
            images = [description.framing.apply(pictures.read(i), description.input_shape) for i in indices.tolist()]
            logits.append(model((torch.stack(images) / 255).contiguous(memory_format=torch.channels_last)))
    return torch.cat(logits)


def agreeing(logits: Tensor, others: Tensor, multi_label: bool) -> Tensor:
    """For each image, whether the answers are the same: with several labels an image, all of them."""
    if multi_label:
        return ((logits > 0) == (others > 0)).all(1)
    return class_logits(logits).argmax(1) == class_logits(others).argmax(1)


def _percent(hits: Tensor) -> tuple[float, Interval]:
    low, high = binomtest(int(hits.sum()), len(hits)).proportion_ci(method="wilson")
    return round(100 * int(hits.sum()) / len(hits), 2), Interval(round(100 * low, 2), round(100 * high, 2))


def score(logits: Tensor, labels: np.ndarray | None, teacher: Tensor | None, description: Description) -> Scores:
    hits: dict[str, Tensor] = {}
    by_class: list[ClassScore] = []
    if teacher is not None:
        hits["agreement"] = agreeing(logits, teacher, description.multi_label)
    if labels is not None:
        truth = torch.from_numpy(labels)
        if truth.ndim == 1:
            truth = truth[:, None] == torch.arange(description.class_count)

        def within(top: int, scores: Tensor) -> Tensor:
            return truth.gather(1, class_logits(scores).topk(top).indices).any(1)

        hits["top1"] = within(1, logits)
        if description.class_count > 5:
            hits["top5"] = within(5, logits)
        if teacher is not None:
            hits["teacher_top1"] = within(1, teacher)
        for name, members in zip(description.class_names, truth.T, strict=True):
            if members.any():
                by_class.append(ClassScore(name, int(members.sum()), *_percent(hits["top1"][members])))
    figures = {name: _percent(values) for name, values in hits.items()}
    top1, top5, agreement, teacher_top1 = (
        figures[name][0] if name in figures else None for name in ("top1", "top5", "agreement", "teacher_top1")
    )
    worst = sorted(by_class, key=lambda each: (each.top1, -each.images))[:5]
    return Scores(len(logits), top1, top5, agreement, teacher_top1, {n: f[1] for n, f in figures.items()}, worst)
