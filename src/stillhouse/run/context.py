"""What the stages of a run share: the clock, the ranks, the seed, the progress line and the checkpoint."""

import time
import zlib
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
        seed: int = 0,
        save: Callable[[list[State]], None] | None = None,
        saved: State | None = None,
    ) -> None:
        """`save` gets the state of every rank, and `saved` is this rank's."""
        self.budget, self.ranks, self.hardware, self.progress = budget, ranks, hardware, progress
        self._seed, self._save, self._due = seed, save, time.perf_counter() + CHECKPOINT_SECONDS
        # All that a checkpoint holds of the stages. None of the user's images may be in it.
        self.kept: State = saved["kept"] if saved else {}
        self.seconds: dict[str, float] = saved["seconds"] if saved else {}
        self.step: int = saved["step"] if saved else 0
        if saved:
            budget.go_on_from(saved["elapsed"])
        self._phase, self._phase_began = "loading", budget.elapsed if saved else 0.0

    def seed_for(self, work: str) -> int:
        return (self._seed * self.ranks.count + self.ranks.rank + (zlib.crc32(work.encode()) << 24)) % 2**62

    def reseed(self, work: str) -> None:
        """Each piece of work has random numbers of its own, so it comes out alike whatever was done before it."""
        self.hardware.seed(self.seed_for(work))

    def by_the_leader(self, work: Callable[[], T]) -> T:
        """The first rank does it, on all cores, and every rank gets the result."""
        with self.ranks.on_all_cores():
            return self.ranks.broadcast(work)

    def enter(self, phase: str) -> None:
        """The time from here on counts for this phase."""
        now = self.budget.elapsed
        self.seconds[self._phase] = self.seconds.get(self._phase, 0.0) + now - self._phase_began
        self._phase, self._phase_began = phase, now
        left = self.budget.seconds_left if self.budget.seconds else None
        self.progress.show(phase, left, f"step {self.step}" if phase == "training" and self.step else "")

    def carry_on(self, **values: Callable[[], Any]) -> None:
        """Between steps: shows progress, and writes a checkpoint when one is due, with these values too."""
        self.enter(self._phase)
        if self.ranks.broadcast(lambda: time.perf_counter() >= self._due):
            self.checkpoint(**{name: value() for name, value in values.items()})

    def checkpoint(self, **values: Any) -> None:
        self.enter(self._phase)
        began = time.perf_counter()
        if save := self._save:
            state = {"step": self.step, "elapsed": self.budget.elapsed, "seconds": self.seconds}
            states = self.ranks.gathered(state | {"kept": self.kept | values})
            self.ranks.broadcast(lambda: save(states))
        # A large one, which takes over a second to write, comes less often.
        self._due = time.perf_counter() + CHECKPOINT_SECONDS * max(time.perf_counter() - began, 1.0)
