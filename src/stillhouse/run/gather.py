"""The images that are there for the taking: the user's, and arbitrary ones.

No checkpoint holds them. It holds a `Survey`, by which a resumed run reads and draws the same ones again.
"""

from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from stillhouse.images.bank import Bank
from stillhouse.models.classifier import top_class
from stillhouse.run.context import Context
from stillhouse.run.schedule import Schedule
from stillhouse.selection.held_out import FEWEST_HELD_OUT, HeldOut, Split, apart_from, split
from stillhouse.settings.options import GatheringOptions
from stillhouse.stand_ins.arbitrary import arbitrary_set, fused
from stillhouse.stand_ins.balancing import ClassCounts
from stillhouse.stand_ins.kinds import Kind, kind_of
from stillhouse.stand_ins.own_images import OwnImages
from stillhouse.stand_ins.recentring import recentring_for
from stillhouse.stand_ins.relevance import Fitness, fitness, is_like_the_data, own_share
from stillhouse.stand_ins.sampler import Sampler
from stillhouse.stand_ins.teacher import Teacher

# Where images are few, a synthesized one is drawn as often as this many arbitrary ones.
_WORTH_OF_FEW = 32.0


@dataclass(frozen=True)
class Survey:
    """What depends on the clock or on the device's rounding.

    So many of the user's images were `read`, and so many arbitrary ones were `labelled`.
    """

    read: int
    split: Split
    own_share: float
    fitness: Fitness | None
    kind: Kind
    labelled: int = 0


@dataclass(frozen=True)
class Gathered:
    """`own` counts the user's images: found, used and unreadable."""

    survey: Survey
    sampler: Sampler
    held_out: HeldOut | None
    counts: ClassCounts | None
    own: dict[str, int]


def gather(
    teacher: Teacher,
    own: OwnImages,
    check: HeldOut | None,
    schedule: Schedule,
    options: GatheringOptions,
    long_rounds: bool,
    fuse_own: bool,
    context: Context,
) -> Gathered:
    """With `fuse_own`, the user's images join the arbitrary set, and otherwise have a share of each batch."""
    shape, device, batch = teacher.description.input_shape, context.hardware.device, schedule.batch
    earlier: Survey | None = context.kept.get("survey")
    context.reseed("reading")
    pictures = context.ranks.broadcast(lambda: _read(own, schedule, earlier, context))
    survey = earlier or context.by_the_leader(lambda: _survey(teacher, pictures, check, batch, options, long_rounds))
    kind, learned = survey.kind, pictures[survey.split.learned]

    sampler = Sampler(Bank(1, shape, device), Bank(schedule.bank_capacity, shape, device), Bank(1, shape, device), 0.0)
    counts = None
    if options.arbitrary:
        context.reseed("arbitrary")
        far = kind.few and (survey.fitness == "far" or kind.name == "real")
        images, labels, counts = arbitrary_set(
            _labeller(teacher, kind, batch),
            min(schedule.candidates, 2 * batch) if far else schedule.candidates // (1 + kind.few),
            schedule.per_class if options.balance else None,
            learned if fuse_own else learned[:0],
            batch,
            lambda labelled: labelled >= earlier.labelled if earlier else context.budget.past(0.25),
        )
        sampler = replace(sampler, arbitrary=Bank.of(images, labels, device), far=far)
        survey = replace(survey, labelled=sum(counts.projected))
    if len(learned) and not fuse_own:
        bank = Bank.of(learned, top_class(teacher.logits(learned, batch)), device)
        sampler = replace(sampler, own=bank, own_share=survey.own_share)
    context.kept["survey"] = survey
    judges = survey.split.judges
    held_out = HeldOut("held-out-images", pictures[judges], len(pictures) - len(learned)) if judges else None
    tally = {"found": own.found, "used": own.used, "unreadable": own.unreadable, "held_out": len(judges)}
    return Gathered(survey, replace(sampler, worth=_WORTH_OF_FEW) if kind.few else sampler, held_out, counts, tally)


def _read(own: OwnImages, schedule: Schedule, earlier: Survey | None, context: Context) -> Tensor:
    pictures: list[Tensor] = []
    deadline = context.budget.elapsed + 0.1 * (context.budget.seconds or float("inf"))
    for picture in islice(own.shuffled(), earlier.read if earlier else schedule.own_images):
        pictures.append(picture)
        if not earlier and context.budget.elapsed > deadline:
            break
    if own.unreadable:
        context.progress.note(f"Skipped {own.unreadable} unreadable image(s) in --images.")
    return torch.stack(pictures) if pictures else torch.empty(0, *own.description.input_shape).byte()


def _survey(
    teacher: Teacher, pictures: Tensor, check: HeldOut | None, batch: int, options: GatheringOptions, long_rounds: bool
) -> Survey:
    arbitrary = fused(2 * batch, teacher.description.input_shape)
    found = fitness(teacher, arbitrary, batch) if teacher.statistics else None
    parts, share, is_real = Split(list(range(len(pictures))), []), 0.0, False
    if len(pictures):
        share = own_share(teacher, pictures, arbitrary, batch)
        parts = apart_from(pictures, check) if check else parts
        if not parts.learned:
            share = 0.0
        elif is_like_the_data(teacher, share):
            learned = pictures[parts.learned]
            inner = split(learned, top_class(teacher.logits(learned, batch)).cpu())
            is_real = len(inner.judges) >= FEWEST_HELD_OUT
            # Check images judge better, and leave all of these to be learned.
            parts = parts if check else inner
    return Survey(len(pictures), parts, share, found, kind_of(is_real, found, options.recentre, long_rounds))


def _labeller(teacher: Teacher, kind: Kind, batch: int) -> Teacher:
    """Far from its statistics, the teacher gives nearly all arbitrary images one class. Re-centred, it spreads them."""
    if not kind.recentred or kind.few:
        return teacher
    images = fused(4 * batch, teacher.description.input_shape).to(teacher.hardware.device)
    return teacher.with_graph(recentring_for(teacher.graph, teacher.statistics, images).applied(teacher.graph))
