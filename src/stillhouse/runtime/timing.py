"""Times calls against each other, on a machine that may be busy with other work."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

_AGREEING, _DISAGREEING, _MOST_SPELLS = 1.04, 1.15, 5
# Calls are repeated to fill this many seconds, so that reading the clocks does not count.
_SHORTEST_SAMPLE = 2e-4

Clock = Callable[[], float]


@dataclass(frozen=True)
class Runner:
    """`processor` counts the time that the call has had on a core. Several threads are timed by the wall alone."""

    call: Callable[[], object]
    processor: Clock | None = None

    def __call__(self) -> object:
        return self.call()

    def seconds(self, calls: int) -> float:
        """Of each of so many calls."""
        processor = self.processor or time.perf_counter
        processor_start, wall_start = processor(), time.perf_counter()
        for _ in range(calls):
            self.call()
        wall, worked = time.perf_counter() - wall_start, processor() - processor_start
        # The wall's clock is finer, and right unless the processor's shows that other work came between.
        return (worked if wall - worked > _tick(processor) and worked > 0 else wall) / calls


@dataclass(frozen=True)
class Timing:
    """`spread` is the highest over the lowest that any spell found for the first call's time against the last's."""

    seconds: list[float]
    spread: float

    @property
    def is_steady(self) -> bool:
        return self.spread <= _DISAGREEING


@cache
def _tick(clock: Clock) -> float:
    """Measured, since Windows states a resolution far finer than the 64 times a second that its clock moves."""
    readings = [clock()]
    while len(readings) < 4:
        if (now := clock()) != readings[-1]:
            readings.append(now)
    return min(later - earlier for earlier, later in pairwise(readings))


def latencies(runners: Sequence[Runner], seconds: float = 1.0) -> list[float]:
    """The median seconds of each. They take turns, so that a busy spell slows all of them alike."""
    samples: list[list[float]] = [[] for _ in runners]
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(samples[0]) < 4:
        for runner, times in zip(runners, samples, strict=True):
            # This call also brings its weights back into the cache.
            calls = math.ceil(_SHORTEST_SAMPLE / max(runner.seconds(1), 1e-6))
            times += [runner.seconds(calls) for _ in range(2)]
    return [statistics.median(times) for times in samples]


def steady_timing(runners: Sequence[Runner], seconds: float) -> Timing:
    """Measures until two spells agree on how the last compares with the first, and gives the less flattering."""
    spells = [latencies(runners, seconds / 2)]
    while True:
        spells = sorted([*spells, latencies(runners, seconds / 2 * len(spells))], key=_ratio)
        agreed = [slower for slower, faster in pairwise(spells) if _ratio(faster) <= _AGREEING * _ratio(slower)]
        if agreed or len(spells) == _MOST_SPELLS:
            return Timing(agreed[0] if agreed else spells[1], _ratio(spells[-1]) / _ratio(spells[0]))


def steady_latencies(runners: Sequence[Runner], seconds: float) -> list[float]:
    return steady_timing(runners, seconds).seconds


def _ratio(spell: list[float]) -> float:
    return spell[0] / spell[-1]
