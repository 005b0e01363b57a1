"""Chooses by measuring: builds the most promising ways to a goal, and learns from each how far to trust the prices."""

from collections.abc import Callable, Iterator
from itertools import product
from math import inf

from stillhouse.carving.carver import Carver, Reshaping
from stillhouse.carving.targets import Aim, Confirmed, Means
from stillhouse.stand_ins.held_out import Errors, Judge

# The error measured after a refit, as a share of the sum of the prices, until one has been measured.
_FIRST_SCALE = 0.08
# A way that looks this many times worse than the best so far is not built.
_WORTH_TRYING = 1.4
_NEGLIGIBLE = 0.01
_UNREACHABLE = 1e6
_MOST_MISSES, _SECOND_THOUGHTS = 8, 4


class Search:
    def __init__(self, carver: Carver, judge: Judge, error_of_guide: Callable[[Reshaping], float]) -> None:
        self.carver, self.judge, self._error_of_guide = carver, judge, error_of_guide
        self._scales = {False: _FIRST_SCALE, True: _FIRST_SCALE}
        self._confirmed: dict[Means, Confirmed] = {}
        self._guide_errors: dict[Reshaping, float] = {}

    def run(self, aim: Aim, build: Callable[[Confirmed], Errors], tries: int, hurry: Callable[[], bool]) -> None:
        """Calls `build` up to `tries` times, and at least once. A goal out of reach raises `InputError`."""
        confirmed = self._confirmed = {}
        done: set[Means] = set()
        best, built = inf, 0
        while built < tries and len(done) - built < _MOST_MISSES and not (built and (hurry() or best < _NEGLIGIBLE)):
            promises = {means: value for int8 in aim.precisions for means, value in self._explore(aim, int8, done)}
            means = min(promises, key=promises.__getitem__, default=None)
            if means is None or promises[means] > _WORTH_TRYING * best:
                break
            if means not in confirmed:
                if (found := aim.confirm(means)) is None or any(found.offer == c.offer for c in confirmed.values()):
                    done.add(means)
                    continue
                confirmed[means] = found
                # Timing corrects the cost model, after which another way may look better.
                if len(confirmed) - built <= _SECOND_THOUGHTS:
                    continue
            errors, priced = build(confirmed[means]), confirmed[means].offer.error
            if priced * self._scales[means.int8] > _NEGLIGIBLE or errors.from_guide > _NEGLIGIBLE:
                self._scales[means.int8] = errors.from_guide / max(priced, 1e-3)
            best, built = min(best, self.judge.promise(errors.from_guide, errors.of_guide)), built + 1
            done.add(means)
        if not built:
            build(next(iter(confirmed.values()), None) or aim.last_resort())

    def _explore(self, aim: Aim, int8: bool, done: set[Means]) -> Iterator[tuple[Means, float]]:
        """Walks downhill over the reshapings. Trying them all would take longer than building a student."""
        promises: dict[Reshaping, float] = {}
        deepest = self.carver.deepest
        waiting = [tuple(0 for _ in deepest), tuple(count // 2 for count in deepest)]
        while waiting:
            for reshaping in filter(self.carver.reshaped, waiting):
                promises[reshaping] = self._promise(aim, Means(reshaping, int8))
            here = min(promises, key=promises.__getitem__)
            around = product(
                *(range(max(n - 1, 0), min(n + 1, most) + 1) for n, most in zip(here, deepest, strict=True))
            )
            waiting = [each for each in around if each not in promises and self.carver.reshaped(each)]
            if not waiting and all(Means(each, int8) in done for each in promises):
                # Whatever was tried here missed the goal, so go deeper.
                deeper = tuple(min(n + 1, most) for n, most in zip(max(promises, key=sum), deepest, strict=True))
                waiting = [deeper] if deeper not in promises and self.carver.reshaped(deeper) else []
        yield from ((Means(each, int8), value) for each, value in promises.items() if Means(each, int8) not in done)

    def _promise(self, aim: Aim, means: Means) -> float:
        offer, excess = (self._confirmed[means].offer, 1.0) if means in self._confirmed else aim.foresee(means)
        if excess > 1.001:
            return _UNREACHABLE * excess
        if means.reshaping not in self._guide_errors:
            self._guide_errors[means.reshaping] = self._error_of_guide(means.reshaping) if any(means.reshaping) else 0.0
        return self.judge.promise(self._scales[means.int8] * offer.error, self._guide_errors[means.reshaping])
