"""The figures from which the calibration foretells a student's loss. They come from both models' logits on views."""

import math

import torch
from torch import Tensor

from stillhouse.carving.students import Traits
from stillhouse.models.classifier import Description
from stillhouse.models.logits import agreeing, spread_errors
from stillhouse.selection.classes import even_weights

Signals = dict[str, float]
# A student that changes this percentage of the answers on made-up images has little left for training to harm.
RUINED = 30.0
# Of `moved`. Where the images reach several classes, it is usually more.
_LEAST_FOR_AN_ERROR = 10.0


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
    changed = (~agreeing(student, teacher, description)).float()
    error = float(spread_errors(student, teacher, description.multi_label) @ weights)
    return _moved(100 * float(moved @ weights), error) | {"changed": 100 * float(changed @ weights)}


def on_real_images(
    student: Tensor, teacher: Tensor, sources: Tensor, weights: Tensor, description: Description
) -> Signals:
    """`moved` compares the mean answers over each image's views. `weights` are by image, and add up to 1.

    The mean takes out what changes with every small shift, which costs no accuracy. The same move costs less where the
    teacher is `unsure` of the images themselves, which are the first views.
    """

    def by_image(values: Tensor) -> Tensor:
        sums = values.new_zeros(len(weights), values.shape[1]).index_add(0, sources, values)
        return sums / sources.bincount()[:, None]

    moved = _apart(*(by_image(description.probabilities(each)) for each in (student, teacher)))
    errors = by_image(spread_errors(student, teacher, description.multi_label)[:, None])[:, 0]
    unsure = 1 - description.probabilities(teacher[: len(weights)]).amax(1).mean()
    return _moved(100 * float(moved @ weights), float(errors @ weights)) | {"unsure": 100 * float(unsure)}


def circumstances(traits: Traits, moved: float, is_far: bool) -> Signals:
    """Made-up images flatter a student that learned from their like.

    They overstate what it gained: with whole layers that is `taught`, and after other cuts it is `trained`. They
    overstate a loss where arbitrary images are `far` from the teacher's data.
    """
    gained = math.log(max(traits.before / max(moved, 1e-3), 1.0))
    taught, trained = (traits.taught + gained, 0.0) if traits.has_whole_layers else (traits.taught, gained)
    return {"taught": taught, "trained": trained, "fitted": traits.fitted, "far": float(is_far)}


def _moved(percent: float, error: float) -> Signals:
    """Where the teacher is certain of one class on every image, harm shows only in the logits."""
    return {"moved": max(percent, _LEAST_FOR_AN_ERROR * error), "error": error}


def _apart(first: Tensor, second: Tensor) -> Tensor:
    """For each image, the share of the probability that went to other classes."""
    return ((first - second).abs().sum(1) / 2).clamp_max(1)
