"""What `run.json` says about a run."""

import platform
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from stillhouse.assessment.layers import layer_changes
from stillhouse.cuts.rescale import inner_size
from stillhouse.models.storage import FORMAT
from stillhouse.run.advice import input_contract, next_step, repeat_command
from stillhouse.run.context import Context
from stillhouse.run.schedule import FEWEST_STEPS
from stillhouse.run.stages import Outcome
from stillhouse.settings.options import Settings
from stillhouse.stand_ins.teacher import Teacher

_MOST_CURVE_POINTS = 400


@dataclass(frozen=True)
class Origin:
    name: str
    fingerprint: str
    resumed_from_step: int | None


def build_record(
    outcome: Outcome, teacher: Teacher, origin: Origin, settings: Settings, context: Context, out: Path
) -> dict[str, Any]:
    proposal, history, assessed = outcome.proposal, outcome.trained.history, outcome.assessment
    start = proposal.student
    speedup = assessed.teacher.milliseconds / assessed.student.milliseconds
    context.enter("exporting")
    seconds = context.seconds | {"until_last_step": outcome.until_last_step, "total": context.budget.elapsed}
    versions = {name: version(name) for name in ("stillhouse", "torch", "onnx", "onnxruntime")}
    return {
        "format": FORMAT,
        "estimate": asdict(assessed.estimate),
        "speedup": round(speedup, 3),
        "shrink": round(assessed.teacher.macs / assessed.student.macs, 3),
        "teacher": {"name": origin.name, "fingerprint": origin.fingerprint, **asdict(assessed.teacher)},
        "student": asdict(assessed.student),
        "notes": _notes(outcome, settings, speedup),
        "next": next_step(assessed.estimate, origin.name, settings, speedup, out),
        "command": repeat_command(origin.name, settings, out),
        "settings": settings.model_dump(mode="json"),
        "schedule": asdict(outcome.stand_ins.schedule),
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
        "candidates": [asdict(row) | {"chosen": index == proposal.chosen} for index, row in enumerate(proposal.tried)],
        "alternatives": [asdict(row) for row in proposal.alternatives],
        "plan": start.plan,
        "shared": start.shared,
        "layers": [asdict(row) for row in layer_changes(teacher.original, assessed.shipped)],
        "images": _images(outcome, teacher.description.class_count),
        "seconds": {name: round(value, 2) for name, value in seconds.items()},
        "training": {
            "steps": history.step,
            "helped": outcome.trained.helped,
            "errors": outcome.trained.errors,
            "converged": history.converged,
            "curve": history.curve[: -1 : len(history.curve) // _MOST_CURVE_POINTS + 1] + history.curve[-1:],
        },
    }


def _images(outcome: Outcome, classes: int) -> dict[str, Any]:
    stand_ins, bank = outcome.stand_ins, outcome.trained.synthesized
    counts = asdict(stand_ins.counts) if stand_ins.counts else {}
    return {
        "arbitrary": len(stand_ins.sampler.arbitrary),
        "synthesized": bank.added,
        "held_out": len(stand_ins.held_out.images),
        "distance": stand_ins.distance and round(stand_ins.distance, 3),
        "arbitrary_used": not stand_ins.sampler.far,
        "recentred": bool(stand_ins.recentring.affines),
        "own": stand_ins.own | {"share": round(stand_ins.sampler.own_share, 3)},
        "classes": counts | {"synthesized": bank.labels.bincount(minlength=classes).tolist()},
    }


def _notes(outcome: Outcome, settings: Settings, speedup: float) -> list[str]:
    notes, stand_ins, steps = [], outcome.stand_ins, outcome.trained.history.step
    counts, per_class = stand_ins.counts, stand_ins.schedule.per_class
    if speedup < (settings.speedup or 0):
        notes.append(f"The last timing fell short of --speedup {settings.speedup:g}: time it on a quiet machine.")
    if settings.shrink and speedup < 1.2:
        notes.append("The student has fewer MACs but is little or no faster here: for speed, ask for --speedup.")
    if settings.budget and 0 < steps < FEWEST_STEPS and outcome.stand_ins.held_out.realism > 0.5:
        notes.append(f"The budget left time for only {steps} training step(s): a longer one would do better.")
    if size := inner_size(outcome.trained.student.graph):
        notes.append(f"The student takes the teacher's images, and shrinks them to {size[0]}x{size[1]} itself.")
    if steps and outcome.trained.errors[1] is None:
        notes.append("Training diverged, so the start is what ships: try a lower --learning-rate.")
    elif steps and not outcome.trained.helped:
        notes.append("Training did not beat the start on held-out images, so the start is what ships.")
    if (
        counts
        and settings.balance
        and not stand_ins.sampler.far
        and (short := [n for n in counts.distinct if n < per_class])
    ):
        count = f"{len(short)} of {len(counts.distinct)} ({short.count(0)} with none)"
        notes.append(f"Classes with under {per_class} different arbitrary images: {count}.")
    if stand_ins.own["unreadable"]:
        notes.append(f"{stand_ins.own['unreadable']} unreadable image(s) in --images were skipped.")
    return notes
