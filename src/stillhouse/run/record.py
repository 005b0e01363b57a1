"""What `run.json` says about a run."""

import platform
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from stillhouse.assessment.layers import layer_changes
from stillhouse.models.storage import FORMAT
from stillhouse.run.advice import input_contract, next_step, repeat_command
from stillhouse.run.assess import Assessment
from stillhouse.run.context import Context
from stillhouse.run.inputs import Inputs
from stillhouse.run.notes import notes
from stillhouse.run.stages import Found
from stillhouse.selection.candidates import row_of
from stillhouse.settings.options import Settings

_MOST_CURVE_POINTS = 400


@dataclass(frozen=True)
class Provenance:
    name: str
    fingerprint: str
    resumed_from_step: int | None
    until_last_step: float


def build_record(
    inputs: Inputs,
    found: Found,
    assessed: Assessment,
    origin: Provenance,
    settings: Settings,
    context: Context,
    out: Path,
) -> dict[str, Any]:
    """`settings` and `out` are as they may be shown."""
    teacher, history, shipped, estimate = inputs.teacher, found.history, assessed.shipped, assessed.candidate.estimate
    speedup, chosen = assessed.candidate.speedup or 0.0, found.pool.chosen
    pool = [assessed.candidate if index == chosen else each for index, each in enumerate(found.pool.candidates)]
    rows = [asdict(row_of(each)) | {"origin": each.origin, "chosen": n == chosen} for n, each in enumerate(pool)]
    context.enter("exporting")
    seconds = context.seconds | {"until_last_step": origin.until_last_step, "total": context.budget.elapsed}
    versions = {name: version(name) for name in ("stillhouse", "torch", "onnx", "onnxruntime")}
    return {
        "format": FORMAT,
        "estimate": asdict(estimate),
        "speedup": round(speedup, 3),
        "shrink": round(assessed.teacher.macs / assessed.student.macs, 3),
        "teacher": {"name": origin.name, "fingerprint": origin.fingerprint, **asdict(assessed.teacher)},
        "student": asdict(assessed.student),
        "notes": notes(inputs, found, assessed),
        "next": next_step(estimate, origin.name, settings, speedup, out),
        "command": repeat_command(origin.name, settings, out),
        "settings": settings.model_dump(mode="json"),
        "schedule": asdict(found.schedule),
        "resumed_from_step": origin.resumed_from_step,
        "versions": versions | {"python": platform.python_version()},
        "hardware": {
            "device": str(context.hardware.device),
            "bfloat16": context.hardware.bfloat16,
            "threads": torch.get_num_threads(),
            "ranks": context.ranks.count,
        },
        "input": input_contract(teacher.description),
        "cuts": assessed.shipped.cuts,
        "candidates": [row for row in rows if row["origin"] != "simple" or row["chosen"]],
        "alternatives": [row for row in rows if row["origin"] == "simple"],
        "plan": shipped.plan,
        "shared": shipped.shared,
        "layers": [asdict(row) for row in layer_changes(teacher.original, assessed.shipped)],
        "images": _images(found, context, teacher.description.class_count),
        "seconds": {name: round(value, 2) for name, value in seconds.items()},
        "training": {
            "steps": history.step,
            "helped": shipped.traits.trained > 0,
            "errors": _errors(found),
            "converged": history.converged,
            "curve": history.curve[: -1 : len(history.curve) // _MOST_CURVE_POINTS + 1] + history.curve[-1:],
        },
    }


def _errors(found: Found) -> tuple[float, float | None]:
    """Of the logits on held-out images, before and after the last training or, without one, of the student."""
    candidates = found.pool.candidates
    ends = [index for index, each in enumerate(candidates) if each.origin == "trained"]
    end = candidates[ends[-1] if ends else found.pool.chosen]
    starts = [each for each in candidates if each.cuts == end.cuts and each.origin not in ("half-way", "trained")]
    before = starts[0].estimate.signals["error"] if starts else found.history.starting_error
    return round(before, 4), round(end.estimate.signals["error"], 4) if ends else None


def _images(found: Found, context: Context, classes: int) -> dict[str, Any]:
    gathered, sampler, bank = found.gathered, found.stand_ins.sampler, context.kept["made"].synthesized
    counts = asdict(gathered.counts) if gathered.counts else {}
    return {
        "kind": gathered.survey.kind.name,
        "arbitrary": len(sampler.arbitrary),
        "synthesized": bank.added,
        "held_out": found.pool.judge.count,
        "arbitrary_used": not sampler.far,
        "recentred": bool(found.stand_ins.recentring.affines),
        "own": gathered.own | {"share": round(sampler.own_share, 3)},
        "classes": counts | {"synthesized": bank.labels.bincount(minlength=classes).tolist()},
    }
