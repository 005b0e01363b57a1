"""Results as lines of text for the terminal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stillhouse.api import Inspection, Run
    from stillhouse.assessment.accuracy import Scores
    from stillhouse.assessment.predictions import Prediction
    from stillhouse.run.exports import Exported
    from stillhouse.run.propose import Tried

_MOST_NAMES = 10


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return "; ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")


def of_run(run: Run, scores: Scores | None = None) -> list[str]:
    """The verdict comes last, where it is seen."""
    teacher, student, estimate = run.record["teacher"], run.record["student"], run.estimate
    rows = [["", "teacher", "student", "gain"]]
    if scores:
        rows.append(
            [f"accuracy (%, {scores.images:,} real images)", f"{scores.teacher_top1:.1f}", f"{scores.top1:.1f}", ""]
        )
    for title, key, unit in (
        ("MACs (millions)", "macs", 1e6),
        ("latency (ms)", "milliseconds", 1),
        ("size (MB)", "bytes", 1e6),
    ):
        rows.append(
            [title, f"{teacher[key] / unit:,.2f}", f"{student[key] / unit:,.2f}", f"{teacher[key] / student[key]:.2f}x"]
        )
    lines = [
        *_table(rows),
        "",
        *([f"Cuts: {'; '.join(cuts)}."] if (cuts := run.record.get("cuts")) else []),
        *run.record["notes"],
        f"Student: {run.onnx}",
        f"Report:  {run.report}",
        "",
        estimate.sentence,
        *estimate.doubts,
    ]
    if estimate.lost_classes:
        lines.append(f"It has probably LOST these classes: {_some(estimate.lost_classes)}.")
    if scores:
        lines.append(f"That estimate used no real image. On the real ones, it agrees on {scores.agreement:.1f}%.")
    elif step := run.record.get("next"):
        lines.append(f"Next: {step['advice']}: {step['command']}")
    return lines


def of_preview(rows: list[Tried]) -> list[str]:
    figures = [[f"{row.speedup:.1f}x", f"{row.agreement:.0f}%", f"{row.low:.0f} to {row.high:.0f}"] for row in rows]
    lines = _table([["speed", "agreement", "range"], *figures])
    cuts = ["cuts", *("; ".join(row.cuts) for row in rows)]
    return [*map("  ".join, zip(lines, cuts, strict=True)), "", "A full run has better stand-ins, and does better."]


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
    return [f"Labels: {scores.labels}", "", *_table(rows)] if scores.labels else _table(rows)


def of_predictions(predictions: list[Prediction]) -> list[str]:
    return [f"{each.image}: " + "; ".join(f"{g.label} {g.probability:.1%}" for g in each.top) for each in predictions]


def of_inspection(found: Inspection) -> list[str]:
    description, cuts = found.description, found.cuttable
    convention, framing = description.native.convention, description.framing
    kind = "several labels an image" if description.multi_label else "one class an image"
    whole = f"{_some(cuts.whole)} ({cuts.whole_share_of_macs:.1%} of the MACs)" if cuts.whole else "no layer"
    shape, smallest = ("x".join(map(str, sides or ())) for sides in (description.input_shape, cuts.smallest_image))
    return [
        f"input        {shape}, {convention.layout}, {convention.channel_order}, "
        f"0 to {convention.input_range}, mean {list(convention.mean)}, std {list(convention.std)}",
        f"photographs  resized to {framing.resize or 'cover the input'} ({framing.interpolation}), then centre-cropped",
        f"output       {description.native.emits}, {description.outputs}: {kind}",
        f"classes      {description.class_count}: {_some(description.classes) if description.classes else 'no names'}",
        f"cost         {found.macs / 1e6:,.1f} M MACs, {found.parameters / 1e6:,.2f} M weights",
        f"batch norms  {found.batch_norms or 'none: synthesis will have no statistics to go by'}",
        f"can be cut   {cuts.blocks} blocks to drop, {cuts.channel_groups} groups of channels and "
        f"{cuts.head_groups} of attention heads to thin, {cuts.factorable_layers} layers to factor",
        f"image size   {f'can go down to {smallest} inside the student' if smallest else 'is fixed'}",
        f"stays whole  {whole}",
        f"at most      --shrink {cuts.most_shrink}",
    ]


def of_export(file: Exported, int8: bool) -> list[str]:
    speedup, smaller = file.float_milliseconds / file.milliseconds, file.float_bytes / file.bytes
    lines = [
        f"Wrote {file.path}",
        f"size     {file.bytes / 1e6:.2f} MB, against {file.float_bytes / 1e6:.2f} MB ({smaller:.2f}x smaller)",
        f"latency  {file.milliseconds:.3f} ms, against {file.float_milliseconds:.3f} ms ({speedup:.2f}x as fast)",
    ]
    if int8 and speedup < 1.05:
        lines.append("On this machine int8 is no faster than student.onnx. Time both on the target device.")
    return lines
