"""How much of a run is left, and how long one training within it lasts."""

import math
import time
from dataclasses import dataclass


class Budget:
    """With `steps`, the clock decides nothing, and so the run repeats exactly."""

    def __init__(self, seconds: float | None, steps: int | None, started: float) -> None:
        """`started` is a `time.perf_counter()`."""
        self.seconds, self.steps, self._started = seconds, steps, started

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    @property
    def seconds_left(self) -> float:
        return math.inf if self.seconds is None else max(self.seconds - self.elapsed, 0.0)

    def go_on_from(self, elapsed: float) -> None:
        """Loading a second time is not charged."""
        self._started = time.perf_counter() - elapsed

    def past(self, share: float, after: float = 0.0) -> bool:
        """Whether this share of a time budget is gone, or will be `after` so many seconds."""
        return self.seconds is not None and self.elapsed + after >= share * self.seconds


@dataclass(frozen=True)
class Stint:
    """One training. It ends after so many `steps` or `seconds`, whichever come first, from the time that it `began`."""

    steps: float
    seconds: float
    began: float

    def progress(self, step: int, elapsed: float) -> float:
        return max(step / self.steps, (elapsed - self.began) / max(self.seconds, 1e-9))
