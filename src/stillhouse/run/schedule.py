"""How large each part of a run is, given how much work fits in it."""

from dataclasses import dataclass, replace
from math import log2, prod

import torch

from stillhouse.errors import InputError
from stillhouse.limits import check_memory
from stillhouse.progress import clock
from stillhouse.settings.options import Settings
from stillhouse.stand_ins.teacher import Teacher
from stillhouse.training.budget import Budget

# In forward passes of the teacher, for each image.
TRAINING_COST, SYNTHESIS_COST = 3.5, 3.0
_BANK_IMAGES, _BANK_BYTES = 100_000, 192 << 20
# The share of the synthesis done before carving, and of the work that goes to labelling arbitrary images.
_WARM, _CANDIDATES = 0.25, 0.12
# With many classes most stay empty, and one image of each of the rest would throw nearly all the candidates away.
_FEWEST_PER_CLASS = 4
FEWEST_STEPS, _FEWEST_READ = 20, 256
# At the smallest batch, for each value that the teacher computes for one image.
_BYTES_A_VALUE = 16
_MOST_BALANCED_BYTES = 1 << 30
# Long rounds of synthesis: the cost of a step for one image, and the share of the work for those that judge.
_LONG_COST, _JUDGING_SHARE = 4.0, 0.18
USUAL_LONG_STEPS, _MOST_LONG_ROUNDS = 42, 12
_PREVIEW_WORK, _MOST_CARVING = 2200, 512


@dataclass(frozen=True)
class Schedule:
    batch: int
    synthesis_batch: int
    candidates: int
    per_class: int
    warm_rounds: int
    student_steps: int
    carving_images: int
    priced_images: int
    tries: int
    long_batch: int
    long_steps: int
    judging_images: int
    own_images: int
    bank_capacity: int
    work: float


def _between(low: float, value: float, high: float) -> int:
    return int(max(low, min(value, high)))


def fitting_batch(teacher: Teacher) -> int:
    """What suits the device, or less where the teacher's activations would crowd its memory."""
    device, on_gpu = teacher.hardware.device, teacher.hardware.is_gpu
    values = torch.cuda.get_device_properties(device).total_memory / 16 if on_gpu else 6e8
    if not on_gpu:
        check_memory(_BYTES_A_VALUE * teacher.values_per_image)
    # Drawing and augmenting an image takes dozens of copies of it, however light the teacher.
    each = max(teacher.values_per_image, 72 * prod(teacher.description.input_shape))
    return 2 ** _between(1, log2(values / each), 8 if on_gpu else 5)


def long_rounds(schedule: Schedule, share: float) -> int:
    """How many fit this share of the work."""
    rounds = schedule.work * share / (schedule.long_batch * schedule.long_steps * _LONG_COST)
    return _between(share > 0, rounds + 0.5, _MOST_LONG_ROUNDS * (1 if share > 0.2 else 0.25))


def preview_schedule(settings: Settings, teacher: Teacher) -> Schedule:
    batch = min(fitting_batch(teacher), 16)
    schedule = plan_schedule(settings, teacher, batch, batch, _PREVIEW_WORK)
    return replace(schedule, warm_rounds=1, tries=1, long_batch=min(schedule.long_batch, 8), work=_PREVIEW_WORK / 2)


def schedule_for(settings: Settings, teacher: Teacher, budget: Budget, batches: tuple[int, int] | None) -> Schedule:
    """`batches` are the sizes for training and synthesis, from an earlier run."""
    usual = batches or (fitting_batch(teacher),) * 2
    batch, synthesis_batch = settings.batch_size or usual[0], settings.synthesis_batch or usual[1]
    if budget.seconds is None:
        share = 0.0 if settings.synthesis == "none" else settings.synthesis_share
        work = (budget.steps or 1) * batch * TRAINING_COST / (1 - share)
    else:
        seconds = teacher.seconds_per_image(batch)
        least = budget.elapsed + seconds * batch * TRAINING_COST * FEWEST_STEPS * 3
        if budget.seconds < least:
            raise InputError(
                f"a budget of {clock(budget.seconds)} is too short for any result from this teacher on this "
                f"machine: give at least --budget {least * 1.3 + 1:.0f}s"
            )
        work = (budget.seconds - budget.elapsed) / seconds
    return plan_schedule(settings, teacher, batch, synthesis_batch, work)


def plan_schedule(settings: Settings, teacher: Teacher, batch: int, synthesis_batch: int, work: float) -> Schedule:
    """`work` is the number of forward passes of the teacher that the run has time for."""
    classes = teacher.description.class_count
    capacity = _between(4 * synthesis_batch, _BANK_BYTES / prod(teacher.description.input_shape), _BANK_IMAGES)
    round_cost = synthesis_batch * settings.synthesis_steps * SYNTHESIS_COST
    share = 0.0 if settings.synthesis == "none" else settings.synthesis_share
    rounds = work * share / round_cost
    warm_rounds = _between(share > 0, rounds * _WARM, capacity / synthesis_batch / 4)
    if settings.warm_images is not None and share:
        warm_rounds = max(-(-settings.warm_images // synthesis_batch), not settings.arbitrary)
    steps = work * (1 - share) / (batch * TRAINING_COST)
    candidates = _between(4 * batch, work * (_CANDIDATES / 3 if share else _CANDIDATES), 2 * capacity)
    per_class = settings.per_class or _between(_FEWEST_PER_CLASS, candidates / 2 / classes + 1, capacity / classes)
    most = _MOST_BALANCED_BYTES // (classes * prod(teacher.description.input_shape))
    if settings.per_class and per_class > most:
        raise InputError(f"--per-class {per_class} would take over 1 GB: the most for this teacher is {most}")
    judging = work * _JUDGING_SHARE / _LONG_COST
    judging_images = _between(min(max(classes, 8), 16), max(judging / USUAL_LONG_STEPS, min(classes, judging / 25)), 64)
    return Schedule(
        batch=batch,
        synthesis_batch=synthesis_batch,
        candidates=candidates,
        per_class=per_class,
        warm_rounds=warm_rounds,
        student_steps=settings.student_steps or max(round(steps / max(rounds * (1 - _WARM), 1)), 1),
        carving_images=_between(min(4 * batch, 32), work / 50, min(64 * batch, _MOST_CARVING)),
        priced_images=_between(min(2 * batch, 16), work / 250, min(16 * batch, _MOST_CARVING // 2)),
        tries=_between(1, work / 12000 + 1, 3),
        # A GPU takes hardly longer for many images than for few.
        long_batch=max(batch // 2, 2) if teacher.hardware.is_gpu else min(batch, 16),
        long_steps=_between(8, judging / judging_images, 70),
        judging_images=judging_images,
        own_images=min(max(candidates, _FEWEST_READ), capacity),
        work=round(work),
        bank_capacity=max(capacity, 2 * (settings.warm_images or 0)),
    )
