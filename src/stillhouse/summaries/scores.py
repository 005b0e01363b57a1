"""What `evaluate` and `predict` print."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stillhouse.summaries.layout import table

if TYPE_CHECKING:
    from stillhouse.assessment.accuracy import Scores
    from stillhouse.assessment.predictions import Prediction


def of_scores(scores: Scores) -> list[str]:
    titles = {
        "top1": "top-1",
        "top5": "top-5",
        "teacher_top1": "teacher's top-1",
        "agreement": "agreement with the teacher",
    }
    rows = [[f"{scores.images:,} images", "%", "95% interval"]]
    for key, title in titles.items():
        if interval := scores.intervals.get(key):
            rows.append([title, f"{getattr(scores, key):.2f}", f"{interval.low:.1f} to {interval.high:.1f}"])
    if scores.worst_classes:
        rows += [["", "", ""], ["worst classes", "", ""]]
    for each in scores.worst_classes:
        rows.append(
            [f"{each.name} ({each.images})", f"{each.top1:.2f}", f"{each.interval.low:.1f} to {each.interval.high:.1f}"]
        )
    return [f"Labels: {scores.labels}", "", *table(rows)] if scores.labels else table(rows)


def of_predictions(predictions: list[Prediction]) -> list[str]:
    return [f"{each.image}: " + "; ".join(f"{g.label} {g.probability:.1%}" for g in each.top) for each in predictions]
