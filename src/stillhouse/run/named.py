"""Fills the pool for a student whose architecture the user names: it as it came, and what one training makes of it."""

from dataclasses import replace

from torch import Tensor

from stillhouse.carving.safe_int8 import safe_int8
from stillhouse.carving.students import Student
from stillhouse.run.context import Context
from stillhouse.run.train import Task, Trained, stint_for
from stillhouse.selection.candidates import Origin
from stillhouse.selection.pool import Pool


class NamedSearch:
    def __init__(self, student: Student, images: Tensor, pool: Pool, batch: int, int8: bool, context: Context) -> None:
        """With `int8`, each candidate is quantised, with ranges from `images`."""
        self.student, self.images, self.pool, self.batch, self.int8 = student, images, pool, batch, int8
        self.context = context

    def next_task(self) -> Task | None:
        if self.pool.candidates:
            return None
        return Task(self.student, stint_for(1.0, self.context))

    def take(self, task: Task, trained: Trained) -> None:
        self.context.enter("choosing")
        start: dict[Origin, Student] = {} if self.student.blank else {"named": self.student}
        for origin, student in (start | trained.students).items():
            if self.int8:
                multi_label, target = self.pool.judge.description.multi_label, self.pool.timer.target
                int8 = safe_int8(student.graph, self.images, self.batch, multi_label, target)
                student = replace(student, int8=int8, cuts=[f"int8 in {len(int8.layers)} layers"])
            self.pool.add(student, origin)
