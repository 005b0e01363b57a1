"""The last stage: the file that ships, how fast it is, and how far to trust it."""

from dataclasses import dataclass

import onnx

from stillhouse.assessment.estimate import Estimate, estimate
from stillhouse.assessment.signals import ask_both
from stillhouse.cuts.students import Student
from stillhouse.errors import DivergedError
from stillhouse.graph.cost import count_macs, count_parameters
from stillhouse.graph.structure import Graph
from stillhouse.models.classifier import Classifier
from stillhouse.models.storage import student_to_onnx
from stillhouse.run.context import Context
from stillhouse.run.schedule import Schedule
from stillhouse.runtime.int8 import Ranges, record_ranges
from stillhouse.runtime.onnx_file import graph_to_onnx
from stillhouse.runtime.target import Target
from stillhouse.stand_ins.held_out import held_out_images
from stillhouse.stand_ins.teacher import Teacher


@dataclass(frozen=True)
class Cost:
    macs: int
    parameters: int
    bytes: int
    milliseconds: float


@dataclass(frozen=True)
class Assessment:
    estimate: Estimate
    teacher: Cost
    student: Cost
    file: bytes
    ranges: Ranges


def assess(student: Student, teacher: Teacher, schedule: Schedule, target: Target, context: Context) -> Assessment:
    context.enter("estimating")
    held_out = held_out_images(teacher, schedule.held_out_rounds, schedule.batch)
    answers = ask_both(student.graph, teacher, held_out, schedule.batch)
    if not answers.student.isfinite().all():
        raise DivergedError("the student's outputs are not finite, so it was not saved: try a lower --learning-rate")
    context.enter("exporting")
    files = graph_to_onnx(teacher.original), student_to_onnx(Classifier(student.graph, teacher.description))
    teachers, students = map(_cost, (teacher.original, student.graph), files, target.latencies(files))
    ranges = record_ranges(files[1], held_out.synthesized)
    return Assessment(estimate(answers, teacher.description), teachers, students, files[1].SerializeToString(), ranges)


def _cost(graph: Graph, file: onnx.ModelProto, seconds: float) -> Cost:
    return Cost(count_macs(graph), count_parameters(graph), file.ByteSize(), round(1000 * seconds, 4))
