"""What the student sees at each step: a batch of images, and the teacher's answers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stillhouse.images.augmentation import mix, shift, varied
from stillhouse.images.bank import to_bytes
from stillhouse.models.classifier import top_class
from stillhouse.stand_ins.sampler import Sampler
from stillhouse.stand_ins.teacher import Teacher

_MOST_KEPT_BYTES = 400 << 20


class Lesson(NamedTuple):
    images: Tensor
    labels: Tensor
    logits: Tensor
    features: dict[str, Tensor]


class Lessons:
    """Fresh at every step, for where there are many images."""

    def __init__(self, teacher: Teacher, sampler: Sampler, batch: int, mixing: float) -> None:
        self.teacher, self.sampler, self.batch, self.mixing = teacher, sampler, batch, mixing

    def at(self, step: int, taps: Sequence[str]) -> Lesson:
        """Labels from the bank hold for small shifts. With mixing, anything goes: the teacher labels the result."""
        images, labels = self.sampler.sample(self.batch)
        images = shift(self.teacher.hardware.floats(images), flip=self.mixing > 0)
        images = mix(images, self.mixing) if self.mixing else images
        logits, features = self.teacher.answer(images, taps)
        return Lesson(images, top_class(logits) if self.mixing else labels, logits, features)


class KeptLessons(Lessons):
    """Varied views of a few images. The teacher answers each once, for every student of the run.

    A lesson follows from its number and the seed, so none has to be in a checkpoint.
    """

    def __init__(self, teacher: Teacher, sampler: Sampler, batch: int, mixing: float, seed: int) -> None:
        super().__init__(teacher, sampler, batch, mixing)
        self.seed, self._kept = seed, dict[tuple[int, tuple[str, ...]], Lesson]()

    def at(self, step: int, taps: Sequence[str]) -> Lesson:
        """Every second step repeats an earlier lesson."""
        first = self._numbered(0, taps)
        room = max(_MOST_KEPT_BYTES // sum(each.nbytes for each in (first.images, *first.features.values())), 1)
        number = int(torch.randint(min(step // 2 + 1, room), ())) if step % 2 else step // 2
        return self._numbered(number, taps, keep=len(self._kept) < room)

    def _numbered(self, number: int, taps: Sequence[str], keep: bool = True) -> Lesson:
        if lesson := self._kept.get(key := (number, tuple(taps))):
            return lesson
        hardware = self.teacher.hardware
        with hardware.borrowed():
            hardware.seed(self.seed + number)
            images = to_bytes(varied(hardware.floats(self.sampler.sample(self.batch)[0]), self.mixing))
        logits, features = self.teacher.answer(images, taps)
        lesson = Lesson(images, top_class(logits), logits, features)
        if keep:
            self._kept[key] = lesson
        return lesson
