"""Builds the students that the search asks for, from taught weights where there are any, and measures them."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace

from stillhouse.carving.carved import CarvedStudents, Weights
from stillhouse.carving.students import Student, Traits
from stillhouse.cuts.protocol import Plan
from stillhouse.run.forecast import Learned, side_of
from stillhouse.selection.choosing import risk
from stillhouse.selection.estimate import Estimate
from stillhouse.selection.pool import Pool
from stillhouse.stand_ins.teacher import Teacher

# Where int8 throughout gains more, no float twin can be the faster.
_TWINS_UNDER, _ABOUT_AS_FAST = 2.0, 0.85
INT8_HARMS = 0.6  # In points.


class Workshop:
    def __init__(self, students: CarvedStudents, teacher: Teacher, pool: Pool, learned: Learned, batch: int) -> None:
        self.students, self.teacher, self.pool, self.learned, self.batch = students, teacher, pool, learned, batch

    def carved(self, plan: Plan) -> Iterator[Student]:
        """The student, and its float twin where that is about as fast or where int8 does real harm."""
        yield (student := self._from_taught(self.students.student, plan))
        if student.int8 and self.pool.goal.is_timed and self.students.int8_gain < _TWINS_UNDER:
            twin = self.students.float_twin(student)
            ours, theirs = (self.pool.speedup_of(each) or 0 for each in (twin, student))
            if ours > _ABOUT_AS_FAST * theirs or self.learned.all_in_int8 > INT8_HARMS:
                yield twin

    def name_of(self, plan: Plan) -> str:
        """The same for two plans that would give the same student."""
        is_taught = bool(self.learned.taught.get(side_of(plan), ({}, 0))[0])
        return json.dumps([{key: depths for key, depths in plan.items() if depths}, is_taught], sort_keys=True)

    def risk_of_reshaping(self, plan: Plan) -> float:
        return risk(self.estimate(self._from_taught(self.students.reshaped, plan)), self.pool.goal)

    def estimate(self, student: Student) -> Estimate:
        """Of a float student, quickly: in PyTorch, with no file."""
        network = self.teacher.with_graph(student.graph)
        return self.pool.judge.estimate(lambda images: network.logits(images, self.batch).cpu(), student.traits)

    def taught_by(self, student: Student, plan: Plan, estimate: Estimate) -> tuple[Weights, Traits]:
        """The weights to carve from at the plan's image size. There are none if the teacher's are as good."""
        fits = student.graph.tensors.keys() == self.students.reshaped(plan, {}).graph.tensors.keys()
        if not fits or not student.traits.trained:
            return {}, Traits()
        return student.graph.tensors, Traits(trained=student.traits.trained, taught=estimate.signals.get("taught", 0.0))

    def _from_taught(self, build: Callable[[Plan, Weights], Student], plan: Plan) -> Student:
        weights, traits = self.learned.taught.get(side_of(plan), ({}, Traits()))
        student = build(plan, weights)
        return replace(student, traits=replace(student.traits, trained=traits.trained, taught=traits.taught))
