"""The one loop, for every method, device and number of ranks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from stillhouse.errors import DivergedError
from stillhouse.models.logits import logit_error
from stillhouse.settings.options import TrainingOptions
from stillhouse.stand_ins.synthesizer import StudentFeedback, Synthesizer
from stillhouse.training.budget import Budget, Stint
from stillhouse.training.feedback import DisagreementFeedback, RotationFeedback, held_still
from stillhouse.training.lessons import Lessons
from stillhouse.training.objective import Objective
from stillhouse.training.optimizer import Scaled, build_optimizer, learning_rate
from stillhouse.training.ranks import Ranks

_STEPS_PER_POINT = 10
# Images made later than this would hardly be trained on.
_LAST_ROUND = 0.85
# A student with a larger logit error finds every image hard, so a search for harder ones only costs it steps.
_CAUGHT_UP = 0.2


@dataclass
class History:
    """`curve` has a step, the mean loss and the mean logit error since the point before."""

    starting_error: float
    step: int = 0
    curve: list[tuple[int, float, float]] = field(default_factory=list)
    round_losses: list[float] = field(default_factory=list)
    converged: bool = False

    def then(self, later: "History") -> "History":
        """Both trainings, as one."""
        curve = self.curve + [(self.step + step, loss, error) for step, loss, error in later.curve]
        return History(self.starting_error, self.step + later.step, curve, converged=later.converged)

    @property
    def latest_error(self) -> float:
        return self.curve[-1][2] if self.curve else self.starting_error


def has_converged(round_losses: list[float], patience: int | None) -> bool:
    """Whether the last `patience` rounds brought no new lowest loss."""
    if patience is None or len(round_losses) <= patience:
        return False
    return min(round_losses[-patience:]) >= min(round_losses[:-patience])


class Trainer:
    def __init__(
        self,
        objective: Objective,
        lessons: Lessons,
        synthesizer: Synthesizer | None,
        options: TrainingOptions,
        student_steps: int,
        ranks: Ranks,
        scaled: Sequence[Scaled] = (),
    ) -> None:
        """A round of synthesis follows every `student_steps` steps."""
        self.objective, self.lessons, self.synthesizer, self.options = objective, lessons, synthesizer, options
        self.student_steps, self.ranks, self.hardware = student_steps, ranks, lessons.teacher.hardware
        self.synchronised = ranks.synchronised(objective.train())
        self.parameters: list[Tensor] = [each for each in objective.parameters() if each.requires_grad]
        self.optimizer = build_optimizer(self.parameters, options, self.hardware.bfloat16, scaled)
        feedback = synthesizer.options.student_feedback if synthesizer else "none"
        self.rotation = None
        if synthesizer and feedback in ("rotation", "rotation-alone"):
            rotations = synthesizer.options.rotations
            self.rotation = RotationFeedback(objective, lessons.teacher, rotations, feedback == "rotation")
        self.student_feedback: StudentFeedback | None = (
            DisagreementFeedback(objective) if feedback == "disagreement" else self.rotation
        )
        self.history = History(ranks.broadcast(lambda: objective.starting_error))
        self._sums = torch.zeros(3, device=self.hardware.device)

    def train(self, stint: Stint, budget: Budget, after_step: Callable[[], None]) -> None:
        history = self.history
        while not history.converged:
            progress = self.ranks.broadcast(lambda: stint.progress(history.step, budget.elapsed))
            if progress >= 1 and history.step:
                break
            self._step(min(progress, 1.0))
            if (
                self.synthesizer
                and history.step % self.student_steps == 0
                and self._has_time_for_round(stint, progress)
            ):
                self._synthesize(self.synthesizer)
            if history.step == 1 or history.step % _STEPS_PER_POINT == 0:
                self._record()
            after_step()
        self._record()
        # An error of 1 is that of a student who says nothing.
        if history.latest_error > 4 * max(history.curve[0][2], 1.0):
            raise self._diverged()

    def _has_time_for_round(self, stint: Stint, progress: float) -> bool:
        """Rounds whose length the user set go on to the end."""
        if stint.seconds == math.inf and self.synthesizer and self.synthesizer.options.student_steps:
            return self.history.step < stint.steps
        return progress < _LAST_ROUND

    def _step(self, progress: float) -> None:
        images, labels, taught, features = self.lessons.at(self.history.step, self.objective.teacher_taps)
        images = self.hardware.floats(images)
        with self.hardware.autocast():
            loss, logits = self.synchronised(images, labels, taught, features)
        self.optimizer.zero_grad()
        loss.backward()
        if self.options.optimizer == "sgd":
            torch.nn.utils.clip_grad_norm_(self.parameters, 5.0)
        self.optimizer.param_groups[0]["lr"] = learning_rate(
            self.options, self.history.starting_error, progress, self.history.step
        )
        self.optimizer.step()
        if self.rotation:
            self.rotation.update(images, labels)
        error = logit_error(logits.detach(), taught, self.objective.multi_label)
        self._sums += torch.stack([torch.ones_like(error), loss.detach(), error])
        self.history.step += 1

    def _synthesize(self, synthesizer: Synthesizer) -> None:
        too_early = synthesizer.options.student_feedback == "disagreement" and self.history.latest_error > _CAUGHT_UP
        images, labels = synthesizer.round(self.lessons.sampler, None if too_early else self.student_feedback)
        self.lessons.sampler.synthesized.add(images, labels)
        if self.rotation and synthesizer.options.fresh_rounds:
            self.rotation.start_afresh()
        if synthesizer.options.patience:
            images = self.hardware.floats(images)
            with torch.no_grad(), held_still(self.objective), self.hardware.autocast():
                loss, _ = self.objective(images, labels, *self.objective.ask(images))
            losses = self.history.round_losses
            losses.append(float(loss))
            self.history.converged = self.ranks.broadcast(lambda: has_converged(losses, synthesizer.options.patience))

    def _record(self) -> None:
        count, loss, error = self._sums.tolist()
        self._sums.zero_()
        if count and math.isfinite(loss + error):
            self.history.curve.append((self.history.step, loss / count, error / count))
        if not math.isfinite(loss + error) or not torch.stack(torch._foreach_norm(self.parameters)).isfinite().all():
            raise self._diverged()

    def _diverged(self) -> DivergedError:
        return DivergedError(
            f"training diverged by step {self.history.step}, so no student was saved: try a lower --learning-rate"
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "synthesized": self.lessons.sampler.synthesized,
            "generator": self.synthesizer.generator_weights() if self.synthesizer else None,
            "objective": self.objective.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "rotation": self.rotation.state_dict() if self.rotation else None,
            "history": self.history,
            "sums": self._sums,
            "random": self.hardware.random_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lessons.sampler = replace(self.lessons.sampler, synthesized=state["synthesized"].to(self.hardware.device))
        if self.synthesizer and self.synthesizer.generator:
            self.synthesizer.generator.load_state_dict(state["generator"])
        self.objective.load_state_dict(state["objective"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.rotation:
            self.rotation.load_state_dict(state["rotation"])
        self.history = state["history"]
        self._sums.copy_(state["sums"])
        self.hardware.set_random_state(state["random"])
