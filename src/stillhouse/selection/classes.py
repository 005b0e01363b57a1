"""Agreement class by class, and which classes a student has lost."""

from typing import Any

import torch
from torch import Tensor

from stillhouse.models.classifier import Description, top_class

_FEWEST_TO_JUDGE, _LOST_UNDER = 3, 0.25


def by_class(student: Tensor, teacher: Tensor, description: Description) -> list[dict[str, Any]]:
    """For each class that the teacher gives: on how many images, on how many the student does too, and what instead."""
    names, rows = description.class_names, []
    ours, theirs = top_class(student), top_class(teacher)
    for index in ((teacher > 0).any(0).nonzero()[:, 0] if description.multi_label else theirs.unique()).tolist():
        seen = teacher[:, index] > 0 if description.multi_label else theirs == index
        kept = (student[:, index] > 0 if description.multi_label else ours == index)[seen]
        becomes = None if kept.all() or description.multi_label else names[int(ours[seen][~kept].mode().values)]
        rows.append({"name": names[index], "images": len(kept), "agreeing": int(kept.sum()), "becomes": becomes})
    return rows


def untested(teacher: Tensor, description: Description) -> list[str]:
    """The classes, or labels, that the teacher gives to none of the images."""
    seen = (teacher > 0).any(0).nonzero()[:, 0] if description.multi_label else top_class(teacher).unique()
    return [
        description.class_names[index] for index in sorted(set(range(description.class_count)) - set(seen.tolist()))
    ]


def even_weights(teacher: Tensor, description: Description) -> Tensor:
    """For each image, so that every class counts alike. They add up to 1. Of several labels, the rarest counts."""
    if description.multi_label:
        labels = torch.cat([teacher > 0, (teacher <= 0).all(1, keepdim=True)], 1)
        weights = (labels / labels.sum(0).clamp_min(_FEWEST_TO_JUDGE)).amax(1)
    else:
        weights = 1 / top_class(teacher).bincount()[top_class(teacher)].clamp_min(_FEWEST_TO_JUDGE)
    return weights / weights.sum()


def lost(rows: list[dict[str, Any]]) -> list[str]:
    return [r["name"] for r in rows if r["images"] >= _FEWEST_TO_JUDGE and r["agreeing"] < _LOST_UNDER * r["images"]]
