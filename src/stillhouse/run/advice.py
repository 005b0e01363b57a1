"""What to do with a finished run: the input that its file expects, and the commands to try next."""

import shlex
from pathlib import Path
from typing import Any

from stillhouse.models.classifier import Description
from stillhouse.selection.estimate import Estimate
from stillhouse.settings.options import Settings, TeacherOptions, flag
from stillhouse.settings.presets import differences_from_preset


def input_contract(description: Description) -> str:
    channels, height, width = description.input_shape
    framing, colours = description.framing, "RGB" if channels == 3 else "grey"
    return (
        f"image: float32, N x {channels} x {height} x {width}, {colours}, from 0 to 1, with no mean taken off. "
        f"Resize a photograph to {framing.resize or 'cover that'} ({framing.interpolation}), then cut out its centre."
    )


def next_step(estimate: Estimate, teacher: str, settings: Settings, speedup: float, out: Path) -> dict[str, str]:
    """Advice, and the command that follows it."""
    if estimate.verdict == "good" and estimate.source == "check-images":
        return {"advice": "Try it on an image", "command": shlex.join(["stillhouse", "predict", str(out), "IMAGE"])}
    if estimate.verdict != "failed" and estimate.source != "check-images":
        given = {
            name: value
            for name, value in differences_from_preset(settings).items()
            if name in TeacherOptions.model_fields
        }
        words = ["stillhouse", "evaluate", str(out), "IMAGES", f"--teacher={teacher}", *_flags(given)]
        return {"advice": "Measure it on 100 to 200 real images that it has not seen", "command": shlex.join(words)}
    changes: dict[str, object]
    if settings.target_loss:
        advice, changes = "Allow a smaller loss", {"target_loss": settings.target_loss / 2}
    elif settings.shrink:
        advice, changes = "Try a milder cut", {"shrink": round(max(settings.shrink**0.7, 1.1), 1), "plan": None}
    elif settings.student:
        advice, changes = "Give it longer", {"budget": 4 * (settings.budget or 600), "steps": None}
    else:
        milder = round(max((settings.speedup or speedup) ** 0.7, 1.1), 1)
        advice, changes = "Try a milder speed", {"speedup": milder, "plan": None, "target_agreement": None}
    return {"advice": advice, "command": repeat_command(teacher, settings.model_copy(update=changes), out)}


def repeat_command(teacher: str, settings: Settings, out: Path) -> str:
    return shlex.join(
        ["stillhouse", "distill", teacher, f"--out={out}-again", *_flags(differences_from_preset(settings))]
    )


def _flags(values: dict[str, Any]) -> list[str]:
    words = []
    for name, value in values.items():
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
    return words
