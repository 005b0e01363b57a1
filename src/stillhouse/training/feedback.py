"""What the student asks of a synthesized image. Lower is better."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillhouse.models.logits import logit_error
from stillhouse.stand_ins.teacher import Teacher
from stillhouse.training.objective import Objective
from stillhouse.training.rotation import AuxiliaryClassifier, joint_labels, rotate


@contextmanager
def held_still(module: nn.Module) -> Iterator[None]:
    """No gradient reaches its weights, and its running statistics stay as they are."""
    training, free = module.training, [parameter for parameter in module.parameters() if parameter.requires_grad]
    module.eval().requires_grad_(False)
    try:
        yield
    finally:
        module.train(training)
        for parameter in free:
            parameter.requires_grad_()


class RotationFeedback:
    """L_S = −CE(A(Φ(rotate(x, m))), k), with the auxiliary classifier A and its training."""

    def __init__(self, objective: Objective, teacher: Teacher, rotations: int, joint: bool = True) -> None:
        """Unless the task is `joint`, all images count as one class."""
        self.objective, self.hardware, self.rotations = objective, teacher.hardware, rotations
        self.classes = teacher.description.class_count if joint else 1
        with torch.no_grad(), held_still(objective):
            blank = self.hardware.floats(torch.zeros(1, *teacher.description.input_shape))
            self.width = objective.embed(blank).shape[1]
        self.start_afresh()

    def start_afresh(self) -> None:
        self.auxiliary = AuxiliaryClassifier(self.width, self.classes, self.rotations).to(self.hardware.device)
        self.optimizer = torch.optim.Adam(self.auxiliary.parameters(), 3e-3)

    def joint_loss(self, images: Tensor, classes: Tensor) -> Tensor:
        turns = torch.randint(self.rotations, classes.shape, device=classes.device)
        scores = self.auxiliary(self.objective.embed(rotate(images, turns, self.rotations)))
        return F.cross_entropy(scores, joint_labels(classes % self.classes, turns, self.rotations))

    def __call__(self, images: Tensor, classes: Tensor, taught: Tensor) -> Tensor:
        with held_still(self.objective), held_still(self.auxiliary):
            return -self.joint_loss(images, classes)

    def update(self, images: Tensor, classes: Tensor) -> None:
        """One step of A alone."""
        with held_still(self.objective), self.hardware.autocast():
            loss = self.joint_loss(images, classes)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return {"auxiliary": self.auxiliary.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.auxiliary.load_state_dict(state["auxiliary"])
        self.optimizer.load_state_dict(state["optimizer"])


class DisagreementFeedback:
    """Images on which the student's logits are far from the teacher's. The logarithm keeps its pull bounded."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    def __call__(self, images: Tensor, classes: Tensor, taught: Tensor) -> Tensor:
        with held_still(self.objective):
            logits = self.objective.student(images).float()
        return -(logit_error(logits, taught, self.objective.multi_label) + 1e-6).log()
