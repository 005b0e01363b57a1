"""What a student will lose on real images, how often it will answer as the teacher does, and the verdict."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

Verdict = Literal["good", "uncertain", "failed"]

GOOD_UP_TO = 5.0
# A teacher that is never sure makes every changed answer look cheap, so the loss alone cannot vouch for a student.
_GOOD_FROM, _FAILED_UNDER = 88.0, 60.0


class Figure(NamedTuple):
    """Percentages of real images."""

    agreement: float
    low: float
    high: float


@dataclass(frozen=True)
class Loss:
    """Points of top-1. The truth is under `likely` four times in five, and under `high` nineteen times in twenty.

    `even` is what is expected where every class counts alike, however rare.
    """

    expected: float
    likely: float
    high: float
    even: float


@dataclass(frozen=True)
class Estimate:
    """`images` of different scenes counted. `classes` has a row for each class that they reached.

    `doubts` say what stands against the figures. Runs from before 0.3 have no `loss`.
    """

    agreement: float
    low: float
    high: float
    verdict: Verdict
    lost_classes: list[str]
    signals: dict[str, float]
    source: Literal["synthesized", "held-out-images", "check-images"] = "synthesized"
    images: int = 0
    doubts: list[str] = field(default_factory=list)
    classes: list[dict[str, Any]] = field(default_factory=list)
    loss: Loss | None = None

    @staticmethod
    def from_record(stored: dict[str, Any]) -> "Estimate":
        return replace(Estimate(**stored), loss=Loss(**stored["loss"]) if stored.get("loss") else None)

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

    def headline(self, speedup: float) -> str:
        speed = f"The student is {speedup:.1f} times as fast"
        if self.loss is None:
            return f"{speed}."
        lost = f"about {self.loss.expected:.1f} points of accuracy (at most {self.loss.high:.1f})"
        return f"{speed}, and should lose {lost}."


def verdict_for(agreement: float, high_loss: float, has_gaps: bool = False) -> Verdict:
    """It `has_gaps` if a class is lost or untested, or the images show too little for another reason."""
    if agreement < _FAILED_UNDER:
        return "failed"
    return "good" if high_loss <= GOOD_UP_TO and agreement >= _GOOD_FROM and not has_gaps else "uncertain"
