"""The first stage: the images that stand in for the real data."""

from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from stillhouse.images.bank import Bank
from stillhouse.models.classifier import top_class
from stillhouse.run.context import Context
from stillhouse.run.schedule import Schedule
from stillhouse.settings.options import GatheringOptions, SynthesisOptions
from stillhouse.stand_ins.arbitrary import arbitrary_set
from stillhouse.stand_ins.balancing import ClassCounts
from stillhouse.stand_ins.own_images import OwnImages
from stillhouse.stand_ins.relevance import own_share
from stillhouse.stand_ins.sampler import Sampler
from stillhouse.stand_ins.synthesizer import Synthesizer, Weights
from stillhouse.stand_ins.teacher import Teacher


@dataclass(frozen=True)
class StandIns:
    """`own` counts the user's images: found, used and unreadable. `generator` is what `rounds` of synthesis left."""

    schedule: Schedule
    sampler: Sampler
    counts: ClassCounts | None
    own: dict[str, int]
    rounds: int
    generator: Weights


def prepare(
    teacher: Teacher,
    own: OwnImages,
    schedule: Schedule,
    gathering: GatheringOptions,
    synthesis: SynthesisOptions,
    context: Context,
) -> StandIns:
    so_far: StandIns | None = context.half_done()
    synthesizer = None
    if synthesis.synthesis != "none":
        synthesizer = Synthesizer(teacher, synthesis, schedule.synthesis_batch, so_far.generator if so_far else None)
    if so_far:
        stand_ins = replace(so_far, sampler=so_far.sampler.to(context.hardware.device))
    else:
        context.enter("gathering")
        # Where images are synthesized too, the user's get a share of their own, so that a few are not lost.
        sampler, counts = _gather(teacher, own, schedule, gathering, synthesizer is not None, context)
        tally = {"found": own.found, "used": own.used, "unreadable": own.unreadable}
        stand_ins = StandIns(
            schedule, sampler, counts, tally, 0, synthesizer.generator_weights() if synthesizer else {}
        )
    while synthesizer and stand_ins.rounds < schedule.warm_rounds:
        context.enter("synthesizing")
        stand_ins.sampler.synthesized.add(*synthesizer.round(stand_ins.sampler))
        stand_ins = replace(stand_ins, rounds=stand_ins.rounds + 1, generator=synthesizer.generator_weights())
        if context.ranks.broadcast(lambda: context.budget.past(0.5)):
            break
        context.carry_on(lambda: stand_ins)  # noqa: B023
    return stand_ins


def _gather(
    teacher: Teacher, own: OwnImages, schedule: Schedule, options: GatheringOptions, apart: bool, context: Context
) -> tuple[Sampler, ClassCounts | None]:
    shape, device = teacher.description.input_shape, context.hardware.device
    sampler = Sampler(Bank(1, shape, device), Bank(schedule.bank_capacity, shape, device), Bank(1, shape, device), 0.0)
    if not options.arbitrary:
        return sampler, None
    pictures = _read(own, min(schedule.candidates, schedule.bank_capacity), context)
    images, labels, counts = arbitrary_set(
        teacher,
        schedule.candidates,
        schedule.per_class if options.balance else None,
        pictures[:0] if apart else pictures,
        schedule.batch,
        lambda: context.budget.past(0.25),
    )
    sampler = replace(sampler, arbitrary=Bank.of(images, labels, device))
    if apart and len(pictures):
        bank = Bank.of(pictures, top_class(teacher.logits(pictures, schedule.batch)), device)
        sampler = replace(sampler, own=bank, own_share=own_share(teacher, pictures, images, schedule.batch))
    return sampler, counts


def _read(own: OwnImages, most: int, context: Context) -> Tensor:
    pictures: list[Tensor] = []
    deadline = context.budget.elapsed + 0.1 * (context.budget.seconds or float("inf"))
    for picture in islice(own.shuffled(), most):
        pictures.append(picture)
        if context.budget.elapsed > deadline:
            break
    if own.unreadable:
        context.progress.note(f"Skipped {own.unreadable} unreadable image(s) in --images.")
    return torch.stack(pictures) if pictures else torch.empty(0, *own.description.input_shape).byte()
