"""The phases of a run, in order: plan, gather images, carve, train. Each can be taken up again from a checkpoint."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from stillhouse.cuts.rescaling import at_size_of
from stillhouse.cuts.students import Carver, Start
from stillhouse.errors import InputError
from stillhouse.graph.structure import Graph
from stillhouse.images.bank import Bank
from stillhouse.models.classifier import Classifier, top_class
from stillhouse.progress import Progress, clock
from stillhouse.settings.options import Settings
from stillhouse.stand_ins.arbitrary import arbitrary_set
from stillhouse.stand_ins.balancing import ClassCounts
from stillhouse.stand_ins.own_images import OwnImages
from stillhouse.stand_ins.relevance import own_share
from stillhouse.stand_ins.sampler import Supply
from stillhouse.stand_ins.synthesizer import Synthesizer
from stillhouse.stand_ins.teacher import Teacher
from stillhouse.training.budget import Budget
from stillhouse.training.loop import History, Trainer
from stillhouse.training.objective import Objective
from stillhouse.training.ranks import Ranks
from stillhouse.training.schedule import TRAINING_COST, Schedule, fitting_batch, plan_schedule

State = dict[str, Any]

CHECKPOINT_SECONDS = 30.0
FEWEST_STEPS = 20


class Distillation:
    def __init__(
        self,
        teacher: Teacher,
        student: Carver | Start,
        own: OwnImages,
        settings: Settings,
        budget: Budget,
        ranks: Ranks,
        progress: Progress,
        save: Callable[[list[State]], None],
    ) -> None:
        """`save` gets the state of every rank."""
        self.teacher, self.student, self.own, self.settings = teacher, student, own, settings
        self.budget, self.ranks, self.progress, self._save = budget, ranks, progress, save
        self.device = teacher.hardware.device
        self.trainer: Trainer | None = None
        self.counts: ClassCounts | None = None
        self.seconds: dict[str, float] = {}
        self.warm_rounds = 0
        self._saved_at = time.monotonic()

    def run(self, saved: State | None = None, batches: tuple[int, int] | None = None) -> Graph:
        """The trained student. `batches` are the sizes for training and synthesis, from an earlier run."""
        torch.manual_seed(self.settings.seed * self.ranks.count + self.ranks.rank)
        self.schedule = Schedule(**saved["schedule"]) if saved else self.ranks.agree(lambda: self._plan(batches))
        self.synthesizer = None
        if self.settings.synthesis != "none":
            self.synthesizer = Synthesizer(self.teacher, self.settings, self.schedule.synthesis_batch)
        if saved:
            self._restore(saved)
        else:
            with self._phase("gathering"):
                self.supply = self._gather()
        if self.synthesizer and self.warm_rounds < self.schedule.warm_rounds:
            with self._phase("synthesizing"):
                self._warm_up(self.synthesizer)
        if isinstance(carver := self.student, Carver):
            with self._phase("carving"):
                self.student = self.ranks.agree(
                    lambda: carver.carve(self._carving_images(), self.teacher.hardware, self.schedule.batch)
                )
        with self._phase("training"):
            self.trainer = self.trainer or self._new_trainer()
            self.trainer.train(self.budget, lambda: self._carry_on("training"))
        return self.trainer.objective.student.to_graph()

    @property
    def start(self) -> Start:
        assert isinstance(self.student, Start), "not carved yet"
        return self.student

    @property
    def history(self) -> History:
        assert self.trainer is not None, "not trained yet"
        return self.trainer.history

    @property
    def step(self) -> int:
        return self.trainer.history.step if self.trainer else 0

    def _plan(self, batches: tuple[int, int] | None) -> Schedule:
        settings = self.settings
        usual = batches or (fitting_batch(self.teacher),) * 2
        batch, synthesis_batch = settings.batch_size or usual[0], settings.synthesis_batch or usual[1]
        if settings.budget is None:
            share = 0.0 if settings.synthesis == "none" else settings.synthesis_share
            work = (settings.steps or 1) * batch * TRAINING_COST / (1 - share)
        else:
            seconds = self.teacher.seconds_per_image(batch)
            least = self.budget.elapsed + seconds * batch * TRAINING_COST * FEWEST_STEPS * 3
            if isinstance(self.student, Carver) and self.student.stopwatch:
                least += 3 * self.student.stopwatch.seconds_per_graph
            if settings.budget < least:
                raise InputError(
                    f"a budget of {clock(settings.budget)} is too short for any result from this teacher on this "
                    f"machine: give at least --budget {least * 1.3 + 1:.0f}s"
                )
            work = (settings.budget - self.budget.elapsed) / seconds
        return plan_schedule(settings, self.teacher, batch, synthesis_batch, work)

    def _gather(self) -> Supply:
        settings, schedule, shape = self.settings, self.schedule, self.teacher.description.input_shape
        arbitrary = own = Bank(1, shape, self.device)
        share = 0.0
        if settings.arbitrary:
            pictures = self._read_own()
            # In `auto` the user's images get a share of their own, so that a few are not lost among thousands.
            apart = settings.method == "auto" and len(pictures) > 0
            images, labels, self.counts = arbitrary_set(
                self.teacher,
                schedule,
                pictures[:0] if apart else pictures,
                settings.balance,
                lambda: self.budget.past(0.25),
            )
            arbitrary = Bank.of(images, labels, self.device)
            if apart:
                own = Bank.of(pictures, top_class(self.teacher.logits(pictures, schedule.batch)), self.device)
                share = own_share(self.teacher, pictures, images, schedule.batch)
        return Supply(arbitrary, Bank(schedule.bank_capacity, shape, self.device), own, share)

    def _read_own(self) -> Tensor:
        pictures: list[Tensor] = []
        deadline = self.budget.elapsed + 0.1 * (self.settings.budget or float("inf"))
        for picture in islice(self.own.shuffled(), min(self.schedule.candidates, self.schedule.bank_capacity)):
            pictures.append(picture)
            if self.budget.elapsed > deadline:
                break
        if self.own.unreadable:
            self.progress.note(f"Skipped {self.own.unreadable} unreadable image(s) in --images.")
        return torch.stack(pictures) if pictures else torch.empty(0, *self.teacher.description.input_shape).byte()

    def _warm_up(self, synthesizer: Synthesizer) -> None:
        while self.warm_rounds < self.schedule.warm_rounds:
            self.supply.synthesized.add(*synthesizer.round(self.supply))
            self.warm_rounds += 1
            if self.ranks.agree(lambda: self.budget.past(0.5)):
                self.warm_rounds = self.schedule.warm_rounds
            self._carry_on("synthesizing")

    def _carving_images(self) -> Tensor:
        return self.supply.sample(self.schedule.carving_images)[0]

    def _new_trainer(self) -> Trainer:
        hardware, graph = self.teacher.hardware, self.start.graph
        sample = hardware.floats(self.supply.sample(2 * self.schedule.batch)[0])
        smaller = Classifier(at_size_of(graph, self.teacher.graph), self.teacher.description)
        guide = None if smaller.graph is self.teacher.graph else Teacher(smaller, hardware)
        # A carved student's batch norms hold the real data's statistics, which made-up images must not replace.
        statistics = graph.tensors.keys() - graph.learned if self.start.plan else set()
        student = hardware.network(graph, {*self.start.shared, *statistics})
        objective = Objective(student, graph, self.teacher, self.settings, sample, guide)
        return Trainer(self.teacher, objective, self.supply, self.synthesizer, self.settings, self.schedule, self.ranks)

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        began = self.budget.elapsed
        self.progress.show(name, self.budget.seconds_left(self.step))
        yield
        self.seconds[name] = round(self.seconds.get(name, 0) + self.budget.elapsed - began, 2)
        self._checkpoint()

    def _carry_on(self, phase: str) -> None:
        self.progress.show(phase, self.budget.seconds_left(self.step), f"step {self.step}" if self.step else "")
        if self.ranks.agree(lambda: time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS):
            self._checkpoint()

    def _checkpoint(self) -> None:
        state = {
            "schedule": asdict(self.schedule),
            "step": self.step,
            "budget": self.budget.state_dict(),
            "seconds": self.seconds,
            "supply": self.supply.state_dict(),
            "own": (self.own.used, self.own.unreadable),
            "counts": asdict(self.counts) if self.counts else None,
            "synthesizer": self.synthesizer.state_dict() if self.synthesizer else None,
            "warm_rounds": self.warm_rounds,
            "start": self.student.state_dict() if isinstance(self.student, Start) else None,
            "trainer": self.trainer.state_dict() if self.trainer else None,
            "random": self.teacher.hardware.random_state(),
        }
        if states := self.ranks.gathered(state):
            self._save(states)
        self._saved_at = time.monotonic()

    def _restore(self, state: State) -> None:
        self.budget.load_state_dict(state["budget"])
        self.seconds, self.warm_rounds = state["seconds"], state["warm_rounds"]
        self.supply = Supply.restored(state["supply"], self.device)
        self.own.used, self.own.unreadable = state["own"]
        self.counts = ClassCounts(**state["counts"]) if state["counts"] else None
        if self.synthesizer:
            self.synthesizer.load_state_dict(state["synthesizer"])
        if state["start"]:
            self.student = Start.restored(state["start"])
        if state["trainer"]:
            self.trainer = self._new_trainer()
            self.trainer.load_state_dict(state["trainer"])
        self.teacher.hardware.set_random_state(state["random"])
