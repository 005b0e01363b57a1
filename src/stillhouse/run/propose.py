"""The second stage: several candidates, and the one to start from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from stillhouse.assessment.check_images import LADDER_LOOKS
from stillhouse.assessment.verdicts import Examiner
from stillhouse.carving.carving import Brief, Candidate, Carving
from stillhouse.carving.students import Student
from stillhouse.errors import InputError
from stillhouse.images.augmentation import shift
from stillhouse.run.context import Context
from stillhouse.run.prepare import CARVING_WORTH, StandIns

_FIRST_RUNG, _RUNG = 1.25, 1.25


@dataclass(frozen=True)
class Tried:
    """A candidate before any training. The percentages are of agreement."""

    speedup: float | None
    agreement: float
    low: float
    high: float
    cuts: list[str]


@dataclass(frozen=True)
class Proposal:
    student: Student
    tried: list[Tried]
    chosen: int | None = None
    alternatives: tuple[Tried, ...] = ()


def propose(
    source: Brief | Student, stand_ins: StandIns, examiner: Examiner, agreement: float | None, context: Context
) -> Proposal:
    """With `agreement`, the fastest student whose low end reaches it."""
    if isinstance(source, Student):
        return Proposal(source, [])
    context.enter("carving")

    def hurry() -> bool:
        context.enter("carving")
        return context.budget.past(0.9 - 0.5 * stand_ins.held_out.realism * (not agreement))

    def choose() -> Proposal:
        carving = carving_on(source, stand_ins, examiner)
        if agreement:
            simple = alternatives(carving, examiner)
            return replace(_fastest(carving, examiner, agreement, hurry), alternatives=tuple(simple))
        candidates = carving.candidates(source.goal.speedup, stand_ins.schedule.tries, hurry)
        chosen = min(range(len(candidates)), key=lambda index: examiner.rank(candidates[index]))
        simple = alternatives(carving, examiner) if source.goal.speedup and not hurry() else []
        return Proposal(
            candidates[chosen].student, [tried(each, examiner) for each in candidates], chosen, tuple(simple)
        )

    return context.ranks.broadcast(choose)


def carving_on(brief: Brief, stand_ins: StandIns, examiner: Examiner) -> Carving:
    schedule, judge = stand_ins.schedule, examiner.judge
    images = stand_ins.sampler.to(judge.teacher.hardware.device).sample(schedule.carving_images, CARVING_WORTH)[0]
    return Carving(brief, shift(images, flip=True), schedule.priced_images, stand_ins.recentring, judge)


def tried(candidate: Candidate, examiner: Examiner) -> Tried:
    figure = examiner.figure(candidate.student, candidate.errors, LADDER_LOOKS if examiner.least else 1)
    return Tried(candidate.speedup and round(candidate.speedup, 2), *figure, candidate.student.cuts)


def alternatives(carving: Carving, examiner: Examiner) -> list[Tried]:
    """What a user could do alone: int8, or a smaller image."""
    rows = [tried(candidate, examiner) for candidate in carving.simple_candidates()]
    return [replace(row, cuts=[f"{cut} alone" for cut in row.cuts]) for row in rows]


def ladder(carving: Carving, first: float, step: float, hurry: Callable[[], bool]) -> Iterator[Candidate]:
    """Ever faster candidates, until the cuts or the time run out."""
    speedup = first
    while True:
        try:
            (candidate,) = carving.candidates(speedup, 1, hurry)
        except InputError:
            return
        yield candidate
        if hurry():
            return
        speedup = max(speedup, (candidate.speedup or 0) / 1.08) * step


def _fastest(carving: Carving, examiner: Examiner, agreement: float, hurry: Callable[[], bool]) -> Proposal:
    """Tests run in an order that the check images had no part in, and stop at the first failure: so none needs a
    wider range for the others.
    """
    rows, best, chosen = list[Tried](), None, 0
    for candidate in ladder(carving, _FIRST_RUNG, _RUNG, hurry):
        rows.append(tried(candidate, examiner))
        if best is None or rows[-1].low >= agreement:
            best, chosen = candidate.student, len(rows) - 1
        if rows[-1].low < agreement:
            break
    if best is None:
        raise InputError(f"no cuts make this teacher even {_FIRST_RUNG} times as fast on this machine")
    return Proposal(best, rows, chosen)
