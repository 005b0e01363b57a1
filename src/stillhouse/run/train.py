"""The third stage: the student learns from the teacher."""

from dataclasses import dataclass, replace

from stillhouse.cuts.rescale import at_size_of
from stillhouse.cuts.students import Student
from stillhouse.images.bank import Bank
from stillhouse.models.classifier import Classifier
from stillhouse.run.context import Context
from stillhouse.run.prepare import StandIns
from stillhouse.settings.options import LossOptions, SynthesisOptions, TrainingOptions
from stillhouse.stand_ins.synthesizer import Synthesizer
from stillhouse.stand_ins.teacher import Teacher
from stillhouse.training.loop import History, Trainer
from stillhouse.training.objective import Objective


@dataclass(frozen=True)
class Trained:
    student: Student
    history: History
    synthesized: Bank


def train(
    start: Student,
    teacher: Teacher,
    stand_ins: StandIns,
    synthesis: SynthesisOptions,
    loss: LossOptions,
    training: TrainingOptions,
    context: Context,
) -> Trained:
    context.enter("training")
    hardware, graph, schedule = context.hardware, start.graph, stand_ins.schedule
    sampler = stand_ins.sampler.to(hardware.device)
    sample = hardware.floats(sampler.sample(2 * schedule.batch)[0])
    smaller = Classifier(at_size_of(graph, teacher.graph), teacher.description)
    guide = None if smaller.graph is teacher.graph else Teacher(smaller, hardware)
    # A carved student's batch norms hold the real data's statistics, which made-up images must not replace.
    statistics = graph.tensors.keys() - graph.learned if start.plan else set()
    objective = Objective(hardware.network(graph, {*start.shared, *statistics}), graph, teacher, loss, sample, guide)
    synthesizer = None
    if synthesis.synthesis != "none":
        synthesizer = Synthesizer(teacher, synthesis, schedule.synthesis_batch, stand_ins.generator)
    trainer = Trainer(
        teacher, objective, sampler, synthesizer, training, schedule.batch, schedule.student_steps, context.ranks
    )
    if state := context.half_done():
        trainer.load_state_dict(state)
        context.rewind_randomness()

    def after_step() -> None:
        context.step = trainer.history.step
        context.carry_on(trainer.state_dict)

    trainer.train(context.budget, after_step)
    return Trained(replace(start, graph=objective.student.to_graph()), trainer.history, trainer.sampler.synthesized)
