"""A run, top to bottom."""

from dataclasses import dataclass

from stillhouse.cuts.students import Carving, Student
from stillhouse.run.assess import Assessment, assess
from stillhouse.run.context import Context
from stillhouse.run.prepare import StandIns, prepare
from stillhouse.run.propose import propose
from stillhouse.run.schedule import schedule_for
from stillhouse.run.train import Trained, train
from stillhouse.runtime.target import Target
from stillhouse.settings.options import GatheringOptions, LossOptions, Settings, SynthesisOptions, TrainingOptions
from stillhouse.stand_ins.own_images import OwnImages
from stillhouse.stand_ins.teacher import Teacher


@dataclass(frozen=True)
class Outcome:
    stand_ins: StandIns
    start: Student
    trained: Trained
    until_last_step: float
    assessment: Assessment


def run_stages(
    teacher: Teacher,
    source: Carving | Student,
    own: OwnImages,
    target: Target,
    settings: Settings,
    batches: tuple[int, int] | None,
    context: Context,
) -> Outcome | None:
    """Only the first rank assesses, and gets the outcome. `batches` are those of an earlier run."""
    gathering, synthesis = settings.part(GatheringOptions), settings.part(SynthesisOptions)
    loss, training = settings.part(LossOptions), settings.part(TrainingOptions)
    schedule = context.half_done().schedule if isinstance(context.half_done(), StandIns) else None

    def planned() -> StandIns:
        sizes = schedule or context.ranks.broadcast(lambda: schedule_for(settings, teacher, context.budget, batches))
        return prepare(teacher, own, sizes, gathering, synthesis, context)

    stand_ins = context.stage("prepare", planned)
    start = context.stage("propose", lambda: propose(source, stand_ins, context))
    trained = context.stage("train", lambda: train(start, teacher, stand_ins, synthesis, loss, training, context))
    with context.ranks.failing_together():
        if not context.ranks.leads:
            return None
        last_step = context.budget.elapsed
        assessment = assess(trained.student, teacher, stand_ins.schedule, target, context)
    return Outcome(stand_ins, start, trained, last_step, assessment)
