"""The first stage: the images that stand in for the real data, and those that judge."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from stillhouse.images.augmentation import shift
from stillhouse.images.bank import Bank
from stillhouse.run.context import Context
from stillhouse.run.gather import Gathered
from stillhouse.run.schedule import USUAL_LONG_STEPS, Schedule, long_rounds
from stillhouse.selection.held_out import HeldOut
from stillhouse.settings.options import SynthesisOptions
from stillhouse.stand_ins.inversion import Style, invert
from stillhouse.stand_ins.recentring import Recentring, recentring_for
from stillhouse.stand_ins.relevance import FAR, distance
from stillhouse.stand_ins.sampler import Sampler
from stillhouse.stand_ins.synthesizer import Synthesizer, Weights
from stillhouse.stand_ins.teacher import Teacher

# A refit needs few images, and so can favour the best: it draws a synthesized one as often as this many arbitrary ones.
_CARVING_WORTH = 64.0
# One style overstates what a smaller image loses, and the other understates it.
_JUDGING_STYLES: tuple[Style, ...] = ("fine", "coarse")
# A class with fewer of the user's images gets made-up ones too, with up to this share of each batch for all such.
_ENOUGH_OF_A_CLASS, _MOST_MADE_UP = 2, 0.3
_LAST_LONG_ROUND = 0.45


@dataclass
class Made:
    """What synthesis has made, for the checkpoint. None of it started from an image of the user's.

    `generator` is what the short rounds left.
    """

    synthesized: Bank
    judging: list[Tensor] = field(default_factory=list)
    long_rounds: int = 0
    short_rounds: int = 0
    generator: Weights = field(default_factory=dict)
    is_complete: bool = False


@dataclass(frozen=True)
class StandIns:
    """All that a student may be fitted to or trained on. `for_carving` is a fixed draw of them, in bytes."""

    sampler: Sampler
    for_carving: Tensor
    recentring: Recentring
    generator: Weights


class Preparation:
    def __init__(
        self, teacher: Teacher, gathered: Gathered, schedule: Schedule, synthesis: SynthesisOptions, context: Context
    ) -> None:
        self.teacher, self.schedule, self.synthesis, self.context = teacher, schedule, synthesis, context
        self.kind, self.classes = gathered.survey.kind, teacher.description.class_count
        self.made: Made = context.kept.setdefault("made", Made(gathered.sampler.synthesized))
        self.made.synthesized = self.made.synthesized.to(context.hardware.device)
        self.sampler = replace(gathered.sampler, synthesized=self.made.synthesized)
        self._wanted = torch.arange(self.classes)
        if self.kind.few and self.kind.name == "real":
            counts = self.sampler.own.labels.cpu().bincount(minlength=self.classes)
            self._wanted = self._wanted[counts < _ENOUGH_OF_A_CLASS]
            lacking = 1.0 if synthesis.student_feedback != "none" else len(self._wanted) / self.classes
            self.sampler = replace(self.sampler, own_share=1 - min(lacking / 2, _MOST_MADE_UP))

    def made_to_judge(self) -> tuple[HeldOut, list[str]]:
        """Long rounds that nothing learns from, and what stands against them."""
        made, schedule, total = self.made, self.schedule, self.schedule.judging_images
        self.context.enter("synthesizing")
        rounds = (torch.arange(total) % self.classes if total >= self.classes else _spread(self.classes, total)).chunk(
            2 * -(-total // (2 * schedule.long_batch))
        )
        while (number := len(made.judging)) < len(rounds):
            self.context.reseed(f"judging {number}")
            made.judging.append(self._inverted(rounds[number], _JUDGING_STYLES[number % 2]).cpu())
            self.context.carry_on()
        doubts = ["There was too little time to make good images to judge by."] * (
            schedule.long_steps < USUAL_LONG_STEPS / 2
        )
        if self.teacher.statistics and distance(self.teacher, made.judging[0], schedule.long_batch) > FAR:
            doubts.append("The made-up images stayed far from the teacher's batch-norm statistics.")
        return HeldOut("synthesized", torch.cat(made.judging), total), doubts

    def stand_ins(self, only_a_few: bool = False) -> StandIns:
        """With `only_a_few`, there is one long round at most, and a later call makes the rest."""
        context, made = self.context, self.made
        context.enter("synthesizing")
        if not made.is_complete:
            self._long_rounds(1 if only_a_few else None)
            self._short_rounds()
            made.is_complete = not only_a_few
            context.checkpoint()
        context.reseed("carving")
        best = replace(self.sampler, worth=_CARVING_WORTH)
        images, recentring = shift(best.sample(self.schedule.carving_images)[0], flip=True), Recentring()
        if self.kind.recentred:
            some = shift(best.sample(min(len(images), 4 * self.schedule.batch))[0], flip=True)
            recentring = context.by_the_leader(
                lambda: recentring_for(self.teacher.graph, self.teacher.statistics, some)
            )
        return StandIns(self.sampler, images, recentring, made.generator)

    def _inverted(self, classes: Tensor, style: Style) -> Tensor:
        return invert(self.teacher, classes.to(self.context.hardware.device), self.schedule.long_steps, style)

    def _long_rounds(self, most: int | None) -> None:
        made, schedule, context, styles = self.made, self.schedule, self.context, self.kind.styles
        count = min(schedule.long_batch, max(6 * len(self._wanted), 8))
        rounds = long_rounds(schedule, self.kind.long_share) if len(self._wanted) else 0
        while made.long_rounds < min(rounds, most or rounds):
            context.reseed(f"long round {made.long_rounds}")
            began, have = context.budget.elapsed, made.synthesized.labels.cpu().bincount(minlength=self.classes)
            order = self._wanted[(have[self._wanted] + torch.rand(len(self._wanted))).argsort()]
            labels = order.repeat(-(-count // len(order)))[:count]
            images = self._inverted(labels, styles[made.long_rounds % len(styles)])
            made.synthesized.add(images, labels.to(images.device))
            made.long_rounds += 1
            took = context.budget.elapsed - began
            if context.ranks.broadcast(lambda: context.budget.past(_LAST_LONG_ROUND, after=took)):  # noqa: B023
                break
            context.carry_on()

    def _short_rounds(self) -> None:
        made, context, options = self.made, self.context, self.synthesis
        if options.synthesis == "none" or (self.kind.few and options.warm_images is None):
            return
        rounds = self.schedule.warm_rounds
        if options.warm_images is None:
            rounds = max(round(rounds * (1 - self.sampler.own_share)), 1)
        context.reseed("generator")
        synthesizer = Synthesizer(self.teacher, options, self.schedule.synthesis_batch, made.generator)
        while made.short_rounds < rounds:
            context.reseed(f"short round {made.short_rounds}")
            made.synthesized.add(*synthesizer.round(self.sampler))
            made.short_rounds, made.generator = made.short_rounds + 1, synthesizer.generator_weights()
            if context.ranks.broadcast(lambda: context.budget.past(0.5)):
                break
            context.carry_on()


def _spread(classes: int, count: int) -> Tensor:
    return torch.arange(count) * classes // count
