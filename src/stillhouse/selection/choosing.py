"""The one place that decides which student ships."""

import math
from collections.abc import Sequence

from stillhouse.selection.candidates import Candidate
from stillhouse.selection.check_images import PROMISE_LOOKS, exact_figure
from stillhouse.selection.estimate import Estimate
from stillhouse.settings.goal import Goal

# The last timing is another than the one that chose, and must still reach the speed.
SPEED_TO_SPARE = 1.03
CLEARLY_FASTER = 1.04

Rank = tuple[float, float, float]


def choose(pool: Sequence[Candidate], goal: Goal) -> int:
    """The place in `pool` of the best candidate. Of equals, the earliest."""
    if goal.promised and (tests := promise_tests(pool, goal)):
        passed = [index for index, _, passes in tests if passes]
        return max(passed, key=lambda index: pool[index].speedup or 0) if passed else tests[0][0]
    ranks = [rank(_worth(each), risk(each.estimate, goal), goal, allowance(goal)) for each in pool]
    return ranks.index(min(ranks))


def _worth(candidate: Candidate) -> float | None:
    """A student must beat the teacher's own network by more than the noise of a timing."""
    return candidate.speedup and candidate.speedup * (CLEARLY_FASTER if candidate.origin == "uncut" else 1)


def risk(estimate: Estimate, goal: Goal) -> float:
    """The one figure, in points, that the goal wants low."""
    assert estimate.loss is not None
    if goal.agreement:
        return 100 - (estimate.agreement if goal.promised else estimate.low)
    if goal.loss:
        # A rare class must not pay for the speed.
        return max(estimate.loss.likely, estimate.loss.even)
    return estimate.loss.likely


def allowance(goal: Goal) -> float | None:
    """The most risk that the goal accepts, if it seeks speed."""
    return 100 - goal.agreement if goal.agreement else goal.loss


def rank(speedup: float | None, risked: float, goal: Goal, allowed: float | None) -> Rank:
    """Lower is better. The first number is 0 for a student that meets the goal."""
    speed = speedup or math.inf
    if allowed is not None:
        return (0, -speed, risked) if risked <= allowed + 1e-9 else (1, risked, -speed)
    if goal.speedup and speed < goal.speedup:
        return 2, -speed, risked
    return int(bool(goal.speedup) and speed < (goal.speedup or 0) * SPEED_TO_SPARE), risked, 0.0


def promise_tests(pool: Sequence[Candidate], goal: Goal) -> list[tuple[int, float, bool]]:
    """Each candidate that counts as tested on the check images: its place, its `looks`, and whether it passed.

    The check images have no part in which are tested, or in the order. So a wrong pass needs the first student that is
    really under the goal to pass at 4% or, once one has failed, the first or the next such student to pass at 1%.
    """
    tests: list[tuple[int, float, bool]] = []
    looks = list(PROMISE_LOOKS)
    for (_, agreeing, images), index in sorted((each.checked, n) for n, each in enumerate(pool) if each.checked):
        if looks:
            passes = exact_figure(agreeing, images, looks[0]).low >= (goal.agreement or 0)
            tests.append((index, looks[0] if passes else looks.pop(0), passes))
    return tests
