"""Measures students as they would ship, and keeps those that may still be chosen."""

import json
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import onnx

from stillhouse.carving.students import Student
from stillhouse.carving.timer import Timer
from stillhouse.selection.candidates import Candidate, Origin
from stillhouse.selection.check_images import PROMISE_LOOKS
from stillhouse.selection.choosing import choose, promise_tests, rank, risk
from stillhouse.selection.estimate import Loss
from stillhouse.selection.judge import Answer, Judge
from stillhouse.settings.goal import Goal

_OF_THE_TEACHER: dict[str, Any] = dict.fromkeys(("agreement", "low", "high"), 100.0) | {
    "loss": Loss(0, 0, 0, 0),
    "verdict": "good",
    "doubts": [],
}


@dataclass
class Entries:
    """What a checkpoint holds of a pool. `students` are by place, and `speedups` by plan."""

    candidates: list[Candidate] = field(default_factory=list)
    students: dict[int, Student] = field(default_factory=dict)
    speedups: dict[str, float] = field(default_factory=dict)


class Pool:
    def __init__(self, goal: Goal, judge: Judge, check: Judge | None, timer: Timer, entries: Entries) -> None:
        """`judge` measures every candidate. `check` has all the check images, and has the last word."""
        self.goal, self.judge, self.check, self.timer, self.entries = goal, judge, check, timer, entries
        self.candidates = entries.candidates

    @property
    def chosen(self) -> int:
        return choose(self.candidates, self.goal)

    def answer_of(self, student: Student) -> Answer:
        return partial(self.timer.target.logits, self.timer.target.file(student.graph, student.int8))

    def speedup_of(self, student: Student, file: onnx.ModelProto | None = None) -> float | None:
        """Other weights in the same graph take the same time, and noise must not choose among them."""
        speedups, plan = self.entries.speedups, json.dumps(student.plan)
        if self.goal.is_timed and plan not in speedups:
            speedups[plan] = self.timer.of_file(file or self.timer.target.file(student.graph, student.int8))
        return speedups.get(plan)

    def add(self, student: Student, origin: Origin) -> Candidate:
        file = self.timer.target.file(student.graph, student.int8)
        speedup = self.speedup_of(student, file)
        if origin == "uncut":
            estimate = replace(self.judge.of_the_teacher(), **_OF_THE_TEACHER)
        else:
            estimate = self.judge.estimate(partial(self.timer.target.logits, file), student.traits)
        self.entries.students[len(self.candidates)] = student
        self.candidates.append(Candidate(origin, student.cuts, speedup, estimate))
        self._release()
        return self.candidates[-1]

    def put_to_the_check(self, allowed: float) -> None:
        """For a promise: tests the best candidate at this risk, if it is faster than all that were tested."""
        assert self.check is not None
        untested = [index for index in self.entries.students if self._is_ahead(self.candidates[index])]
        ranks = {n: rank(self.candidates[n].speedup, self._risk(n), self.goal, allowed) for n in untested}
        turn = sum(bool(each.checked) for each in self.candidates)
        if ranks and (ranks[index := min(ranks, key=ranks.__getitem__)][0] == 0 or not turn):
            agreeing = self.check.agreeing(self.answer_of(self.entries.students[index]))
            self.candidates[index] = replace(self.candidates[index], checked=(turn, agreeing, self.check.count))
            self._release()

    @property
    def has_spent_its_tests(self) -> bool:
        return sum(not passed for *_, passed in promise_tests(self.candidates, self.goal)) == len(PROMISE_LOOKS)

    def _risk(self, index: int) -> float:
        return risk(self.candidates[index].estimate, self.goal)

    def _is_ahead(self, candidate: Candidate) -> bool:
        return all((candidate.speedup or 0) > (each.speedup or 0) for each in self.candidates if each.checked)

    def _release(self) -> None:
        """Weights are large. Only a promise can come back to a candidate that is not the best now."""
        candidates, chosen = self.candidates, self.chosen

        def is_beaten(index: int) -> bool:
            own = (candidates[index].speedup or 0), self._risk(index)
            return any((each.speedup or 0) >= own[0] and self._risk(n) < own[1] for n, each in enumerate(candidates))

        for index in [index for index in self.entries.students if index != chosen]:
            if not self.goal.promised or not self._is_ahead(candidates[index]) or is_beaten(index):
                del self.entries.students[index]
