"""The figures from which the calibration foretells a student's loss. They come from both models' logits on views."""

import torch
from torch import Tensor

from stillhouse.models.classifier import Description
from stillhouse.models.logits import spread_errors
from stillhouse.selection.classes import even_weights

Signals = dict[str, float]


def sources_of(images: int, copies: int) -> Tensor:
    """Which image each view shows. Every copy has another order, so that an image is blended with various others."""
    return torch.cat([torch.arange(images).roll(max(copy - 1, 0) * (images // 2 + 1)) for copy in range(copies + 1)])


def on_made_up_images(student: Tensor, teacher: Tensor, images: int, description: Description) -> Signals:
    """`moved` counts one answer that moves far for much more than many that move a little. Every class counts alike.

    The first views are the `images` themselves. They count for half, since changed light can upset a narrow teacher.
    """
    weights = even_weights(teacher, description) / 2
    weights[:images] += even_weights(teacher[:images], description) / 2
    moved = _apart(description.probabilities(student), description.probabilities(teacher)).square()
    errors = spread_errors(student, teacher, description.multi_label)
    return {"moved": 100 * float(moved @ weights), "error": float(errors @ weights)}


def on_real_images(
    student: Tensor, teacher: Tensor, sources: Tensor, weights: Tensor, description: Description
) -> Signals:
    """`moved` compares the mean answers over each image's views. `weights` are by image, and add up to 1.

    The mean takes out what changes with every small shift, which costs no accuracy.
    """

    def by_image(values: Tensor) -> Tensor:
        sums = values.new_zeros(len(weights), values.shape[1]).index_add(0, sources, values)
        return sums / sources.bincount()[:, None]

    moved = _apart(*(by_image(description.probabilities(each)) for each in (student, teacher)))
    errors = by_image(spread_errors(student, teacher, description.multi_label)[:, None])[:, 0]
    return {"moved": 100 * float(moved @ weights), "error": float(errors @ weights)}


def circumstances(trained: float, fitted: float, is_blind: bool) -> Signals:
    """Made-up images flatter a student that was trained on their like or `fitted` to them. See `Traits`."""
    return {"trained": min(trained, 1.0), "fitted": fitted, "blind": float(is_blind)}


def _apart(first: Tensor, second: Tensor) -> Tensor:
    """For each image, the share of the probability that went to other classes."""
    return ((first - second).abs().sum(1) / 2).clamp_max(1)
