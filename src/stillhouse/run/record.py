"""What `run.json` says about a run."""

import platform
import shlex
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from stillhouse.assessment.estimate import Estimate
from stillhouse.assessment.layers import layer_changes
from stillhouse.cuts.rescaling import inner_size
from stillhouse.models.storage import FORMAT
from stillhouse.run.distillation import FEWEST_STEPS, Distillation
from stillhouse.settings.options import Settings, flag
from stillhouse.settings.presets import differences_from_preset

_MOST_CURVE_POINTS = 400


@dataclass(frozen=True)
class Origin:
    name: str
    fingerprint: str
    resumed_from_step: int | None


@dataclass(frozen=True)
class Cost:
    macs: int
    parameters: int
    bytes: int
    milliseconds: float


def build_record(
    run: Distillation, origin: Origin, expected: Estimate, teacher: Cost, student: Cost, out: Path
) -> dict[str, Any]:
    start, history, speedup = run.start, run.history, teacher.milliseconds / student.milliseconds
    versions = {name: version(name) for name in ("stillhouse", "torch", "onnx", "onnxruntime")}
    return {
        "format": FORMAT,
        "estimate": asdict(expected),
        "speedup": round(speedup, 3),
        "shrink": round(teacher.macs / student.macs, 3),
        "teacher": {"name": origin.name, "fingerprint": origin.fingerprint, **asdict(teacher)},
        "student": asdict(student),
        "notes": _notes(run, speedup),
        "command": repeat_command(origin.name, run.settings, out),
        "settings": run.settings.model_dump(mode="json"),
        "schedule": asdict(run.schedule),
        "resumed_from_step": origin.resumed_from_step,
        "versions": versions | {"python": platform.python_version()},
        "hardware": {
            "device": str(run.device),
            "bfloat16": run.teacher.hardware.bfloat16,
            "threads": torch.get_num_threads(),
            "ranks": run.ranks.count,
        },
        "plan": asdict(start.plan) if start.plan else None,
        "shared": start.shared,
        "layers": [asdict(row) for row in layer_changes(run.teacher.original, start)],
        "images": _images(run),
        "training": {
            "steps": history.step,
            "converged": history.converged,
            "curve": history.curve[: -1 : len(history.curve) // _MOST_CURVE_POINTS + 1] + history.curve[-1:],
        },
    }


def _images(run: Distillation) -> dict[str, Any]:
    supply, own = run.supply, run.own
    synthesized = supply.synthesized.labels.bincount(minlength=run.teacher.description.class_count).tolist()
    return {
        "arbitrary": len(supply.arbitrary),
        "synthesized": supply.synthesized.added,
        "held_out": run.schedule.held_out_rounds * run.schedule.batch,
        "own": {
            "found": own.found,
            "used": own.used,
            "unreadable": own.unreadable,
            "share": round(supply.own_share, 3),
        },
        "classes": (asdict(run.counts) if run.counts else {}) | {"synthesized": synthesized},
    }


def _notes(run: Distillation, speedup: float) -> list[str]:
    notes, per_class = [], run.schedule.per_class
    if speedup < (run.settings.speedup or 0):
        notes.append(f"The last timing fell short of --speedup {run.settings.speedup:g}: time it on a quiet machine.")
    if run.settings.shrink and speedup < 1.2:
        notes.append("The student has fewer MACs but is little or no faster here: for speed, ask for --speedup.")
    if run.settings.budget and run.step < FEWEST_STEPS:
        notes.append(f"The budget left time for only {run.step} training step(s): a longer one would do better.")
    if size := inner_size(run.start.graph):
        notes.append(f"The student takes the teacher's images, and shrinks them to {size[0]}x{size[1]} itself.")
    if not run.teacher.remembered:
        notes.append("The teacher stores no batch-norm statistics, so synthesis had to do without them.")
    if run.teacher.description.multi_label:
        notes.append("The estimate was calibrated with one class an image. With several labels it is a rough guide.")
    if run.counts and run.settings.balance and (short := [n for n in run.counts.distinct if n < per_class]):
        count = f"{len(short)} of {len(run.counts.distinct)} ({short.count(0)} with none)"
        notes.append(f"Classes with under {per_class} different arbitrary images: {count}.")
    if run.own.unreadable:
        notes.append(f"{run.own.unreadable} unreadable image(s) in --images were skipped.")
    return notes


def repeat_command(teacher: str, settings: Settings, out: Path) -> str:
    words = ["stillhouse", "distill", teacher, f"--out={out}-again"]
    for name, value in differences_from_preset(settings).items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif name in ("share", "images"):
            words += [f"{flag(name)}={each}" for each in value]
        elif name == "labels" and isinstance(value, tuple):
            continue  # Names change nothing in the student, and the command line takes only a file of them.
        elif isinstance(value, tuple):
            words.append(f"{flag(name)}={(',' if name in ('mean', 'std') else 'x').join(map(str, value))}")
        else:
            words.append(f"{flag(name)}={value}")
    return shlex.join(words)
