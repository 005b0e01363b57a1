"""Trains a student. That replaces nothing: the end, and the weights half way there, are further candidates."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from stillhouse.carving.sharing import start_from_teacher
from stillhouse.carving.students import Student
from stillhouse.errors import DivergedError
from stillhouse.graph.folding import with_bias
from stillhouse.graph.structure import Graph
from stillhouse.run.context import Context
from stillhouse.run.prepare import StandIns
from stillhouse.run.schedule import Schedule
from stillhouse.runtime.target import Target
from stillhouse.selection.candidates import Origin
from stillhouse.settings.options import LossOptions, Settings, SynthesisOptions, TrainingOptions
from stillhouse.settings.presets import from_few_images
from stillhouse.stand_ins.kinds import Kind
from stillhouse.stand_ins.recentring import Recentring
from stillhouse.stand_ins.synthesizer import Synthesizer
from stillhouse.stand_ins.teacher import Teacher
from stillhouse.training.budget import Stint
from stillhouse.training.lessons import KeptLessons, Lessons
from stillhouse.training.loop import History, Trainer
from stillhouse.training.objective import Objective
from stillhouse.training.scales import layer_scales

# Past so many views of each of a few images, a student gains nothing more. Teaching a size takes fewer.
_VIEWS_OF_A_REAL_IMAGE, _VIEWS_OF_A_MADE_UP_IMAGE, _MOST_TEACHING_STEPS = 400, 80, 240
_FEW_BATCH = 16


@dataclass(frozen=True)
class Task:
    """Teaching gives weights to carve from, and no candidate. A trial is a short training, to compare two starts."""

    student: Student
    stint: Stint
    purpose: Literal["teaching", "trial", "training"] = "training"


@dataclass(frozen=True)
class Trained:
    """A training that diverged has no `students`."""

    students: dict[Origin, Student]
    history: History


def stint_for(share: float, context: Context) -> Stint:
    """With this share of what is left."""
    budget = context.budget
    steps = math.ceil(share * (budget.steps - context.step)) if budget.steps else math.inf
    return Stint(steps, share * budget.seconds_left, budget.elapsed)


class Training:
    """What all the trainings of a run have in common."""

    def __init__(
        self,
        teacher: Teacher,
        stand_ins: StandIns,
        kind: Kind,
        schedule: Schedule,
        target: Target,
        settings: Settings,
        context: Context,
    ) -> None:
        self.stand_ins, self.kind, self.schedule, self.target, self.context = stand_ins, kind, schedule, target, context
        self.given, settings = settings, from_few_images(settings) if kind.few else settings
        # Views of a few images are too far from those that the teacher was re-centred on.
        self.recentring = Recentring() if kind.few else stand_ins.recentring
        self.teacher = (
            teacher.with_graph(self.recentring.applied(teacher.graph)) if self.recentring.affines else teacher
        )
        self.lessons = Lessons(self.teacher, stand_ins.sampler, schedule.batch, settings.mixing)
        if kind.few and settings.synthesis == "none":
            batch = settings.batch_size or (
                schedule.batch if teacher.hardware.is_gpu else min(schedule.batch, _FEW_BATCH)
            )
            self.lessons = KeptLessons(teacher, stand_ins.sampler, batch, settings.mixing, context.seed_for("lessons"))

    def run(self, task: Task) -> Trained:
        context = self.context
        context.enter("training")
        context.reseed(task.purpose)
        trainer = self._trainer(task.student)
        if state := context.kept.pop("trainer", None):
            trainer.load_state_dict(state)
        first_step, start = context.step - trainer.history.step, self._ready(task.student)

        def after_step() -> None:
            context.step = first_step + trainer.history.step
            context.carry_on(trainer=trainer.state_dict)

        try:
            trainer.train(self._shortened(task), context.budget, after_step)
        except DivergedError:
            if task.student.blank:
                raise
            return Trained({}, trainer.history)
        finally:
            context.kept["made"].synthesized = self.lessons.sampler.synthesized
        end = trainer.objective.student.to_graph()
        shares: dict[Origin, float] = {"trained": 1.0} if task.student.blank else {"half-way": 0.5, "trained": 1.0}
        students = {name: self._moved(task.student, start, end, share) for name, share in shares.items()}
        return Trained(students, trainer.history)

    def _settings(self, student: Student) -> Settings:
        return from_few_images(self.given, student.traits.has_whole_layers) if self.kind.few else self.given

    def _shortened(self, task: Task) -> Stint:
        sampler, stint = self.lessons.sampler, task.stint
        if not isinstance(self.lessons, KeptLessons) or self.context.budget.steps:
            return stint
        views = _VIEWS_OF_A_REAL_IMAGE * len(sampler.own) + _VIEWS_OF_A_MADE_UP_IMAGE * len(sampler.synthesized)
        views += 0 if sampler.far else _VIEWS_OF_A_MADE_UP_IMAGE * len(sampler.arbitrary) // 4
        steps = max(views // _FEW_BATCH, _MOST_TEACHING_STEPS // 2)
        return replace(stint, steps=min(steps, _MOST_TEACHING_STEPS) if task.purpose == "teaching" else steps)

    def _ready(self, student: Student) -> Graph:
        """Under Muon, a step in a carved layer's weights is balanced by one in its bias."""
        graph = student.graph
        if student.plan and self._settings(student).optimizer == "muon":
            tensors = dict(graph.tensors)
            free = {layer.name for layer in graph.layers() if layer["weight"] not in student.shared}
            graph = graph.edited([with_bias(n, tensors) if n.name in free else n for n in graph.nodes], tensors)
        return self.recentring.applied(graph, student.kept)

    def _moved(self, student: Student, start: Graph, end: Graph, share: float) -> Student:
        """This share of the way from the start to the end."""
        tensors = {n: start.tensors[n].lerp(t, share) for n, t in end.tensors.items() if t.is_floating_point()}
        graph, int8 = start.edited(tensors=tensors), student.int8
        if int8 and student.plan and self.context.ranks.leads:
            int8 = self.target.int8(graph, int8.layers, self.stand_ins.for_carving)
        graph = self.recentring.inverse().applied(graph, student.kept)
        graph = start_from_teacher(graph, student.graph, set(student.shared))
        traits = replace(student.traits, trained=student.traits.trained + share)
        return replace(student, graph=graph, int8=int8, traits=traits, blank=False)

    def _trainer(self, student: Student) -> Trainer:
        context, schedule, settings, sampler = (
            self.context,
            self.schedule,
            self._settings(student),
            self.lessons.sampler,
        )
        hardware, graph = context.hardware, self._ready(student)
        # The scales of the steps come from this, so it must be the same on every rank.
        sample = hardware.floats(
            context.ranks.broadcast(lambda: self.stand_ins.for_carving[: 2 * schedule.batch].cpu())
        )
        # A trained student's batch norms hold the real data's statistics, which made-up images must not replace.
        fixed = {*student.shared, *(() if student.blank else graph.tensors.keys() - graph.learned)}
        if self.kind.few and len(graph.layers()) > 1:
            # The classifier has seen far more images than these.
            fixed |= set(graph.layers()[-1].inputs)
        network = hardware.network(graph, fixed)
        objective = Objective(network, graph, self.teacher, settings.part(LossOptions), sample, student.kept)
        tensors = network.named_tensors()
        scaled = [
            (tensors[each.weight], tensors[each.bias], each)
            for each in (layer_scales(graph, sample) if student.plan and settings.optimizer == "muon" else ())
            if each.bias and tensors[each.weight].requires_grad and tensors[each.bias].requires_grad
        ]
        synthesis, synthesizer = settings.part(SynthesisOptions), None
        if synthesis.synthesis != "none":
            synthesizer = Synthesizer(self.teacher, synthesis, schedule.synthesis_batch, self.stand_ins.generator)
        # The more the user's images count, the less is gained by making others.
        steps = synthesis.student_steps or round(schedule.student_steps / max(1 - sampler.own_share, 0.2))
        options = settings.part(TrainingOptions)
        return Trainer(objective, self.lessons, synthesizer, options, steps, context.ranks, scaled)
