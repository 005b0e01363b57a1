"""The last stage: the file that ships, how fast it is, and how far to trust it."""

from dataclasses import dataclass, replace

import onnx

from stillhouse.assessment.estimate import Estimate
from stillhouse.assessment.verdicts import Examiner
from stillhouse.carving.safe_int8 import safe_int8
from stillhouse.carving.students import Student
from stillhouse.graph.cost import count_macs, count_parameters
from stillhouse.graph.structure import Graph
from stillhouse.images.augmentation import shift
from stillhouse.models.storage import described
from stillhouse.run.context import Context
from stillhouse.run.prepare import StandIns
from stillhouse.runtime.int8 import Int8
from stillhouse.runtime.onnx_file import graph_to_onnx
from stillhouse.runtime.target import Target, steady_latencies


@dataclass(frozen=True)
class Cost:
    macs: int
    parameters: int
    bytes: int
    milliseconds: float


@dataclass(frozen=True)
class Assessment:
    """`shipped` is the student of `file`. `int8` is its own or, for a float one, what `export --int8` will use."""

    estimate: Estimate
    teacher: Cost
    student: Cost
    shipped: Student
    file: bytes
    int8: Int8


def assess(
    student: Student,
    stand_ins: StandIns,
    examiner: Examiner,
    target: Target,
    int8: bool,
    looks: float,
    context: Context,
) -> Assessment:
    """With `int8`, a float student is quantised now. Any check images have chosen among `looks` students."""
    context.enter("estimating")
    teacher, eight_bit = examiner.judge.teacher, student.int8
    if eight_bit is None:
        graph = stand_ins.recentring.applied(student.graph, student.kept)
        batch, sampler = stand_ins.schedule.batch, stand_ins.sampler.to(context.hardware.device)
        images = shift(sampler.sample(min(32, 4 * batch))[0], flip=True)
        eight_bit = safe_int8(graph, images, batch, teacher.description.multi_label)
        if int8:
            student = replace(student, int8=eight_bit, cuts=[f"int8 in {len(eight_bit.layers)} layers", *student.cuts])
    estimate = examiner.estimate(student, looks)
    context.enter("exporting")
    files = graph_to_onnx(teacher.original), described(student.file(), teacher.description)
    # Fresh sessions each time: where one happens to lie in memory can change its speed too.
    timings = [steady_latencies([target.runner(file) for file in files], 0.4) for _ in range(3)]
    seconds = sorted(timings, key=lambda pair: pair[0] / pair[1])[1]
    teachers, students = map(_cost, (teacher.original, student.graph), files, seconds)
    return Assessment(estimate, teachers, students, student, files[1].SerializeToString(), eight_bit)


def _cost(graph: Graph, file: onnx.ModelProto, seconds: float) -> Cost:
    return Cost(count_macs(graph), count_parameters(graph), file.ByteSize(), round(1000 * seconds, 4))
