"""Keeps the latest result of each run in `results.json`, and writes them into docs/benchmarks.md."""

import json
import re
from collections import defaultdict
from statistics import mean
from typing import Any

from matplotlib.figure import Figure

from jobs import HERE

RESULTS, DOCS = HERE / "results.json", HERE.parent / "docs"
Result = dict[str, Any]


def _key(result: Result) -> tuple[Any, ...]:
    return result["job"], result["variant"], result["passes"], result["seed"]


def load_results() -> list[Result]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else []


def save_result(result: Result) -> None:
    results = sorted({_key(each): each for each in [*load_results(), result]}.values(), key=_key)
    RESULTS.write_text("[\n" + ",\n".join(map(json.dumps, results)) + "\n]\n")


def write_table(page: str, name: str, rows: list[list[str]]) -> None:
    """Replace what stands between the page's `<!-- name -->` and `<!-- end -->`."""
    lines = ["| " + " | ".join(row) + " |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]]
    lines += ["", "![Top-1 against the budget](budget.png)"] if name == "variants" else []
    path, block = DOCS / page, "\n".join([f"<!-- {name} -->", *lines, "<!-- end -->"])
    path.write_text(re.sub(rf"<!-- {name} -->.*?<!-- end -->", lambda _: block, path.read_text(), flags=re.DOTALL))


def _mean(runs: list[Result], key: str, form: str = ".2f") -> str:
    values = [run[key] for run in runs if key in run]
    return format(mean(values), form) if values else ""


def _top1(runs: list[Result]) -> str:
    seeds = ", ".join(f"{run['top1']:.2f}" for run in runs)
    return f"**{_mean(runs, 'top1')}**" + (f" ({seeds})" if len(runs) > 1 else "")


def publish() -> None:
    groups: dict[tuple[str, str, int], list[Result]] = defaultdict(list)
    for result in load_results():
        groups[_key(result)[:3]].append(result)
    jobs = [["Job", "Passes", "Seconds", "Teacher", "Carved", "Student", "Fewer MACs", "Faster", "Memory (GB)"]]
    estimates = [["Job", "Passes", "Estimate", "Range", "True agreement"]]
    others = [["Job", "Passes", "Seconds", "Variant", "Top-1"]]
    for (job, variant, passes), runs in groups.items():
        if variant == "default":
            before = [_mean(runs, "budget", ".0f"), _mean(runs, "teacher_top1"), _mean(runs, "start_top1")]
            after = [_mean(runs, "shrink") + "×", _mean(runs, "speedup") + "×", _mean(runs, "memory_gb", ".1f")]
            jobs.append([f"`{job}`", f"{passes:,}", *before, _top1(runs), *after])
            low, guess, high = runs[0]["estimate"]
            estimates.append([f"`{job}`", f"{passes:,}", str(guess), f"{low} to {high}", f"{runs[0]['agreement']:.1f}"])
    for job, variant, passes in sorted(groups, key=lambda key: (key[::2], key[1] != "default")):
        if sum(key[::2] == (job, passes) for key in groups) > 1:
            runs = groups[job, variant, passes]
            others.append([f"`{job}`", f"{passes:,}", _mean(runs, "budget", ".0f"), variant, _top1(runs)])
    write_table("benchmarks.md", "jobs", jobs)
    quantised = [["Job", "Float top-1", "Int8 top-1", "Smaller", "Faster"]]
    for run in load_results():
        if int8 := run.get("int8"):
            figures = [f"{run['top1']:.2f}", f"{int8['top1']:.2f}", f"{int8['smaller']}×", f"{int8['faster']}×"]
            quantised.append([f"`{run['job']}`", *figures])
    write_table("benchmarks.md", "int8", quantised)
    write_table("estimate.md", "benchmarks", estimates)
    if len(others) > 1:
        write_table("benchmarks.md", "variants", others)
        _plot(groups)


def _plot(groups: dict[tuple[str, str, int], list[Result]]) -> None:
    figure = Figure((6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for variant in ("default", "torch-pruning", "resnet20-scratch"):
        points = [
            (key[2], mean(r["top1"] for r in runs)) for key, runs in groups.items() if key[:2] == ("reference", variant)
        ]
        if points:
            axes.plot(*zip(*points, strict=True), "o-", label="Stillhouse" if variant == "default" else variant)
    axes.axhline(91.73, color="grey", linestyle=":", label="ResNet-20 on the real data")
    axes.set(xscale="log", xlabel="budget (passes)", ylabel="CIFAR-10 top-1 (%)")
    axes.legend(frameon=False, loc="center right")
    figure.savefig(DOCS / "budget.png", dpi=110)
