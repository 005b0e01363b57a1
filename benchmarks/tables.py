"""Keeps the latest result of each run in `results.json`, and writes them into the docs."""

import json
import re
from statistics import geometric_mean, mean
from typing import Any, NamedTuple

from filelock import FileLock
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from jobs import HERE, PASSES, WORK

RESULTS, DOCS = HERE / "results.json", HERE.parent / "docs"
MOST_LOST = 2.0
Result = dict[str, Any]


class Line(NamedTuple):
    """A way to run the field jobs: with a speed to ask for, as a multiple of the rival's best, and with `--images`."""

    title: str
    times_the_rival: float | None = None
    images: int = 0


LINES = {
    "no-options": Line("No options"),
    "50-images": Line("50 images", images=50),
    "speed": Line("1.5 times the rival", 1.5),
    "speed-50-images": Line("2.5 times the rival, 50 images", 2.5, 50),
    "check-images": Line("150 check images, `--target-agreement 93`"),
    "folded-onnx": Line("Folded ONNX file at the rival's speed", 1.0),
    "openvino": Line("`--runtime openvino`"),
}
TEACHERS = {
    "solar": "ResNet-18, solar cells",
    "clothes": "ResNet-50, garments",
    "hands": "ViT-Tiny, hand signs",
    "hands-mobile": "MobileNetV3, hand signs",
    "tiles": "EfficientNet-B0, tile defects",
    "boards": "ConvNeXt-Atto, circuit boards",
}


def _key(result: Result) -> tuple[Any, ...]:
    return result["job"], result["variant"], result["passes"], result["seed"]


def load_results() -> list[Result]:
    return json.loads(RESULTS.read_text())


def save_result(result: Result) -> None:
    with FileLock(WORK / "results.lock"):
        results = sorted({_key(each): each for each in [*load_results(), result]}.values(), key=_key)
        RESULTS.write_text("[\n" + ",\n".join(map(json.dumps, results)) + "\n]\n")


def estimate_of(record: Result) -> Result:
    return {key: record["estimate"][key] for key in ("verdict", "source", "agreement", "loss")}


def rivals_best(points: list[Result]) -> Result:
    return max((point for point in points if point["lost"] <= MOST_LOST), key=lambda point: point["speedup"])


def write_table(page: str, name: str, rows: list[list[str]]) -> None:
    """Replace what stands between the page's `<!-- name -->` and `<!-- end -->`."""
    lines = ["| " + " | ".join(row) + " |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]]
    path, block = DOCS / page, "\n".join([f"<!-- {name} -->", *lines, "<!-- end -->"])
    path.write_text(re.sub(rf"<!-- {name} -->.*?<!-- end -->", lambda _: block, path.read_text(), flags=re.DOTALL))


def _speed_and_loss(run: Result) -> str:
    return f"{run['speedup']:.1f}×, {round(run['lost'], 1) + 0.0} lost"


def _times_the_rival(run: Result) -> float:
    return run["speedup"] / rivals_best(run["rival"])["speedup"]


def _field_row(run: Result) -> list[str]:
    loss, passes = run["estimate"]["loss"], f" ({run['passes']:,} passes)" * (run["passes"] != PASSES)
    return [
        f"`{run['job']}`",
        f"{run['seconds']['until_last_step']:.0f} of {run['budget']}" + passes,
        _speed_and_loss(rivals_best(run["rival"])),
        f"**{_speed_and_loss(run)}**",
        f"{_times_the_rival(run):.2f}",
        f"{run['start_lost']:.1f}",
        f"{run['agreement']:.1f}",
        f"{loss['expected']:.1f} (at most {loss['high']:.1f}), {run['estimate']['verdict']}",
    ]


def _means(runs: list[Result]) -> tuple[str, str]:
    """The speed against the rival's, in geometric mean, and the points lost."""
    return f"{geometric_mean(map(_times_the_rival, runs)):.2f}", f"{mean(run['lost'] for run in runs):.1f}"


def _line_table(runs: list[Result]) -> list[list[str]]:
    heads = ["Job", "Seconds", "The rival's best", "Stillhouse", "Times the rival", "Lost before training"]
    rows = [[*heads, "Agreement", "The run's estimate"], *map(_field_row, runs)]
    if len(runs) > 2:
        times, lost = _means(runs)
        rows.append(["Mean", "", "", f"**{lost} lost**", times, f"{mean(r['start_lost'] for r in runs):.1f}", "", ""])
    return rows


def _headline_table(lines: list[list[Result]]) -> list[list[str]]:
    rows = [["Teacher", "The rival's best", "Stillhouse, no options", "With 50 unlabelled images"]]
    for runs in zip(*lines, strict=True):
        rows.append([TEACHERS[runs[0]["job"]], *map(_speed_and_loss, [rivals_best(runs[0]["rival"]), *runs])])
    return [*rows, ["Mean", "", *("{} times the rival's speed, {} lost".format(*_means(runs)) for runs in lines)]]


def _other_row(run: Result) -> list[str]:
    accuracies = [f"{run[key]:.2f}" if key in run else "" for key in ("teacher_top1", "start_top1")]
    agreement = f"{run['agreement']:.1f}" if "agreement" in run else ""
    gains = [f"{run[key]:.2f}×" if key in run else "" for key in ("shrink", "speedup")]
    head = [f"`{run['job']}`", run["variant"], str(run["seed"]), f"{run['passes']:,} ({run['budget']:.0f} s)"]
    return [*head, *accuracies, f"**{run['top1']:.2f}**", agreement, *gains]


def publish() -> None:
    results, order = load_results(), list(TEACHERS)
    field = sorted((run for run in results if run["job"] in order), key=lambda run: order.index(run["job"]))
    lines = {line: [run for run in field if run["variant"] == line] for line in LINES}
    for line, runs in lines.items():
        write_table("benchmarks.md", line, _line_table(runs))
    if len(lines["no-options"]) == len(lines["50-images"]) == len(order):
        write_table("../README.md", "headline", _headline_table([lines["no-options"], lines["50-images"]]))
    heads = ["Job", "Variant", "Seed", "Passes", "Teacher", "Before training", "Student"]
    heads += ["Agreement", "Fewer MACs", "Faster"]
    write_table("benchmarks.md", "jobs", [heads, *(_other_row(run) for run in results if "rival" not in run)])
    if shown := [run for run in field if run["variant"] != "openvino"]:
        _plot(shown)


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
            colour, label = f"C{list(LINES).index(run['variant'])}", LINES[run["variant"]].title.partition(", `")[0]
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
