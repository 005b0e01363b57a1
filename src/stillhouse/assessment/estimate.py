"""How often the student will answer as the teacher does on real images, judged without any.

`calibration.json` turns signals measured on held-out synthesized images into a figure and a range.
`benchmarks/calibrate.py` rebuilds it.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from stillhouse.assessment.signals import Answers, measure_signals
from stillhouse.models.classifier import Description, top_class

CALIBRATION_FILE = Path(__file__).with_name("calibration.json")
Verdict = Literal["good", "uncertain", "failed"]

_GOOD_FROM, _FAILED_UNDER = 80.0, 60.0
_FEWEST_TO_JUDGE_A_CLASS, _LOST_UNDER = 5, 0.2


@dataclass(frozen=True)
class Estimate:
    """Percentages of real images."""

    agreement: float
    low: float
    high: float
    verdict: Verdict
    lost_classes: list[str]
    signals: dict[str, float]

    @property
    def sentence(self) -> str:
        figure = (
            f"agree with the teacher on about {self.agreement:.0f}% of real images ({self.low:.0f} to {self.high:.0f})"
        )
        return {
            "good": f"The student looks good: it should {figure}.",
            "uncertain": f"The student is uncertain, so test it before you ship it: it should {figure}.",
            "failed": f"The student has probably FAILED: it may {figure}. Try a milder target or a longer budget.",
        }[self.verdict]


def predicted(signals: dict[str, float], calibration: dict[str, Any]) -> tuple[float, float, float]:
    """The agreement, and the low and high ends of its range."""
    log_odds = calibration["intercept"] + sum(weight * signals[name] for name, weight in calibration["weights"].items())
    agreement, low, high = (100 / (1 + math.exp(-log_odds - side * calibration["spread"])) for side in (0, -1, 1))
    return round(agreement, 1), round(low, 1), round(high, 1)


def verdict_for(agreement: float, low: float) -> Verdict:
    return "failed" if agreement < _FAILED_UNDER else "good" if low >= _GOOD_FROM else "uncertain"


def lost_classes(student: Tensor, teacher: Tensor, description: Description) -> list[str]:
    """Classes that the teacher sees in several images, and the student in hardly any of those."""
    if description.multi_label:
        seen, kept = (teacher > 0).sum(0), ((teacher > 0) & (student > 0)).sum(0)
    else:
        answers, count = top_class(teacher), description.class_count
        seen, kept = answers.bincount(minlength=count), answers[answers == top_class(student)].bincount(minlength=count)
    lost = torch.nonzero((seen >= _FEWEST_TO_JUDGE_A_CLASS) & (kept < _LOST_UNDER * seen))
    return [description.class_names[index] for index in lost.flatten().tolist()]


def estimate(answers: Answers, description: Description) -> Estimate:
    signals = measure_signals(answers, description)
    agreement, low, high = predicted(signals, json.loads(CALIBRATION_FILE.read_bytes()))
    lost = lost_classes(answers.student_moved, answers.guide_moved, description)
    verdict = verdict_for(agreement, low)
    return Estimate(agreement, low, high, "uncertain" if lost and verdict == "good" else verdict, lost, signals)
