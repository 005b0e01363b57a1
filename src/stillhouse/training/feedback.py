"""What the teacher and the student each ask of a synthesized image. Lower is better for both."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillhouse.settings.options import Recipe
from stillhouse.stand_ins.statistics import absolute_distance, relative_distance, remembered_inputs
from stillhouse.stand_ins.teacher import Teacher
from stillhouse.training.losses import label_cross_entropy, logit_error
from stillhouse.training.objective import Objective
from stillhouse.training.rotation import AuxiliaryClassifier, joint_labels, rotate

# Beside the statistics. A strong pull to the class gives images that only fool the teacher.
_STATISTICS, _CLASS = 10.0, 0.15


class TeacherFeedback:
    """L_T: the image is of its class, and the batch has the statistics that the teacher's batch norms remember."""

    def __init__(self, teacher: Teacher, absolute: bool) -> None:
        self.multi_label, self.absolute = teacher.description.multi_label, absolute
        self.network, self.remembered = teacher.network, teacher.remembered
        if absolute:
            self.network = teacher.hardware.frozen(teacher.original)
            self.remembered = [each.to(teacher.hardware.device) for each in remembered_inputs(teacher.original)]

    def __call__(self, images: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and the teacher's logits."""
        logits, values = self.network.tapped(images, {each.result for each in self.remembered})
        logits = logits.float()
        loss = label_cross_entropy(logits, classes, self.multi_label)
        if not self.remembered:
            return loss, logits
        if self.absolute:
            return loss + absolute_distance(values, self.remembered), logits
        return _CLASS * loss + _STATISTICS * relative_distance(values, self.remembered), logits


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

    def __init__(self, objective: Objective, teacher: Teacher, recipe: Recipe) -> None:
        self.objective, self.hardware, self.rotations = objective, teacher.hardware, recipe.rotations
        self.classes = teacher.description.class_count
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
        return F.cross_entropy(scores, joint_labels(classes, turns, self.rotations))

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
