"""A student that has been measured, and so may ship."""

from dataclasses import dataclass
from typing import Literal

from stillhouse.selection.estimate import Estimate

# "simple" is what a user could do alone, "taught" is carved from weights that learned a smaller image, and "half-way"
# lies between the start of a training and its end.
Origin = Literal["uncut", "simple", "carved", "not refitted", "taught", "named", "half-way", "trained"]


@dataclass(frozen=True)
class Candidate:
    """`speedup` is that of its real file, where the goal calls for timing.

    For a promised agreement, the estimate owes nothing to the check images. Those candidates that were put to them
    have `checked`: their turn, on how many images they agree, and out of how many.
    """

    origin: Origin
    cuts: list[str]
    speedup: float | None
    estimate: Estimate
    checked: tuple[int, int, int] | None = None


@dataclass(frozen=True)
class Row:
    """A candidate as `preview` and the record list it. `loss` is expected, in points, and the rest is agreement."""

    speedup: float | None
    loss: float
    loss_high: float
    agreement: float
    low: float
    high: float
    cuts: list[str]


def row_of(candidate: Candidate) -> Row:
    found = candidate.estimate
    assert found.loss is not None
    cuts = [f"{cut} alone" for cut in candidate.cuts] if candidate.origin == "simple" else candidate.cuts
    speedup = candidate.speedup and round(candidate.speedup, 2)
    return Row(speedup, found.loss.expected, found.loss.high, found.agreement, found.low, found.high, cuts)
