"""Measures a student against the teacher at its full size, on held-out images."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from scipy.special import gammaincinv
from torch import Tensor

from stillhouse.carving.students import Traits
from stillhouse.images.augmentation import varied
from stillhouse.images.bank import to_bytes
from stillhouse.models.logits import agreeing, expected_losses
from stillhouse.selection.check_images import exact_figure
from stillhouse.selection.classes import by_class, even_weights, lost, untested
from stillhouse.selection.estimate import Estimate, Figure, Loss, verdict_for
from stillhouse.selection.held_out import HeldOut
from stillhouse.selection.rates import Range, believed, stored_calibration, suggested
from stillhouse.selection.signals import RUINED, Signals, circumstances, on_made_up_images, on_real_images, sources_of
from stillhouse.stand_ins.teacher import Teacher

# Images, in bytes, to a student's logits.
Answer = Callable[[Tensor], Tensor]

_VIEWS, _BLENDED, _MOST_VALUES = 128, 0.3, 2**25
# Of real images, the first so many get so many further views each.
_MOST_VARIED, REAL_COPIES = 32, 3
_WIDER_IN_DOUBT, _ALL_BUT_THE_TEACHER = 1.25, 0.005
# Where the teacher is never sure, its probabilities understate what a changed answer costs.
_LEAST_COST = 0.2
_USUAL_COST, _MOST_NAMED = 0.8, 5


class Judge:
    def __init__(
        self,
        teacher: Teacher,
        held_out: HeldOut,
        batch: int,
        doubts: Sequence[str] = (),
        flatters: bool = False,
        is_far: bool = False,
    ) -> None:
        """`doubts` say why made-up images are worse than usual, and widen the ranges.

        Such images `flatter` a student that learned from others that were made in the same way. `is_far` is
        for a teacher whose statistics show that arbitrary images will not do.
        """
        self.held_out, self.description, self.doubts = held_out, teacher.description, list(doubts)
        self.is_real, self.count = held_out.source != "synthesized", len(held_out.images)
        self.flatters, self._is_far = flatters and not self.is_real, is_far
        # Varied views steady the signals. They never count as further images.
        self._varied = some = min(self.count, _MOST_VARIED) if self.is_real else self.count
        copies = max(min(_VIEWS, _MOST_VALUES // held_out.images[0].numel()) // some - 1, 0)
        self._sources = sources_of(some, min(copies, REAL_COPIES) if self.is_real else copies)
        shuffled = (held_out.images[each] / 255 for each in self._sources.split(some)[1:])
        self.views = torch.cat([held_out.images, *(to_bytes(varied(each, _BLENDED)) for each in shuffled)])
        self.truth = teacher.exact_logits(self.views, batch)
        self._tested = slice(self.count if self.is_real else None)
        self._gaps = self._untested_classes()

    def agreeing(self, answer: Answer) -> int:
        return int(agreeing(answer(self.held_out.images), self.truth[: self.count], self.description).sum())

    def estimate(self, answer: Answer, traits: Traits, looks: float = 1) -> Estimate:
        """`looks` is how many students any check images have chosen among."""
        return self.estimate_from(answer(self.views), traits, looks)

    def of_the_teacher(self) -> Estimate:
        """What the images and the calibration leave open even where no answer changes."""
        return self.estimate_from(self.truth, Traits())

    def estimate_from(self, logits: Tensor, traits: Traits, looks: float = 1) -> Estimate:
        logits, description = logits.nan_to_num(0.0, 1e4, -1e4), self.description
        real = slice(self.count if self.is_real else 0)
        changed = (~agreeing(logits, self.truth, description)).float()[real]
        losses = expected_losses(logits, self.truth, description)[real]
        costs, plain = losses.maximum(_LEAST_COST * changed), torch.full_like(changed, 1 / self.count)
        signals, evenly = self._signals(logits, traits)

        points, changes = self._range("loss", signals, costs, plain), self._range("changed", signals, changed, plain)
        weights = even_weights(self.truth[real], description) if self.is_real else plain
        loss = Loss(points.middle, points.likely, points.high, self._range("loss", evenly, costs, weights).middle)
        figure = Figure(*(round(100 - each, 1) for each in (changes.middle, changes.high, changes.low)))
        if self.held_out.source == "check-images":
            figure = exact_figure(self.count - int(changed.sum()), self.count, looks)
            loss = replace(loss, expected=100 * float(losses.mean()), high=max(loss.high, _unaided_high(costs)))
            loss = replace(loss, likely=max(loss.likely, loss.expected))
        loss = Loss(*(round(each, 2) for each in (loss.expected, loss.likely, loss.high, loss.even)))

        rows, gaps = by_class(logits[self._tested], self.truth[self._tested], description), self._gaps
        verdict = verdict_for(figure.agreement, loss.high, bool(gaps or lost(rows)))
        source, doubts = self.held_out.source, gaps + self.doubts
        return Estimate(*figure, verdict, lost(rows), signals, source, self.count, doubts, rows, loss)

    def could_vouch_for_training(self, start: Estimate) -> bool:
        """Of a student with cut layers. Images that flatter it show a gain only where it began as a ruin."""
        return not self.flatters or start.signals["changed"] > RUINED

    def _signals(self, logits: Tensor, traits: Traits) -> tuple[Signals, Signals]:
        """With each image counting alike, and with each class. Made-up images have no other shares than even ones."""
        description, some = self.description, self._varied
        if not self.is_real:
            signals = on_made_up_images(logits, self.truth, some, description)
            signals |= circumstances(traits if self.flatters else Traits(), signals["moved"], self._is_far)
            return signals, signals
        ours, theirs = (torch.cat([each[:some], each[self.count :]]) for each in (logits, self.truth))
        plain, even = torch.full([some], 1 / some), even_weights(theirs[:some], description)
        signals, evenly = (on_real_images(ours, theirs, self._sources, each, description) for each in (plain, even))
        return signals | {"fitted": traits.fitted}, evenly | {"fitted": traits.fitted}

    def _range(self, rate: str, signals: Signals, costs: Tensor, weights: Tensor) -> Range:
        fit = stored_calibration()["real" if self.is_real else "synthesized"][rate]
        spread = fit["spread"] * _WIDER_IN_DOUBT ** (bool(self.doubts) + bool(self._gaps))
        if rate == "changed" and signals["moved"] < _ALL_BUT_THE_TEACHER:
            # The spread comes from images near a border, and so small a move crosses hardly any.
            spread /= 2
        # The calibration's real images were a dozen or more. The error on fewer is less sure.
        spread = math.hypot(spread, math.sqrt(2 * max(1 / self.count - 1 / 12, 0)))
        return believed(suggested(signals, fit["weights"]), spread, costs.double().numpy(), weights.double().numpy())

    def _untested_classes(self) -> list[str]:
        truth, description = self.truth[self._tested], self.description
        if not (names := untested(truth, description)):
            return []
        if len(names) >= description.class_count - 1 and not description.multi_label:
            return ["The teacher gave one answer for every image tried, so agreement on them shows little."]
        kind = {"check-images": "check", "held-out-images": "held-out", "synthesized": "made-up"}[self.held_out.source]
        shown = "; ".join(names[:_MOST_NAMED]) + "; and others" * (len(names) > _MOST_NAMED)
        return [f"No {kind} image falls into {len(names)} of the classes, which are untested: {shown}."]


def _unaided_high(costs: Tensor) -> float:
    """The high end by a Poisson count of the costs alone, so that no calibration can vouch for too few images."""
    event = float((costs.square().sum() + _USUAL_COST**2) / (costs.sum() + _USUAL_COST))
    return min(100 * event * float(gammaincinv(float(costs.sum()) / event + 1, 0.95)) / len(costs), 100.0)
