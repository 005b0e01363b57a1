"""How much of a run is left: by the clock, or by the count of steps."""

import time
from typing import Any


class Budget:
    """With `steps`, the clock decides nothing, and so the run repeats exactly."""

    def __init__(self, seconds: float | None, steps: int | None, started: float) -> None:
        self.seconds, self.steps = seconds, steps
        self._started = started
        self.training_began: float | None = None

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def state_dict(self) -> dict[str, Any]:
        return {"elapsed": self.elapsed, "training_began": self.training_began}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The clock goes on from the checkpoint: loading a second time is not charged."""
        self._started, self.training_began = time.monotonic() - state["elapsed"], state["training_began"]

    def past(self, share: float, after: float = 0.0) -> bool:
        """Whether this share of a time budget is gone, or will be `after` so many seconds."""
        return self.seconds is not None and self.elapsed + after >= share * self.seconds

    def training_progress(self, step: int) -> float:
        """From 0 at the first training step to 1 at the budget's end."""
        if self.training_began is None:
            self.training_began = self.elapsed
        if self.seconds is None:
            return step / (self.steps or 1)
        return (self.elapsed - self.training_began) / max(self.seconds - self.training_began, 1e-9)

    def seconds_left(self, step: int) -> float | None:
        if self.seconds is not None:
            return max(self.seconds - self.elapsed, 0.0)
        if self.training_began is None or not step or not self.steps:
            return None
        return (self.elapsed - self.training_began) * (self.steps - step) / step
