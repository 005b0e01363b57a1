"""The last stage: the file that ships, how fast it is, and how far to trust it."""

from dataclasses import dataclass, replace

import onnx

from stillhouse.carving.carved import CarvedStudents
from stillhouse.carving.safe_int8 import safe_int8
from stillhouse.carving.students import Student
from stillhouse.errors import DivergedError
from stillhouse.graph.cost import count_macs, count_parameters
from stillhouse.graph.structure import Graph
from stillhouse.models.storage import described
from stillhouse.run.context import Context
from stillhouse.run.inputs import Inputs
from stillhouse.run.stages import Found
from stillhouse.runtime.int8 import Int8
from stillhouse.selection.candidates import Candidate
from stillhouse.selection.choosing import promise_tests


@dataclass(frozen=True)
class Cost:
    macs: int
    parameters: int
    bytes: int
    milliseconds: float


@dataclass(frozen=True)
class Assessment:
    """`shipped` is the student of `file`, and `candidate` has its last timing and estimate.

    `int8` is its own or, for a float one, what `export --int8` will use. `start` is the same student before any
    training, with its file, where that was asked for. Timings that disagreed give their `spread`.
    """

    candidate: Candidate
    teacher: Cost
    student: Cost
    shipped: Student
    file: bytes
    int8: Int8
    start: tuple[Graph, bytes] | None
    spread: float | None


def assess(inputs: Inputs, found: Found, context: Context) -> Assessment:
    context.enter("estimating")
    pool, teacher, target, images = found.pool, inputs.teacher, inputs.timer.target, found.stand_ins.for_carving
    candidate, student = pool.candidates[pool.chosen], pool.entries.students[pool.chosen]
    answer = pool.answer_of(student)
    if not answer(pool.judge.held_out.images[:8]).isfinite().all():
        raise DivergedError("the student's outputs are not finite, so it was not saved: try a lower --learning-rate")
    if pool.check:
        tests = {index: looks for index, looks, _ in promise_tests(pool.candidates, pool.goal)}
        estimate = pool.check.estimate(answer, student.traits, tests.get(pool.chosen, len(pool.candidates)))
        candidate = replace(candidate, estimate=estimate)
    context.reseed("int8")
    moved = found.stand_ins.recentring.applied(student.graph, student.kept)
    int8 = student.int8 or safe_int8(moved, images, found.schedule.batch, teacher.description.multi_label, target)

    def file_of(each: Student) -> onnx.ModelProto:
        return described(target.file(each.graph, each.int8), teacher.description)

    context.enter("exporting")
    file, start = file_of(student), None
    timing = inputs.timer.afresh(file)
    teachers, students = map(_cost, (teacher.original, student.graph), (inputs.timer.baseline, file), timing.seconds)
    if inputs.settings.save_start:
        untrained = _untrained(student, inputs.source, context)
        start = untrained.graph, file_of(untrained).SerializeToString()
    candidate = replace(candidate, speedup=timing.seconds[0] / timing.seconds[1])
    spread = None if timing.is_steady else timing.spread
    return Assessment(candidate, teachers, students, student, file.SerializeToString(), int8, start, spread)


def _untrained(student: Student, source: CarvedStudents | Student, context: Context) -> Student:
    if isinstance(source, Student) or not student.traits.trained:
        return source if isinstance(source, Student) and student.traits.trained else student
    assert student.plan is not None
    context.reseed("refit")
    return source.student(source.carver.from_record(student.plan))


def _cost(graph: Graph, file: onnx.ModelProto, seconds: float) -> Cost:
    return Cost(count_macs(graph), count_parameters(graph), file.ByteSize(), round(1000 * seconds, 4))
