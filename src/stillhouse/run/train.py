"""The third stage: the student learns from the teacher, and is kept only if that did it good."""

from dataclasses import dataclass, replace

from stillhouse.assessment.verdicts import Examiner
from stillhouse.carving.sharing import start_from_teacher
from stillhouse.carving.students import Student
from stillhouse.errors import DivergedError
from stillhouse.graph.folding import with_bias
from stillhouse.graph.structure import Graph
from stillhouse.images.augmentation import shift
from stillhouse.images.bank import Bank
from stillhouse.run.context import Context
from stillhouse.run.prepare import StandIns
from stillhouse.runtime.int8 import Int8
from stillhouse.runtime.ranges import record_ranges
from stillhouse.settings.options import LossOptions, SynthesisOptions, TrainingOptions
from stillhouse.stand_ins.recentring import Recentring
from stillhouse.stand_ins.synthesizer import Synthesizer
from stillhouse.training.loop import History, Trainer
from stillhouse.training.objective import Objective
from stillhouse.training.scales import layer_scales

_NOTHING_TO_LEARN = 0.002


@dataclass(frozen=True)
class Trained:
    """`student` is the start, unchanged, unless training `helped`. `errors` are those expected before and after it."""

    student: Student
    helped: bool
    errors: tuple[float, float | None]
    history: History
    synthesized: Bank


def train(
    start: Student,
    stand_ins: StandIns,
    examiner: Examiner,
    synthesis: SynthesisOptions,
    loss: LossOptions,
    training: TrainingOptions,
    context: Context,
) -> Trained:
    context.enter("training")
    trainer = _trainer(start, stand_ins, examiner, synthesis, loss, training, context)
    if state := context.half_done():
        trainer.load_state_dict(state)
        context.rewind_randomness()

    def after_step() -> None:
        context.step = trainer.history.step
        context.carry_on(trainer.state_dict)

    history, judge = trainer.history, examiner.judge
    is_done = history.starting_error < _NOTHING_TO_LEARN and not trainer.objective.aims_past_guide
    after = None
    try:
        if context.budget.steps or not is_done:
            trainer.train(context.budget, after_step)
            after = _as_trained(start, trainer, stand_ins.recentring)
    except DivergedError:
        if not start.trained:
            raise
    context.enter("choosing")
    before_error, after_error = round(judge.expected(start.errors(judge)), 4), None
    if after:
        after_error = round(judge.expected(after.errors(judge)), 4)
        if start.trained and not examiner.prefers(after, start, after_error < before_error):
            after = None
    return Trained(after or start, bool(after), (before_error, after_error), history, trainer.sampler.synthesized)


def _as_trained(start: Student, trainer: Trainer, recentring: Recentring) -> Student:
    graph, int8 = trainer.objective.student.to_graph(), start.int8
    if int8:
        int8 = Int8(int8.layers, record_ranges(graph, shift(trainer.sampler.sample(32)[0], flip=True)))
    graph = start_from_teacher(recentring.inverse().applied(graph, start.kept), start.graph, set(start.shared))
    return replace(start, graph=graph, int8=int8)


def _trainer(
    start: Student,
    stand_ins: StandIns,
    examiner: Examiner,
    synthesis: SynthesisOptions,
    loss: LossOptions,
    training: TrainingOptions,
    context: Context,
) -> Trainer:
    hardware, schedule, original = context.hardware, stand_ins.schedule, examiner.judge.teacher
    recentring = stand_ins.recentring
    teacher = original.with_graph(recentring.applied(original.graph)) if recentring.affines else original
    graph = recentring.applied(_with_biases(start) if start.plan else start.graph, start.kept)
    sampler, guide = stand_ins.sampler.to(hardware.device), start.guide(teacher.graph)
    # The scales of the steps come from this, so it must be the same on every rank, and after a resume.
    with hardware.borrowed():
        hardware.seed(0)
        sample = hardware.floats(context.ranks.broadcast(lambda: sampler.sample(2 * schedule.batch)[0].cpu()))
    # A trained student's batch norms hold the real data's statistics, which made-up images must not replace.
    statistics = graph.tensors.keys() - graph.learned if start.trained else set()
    network = hardware.network(graph, {*start.shared, *statistics})
    realism = stand_ins.held_out.realism
    objective = Objective(network, graph, teacher, loss, sample, teacher.with_graph(guide) if guide else None, realism)
    tensors = network.named_tensors()
    scaled = [
        (tensors[each.weight], tensors[each.bias], each)
        for each in (layer_scales(graph, sample) if start.plan else ())
        if each.bias and tensors[each.weight].requires_grad and tensors[each.bias].requires_grad
    ]
    synthesizer = None
    if synthesis.synthesis != "none":
        synthesizer = Synthesizer(teacher, synthesis, schedule.synthesis_batch, stand_ins.generator)
    # The more the user's images count, the less is gained by making others.
    between_rounds = context.ranks.broadcast(lambda: round(schedule.student_steps / max(1 - sampler.own_share, 0.2)))
    steps = synthesis.student_steps or between_rounds
    return Trainer(teacher, objective, sampler, synthesizer, training, schedule.batch, steps, context.ranks, scaled)


def _with_biases(student: Student) -> Graph:
    """A step in a layer's weights is balanced by one in its bias."""
    graph, tensors = student.graph, dict(student.graph.tensors)
    free = {layer.name for layer in graph.layers() if layer["weight"] not in student.shared}
    return graph.edited([with_bias(node, tensors) if node.name in free else node for node in graph.nodes], tensors)
