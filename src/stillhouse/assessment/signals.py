"""What can be measured of a student without data, and foretells its agreement on real images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.carving.rescaling import at_size_of
from stillhouse.graph.structure import Graph
from stillhouse.models.classifier import Description
from stillhouse.training.losses import centred, relative_error
from stillhouse.training.teacher import Teacher
from stillhouse.transfer.augmentation import shift


@dataclass(frozen=True)
class Answers:
    """Logits on held-out images, and on moved copies, in which less is left that only fools the teacher.

    The guide is the teacher at the student's image size. Synthesized images overstate the harm of rescaling and
    understate that of other cuts, so the two have to be told apart.
    """

    student: Tensor
    teacher: Tensor
    student_moved: Tensor
    guide_moved: Tensor


@torch.no_grad()
def ask_both(student: Graph, teacher: Teacher, images: Tensor, batch: int) -> Answers:
    """In float32, as the student will run."""

    def logits(graph: Graph, shown: Tensor) -> Tensor:
        network = teacher.hardware.network(graph, ())
        return torch.cat([network(teacher.hardware.floats(chunk)) for chunk in shown.split(batch)]).cpu()

    moved, guide = shift(images, flip=True), at_size_of(student, teacher.graph)
    return Answers(logits(student, images), logits(teacher.graph, images), logits(student, moved), logits(guide, moved))


def measure_signals(answers: Answers, description: Description) -> dict[str, float]:
    """The share of the teacher's probability that has gone elsewhere, and the error in what tells images apart."""
    gaps = (description.probabilities(answers.student) - description.probabilities(answers.teacher)).abs()
    misplaced = gaps.amax(1) if description.multi_label else gaps.sum(1) / 2
    student, guide = (centred(each, description.multi_label) for each in (answers.student_moved, answers.guide_moved))
    error = relative_error(student - student.mean(0), guide - guide.mean(0)).sqrt().clamp_max(3)
    return {"misplaced_probability": float(misplaced.mean()), "logit_error": float(error)}
