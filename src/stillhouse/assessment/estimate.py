"""How often the student will answer as the teacher does on real images, and the verdict that follows.

Without real images, `calibration.json` turns signals measured on held-out stand-ins into a figure and a range.
`benchmarks/calibrate.py` rebuilds it.
"""

import json
import math
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

CALIBRATION_FILE = Path(__file__).with_name("calibration.json")
Verdict = Literal["good", "uncertain", "failed"]

GOOD_FROM, _FAILED_UNDER = 90.0, 60.0
_WIDER_IN_DOUBT = 1.25


class Figure(NamedTuple):
    """Percentages of real images."""

    agreement: float
    low: float
    high: float


@dataclass(frozen=True)
class Estimate:
    """`doubts` say why the range is wider than usual. `classes` has a row for each class that the images reached."""

    agreement: float
    low: float
    high: float
    verdict: Verdict
    lost_classes: list[str]
    signals: dict[str, float]
    source: Literal["synthesized", "check-images"] = "synthesized"
    images: int = 0
    doubts: list[str] = field(default_factory=list)
    classes: list[dict[str, Any]] = field(default_factory=list)

    @property
    def sentence(self) -> str:
        ends = f"({self.low:.0f} to {self.high:.0f})"
        figure = f"it should agree with the teacher on about {self.agreement:.0f}% of real images {ends}"
        if self.source == "check-images":
            figure = f"it agrees with the teacher on {self.agreement:.0f}% of the {self.images} check images {ends}"
        return {
            "good": f"The student looks good: {figure}.",
            "uncertain": f"The student is uncertain, so test it before you ship it: {figure}.",
            "failed": f"The student has probably FAILED: {figure}.",
        }[self.verdict]


@cache
def stored_calibration() -> dict[str, Any]:
    return json.loads(CALIBRATION_FILE.read_bytes())


def predicted(signals: dict[str, float], calibration: dict[str, Any], in_doubt: bool = False) -> Figure:
    log_odds = calibration["intercept"] + sum(weight * signals[name] for name, weight in calibration["weights"].items())
    wider = _WIDER_IN_DOUBT if in_doubt else 1
    offsets = 0, -wider * calibration["below"], wider * calibration["above"]
    return Figure(*(round(100 / (1 + math.exp(-log_odds - offset)), 1) for offset in offsets))


def verdict_for(agreement: float, low: float, has_lost_classes: bool = False) -> Verdict:
    if agreement < _FAILED_UNDER:
        return "failed"
    return "good" if low >= GOOD_FROM and not has_lost_classes else "uncertain"
