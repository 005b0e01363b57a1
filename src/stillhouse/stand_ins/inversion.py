"""Long rounds of synthesis, from flat grey to an image of a class, with the teacher's batch-norm statistics."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.images.augmentation import warp
from stillhouse.images.bank import to_bytes
from stillhouse.stand_ins.canvases import PixelCanvas
from stillhouse.stand_ins.teacher import Teacher
from stillhouse.stand_ins.teacher_feedback import TeacherFeedback

# A fine image has all its pixels, and is only just of its class. A coarse one is painted at half the size, where the
# class must show in shapes, and is pushed far up that class's logit.
Style = Literal["fine", "coarse"]

_RATE, _USUAL_STEPS, _WARM_UP, _LAST_RATE = 0.025, 70, 5, 0.1
_SMALLEST_CANVAS = 64
_SMOOTHNESS = 3.0
# Real images vary little from one pixel to the next, and less in hue than in brightness.
_FINEST_PACES, _COLOUR = (0.2, 0.5, 0.8), 0.3


def invert(teacher: Teacher, classes: Tensor, steps: int, style: Style = "fine") -> Tensor:
    """An image of each of `classes`, in bytes."""
    (channels, *sides), hardware = teacher.description.input_shape, teacher.hardware
    side, feedback = min(sides), TeacherFeedback(teacher, absolute=False, lead=style == "coarse")
    scale = min(max(0.5, _SMALLEST_CANVAS / side), 1) if style == "coarse" else 1
    grey = hardware.floats(0.5 + 0.002 * torch.randn(len(classes), channels, *(round(scale * each) for each in sides)))
    levels = max(int(math.log2(scale * side / 2)), 1)
    canvas = PixelCanvas(grey, [*_FINEST_PACES[scale < 1 :], *[1.0] * levels][:levels], _COLOUR)
    rate = _RATE * min(_USUAL_STEPS / steps, 2.5) ** 0.7
    optimizer = torch.optim.Adam(canvas.parameters(), betas=(0.5, 0.99))
    caution, lowest, best, jitter = 1.0, math.inf, F.interpolate(grey, sides), max(side // 32, 1)
    for step in range(steps):
        images = F.interpolate(canvas(), sides, mode="bilinear") if scale < 1 else canvas()
        # A class that must survive a small move cannot hide in single pixels.
        moved = warp(images.roll(torch.randint(-jitter, jitter + 1, (2,)).tolist(), (2, 3)))
        with hardware.autocast():
            loss, _ = feedback(hardware.floats(moved), classes)
        if not teacher.statistics:
            loss = loss + _SMOOTHNESS * (images.diff(dim=2).abs().mean() + images.diff(dim=3).abs().mean())
        if not math.isfinite(value := float(loss.detach())):
            break
        if value < lowest:
            lowest, best = value, images.detach()
        elif value > 2 * lowest > 0 and teacher.statistics:
            caution *= 0.8
        decay = 1 - (1 - _LAST_RATE) * step / steps
        optimizer.param_groups[0]["lr"] = rate * caution * min((step + 1) / _WARM_UP, 1) * decay
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return to_bytes(best)
