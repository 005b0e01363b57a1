"""The terms of the student's loss. Each takes logits of one class an image or, with `multi_label`, of several."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.models.classifier import class_logits
from stillhouse.models.logits import label_log_probability


def _log_probabilities(logits: Tensor, multi_label: bool) -> Tensor:
    """Images × questions × answers: one question with N answers, or N questions answered no or yes."""
    if multi_label:
        return torch.stack([F.logsigmoid(-logits), F.logsigmoid(logits)], 2)
    return class_logits(logits).log_softmax(1)[:, None]


def focal(logits: Tensor, labels: Tensor, gamma: float, multi_label: bool = False) -> Tensor:
    """−(1 − p)^γ · log p, where p is the probability of the label. With several labels, `labels` is 0 or 1 for each."""
    if multi_label:
        log_p = F.logsigmoid(torch.where(labels.bool(), logits, -logits))
    else:
        log_p = label_log_probability(logits, labels, multi_label=False)
    # The floor keeps the gradient finite for γ < 1.
    return -((-log_p.expm1()).clamp_min(1e-12) ** gamma * log_p).mean()


def softened_kl(student: Tensor, teacher: Tensor, temperature: float, multi_label: bool = False) -> Tensor:
    """τ² · KL(teacher ‖ student), both at the temperature τ."""
    log_student, log_teacher = (_log_probabilities(logits / temperature, multi_label) for logits in (student, teacher))
    return temperature**2 * (log_teacher.exp() * (log_teacher - log_student)).sum(2).mean()


def soft_cross_entropy(student: Tensor, teacher: Tensor, multi_label: bool = False) -> Tensor:
    return -(_log_probabilities(teacher, multi_label).exp() * _log_probabilities(student, multi_label)).sum(2).mean()
