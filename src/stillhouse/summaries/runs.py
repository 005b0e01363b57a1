"""What `distill` and `preview` print."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stillhouse.summaries.layout import some, table

if TYPE_CHECKING:
    from stillhouse.api import Run
    from stillhouse.assessment.accuracy import Scores
    from stillhouse.selection.candidates import Row


def of_run(run: Run, step: dict[str, str] | None = None, scores: Scores | None = None) -> list[str]:
    """The speed and the loss come first, and the verdict last, where each is seen. `step` is what to do next."""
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
        estimate.headline(run.speedup),
        "",
        *table(rows),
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
        lines.append(f"It has probably LOST these classes: {some(estimate.lost_classes)}.")
    if scores:
        lines.append(f"That estimate used no real image. On the real ones, it agrees on {scores.agreement:.1f}%.")
    elif step:
        lines.append(f"Next: {step['advice']}: {step['command']}")
    return lines


def of_preview(rows: list[Row]) -> list[str]:
    figures = [
        [f"{row.speedup:.1f}x", f"{row.loss:.1f}", f"{row.loss_high:.1f}", f"{row.agreement:.0f}%"] for row in rows
    ]
    lines = table([["speed", "points lost", "at most", "agreement"], *figures])
    cuts = ["cuts", *("; ".join(row.cuts) for row in rows)]
    return [
        *map("  ".join, zip(lines, cuts, strict=True)),
        "",
        "These students are untrained. A full run makes better images, and trains them.",
    ]
