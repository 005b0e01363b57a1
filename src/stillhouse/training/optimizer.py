"""The student's optimisers and their learning-rate schedules."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from stillhouse.settings.options import TrainingOptions

_MOMENTUM, _VARIANCE_MOMENTUM = 0.9, 0.99
_WARM_UP = 0.05
_ITERATIONS = 4
_USUAL_ERROR = 0.15


def orthogonalised(matrices: Tensor) -> Tensor:
    """Each matrix with its singular values pushed towards 1, by the Newton-Schulz iteration of Muon."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class RelativeMuon(torch.optim.Optimizer):
    """Muon for weight matrices and Adam for the rest, with each step a share of the tensor's own size.

    `torch.optim.Muon` takes no convolutions, and one absolute rate cannot suit layers whose sizes differ a
    hundredfold once batch norm is folded into them.
    """

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float, bfloat16: bool) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay, "steps": 0})
        self._dtype = torch.bfloat16 if bfloat16 else torch.float32
        for parameter in self.param_groups[0]["params"]:
            size = parameter.detach().square().mean().sqrt()
            state = self.state[parameter] = {"momentum": torch.zeros_like(parameter)}
            if _is_matrix(parameter):
                state["size"] = size.clamp_min(0.05 / math.sqrt(parameter[0].numel()))
            else:
                state["size"], state["variance"] = size.clamp_min(0.05), torch.zeros_like(parameter)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        group["steps"] += 1
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        torch._foreach_lerp_(
            [self.state[p]["momentum"] for p in parameters], [p.grad for p in parameters], 1 - _MOMENTUM
        )
        if group["weight_decay"]:
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        alike = defaultdict(list)
        for parameter in filter(_is_matrix, parameters):
            alike[parameter.shape].append(parameter)
        for matrices in alike.values():
            self._muon(matrices, group["lr"])
        if others := [parameter for parameter in parameters if not _is_matrix(parameter)]:
            self._adam(others, group["lr"], group["steps"])

    def _muon(self, parameters: list[Any], rate: float) -> None:
        # With the channels last, flattening moves no memory.
        ahead = torch.stack([p.grad.lerp(self.state[p]["momentum"], _MOMENTUM).movedim(1, -1) for p in parameters])
        directions = orthogonalised(ahead.flatten(2).to(self._dtype))
        sizes = torch.stack([self.state[p]["size"] for p in parameters]) * math.sqrt(max(directions.shape[1:]))
        updates = (directions * sizes[:, None, None]).reshape(ahead.shape).movedim(-1, 2)
        torch._foreach_add_(parameters, updates.unbind(), alpha=-rate)

    def _adam(self, parameters: list[Any], rate: float, steps: int) -> None:
        momenta, variances, sizes = (
            [self.state[p][key] for p in parameters] for key in ("momentum", "variance", "size")
        )
        torch._foreach_lerp_(variances, torch._foreach_pow([p.grad for p in parameters], 2), 1 - _VARIANCE_MOMENTUM)
        divisors = torch._foreach_sqrt(variances)
        torch._foreach_add_(divisors, 1e-10)
        torch._foreach_div_(divisors, sizes)
        unbiased = math.sqrt(1 - _VARIANCE_MOMENTUM**steps) / (1 - _MOMENTUM**steps)
        torch._foreach_addcdiv_(parameters, momenta, divisors, -rate * unbiased)


def _is_matrix(parameter: Tensor) -> bool:
    """Depthwise filters and embeddings are stacks of separate vectors."""
    return parameter.ndim in (2, 4) and min(parameter.shape[:2]) > 1


def build_optimizer(parameters: list[Tensor], options: TrainingOptions, bfloat16: bool) -> torch.optim.Optimizer:
    if options.optimizer == "sgd":
        return torch.optim.SGD(parameters, options.learning_rate, _MOMENTUM, weight_decay=options.weight_decay)
    return RelativeMuon(parameters, options.weight_decay, bfloat16)


def learning_rate(options: TrainingOptions, starting_error: float, progress: float, step: int) -> float:
    if options.optimizer == "sgd":
        return options.learning_rate * (1 + math.cos(math.pi * progress)) / 2
    # A student that starts near the teacher has more to lose from large steps than to gain.
    pace = min(max(math.sqrt(starting_error / _USUAL_ERROR), 0.05), 2.5)
    # The first steps follow a few gradients only, however short the run.
    return options.learning_rate * pace * min((step + 1) / 20, progress / _WARM_UP + 0.05, 1.0) * (1 - progress)
