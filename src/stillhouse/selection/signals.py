"""The figures from which the calibration foretells a student's loss."""

from torch import Tensor

from stillhouse.carving.students import Traits
from stillhouse.models.classifier import Description
from stillhouse.models.logits import expected_losses, spread_errors


def signals_of(
    student: Tensor, teacher: Tensor, weights: Tensor, traits: Traits, description: Description
) -> dict[str, float]:
    """From both models' logits on views of the held-out images, whose `weights` add up to 1."""
    errors = spread_errors(student, teacher, description.multi_label)
    return {
        "error": float(errors @ weights),
        "price": traits.price,
        "viewed": 100 * float(expected_losses(student, teacher, description) @ weights),
    }
