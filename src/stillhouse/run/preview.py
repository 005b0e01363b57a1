"""What each speed would cost, before any training."""

import time

import torch

from stillhouse.assessment.check_images import read_check_images
from stillhouse.assessment.verdicts import Examiner
from stillhouse.carving.carving import Brief, Goal
from stillhouse.graph.hardware import choose_hardware, keep_freed_memory
from stillhouse.images.files import Images
from stillhouse.models.loading import ModelSpec, load_teacher
from stillhouse.progress import Progress
from stillhouse.run.context import Context
from stillhouse.run.prepare import prepare
from stillhouse.run.propose import Tried, alternatives, carving_on, ladder, tried
from stillhouse.run.schedule import preview_schedule
from stillhouse.runtime.target import Target
from stillhouse.settings.options import CarvingOptions, GatheringOptions, Settings, SynthesisOptions
from stillhouse.stand_ins.held_out import Judge
from stillhouse.stand_ins.normalisation import check_normalisation
from stillhouse.stand_ins.own_images import OwnImages
from stillhouse.stand_ins.teacher import Teacher
from stillhouse.training.budget import Budget
from stillhouse.training.ranks import Ranks

_FIRST_RUNG, _RUNG, _MOST_RUNGS, _HOPELESS = 2.0, 1.7, 5, 60.0


def preview(spec: ModelSpec, settings: Settings, check_images: Images | None) -> list[Tried]:
    """Slowest first."""
    keep_freed_memory()
    hardware = choose_hardware(settings.device, settings.precision)
    with Progress(settings.quiet) as progress, hardware.borrowed(), torch.enable_grad():
        progress.show("loading")
        classifier = load_teacher(spec, settings)
        check_normalisation(classifier)
        own = OwnImages(settings.images, classifier.description)
        check = None if check_images is None else read_check_images(check_images, classifier.description, own, None)
        hardware.seed(settings.seed)
        target = Target(settings.target_batch, settings.target_threads)
        brief = Brief(classifier.graph, Goal(), target, settings.part(CarvingOptions), must_share=False)
        teacher = Teacher(classifier, hardware)
        context = Context(Budget(None, 1, time.monotonic()), Ranks(), hardware, progress, lambda _: None)
        schedule = preview_schedule(settings, teacher)
        parts = settings.part(GatheringOptions), settings.part(SynthesisOptions)
        stand_ins = prepare(teacher, own, schedule, *parts, context)
        context.enter("carving")
        examiner = Examiner(Judge(teacher, stand_ins.held_out, schedule.batch), stand_ins.distance, check, None)
        carving = carving_on(brief, stand_ins, examiner)
        rows = alternatives(carving, examiner)
        for _, candidate in zip(range(_MOST_RUNGS), ladder(carving, _FIRST_RUNG, _RUNG, lambda: False), strict=False):
            rows.append(tried(candidate, examiner))
            if rows[-1].agreement < _HOPELESS:
                break
    return sorted(rows, key=lambda row: row.speedup or 0)
