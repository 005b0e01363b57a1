"""How much each kind of image is worth beside the others, judged by the teacher alone."""

import math
from typing import Literal

import torch
from torch import Tensor

from stillhouse.models.classifier import class_logits
from stillhouse.stand_ins.statistics import relative_distance
from stillhouse.stand_ins.teacher import Teacher

# From the batch-norm statistics, real images are 0.1 to 0.3. Past this, images wake other channels than real ones do.
FAR = 0.8
_DULL = 0.4

Fitness = Literal["good", "dull", "far"]


def distance(teacher: Teacher, images: Tensor, batch: int) -> float:
    """From the teacher's batch-norm statistics, which it must have."""
    taps = {each.result for each in teacher.statistics}
    distances = [relative_distance(teacher.answer(chunk, taps)[1], teacher.statistics) for chunk in images.split(batch)]
    return float(torch.stack(distances).mean().nan_to_num(math.inf))


def _information(teacher: Teacher, images: Tensor, batch: int) -> float:
    """How sure and how varied the teacher's answers are: 1 where each is certain, and they spread evenly."""
    probabilities = class_logits(teacher.logits(images, batch)).softmax(1)
    information = torch.special.entr(probabilities.mean(0)).sum() - torch.special.entr(probabilities).sum(1).mean()
    return float(information) / math.log(max(min(probabilities.shape), 2))


def fitness(teacher: Teacher, images: Tensor, batch: int) -> Fitness:
    """Images can be near the statistics, and still too dull to exercise the classes."""
    if distance(teacher, images, batch) > FAR:
        return "far"
    return "good" if _information(teacher, images, batch) > _DULL else "dull"


def _unfamiliarity(teacher: Teacher, images: Tensor, batch: int) -> float:
    """The distance from the statistics or, without those, how little the images tell the teacher."""
    if teacher.statistics:
        return distance(teacher, images, batch)
    information = max(_information(teacher, images, batch), 1e-6)
    return math.sqrt((1.05 - information) / information)


def is_like_the_data(teacher: Teacher, share: float) -> bool:
    """Whether images with this share can judge a student. Without statistics, the user's word has more weight."""
    return share >= (0.6 if teacher.statistics else 0.3)


def own_share(teacher: Teacher, own: Tensor, arbitrary: Tensor, batch: int) -> float:
    """The share of each batch for `own`: most for images like the teacher's data, however few, and none for junk."""
    count = min(len(own), len(arbitrary), 4 * batch)
    count -= count % min(batch, count)
    own_gap, arbitrary_gap = (
        _unfamiliarity(teacher, x[torch.randperm(len(x))[:count]], batch) for x in (own, arbitrary)
    )
    if teacher.statistics:
        # Images that beat arbitrary ones may still be worse than those that synthesis makes.
        arbitrary_gap = min(arbitrary_gap, FAR)
    advantage = min(arbitrary_gap / max(own_gap, 1e-9), 1e3) ** 6
    # A handful would be learned by heart.
    return advantage / (advantage + 2) * len(own) / (len(own) + 3)
