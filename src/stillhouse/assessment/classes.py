"""Agreement class by class, and which classes a student has lost."""

from typing import Any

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


def lost(rows: list[dict[str, Any]]) -> list[str]:
    return [r["name"] for r in rows if r["images"] >= _FEWEST_TO_JUDGE and r["agreeing"] < _LOST_UNDER * r["images"]]
