"""Long rounds of synthesis, from flat grey all the way to the teacher's batch-norm statistics."""

import math

import torch
from torch import Tensor

from stillhouse.images.augmentation import warp
from stillhouse.images.bank import to_bytes
from stillhouse.stand_ins.canvases import PixelCanvas
from stillhouse.stand_ins.teacher import Teacher
from stillhouse.stand_ins.teacher_feedback import TeacherFeedback

_RATE, _WARM_UP, _LAST_RATE = 0.025, 5, 0.1
_SMOOTHNESS = 3.0
# Real images vary little from one pixel to the next, and less in hue than in brightness.
_FINEST_PACES, _COLOUR = (0.2, 0.5, 0.8), 0.3


def invert(teacher: Teacher, classes: Tensor, steps: int) -> Tensor:
    """An image of each of `classes`, in bytes."""
    shape, hardware = teacher.description.input_shape, teacher.hardware
    side, feedback = min(shape[1:]), TeacherFeedback(teacher, absolute=False)
    grey = hardware.floats(0.5 + 0.002 * torch.randn(len(classes), *shape))
    levels = max(int(math.log2(side / 2)), 1)
    canvas = PixelCanvas(grey, [*_FINEST_PACES, *[1.0] * levels][:levels], _COLOUR)
    optimizer = torch.optim.Adam(canvas.parameters(), betas=(0.5, 0.99))
    caution, lowest, best, jitter = 1.0, math.inf, grey, max(side // 32, 1)
    for step in range(steps):
        images = canvas()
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
        elif value > 2 * lowest and teacher.statistics:
            caution *= 0.8
        decay = 1 - (1 - _LAST_RATE) * step / steps
        optimizer.param_groups[0]["lr"] = _RATE * caution * min((step + 1) / _WARM_UP, 1) * decay
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return to_bytes(best)
