"""What the stages of a run share: the clock, the ranks, the progress line and the checkpoint."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from stillhouse.graph.hardware import Hardware
from stillhouse.progress import Progress
from stillhouse.training.budget import Budget
from stillhouse.training.ranks import Ranks

State = dict[str, Any]
T = TypeVar("T")

CHECKPOINT_SECONDS = 30.0


class Context:
    def __init__(
        self,
        budget: Budget,
        ranks: Ranks,
        hardware: Hardware,
        progress: Progress,
        save: Callable[[list[State]], None],
        saved: State | None = None,
    ) -> None:
        """`save` gets the state of every rank, and `saved` is this rank's."""
        self.budget, self.ranks, self.hardware, self.progress = budget, ranks, hardware, progress
        self._save, self._saved, self._saved_at = save, saved, time.monotonic()
        self._done: State = saved["done"] if saved else {}
        self.seconds: dict[str, float] = saved["seconds"] if saved else {}
        self.step: int = saved["step"] if saved else 0
        if saved:
            budget.load_state_dict(saved["budget"])
            hardware.set_random_state(saved["random"])
        self._phase, self._phase_began = "loading", budget.elapsed if saved else 0.0

    def stage(self, name: str, compute: Callable[[], T]) -> T:
        """A stage's value is its checkpoint: one that an earlier process finished is not run again."""
        if name not in self._done:
            self._done[name] = compute()
            self._write(None)
        return self._done[name]

    def half_done(self) -> Any:
        """What the current stage last gave `carry_on` in an earlier process, or None."""
        return self._saved["half_done"] if self._saved else None

    def rewind_randomness(self) -> None:
        """For a stage that drew random numbers while it rebuilt its half-done state."""
        if self._saved:
            self.hardware.set_random_state(self._saved["random"])

    def enter(self, phase: str) -> None:
        """The time from here on counts for this phase."""
        now = self.budget.elapsed
        self.seconds[self._phase] = self.seconds.get(self._phase, 0.0) + now - self._phase_began
        self._phase, self._phase_began = phase, now
        training = phase == "training" and self.step
        self.progress.show(phase, self.budget.seconds_left(self.step), f"step {self.step}" if training else "")

    def carry_on(self, half_done: Callable[[], Any]) -> None:
        """Between steps: shows progress, and writes a checkpoint when one is due."""
        self.enter(self._phase)
        if self.ranks.broadcast(lambda: time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS):
            self._write(half_done())

    def _write(self, half_done: Any) -> None:
        self.enter(self._phase)
        state = {
            "done": self._done,
            "half_done": half_done,
            "step": self.step,
            "budget": self.budget.state_dict(),
            "seconds": self.seconds,
            "random": self.hardware.random_state(),
        }
        states = self.ranks.gathered(state)
        self.ranks.broadcast(lambda: self._save(states))
        self._saved, self._saved_at = None, time.monotonic()
