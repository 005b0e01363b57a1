"""Spreads labelled images evenly over the classes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.images.augmentation import mix, recolour, varied
from stillhouse.images.bank import to_bytes

# A class that only a few odd images reach must not fill its whole share with them.
_MOST_REPEATS = 4


@dataclass(frozen=True)
class ClassCounts:
    """For each class: candidates projected onto it, different images drawn, and images in the balanced set."""

    projected: list[int]
    distinct: list[int]
    balanced: list[int]


class ClassSets:
    """One set of images for each class, each a uniform random draw of at most `per_class` from all it was offered."""

    def __init__(self, classes: int, per_class: int) -> None:
        self.per_class = per_class
        self.offered = [0] * classes
        self.members: list[list[Tensor]] = [[] for _ in range(classes)]

    def offer(self, images: Tensor, labels: Tensor) -> None:
        # Reservoir sampling: memory holds the balanced set, never all the candidates.
        for image, label, draw in zip(images, labels.tolist(), torch.rand(len(images)).tolist(), strict=True):
            self.offered[label] += 1
            members = self.members[label]
            if len(members) < self.per_class:
                members.append(image.clone())
            elif (slot := int(draw * self.offered[label])) < self.per_class:
                members[slot] = image.clone()

    def variations(self, fresh: Tensor) -> Tensor | None:
        """Images of the short classes, changed and partly replaced by `fresh` ones, for the teacher to label again.

        None if no class is short.
        """
        count = len(fresh)
        short = [members for members in self.members if 0 < len(members) < self.per_class]
        if not short:
            return None
        originals = [
            (chosen := short[int(a * len(short))])[int(b * len(chosen))] for a, b in torch.rand(count, 2).tolist()
        ]
        changed = recolour(varied(torch.stack(originals) / 255, 0.2), 0.3)
        return to_bytes(mix(changed, 0.7, fresh / 255))

    def draw(self, repeat: bool = True) -> tuple[Tensor, Tensor]:
        """Images and labels. With `repeat`, a short class has each of its images up to four times."""
        counts = [min(self.per_class, len(members) * (_MOST_REPEATS if repeat else 1)) for members in self.members]
        images = [each[i % len(each)] for each, count in zip(self.members, counts, strict=True) for i in range(count)]
        return torch.stack(images), torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
