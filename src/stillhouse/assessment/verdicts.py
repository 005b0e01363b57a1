"""Examines the file that would ship against the teacher at its full size: on check images, or else on stand-ins."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from stillhouse.assessment.check_images import TRAINED_LOOKS, exact_figure
from stillhouse.assessment.classes import by_class, lost
from stillhouse.assessment.estimate import Estimate, Figure, predicted, stored_calibration, verdict_for
from stillhouse.carving.carving import Candidate
from stillhouse.carving.students import Student
from stillhouse.errors import DivergedError
from stillhouse.graph.network import Network
from stillhouse.models.classifier import top_class
from stillhouse.models.logits import agreeing
from stillhouse.runtime.sessions import file_logits
from stillhouse.stand_ins.held_out import Errors, Judge, spread_error
from stillhouse.stand_ins.relevance import FAR

# A few dozen images cannot tell shares apart beyond these, nor is one ruined student worse than another.
_TELLING_SHARES, _WORST_ERROR = (0.05, 0.985), 1.5
_SLIGHT_ERROR = 0.004
_ONE_ANSWER = "The teacher gave one answer for every image tried, so agreement on them shows little."


class Examiner:
    def __init__(self, judge: Judge, distance: float | None, check: Tensor | None, least: float | None) -> None:
        """`distance` is the stand-ins' from the statistics, and `least` the agreement that the user asked for."""
        self.judge, self.distance, self.check, self.least = judge, distance, check, least
        self.description = judge.teacher.description
        self._images = judge.held_out.by_class if check is None else check
        # In float32: the agreement that is stated must be the one that `evaluate` finds.
        network, hardware = judge.teacher.hardware.network(judge.teacher.graph, ()), judge.teacher.hardware
        self._truth = _logits(network, map(hardware.floats, self._images.split(judge.batch)))
        self.doubts = self._doubts()

    def figure(self, student: Student, errors: Errors, looks: float = 1) -> Figure:
        return self._figure(self._agreeing(student), errors, looks)

    def rank(self, candidate: Candidate) -> float:
        """Lower is better."""
        if self.check is None:
            return self.judge.promise(candidate.errors.from_guide, candidate.errors.of_guide)
        return self._error_on_check(candidate.student)

    def prefers(self, trained: Student, start: Student, is_better_on_stand_ins: bool) -> bool:
        if self.check is None:
            return is_better_on_stand_ins
        if self.least is None:
            return self._error_on_check(trained) < self._error_on_check(start)
        same = self._agreeing(trained)
        return is_better_on_stand_ins and exact_figure(int(same.sum()), len(same), TRAINED_LOOKS).low >= self.least

    def estimate(self, student: Student, looks: float = 1) -> Estimate:
        """`looks` is how many students the check images chose among."""
        answers = self._answers(student)
        if not answers.isfinite().all():
            raise DivergedError(
                "the student's outputs are not finite, so it was not saved: try a lower --learning-rate"
            )
        errors, same = student.errors(self.judge), agreeing(answers, self._truth, self.description)
        figure, rows = self._figure(same, errors, looks), by_class(answers, self._truth, self.description)
        verdict = verdict_for(figure.agreement, figure.low, bool(lost(rows)) or _ONE_ANSWER in self.doubts)
        found = Estimate(*figure, verdict, lost(rows), self._signals(same, errors), doubts=self.doubts, classes=rows)
        source = "synthesized" if self.check is None else "check-images"
        return replace(found, source=source, images=len(self._images))  # type: ignore[arg-type]

    def _signals(self, same: Tensor, errors: Errors) -> dict[str, float]:
        shares = torch.tensor([float(same.float().mean()), errors.agreeing]).clamp(*_TELLING_SHARES)
        # Where so few images all agree, the error tells the rest: changed answers fall with its square root.
        beyond = max(math.log(_SLIGHT_ERROR / max(errors.from_teacher, 1e-6)), 0) / 2
        return {"agreeing": float(shares.logit().mean()) + beyond, "error": min(errors.from_teacher, _WORST_ERROR)}

    def _figure(self, same: Tensor, errors: Errors, looks: float) -> Figure:
        if self.check is None:
            return predicted(self._signals(same, errors), stored_calibration(), bool(self.doubts))
        return exact_figure(int(same.sum()), len(same), looks)

    def _answers(self, student: Student) -> Tensor:
        return file_logits(student.file(), self._images)

    def _agreeing(self, student: Student) -> Tensor:
        return agreeing(self._answers(student), self._truth, self.description)

    def _error_on_check(self, student: Student) -> float:
        return spread_error(self._answers(student), self._truth, self.description.multi_label)

    def _doubts(self) -> list[str]:
        answers = (self._truth > 0).unique(dim=0) if self.description.multi_label else top_class(self._truth).unique()
        doubts = [_ONE_ANSWER] * (len(answers) == 1)
        missed = self.description.class_count - len(by_class(self._truth, self._truth, self.description))
        if self.check is not None:
            return doubts + [f"No check image falls into {missed} of the classes."] * bool(missed)
        if self.distance is None and self.judge.held_out.realism < 0.5:
            doubts.append("The teacher stores no batch-norm statistics, so the stand-ins may be unlike its data.")
        elif self.distance is not None and self.distance > FAR:
            doubts.append("The stand-ins stayed far from the teacher's batch-norm statistics.")
        if missed > self.description.class_count / 3:
            doubts.append(f"No stand-in reached {missed} of the classes.")
        return doubts


@torch.no_grad()
def _logits(network: Network, batches: Iterable[Tensor]) -> Tensor:
    return torch.cat([network(batch) for batch in batches]).cpu()
