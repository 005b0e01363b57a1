"""Stand-ins that no student is fitted to or trained on, and how a student is judged by them."""

from dataclasses import dataclass

import onnx
import torch
from torch import Tensor

from stillhouse.graph.structure import Graph
from stillhouse.models.logits import centred
from stillhouse.runtime.sessions import file_logits
from stillhouse.stand_ins.teacher import Teacher

# Made-up images hold their class in fine detail, and so overstate what a smaller image or fewer tokens lose. Those made
# without batch-norm statistics overstate it more, and also hide most of the harm of cuts that were fitted to them.
_MADE_UP, _BLIND = (1.0, 0.3), (3.0, 0.15)
# What remains of the harm of fitted cuts after training on images like the real ones.
_AFTER_TRAINING = 0.4
_WORST_IMAGE = 3.0
_TRIAL_IMAGES = 64


@dataclass(frozen=True)
class HeldOut:
    """In bytes. `images` choose among students. `by_class` were each made for one class, to show which are lost.

    `realism` is how far `images` and their like can be taken at their word, from 0 to 1.
    """

    images: Tensor
    by_class: Tensor
    realism: float


@dataclass(frozen=True)
class Errors:
    """The guide is the teacher with the student's image size and tokens, and no other cut."""

    from_teacher: float
    from_guide: float
    of_guide: float


def spread_error(student: Tensor, teacher: Tensor, multi_label: bool) -> float:
    """The squared error of the logits, as a share of how much they differ from image to image."""
    student, teacher = (centred(each, multi_label) for each in (student, teacher))
    spread = (teacher - teacher.median(0).values).square().sum(1).quantile(0.6).clamp_min(1e-12)
    errors = (student - teacher).square().sum(1) / spread
    return float(errors.nan_to_num(_WORST_IMAGE).clamp_max(_WORST_IMAGE).mean())


class Judge:
    def __init__(self, teacher: Teacher, held_out: HeldOut, batch: int) -> None:
        self.teacher, self.held_out, self.batch = teacher, held_out, batch
        self.truth = teacher.logits(held_out.images, batch).cpu()
        self._weights = _MADE_UP if teacher.statistics else _BLIND

    def error_of_guide(self, guide: Graph) -> float:
        logits = self._logits(guide, self.held_out.images[:_TRIAL_IMAGES])
        return self._error(logits, self.truth[:_TRIAL_IMAGES])

    def errors(self, file: onnx.ModelProto, guide: Graph | None) -> Errors:
        """Of the file that would ship."""
        logits = file_logits(file, self.held_out.images)
        guided = self.truth if guide is None else self._logits(guide, self.held_out.images)
        return Errors(self._error(logits, self.truth), self._error(logits, guided), self._error(guided, self.truth))

    def expected(self, errors: Errors) -> float:
        """The error on real images, of the student as it is."""
        return self._blend(errors.from_teacher, errors.from_guide, errors.of_guide)

    def promise(self, from_guide: float, of_guide: float) -> float:
        """The same once it is trained, which mends fitted cuts better than it mends a smaller image."""
        return self._blend(_AFTER_TRAINING * from_guide + of_guide, from_guide, of_guide)

    def _blend(self, if_real: float, from_guide: float, of_guide: float) -> float:
        if_made_up = self._weights[0] * from_guide + self._weights[1] * of_guide
        return self.held_out.realism * if_real + (1 - self.held_out.realism) * if_made_up

    def _error(self, student: Tensor, teacher: Tensor) -> float:
        return spread_error(student, teacher, self.teacher.description.multi_label)

    def _logits(self, graph: Graph, images: Tensor) -> Tensor:
        return self.teacher.with_graph(graph).logits(images, self.batch).cpu()


def with_moved_copies(images: Tensor, least: int) -> Tensor:
    """The images, and then copies moved by a few pixels: together at least twice as many, and at least `least`."""
    step = max(min(images.shape[2:]) // 24, 1)
    copies = max(-(-least // len(images)), 2)
    return torch.cat([images.roll((step * (n % 3), -step * (n // 3 + n % 2)), (2, 3)) for n in range(copies)]).cpu()
