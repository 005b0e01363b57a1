"""The first stage: the images that stand in for the real data."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from stillhouse.images.augmentation import shift
from stillhouse.images.bank import Bank
from stillhouse.models.classifier import top_class
from stillhouse.run.context import Context
from stillhouse.run.schedule import MOST_LONG_ROUNDS, Schedule, long_rounds
from stillhouse.settings.options import GatheringOptions, SynthesisOptions
from stillhouse.stand_ins.arbitrary import arbitrary_set, fused
from stillhouse.stand_ins.balancing import ClassCounts
from stillhouse.stand_ins.held_out import HeldOut, with_moved_copies
from stillhouse.stand_ins.inversion import invert
from stillhouse.stand_ins.own_images import OwnImages
from stillhouse.stand_ins.recentring import Recentring, recentring_for
from stillhouse.stand_ins.relevance import distance, fitness, own_share
from stillhouse.stand_ins.sampler import Sampler
from stillhouse.stand_ins.synthesizer import Synthesizer, Weights
from stillhouse.stand_ins.teacher import Teacher

# So many different made-up images, near the teacher's statistics, count for half as much as real ones.
_MANY = 1500
# A refit needs few images, and so can favour the best: it draws a synthesized one as often as this many arbitrary ones.
CARVING_WORTH = 64.0
_MOSTLY_OWN = 0.6
# Students are judged on the CPU, however many images a GPU makes.
_FEWEST_HELD_OUT, _MOST_HELD_OUT, _JUDGED = 8, 64, 32


@dataclass(frozen=True)
class Gathered:
    """The stand-ins so far. `own` counts the user's images: found, used and unreadable.

    `is_fit` says that the arbitrary images are like the teacher's data. `inverted` has the
    images and classes of each long round. They are trained on if the run is `inverting`.
    `generator` is what `rounds` of short ones left.
    """

    schedule: Schedule
    sampler: Sampler
    counts: ClassCounts | None
    own: dict[str, int]
    own_held_out: Tensor
    generator: Weights
    is_fit: bool = False
    recentring: bool = False
    inverting: bool = False
    inverted: tuple[tuple[Tensor, Tensor], ...] = ()
    rounds: int = 0


@dataclass(frozen=True)
class StandIns:
    """`distance` is that of the best of them from the teacher's batch-norm statistics, if it has any."""

    schedule: Schedule
    sampler: Sampler
    counts: ClassCounts | None
    own: dict[str, int]
    generator: Weights
    held_out: HeldOut
    recentring: Recentring
    distance: float | None


def prepare(
    teacher: Teacher,
    own: OwnImages,
    schedule: Schedule,
    gathering: GatheringOptions,
    synthesis: SynthesisOptions,
    context: Context,
) -> StandIns:
    so_far: Gathered | None = context.half_done()
    synthesizer = None
    if synthesis.synthesis != "none":
        synthesizer = Synthesizer(teacher, synthesis, schedule.synthesis_batch, so_far.generator if so_far else None)
    if so_far:
        so_far = replace(so_far, sampler=so_far.sampler.to(context.hardware.device))
    else:
        context.enter("gathering")
        so_far = _gather(teacher, own, schedule, gathering, synthesis, context)
        so_far = replace(so_far, generator=synthesizer.generator_weights() if synthesizer else {})
    context.enter("synthesizing")
    so_far = _invert(teacher, so_far, context)
    sampler = so_far.sampler
    warm_rounds = 0 if so_far.inverting else max(round(schedule.warm_rounds * (1 - sampler.own_share)), 1)
    warm_rounds = schedule.warm_rounds if synthesis.warm_images is not None and not sampler.far else warm_rounds
    while synthesizer and so_far.rounds < context.ranks.broadcast(lambda: warm_rounds):
        sampler.synthesized.add(*synthesizer.round(sampler))
        so_far = replace(so_far, rounds=so_far.rounds + 1, generator=synthesizer.generator_weights())
        if context.ranks.broadcast(lambda: context.budget.past(0.5)):
            break
        context.carry_on(lambda: so_far)  # noqa: B023
    return _finished(teacher, so_far, context)


def _gather(
    teacher: Teacher,
    own: OwnImages,
    schedule: Schedule,
    options: GatheringOptions,
    synthesis: SynthesisOptions,
    context: Context,
) -> Gathered:
    shape, device, batch = teacher.description.input_shape, context.hardware.device, schedule.batch
    sampler = Sampler(Bank(1, shape, device), Bank(schedule.bank_capacity, shape, device), Bank(1, shape, device), 0.0)
    pictures = context.ranks.broadcast(lambda: _read(own, min(schedule.candidates, schedule.bank_capacity), context))
    tally = {"found": own.found, "used": own.used, "unreadable": own.unreadable}
    if not options.arbitrary:
        return Gathered(schedule, sampler, None, tally, pictures[:0], {})
    # Where images are synthesized too, the user's get a share of their own, so that a few are not lost.
    apart = synthesis.synthesis != "none"
    found = context.ranks.broadcast(lambda: teacher.statistics and fitness(teacher, fused(2 * batch, shape), batch))
    recentring = options.recentre and found in ("dull", "far")
    inverting = recentring and synthesis.synthesis == "pixels"
    far = inverting and found == "far"
    images, labels, counts = arbitrary_set(
        teacher,
        min(schedule.candidates, 4 * batch) if far else schedule.candidates // (1 + inverting),
        schedule.per_class if options.balance else None,
        pictures[:0] if apart else pictures,
        batch,
        lambda: context.budget.past(0.25),
    )
    sampler, aside = replace(sampler, arbitrary=Bank.of(images, labels, device), far=far), 0
    if apart and len(pictures):
        share = context.ranks.broadcast(lambda: own_share(teacher, pictures, images, batch))
        aside = min(len(pictures) // 7, 2 * _MOST_HELD_OUT) if share >= _MOSTLY_OWN and len(pictures) >= 14 else 0
        bank = Bank.of(pictures[aside:], top_class(teacher.logits(pictures[aside:], batch)), device)
        sampler = replace(sampler, own=bank, own_share=share)
    return Gathered(schedule, sampler, counts, tally, pictures[:aside], {}, found == "good", recentring, inverting)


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


def _invert(teacher: Teacher, so_far: Gathered, context: Context) -> Gathered:
    """Every run has a long round or so, to be judged by. Where they are trained on, they take half the work."""
    schedule, sampler, classes = so_far.schedule, so_far.sampler, teacher.description.class_count
    need = (1 - sampler.own_share) * so_far.inverting
    (rounds, steps), budget = long_rounds(schedule, need), context.budget
    # The clock knows better than the schedule how many rounds fit.
    rounds = MOST_LONG_ROUNDS if budget.seconds and need > 0.5 else rounds
    while len(so_far.inverted) < rounds:
        began = budget.elapsed
        made = torch.cat([torch.zeros(0).long(), *(labels for _, labels in so_far.inverted)])
        order = (made.bincount(minlength=classes) + torch.rand(classes)).argsort()
        labels = order.repeat(-(-schedule.long_batch // classes))[: schedule.long_batch]
        images = invert(teacher, labels.to(context.hardware.device), steps).cpu()
        so_far = replace(so_far, inverted=(*so_far.inverted, (images, labels)))
        if context.ranks.broadcast(partial(budget.past, 0.55, after=budget.elapsed - began)):
            break
        context.carry_on(lambda: so_far)  # noqa: B023
    return so_far


def _finished(teacher: Teacher, so_far: Gathered, context: Context) -> StandIns:
    schedule, sampler, device = so_far.schedule, so_far.sampler, context.hardware.device
    images, labels = (torch.cat(parts) for parts in zip(*so_far.inverted, strict=True))
    judged, real = images, so_far.own_held_out
    if so_far.inverting:
        aside = 0 if len(real) else min(max(len(images) // 5, _FEWEST_HELD_OUT), len(images) // 2, _MOST_HELD_OUT)
        sampler.synthesized.add(images[aside:].to(device), labels[aside:].to(device))
        judged = images[:aside]
    judged = with_moved_copies(real if len(real) else judged[:_MOST_HELD_OUT], _JUDGED)
    made_up = len(sampler.arbitrary) + len(sampler.synthesized) if so_far.is_fit else 0
    if not len(real) and not sampler.far:
        count = len(judged) // (1 + 3 * so_far.inverting)
        judged = torch.cat([judged, fused(min(count, 4 * schedule.batch), teacher.description.input_shape)])
    realism = 1.0 if len(real) else made_up**2 / (made_up**2 + _MANY**2)
    by_class = with_moved_copies(images[: 4 * _MOST_HELD_OUT], 0)
    if len(real):
        # Real images show a lost class best, so made-up ones serve only for the classes that those miss.
        missed = images[~torch.isin(labels, sampler.own.labels.cpu())]
        by_class = torch.cat([real, sampler.own.images[: 4 * _MOST_HELD_OUT].cpu(), missed, missed.roll(1, 3)])
    held_out = HeldOut(judged[torch.randperm(len(judged))], by_class, realism, by_class[:64] if len(real) else None)

    recentring, gap = Recentring(), None
    if teacher.statistics:
        gap = distance(teacher, real if len(real) else images[: 2 * schedule.long_batch], schedule.long_batch)
    if so_far.recentring and sampler.own_share < _MOSTLY_OWN:
        pool = shift(sampler.sample(min(schedule.carving_images, 4 * schedule.batch), CARVING_WORTH)[0], flip=True)
        recentring = recentring_for(teacher.graph, teacher.statistics, pool)
    held_out, recentring = context.ranks.broadcast(lambda: (held_out, recentring))
    return StandIns(schedule, sampler, so_far.counts, so_far.own, so_far.generator, held_out, recentring, gap)
