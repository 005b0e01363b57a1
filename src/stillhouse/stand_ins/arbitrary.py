"""The arbitrary set: fuse noise, shapes and natural images, project them onto the classes, and draw K of each."""

from collections.abc import Callable

import torch
from torch import Tensor

from stillhouse.images.bank import to_bytes
from stillhouse.images.photographs import photo_crops
from stillhouse.images.procedural import cut_out, noise, shapes
from stillhouse.models.classifier import top_class
from stillhouse.stand_ins.balancing import ClassCounts, ClassSets
from stillhouse.stand_ins.teacher import Teacher

_GREY = torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)
_TOPPING_UP = 0.35
_NOISE, _PHOTOS = 1 / 16, 0.4


def fused(count: int, shape: tuple[int, int, int]) -> Tensor:
    """Bytes: a little noise, then crops of the built-in photographs, then shapes. Every second is cut out."""
    channels, height, width = shape
    noisy, natural = max(round(count * _NOISE), 1), max(round(count * _PHOTOS), 1)
    drawn = max(count - noisy - natural, 1)
    images = torch.cat([noise(noisy, height, width), photo_crops(natural, height, width), shapes(drawn, height, width)])
    images[1::2] = cut_out(images[1::2])
    return to_bytes(images if channels == 3 else (images * _GREY).sum(1, keepdim=True))[-count:]


def arbitrary_set(
    teacher: Teacher, candidates: int, per_class: int | None, own: Tensor, batch: int, hurry: Callable[[int], bool]
) -> tuple[Tensor, Tensor, ClassCounts]:
    """Images, their pseudo-labels and the counts. Without `per_class` nothing is balanced.

    `own` are more natural images; `hurry` is told how many images are labelled, and says whether to stop.
    """
    balance = per_class is not None
    classes, chunk = teacher.description.class_count, 4 * batch
    sets = ClassSets(classes, per_class or candidates + len(own))

    def project(images: Tensor) -> None:
        sets.offer(images, top_class(teacher.logits(images, batch)).cpu())

    if len(own):
        project(own)
    for made in range(0, candidates, chunk):
        if made and hurry(sum(sets.offered)):
            break
        fresh = fused(chunk, teacher.description.input_shape)
        is_topping_up = balance and made >= candidates * (1 - _TOPPING_UP)
        if (images := sets.variations(fresh) if is_topping_up else fresh) is not None:
            project(images)
    images, labels = sets.draw(repeat=balance)
    balanced = labels.bincount(minlength=classes).tolist()
    return images, labels, ClassCounts(sets.offered, list(map(len, sets.members)), balanced)
