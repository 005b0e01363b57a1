"""A run, top to bottom."""

from dataclasses import dataclass

from torch import Tensor

from stillhouse.assessment.check_images import LADDER_LOOKS, TRAINED_LOOKS
from stillhouse.assessment.verdicts import Examiner
from stillhouse.carving.carving import Brief
from stillhouse.carving.students import Student
from stillhouse.run.assess import Assessment, assess
from stillhouse.run.context import Context
from stillhouse.run.prepare import Gathered, StandIns, prepare
from stillhouse.run.propose import Proposal, propose
from stillhouse.run.schedule import schedule_for
from stillhouse.run.train import Trained, train
from stillhouse.runtime.target import Target
from stillhouse.settings.options import GatheringOptions, LossOptions, Settings, SynthesisOptions, TrainingOptions
from stillhouse.stand_ins.held_out import Judge
from stillhouse.stand_ins.own_images import OwnImages
from stillhouse.stand_ins.teacher import Teacher


@dataclass(frozen=True)
class Outcome:
    stand_ins: StandIns
    proposal: Proposal
    trained: Trained
    until_last_step: float
    assessment: Assessment


def run_stages(
    teacher: Teacher,
    source: Brief | Student,
    own: OwnImages,
    check: Tensor | None,
    target: Target,
    settings: Settings,
    batches: tuple[int, int] | None,
    context: Context,
) -> Outcome | None:
    """Only the first rank assesses, and gets the outcome. `batches` are those of an earlier run."""
    gathering, synthesis = settings.part(GatheringOptions), settings.part(SynthesisOptions)
    loss, training, least = settings.part(LossOptions), settings.part(TrainingOptions), settings.target_agreement
    if isinstance(source, Student):
        # It has none of the teacher's channels to be moved back by, and needs many images more than a few good ones.
        gathering = gathering.model_copy(update={"recentre": False})
    schedule = context.half_done().schedule if isinstance(context.half_done(), Gathered) else None

    def planned() -> StandIns:
        sizes = schedule or context.ranks.broadcast(lambda: schedule_for(settings, teacher, context.budget, batches))
        return prepare(teacher, own, sizes, gathering, synthesis, context)

    stand_ins = context.stage("prepare", planned)
    examiner = Examiner(
        Judge(teacher, stand_ins.held_out, stand_ins.schedule.batch),
        stand_ins.distance,
        check,
        least,
    )
    proposal = context.stage("propose", lambda: propose(source, stand_ins, examiner, least, context))
    start = proposal.student
    trained = context.stage("train", lambda: train(start, stand_ins, examiner, synthesis, loss, training, context))
    with context.ranks.failing_together():
        if not context.ranks.leads:
            return None
        last_step = context.budget.elapsed - context.seconds.get("choosing", 0.0)
        # For a speed, the planner has already said which layers gain by it.
        quantise = bool(settings.int8) and not (settings.speedup or least)
        looks = (TRAINED_LOOKS if trained.helped else LADDER_LOOKS) if least else max(len(proposal.tried), 1) + 1
        assessment = assess(trained.student, stand_ins, examiner, target, quantise, looks, context)
    return Outcome(stand_ins, proposal, trained, last_step, assessment)
