"""The terms of the student's loss. Each takes logits of one class an image or, with `multi_label`, of several."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.models.classifier import class_logits


def _log_probabilities(logits: Tensor, multi_label: bool) -> Tensor:
    """Images × questions × answers: one question with N answers, or N questions answered no or yes."""
    if multi_label:
        return torch.stack([F.logsigmoid(-logits), F.logsigmoid(logits)], 2)
    return class_logits(logits).log_softmax(1)[:, None]


def _label_log_probability(logits: Tensor, labels: Tensor, multi_label: bool) -> Tensor:
    scores = F.logsigmoid(logits) if multi_label else class_logits(logits).log_softmax(1)
    return scores.gather(1, labels[:, None])[:, 0]


def label_cross_entropy(logits: Tensor, labels: Tensor, multi_label: bool = False) -> Tensor:
    return -_label_log_probability(logits, labels, multi_label).mean()


def focal(logits: Tensor, labels: Tensor, gamma: float, multi_label: bool = False) -> Tensor:
    """−(1 − p)^γ · log p, where p is the probability of the label. With several labels, `labels` is 0 or 1 for each."""
    if multi_label:
        log_p = F.logsigmoid(torch.where(labels.bool(), logits, -logits))
    else:
        log_p = _label_log_probability(logits, labels, multi_label=False)
    # The floor keeps the gradient finite for γ < 1.
    return -((-log_p.expm1()).clamp_min(1e-12) ** gamma * log_p).mean()


def softened_kl(student: Tensor, teacher: Tensor, temperature: float, multi_label: bool = False) -> Tensor:
    """τ² · KL(teacher ‖ student), both at the temperature τ."""
    log_student, log_teacher = (_log_probabilities(logits / temperature, multi_label) for logits in (student, teacher))
    return temperature**2 * (log_teacher.exp() * (log_teacher - log_student)).sum(2).mean()


def soft_cross_entropy(student: Tensor, teacher: Tensor, multi_label: bool = False) -> Tensor:
    return -(_log_probabilities(teacher, multi_label).exp() * _log_probabilities(student, multi_label)).sum(2).mean()


def relative_error(student: Tensor, teacher: Tensor) -> Tensor:
    """Squared error as a share of the teacher's mean square, so that one weight suits every layer."""
    return F.mse_loss(student, teacher) / teacher.square().mean().clamp_min(1e-12)


def centred(logits: Tensor, multi_label: bool) -> Tensor:
    """Without the common level, which a softmax ignores."""
    return logits if multi_label or logits.shape[1] == 1 else logits - logits.mean(1, keepdim=True)


def logit_error(student: Tensor, teacher: Tensor, multi_label: bool = False) -> Tensor:
    return relative_error(centred(student, multi_label), centred(teacher, multi_label))
