"""What each speed would cost, before any training."""

import time

import torch

from stillhouse.graph.hardware import choose_hardware, keep_freed_memory
from stillhouse.images.files import Images
from stillhouse.models.loading import ModelSpec
from stillhouse.progress import Progress
from stillhouse.run.context import Context
from stillhouse.run.inputs import Opened
from stillhouse.run.schedule import preview_schedule
from stillhouse.run.stages import find_students
from stillhouse.selection.candidates import Row, row_of
from stillhouse.settings.options import Settings
from stillhouse.training.budget import Budget
from stillhouse.training.ranks import Ranks

# In points of loss.
_LADDER = (1.5, 6.0, 25.0)


def preview(spec: ModelSpec, settings: Settings, images: Images | None, check_images: Images | None) -> list[Row]:
    """Slowest first. `images` and `check_images` are those in memory."""
    keep_freed_memory()
    hardware = choose_hardware(settings.device, settings.precision)
    with Progress(settings.quiet) as progress, hardware.borrowed(), torch.inference_mode(False), torch.enable_grad():
        progress.show("loading")
        opened = Opened(spec, settings, images, check_images)
        inputs = opened.inputs(opened.goal(settings, ladder=_LADDER), settings, hardware)
        context = Context(Budget(None, 1, time.perf_counter()), Ranks(), hardware, progress, settings.seed)
        found = find_students(inputs, preview_schedule(settings, inputs.teacher), context, trains=False)
    return sorted(map(row_of, found.pool.candidates), key=lambda row: row.speedup or 0)
