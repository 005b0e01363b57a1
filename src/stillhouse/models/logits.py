"""Compares logits with labels, and with other logits."""

import torch.nn.functional as F
from torch import Tensor

from stillhouse.models.classifier import Description, class_logits, top_class

_WORST_IMAGE = 3.0


def label_log_probability(logits: Tensor, labels: Tensor, multi_label: bool) -> Tensor:
    scores = F.logsigmoid(logits) if multi_label else class_logits(logits).log_softmax(1)
    return scores.gather(1, labels[:, None])[:, 0]


def label_cross_entropy(logits: Tensor, labels: Tensor, multi_label: bool = False) -> Tensor:
    return -label_log_probability(logits, labels, multi_label).mean()


def agreeing(student: Tensor, teacher: Tensor, description: Description) -> Tensor:
    """For each image. With several labels, all must match."""
    if description.multi_label:
        return ((student > 0) == (teacher > 0)).all(1)
    return top_class(student) == top_class(teacher)


def expected_losses(student: Tensor, teacher: Tensor, description: Description) -> Tensor:
    """For each image, the accuracy that the student loses if the teacher's probabilities are the truth, from 0 to 1.

    That is p(the teacher's class) − p(the student's class). With several labels, each changed one costs as much.
    """
    chances = description.probabilities(teacher)
    if description.multi_label:
        return ((2 * chances - 1).abs() * ((student > 0) != (teacher > 0))).sum(1).clamp_max(1)
    return chances.amax(1) - chances.gather(1, top_class(student)[:, None])[:, 0]


def relative_error(student: Tensor, teacher: Tensor) -> Tensor:
    """Squared error as a share of the teacher's mean square, so that one weight suits every layer."""
    return F.mse_loss(student, teacher) / teacher.square().mean().clamp_min(1e-12)


def centred(logits: Tensor, multi_label: bool) -> Tensor:
    """Without the common level, which a softmax ignores."""
    return logits if multi_label or logits.shape[1] == 1 else logits - logits.mean(1, keepdim=True)


def spread_errors(student: Tensor, teacher: Tensor, multi_label: bool) -> Tensor:
    """For each image, the squared error of the logits as a share of how the teacher's vary between images."""
    student, teacher = centred(student, multi_label), centred(teacher, multi_label)
    spread = (teacher - teacher.median(0).values).square().sum(1).quantile(0.6).clamp_min(1e-12)
    return ((student - teacher).square().sum(1) / spread).nan_to_num(_WORST_IMAGE).clamp_max(_WORST_IMAGE)


def logit_error(student: Tensor, teacher: Tensor, multi_label: bool = False) -> Tensor:
    return relative_error(centred(student, multi_label), centred(teacher, multi_label))
