"""Run a named job through the public interface, and write the tables of docs/benchmarks.md.

python benchmarks/run.py reference --seeds 0 1 2 --baselines
python benchmarks/run.py small --variant default feedback balanced
"""

import argparse
import json
import resource
import tempfile
from pathlib import Path
from typing import Any

import stillhouse
from baselines import BASELINES, run_baseline
from jobs import JOBS, LEAST_SECONDS, WORK, Job, alone, prepare, seconds_per_pass, student_for
from tables import estimate_of, publish, save_result

VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "feedback": {"method": "feedback"},
    "balanced": {"method": "balanced"},
}


def distil(job: Job, options: dict[str, Any], out: Path) -> dict[str, Any]:
    options = job.describe | student_for(job.distil | options)
    run = stillhouse.distill(job.teacher, out=out, quiet=True, save_start=True, **options)
    return run.record | {"memory_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2)}


def measure(name: str, variant: str, options: dict[str, Any]) -> dict[str, Any]:
    job, out = JOBS[name], Path(tempfile.mkdtemp(prefix=f"{name}-", dir=WORK))
    record = alone(distil, job, VARIANTS[variant] | options, out / "run")
    scores = stillhouse.evaluate(out / "run/student.onnx", job.test, teacher=job.teacher, quiet=True, **job.describe)
    result = {key: record[key] for key in ("shrink", "speedup", "memory_gb")} | {
        "teacher_top1": scores.teacher_top1,
        "top1": scores.top1,
        "agreement": scores.agreement,
        "estimate": estimate_of(record),
        "seconds": record["seconds"],
        "steps": record["training"]["steps"],
    }
    return result | {"start_top1": stillhouse.evaluate(out / "run/start", job.test, quiet=True).top1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--passes", nargs="+", type=int, help="budgets; by default the job's own")
    parser.add_argument("--variant", nargs="*", choices=VARIANTS, default=["default"])
    parser.add_argument("--baselines", action="store_true", help="run both baselines of the reference job too")
    arguments = parser.parse_args()
    for name in arguments.jobs:
        prepare(JOBS[name])
        pass_seconds = alone(seconds_per_pass, JOBS[name])
        for passes in arguments.passes or [JOBS[name].passes]:
            for variant in [*arguments.variant, *(BASELINES if arguments.baselines else ())]:
                for seed in arguments.seeds[: 1 if variant in BASELINES else None]:
                    budget = round(max(passes * pass_seconds, LEAST_SECONDS * (name == "mobile")), 1)
                    if variant in BASELINES:
                        result = {"top1": alone(run_baseline, variant, budget, seed)}
                    else:
                        result = measure(name, variant, {"budget": budget, "seed": seed})
                    result = {
                        "job": name,
                        "variant": variant,
                        "passes": passes,
                        "seed": seed,
                        "budget": budget,
                    } | result
                    print(json.dumps(result), flush=True)
                    save_result(result)
    publish()


if __name__ == "__main__":
    main()
