"""What `evaluate` and `predict` print."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stillhouse.summaries.layout import table

if TYPE_CHECKING:
    from stillhouse.assessment.accuracy import ClassLoss, Scores
    from stillhouse.assessment.intervals import Interval
    from stillhouse.assessment.predictions import Prediction

_TITLES = {
    "loss": "loss (points of top-1)",
    "expected_loss": "expected loss (points)",
    "top1": "top-1",
    "top5": "top-5",
    "teacher_top1": "teacher's top-1",
    "agreement": "agreement with the teacher",
}
_ALL_CLASSES_UP_TO, _OTHERWISE_SHOWN = 30, 10


def of_scores(scores: Scores) -> list[str]:
    rows = [[f"{scores.images:,} images", "%", "95% interval"]]
    for key, title in _TITLES.items():
        if interval := scores.intervals.get(key):
            rows.append([title, f"{getattr(scores, key):.2f}", _span(interval)])
    matched = [f"Labels: {scores.labels}"] if scores.labels else []
    if scores.agreement is not None:
        return [_headline(scores), *matched, "", *table(rows), *_beside_teacher(scores.class_losses)]
    rows += [["", "", ""], ["worst classes", "", ""]]
    rows += [
        [f"{each.name} ({each.images})", f"{each.top1:.2f}", _span(each.interval)] for each in scores.worst_classes
    ]
    return [*matched, "", *table(rows)]


def _span(interval: Interval) -> str:
    return f"{interval.low:.1f} to {interval.high:.1f}"


def _headline(scores: Scores) -> str:
    title, key = ("Expected loss", "expected_loss") if scores.loss is None else ("Loss", "loss")
    span = _span(scores.intervals[key])
    return f"{title}: {getattr(scores, key):.2f} points against the teacher (95% interval {span})"


def _beside_teacher(classes: list[ClassLoss]) -> list[str]:
    if not classes:
        return []
    shown = classes if len(classes) <= _ALL_CLASSES_UP_TO else classes[:_OTHERWISE_SHOWN]
    columns = {"agreement": "agreement", "expected_loss": "expected loss"}
    if classes[0].loss is not None:
        columns = {"top1": "top-1", "teacher_top1": "teacher's", "loss": "loss"}
    rows = [["classes that suffer most", *columns.values(), "95% interval"]]
    for each in shown:
        figures = (f"{getattr(each, key):.2f}" for key in columns)
        rows.append([f"{each.name} ({each.images})", *figures, _span(each.interval)])
    more = len(classes) - len(shown)
    return ["", *table(rows), *([f"--json has the other {more:,}."] if more else [])]


def of_predictions(predictions: list[Prediction]) -> list[str]:
    return [f"{each.image}: " + "; ".join(f"{g.label} {g.probability:.1%}" for g in each.top) for each in predictions]
