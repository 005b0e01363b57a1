"""What a run is after. The search steers by it, and `selection.choosing` decides by it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Goal:
    """The least loss at a `speedup`, a `shrink` or an earlier `plan`, or the most speed at a `loss` or an `agreement`.

    With none of these, the student is a named one, or the search climbs a `ladder` of losses to show them all.
    An agreement is `promised` where check images can test it.
    """

    speedup: float | None = None
    shrink: float | None = None
    plan: dict[str, Any] | None = None
    loss: float | None = None
    agreement: float | None = None
    promised: bool = False
    ladder: tuple[float, ...] = ()

    @property
    def seeks_speed(self) -> bool:
        return bool(self.loss or self.agreement or self.ladder)

    @property
    def is_timed(self) -> bool:
        return self.seeks_speed or bool(self.speedup)
