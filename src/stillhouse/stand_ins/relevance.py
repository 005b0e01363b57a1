"""How much the user's own images are worth beside the built-in ones, judged by the teacher alone."""

import math

import torch
from torch import Tensor

from stillhouse.models.classifier import class_logits
from stillhouse.stand_ins.statistics import relative_distance
from stillhouse.stand_ins.teacher import Teacher

_MOST = 0.7


def _unfamiliarity(teacher: Teacher, images: Tensor, batch: int) -> float:
    """How far the images are from the teacher's batch-norm statistics or, without those, how little they tell it."""
    if not teacher.statistics:
        probabilities = class_logits(teacher.logits(images, batch)).softmax(1)
        information = torch.special.entr(probabilities.mean(0)).sum() - torch.special.entr(probabilities).sum(1).mean()
        return 1 / math.sqrt(max(float(information), 1e-6))
    taps = {each.result for each in teacher.statistics}
    distances = [relative_distance(teacher.answer(chunk, taps)[1], teacher.statistics) for chunk in images.split(batch)]
    return float(torch.stack(distances).mean())


def own_share(teacher: Teacher, own: Tensor, arbitrary: Tensor, batch: int) -> float:
    """The share of each batch for `own`: much for images like the teacher's data, however few, and none for junk."""
    count = min(len(own), len(arbitrary), 4 * batch)
    count -= count % min(batch, count)
    own_gap, arbitrary_gap = (
        _unfamiliarity(teacher, x[torch.randperm(len(x))[:count]], batch) for x in (own, arbitrary)
    )
    advantage = (arbitrary_gap / max(own_gap, 1e-9)) ** 6
    # A handful would be learned by heart.
    return _MOST * advantage / (advantage + 2) * len(own) / (len(own) + 15)
