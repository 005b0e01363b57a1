"""Keeps the latest result of each run in `results.json`, and writes them into the docs."""

import json
import re
from typing import Any

from filelock import FileLock
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from jobs import HERE, WORK

RESULTS, DOCS = HERE / "results.json", HERE.parent / "docs"
MOST_LOST = 2.0
LINES = {
    "no-images": "No real image",
    "50-images": "50 unlabelled images",
    "no-options": "No options",
    "folded-onnx": "Folded ONNX file",
    "level": "The rival's speed",
    "check-images": "150 check images, `--target-agreement 93`",
}
Result = dict[str, Any]


def _key(result: Result) -> tuple[Any, ...]:
    return result["job"], result["variant"], result["passes"], result["seed"]


def load_results() -> list[Result]:
    return json.loads(RESULTS.read_text())


def save_result(result: Result) -> None:
    with FileLock(WORK / "results.lock"):
        results = sorted({_key(each): each for each in [*load_results(), result]}.values(), key=_key)
        RESULTS.write_text("[\n" + ",\n".join(map(json.dumps, results)) + "\n]\n")


def estimate_of(record: Result) -> Result:
    """The signals, so that the table follows the calibration when that is fitted again."""
    found = record["estimate"]
    measured = [found[key] for key in ("agreement", "low", "high")] if found["source"] == "check-images" else None
    return {
        "signals": found["signals"],
        "in_doubt": bool(found["doubts"]),
        "lost": bool(found["lost_classes"]),
        "measured": measured,
    }


def rivals_best(points: list[Result]) -> Result:
    return max((point for point in points if point["lost"] <= MOST_LOST), key=lambda point: point["speedup"])


def write_table(page: str, name: str, rows: list[list[str]]) -> None:
    """Replace what stands between the page's `<!-- name -->` and `<!-- end -->`."""
    lines = ["| " + " | ".join(row) + " |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]]
    path, block = DOCS / page, "\n".join([f"<!-- {name} -->", *lines, "<!-- end -->"])
    path.write_text(re.sub(rf"<!-- {name} -->.*?<!-- end -->", lambda _: block, path.read_text(), flags=re.DOTALL))


def _field_row(run: Result) -> list[str]:
    rival, seconds = rivals_best(run["rival"]), run["seconds"]["until_last_step"]
    return [
        LINES[run["variant"]],
        f"`{run['job']}`",
        f"{run['passes']:,} ({seconds:.0f} of {run['budget']} s, {run['cores']} core{'s' * (run['cores'] > 1)})",
        f"{rival['speedup']:.1f}×, {rival['lost']:.1f} lost",
        f"**{run['speedup']:.1f}×, {run['lost']:.1f} lost**",
        f"{run['speedup'] / rival['speedup']:.2f}",
        f"{run['start_lost']:.1f}",
        "; ".join(run["cuts"]),
    ]


def _other_row(run: Result) -> list[str]:
    accuracies = [f"{run[key]:.2f}" if key in run else "" for key in ("teacher_top1", "start_top1")]
    gains = [f"{run[key]:.2f}×" if key in run else "" for key in ("shrink", "speedup")]
    head = [f"`{run['job']}`", run["variant"], str(run["seed"]), f"{run['passes']:,} ({run['budget']:.0f} s)"]
    return [*head, *accuracies, f"**{run['top1']:.2f}**", *gains]


def publish() -> None:
    results = load_results()
    field = sorted((run for run in results if "rival" in run), key=lambda run: list(LINES).index(run["variant"]))
    heads = [
        "Line",
        "Job",
        "Passes",
        "The rival's best",
        "Stillhouse",
        "Times the rival",
        "Lost before training",
        "Cuts",
    ]
    write_table("benchmarks.md", "field", [heads, *map(_field_row, field)])
    heads = ["Job", "Variant", "Seed", "Passes", "Teacher", "Before training", "Student", "Fewer MACs", "Faster"]
    write_table("benchmarks.md", "jobs", [heads, *(_other_row(run) for run in results if "rival" not in run)])
    estimates = [["Job", "Line", "Verdict", "Estimate", "True agreement"]]
    for run in (run for run in results if "estimate" in run):
        seen = run["estimate"]
        guess, low, high = seen["measured"] or predicted(seen["signals"], stored_calibration(), seen["in_doubt"])
        line = LINES.get(run["variant"], run["variant"])
        estimates.append(
            [
                f"`{run['job']}`",
                line,
                verdict_for(guess, low, seen["lost"]),
                f"{guess} ({low} to {high})",
                f"{run['agreement']:.1f}",
            ]
        )
    write_table("estimate.md", "benchmarks", estimates)
    if field:
        _plot(field)


def _plot(field: list[Result]) -> None:
    jobs = list(dict.fromkeys(run["job"] for run in field))
    rows = -(-len(jobs) // 3)
    figure = Figure((9.6, 2.9 * rows + 0.5), layout="constrained")
    for index, job in enumerate(jobs, 1):
        axes, runs = figure.add_subplot(rows, 3, index), [run for run in field if run["job"] == job]
        rival = runs[0]["rival"]
        front = [p for p in rival if not any(q["speedup"] > p["speedup"] and q["lost"] <= p["lost"] for q in rival)]
        front.sort(key=lambda point: point["speedup"])
        axes.plot([p["speedup"] for p in front], [p["lost"] for p in front], "o-", color="grey", label="The rival")
        for run in runs:
            colour, label = f"C{list(LINES).index(run['variant'])}", LINES[run["variant"]].partition(",")[0]
            axes.plot(run["speedup"], run["lost"], "D", color=colour, label=label)
        axes.axhline(MOST_LOST, color="grey", linestyle=":")
        axes.set(title=job, xscale="log", xlabel="speed, against the teacher", ylabel="points of top-1 lost")
        axes.set_ylim(-1.5, max(8, *(run["lost"] + 1 for run in runs)))
        ticks = [tick for tick in (1, 1.5, 2, 3, 5, 10, 20) if axes.get_xlim()[0] <= tick <= axes.get_xlim()[1]]
        axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
        axes.xaxis.set_minor_formatter(NullFormatter())
    handles = {line.get_label(): line for axes in figure.axes for line in axes.lines if line.get_label()[0] != "_"}
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(DOCS / "field.png", dpi=100)
