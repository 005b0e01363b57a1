"""The second stage: the student to start from."""

from stillhouse.cuts.students import Carving, Student
from stillhouse.run.context import Context
from stillhouse.run.prepare import StandIns


def propose(source: Carving | Student, stand_ins: StandIns, context: Context) -> Student:
    if isinstance(source, Student):
        return source
    context.enter("carving")
    sampler, schedule = stand_ins.sampler.to(context.hardware.device), stand_ins.schedule
    return context.ranks.broadcast(
        lambda: source.carve(sampler.sample(schedule.carving_images)[0], context.hardware, schedule.batch)
    )
