"""What can be measured of a student without data, and foretells its agreement on real images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.cuts.rescale import at_size_of
from stillhouse.graph.structure import Graph
from stillhouse.images.augmentation import shift
from stillhouse.models.classifier import Description
from stillhouse.models.logits import centred, relative_error
from stillhouse.stand_ins.held_out import HeldOut
from stillhouse.stand_ins.teacher import Teacher


@dataclass(frozen=True)
class Answers:
    """Logits on synthesized images, on moved copies (which fool the teacher less), and on arbitrary images.

    The guide is the teacher at the student's image size. Synthesized images overstate the harm of rescaling and
    understate that of other cuts, so the two have to be told apart.
    """

    student: Tensor
    teacher: Tensor
    student_moved: Tensor
    guide_moved: Tensor
    student_arbitrary: Tensor
    teacher_arbitrary: Tensor


@torch.no_grad()
def ask_both(student: Graph, teacher: Teacher, held_out: HeldOut, batch: int) -> Answers:
    """In float32, as the student will run."""

    def logits(graph: Graph, shown: Tensor) -> Tensor:
        network = teacher.hardware.network(graph, ())
        return torch.cat([network(teacher.hardware.floats(chunk)) for chunk in shown.split(batch)]).cpu()

    rounds = (
        (held_out.synthesized, teacher.graph),
        (shift(held_out.synthesized, flip=True), at_size_of(student, teacher.graph)),
        (held_out.arbitrary, teacher.graph),
    )
    return Answers(*(logits(graph, images) for images, other in rounds for graph in (student, other)))


def measure_signals(answers: Answers, description: Description) -> dict[str, float]:
    """The share of the teacher's probability that has gone elsewhere, and the error in what tells images apart."""
    gaps = (description.probabilities(answers.student) - description.probabilities(answers.teacher)).abs()
    misplaced = gaps.amax(1) if description.multi_label else gaps.sum(1) / 2

    def error(*logits: Tensor) -> float:
        student, other = (centred(each - each.mean(0), description.multi_label) for each in logits)
        return float(relative_error(student, other).sqrt().clamp_max(3))

    return {
        "misplaced_probability": float(misplaced.mean()),
        "synthesized_error": error(answers.student_moved, answers.guide_moved),
        "arbitrary_error": error(answers.student_arbitrary, answers.teacher_arbitrary),
    }
