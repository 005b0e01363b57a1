"""What each part of `feedback` and `balanced` is worth: one change at a time, over three seeds.

python benchmarks/parts.py small resnet20 --workers 12

Each method has a fixed number of steps, so that rows differ in one part and not in time. They are meant for a GPU.
Runs that parts.json already has are not made again.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
from dataclasses import dataclass
from typing import Any

import torch

import stillhouse
from jobs import HERE, JOBS, Job, prepare, student_for
from stillhouse.settings.presets import FROM_SCRATCH, PRESETS
from tables import write_table

RESULTS = HERE / "parts.json"


@dataclass(frozen=True)
class Trial:
    """`steps` are for each method: about what it takes in the same time. `per_class` is the usual K."""

    title: str
    job: Job
    batch: int
    steps: dict[str, int]
    per_class: int


TRIALS = {
    "small": Trial("`small`", JOBS["small"], 128, {"auto": 1200, "feedback": 800, "balanced": 1600}, 1000),
    "resnet20": Trial("`resnet20`", JOBS["resnet20"], 128, {"auto": 600, "feedback": 400, "balanced": 800}, 500),
}
# A method, and its change. "k" multiplies K.
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "`auto`": ("auto", {}),
    "with disagreement as student feedback": ("auto", {"student_feedback": "disagreement"}),
    "`feedback`": ("feedback", {}),
    "no student feedback": ("feedback", {"student_feedback": "none"}),
    "rotation alone": ("feedback", {"student_feedback": "rotation-alone"}),
    "`balanced`": ("balanced", {}),
    "no balance": ("balanced", {"balance": False}),
    "no focal loss": ("balanced", {"focal_weight": 0}),
    "no sharing": ("balanced", {"share": "none"}),
    "K ÷ 10": ("balanced", {"k": 0.1}),
    "K × 4": ("balanced", {"k": 4}),
}


def options_for(trial: Trial, variant: str) -> dict[str, Any]:
    method, change = VARIANTS[variant]
    options = trial.job.distil | {"method": method, "steps": trial.steps[method]} | change
    options |= {"batch_size": trial.batch, "synthesis_batch": trial.batch}
    if method == "feedback":
        # The rounds that it has for a carved student, so that they are the same on every job.
        options |= {"synthesis_steps": 10, "synthesis_learning_rate": 5e-3, "generator_width": 16}
    if method == "balanced":
        options["per_class"] = round(trial.per_class * options.pop("k", 1))
    if "share" in change:
        # `balanced` refuses to share nothing, so its recipe runs under another name.
        recipe = PRESETS[method] | (FROM_SCRATCH[method] if "student" in options else {})
        options = recipe | options | {"method": "auto"}
    return student_for(options)


def measure(task: tuple[str, str, int]) -> dict[str, Any]:
    name, variant, seed = task
    job, options = TRIALS[name].job, options_for(TRIALS[name], variant)
    with tempfile.TemporaryDirectory() as out:
        run = stillhouse.distill(job.teacher, out=out, seed=seed, quiet=True, **job.describe, **options)
        top1 = stillhouse.evaluate(run, job.test, quiet=True).top1
    return {"trial": name, "variant": variant, "seed": seed, "top1": top1, "device": run.record["hardware"]["device"]}


def publish(results: list[dict[str, Any]]) -> None:
    def cell(name: str, variant: str) -> str:
        scores = [each["top1"] for each in results if (each["trial"], each["variant"]) == (name, variant)]
        if len(scores) < 2:
            return ", ".join(f"{score:.1f} (one seed)" for score in scores)
        return f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}" + " (two seeds)" * (len(scores) == 2)

    rows = [[v if "`" in v else f"… {v}", *(cell(name, v) for name in TRIALS)] for v in VARIANTS]
    write_table("benchmarks.md", "parts", [["", *(trial.title for trial in TRIALS.values())], *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trials", nargs="*", metavar="TRIAL", help=", ".join(TRIALS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    results = {(each["trial"], each["variant"], each["seed"]): each for each in json.loads(RESULTS.read_text())}
    for name in arguments.trials:
        prepare(TRIALS[name].job)
    tasks = [(name, variant, seed) for name in arguments.trials for seed in arguments.seeds for variant in VARIANTS]
    tasks = [task for task in tasks if task not in results]
    processes = multiprocessing.get_context("spawn")
    with processes.Pool(arguments.workers, torch.set_num_threads, (1,)) as pool:
        for result in pool.imap_unordered(measure, tasks):
            print(json.dumps(result), flush=True)
            results[result["trial"], result["variant"], result["seed"]] = result
            RESULTS.write_text("[\n" + ",\n".join(json.dumps(results[key]) for key in sorted(results)) + "\n]\n")
    publish(list(results.values()))


if __name__ == "__main__":
    main()
