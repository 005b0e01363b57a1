"""Stand-ins that no student is fitted to or trained on, and how a student is judged by them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.graph.structure import Graph
from stillhouse.models.logits import agreeing, centred
from stillhouse.runtime.int8 import Int8
from stillhouse.runtime.onnx_file import graph_to_onnx
from stillhouse.runtime.sessions import file_logits
from stillhouse.stand_ins.teacher import Teacher

# Made-up images hold their class in fine detail, so a smaller image or fewer tokens cost more on them than on real
# ones, until little is left of either. These weigh that error and its square.
_RESHAPING = 0.8, 0.2
# Images made without batch-norm statistics overstate that harm more, and hide most of that of cuts fitted to them.
_BLIND_RESHAPING, _BLIND_FITTED = 0.38, 3.0
# What remains of the harm of fitted cuts after training on images like the real ones.
_AFTER_TRAINING = 0.4
_HOPELESS_FROM, _HOPELESS = 0.7, 3.0
_WORST_IMAGE = 3.0
_TRIAL_IMAGES = 64


@dataclass(frozen=True)
class HeldOut:
    """In bytes. `images` choose among students. `by_class` span the classes, to show which are lost.

    `realism` is how far `images` and their like can be taken at their word, from 0 to 1.
    """

    images: Tensor
    by_class: Tensor
    realism: float
    yardstick: Tensor | None = None  # More like `images`, where those are too few to show how the answers vary.


@dataclass(frozen=True)
class Errors:
    """The guide is the teacher with the student's image size and tokens, and no other cut."""

    from_teacher: float
    from_guide: float
    of_guide: float
    agreeing: float  # The share of the images on which the student answers as the teacher does.


def spread_error(student: Tensor, teacher: Tensor, multi_label: bool, yardstick: Tensor | None = None) -> float:
    """The squared error of the logits, as a share of how the teacher's, or the yardstick's, vary between images."""
    student, teacher, usual = (
        centred(x, multi_label) for x in (student, teacher, teacher if yardstick is None else yardstick)
    )
    spread = (usual - usual.median(0).values).square().sum(1).quantile(0.6).clamp_min(1e-12)
    errors = (student - teacher).square().sum(1) / spread
    return float(errors.nan_to_num(_WORST_IMAGE).clamp_max(_WORST_IMAGE).mean())


class Judge:
    def __init__(self, teacher: Teacher, held_out: HeldOut, batch: int) -> None:
        self.teacher, self.held_out, self.batch = teacher, held_out, batch
        self.truth = teacher.logits(held_out.images, batch).cpu()
        self._usual = self.truth if held_out.yardstick is None else teacher.logits(held_out.yardstick, batch).cpu()

    def error_of_guide(self, guide: Graph) -> float:
        """No guide is fitted to any image, so the yardstick's serve too."""
        images = self.held_out.images if self.held_out.yardstick is None else self.held_out.yardstick
        return self._error(self._logits(guide, images[:_TRIAL_IMAGES]), self._usual[:_TRIAL_IMAGES], self._usual)

    def errors(self, graph: Graph, int8: Int8 | None, guide: Graph | None) -> Errors:
        """Of the file that would ship."""
        shipped = file_logits(graph_to_onnx(graph, int8=int8), self.held_out.images)
        guided = self.truth if guide is None else self._logits(guide, self.held_out.images)
        return Errors(
            self._error(shipped, self.truth, self._usual),
            self._error(shipped, guided, self._usual),
            0.0 if guide is None else self.error_of_guide(guide),
            float(agreeing(shipped, self.truth, self.teacher.description).float().mean()),
        )

    def expected(self, errors: Errors) -> float:
        """The error on real images, of the student as it is."""
        return self._blend(errors.from_teacher, errors.from_guide, errors.of_guide)

    def promise(self, from_guide: float, of_guide: float) -> float:
        """The same once it is trained, which mends fitted cuts better than it mends a smaller image."""
        # A guide whose error nears 1 knows nothing, and no training can start from there.
        hopeless = max(of_guide - _HOPELESS_FROM, 0.0) * _HOPELESS
        return self._blend(_AFTER_TRAINING * from_guide + of_guide, from_guide, of_guide) + hopeless

    def _blend(self, if_real: float, from_guide: float, of_guide: float) -> float:
        reshaping = _RESHAPING[0] * of_guide + _RESHAPING[1] * of_guide**2
        if not self.teacher.statistics:
            from_guide, reshaping = _BLIND_FITTED * from_guide, _BLIND_RESHAPING * reshaping
        return self.held_out.realism * if_real + (1 - self.held_out.realism) * (from_guide + reshaping)

    def _error(self, student: Tensor, teacher: Tensor, yardstick: Tensor) -> float:
        return spread_error(student, teacher, self.teacher.description.multi_label, yardstick)

    def _logits(self, graph: Graph, images: Tensor) -> Tensor:
        return self.teacher.with_graph(graph).logits(images, self.batch).cpu()


def with_moved_copies(images: Tensor, least: int) -> Tensor:
    """The images, and then copies moved by a few pixels: together at least twice as many, and at least `least`."""
    step = max(min(images.shape[2:]) // 24, 1)
    copies = max(-(-least // len(images)), 2)
    return torch.cat([images.roll((step * (n % 3), -step * (n // 3 + n % 2)), (2, 3)) for n in range(copies)]).cpu()
