"""The student's optimisers and their learning-rate schedules."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from stillhouse.settings.options import TrainingOptions
from stillhouse.training.scales import LayerScale

_MOMENTUM, _VARIANCE_MOMENTUM = 0.9, 0.99
_WARM_UP = 0.05
_ITERATIONS = 4
_USUAL_ERROR = 0.15
_SCALED_PACE = 0.8
_LEAST_VECTOR_SIZE = 0.3

Scaled = tuple[Tensor, Tensor, LayerScale]  # A convolution's weight and bias.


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
    hundredfold once batch norm is folded into them. A layer in `scaled` steps as if its input and output were still
    normalised: by a share of its output's spread, and without moving its output's mean.
    """

    def __init__(
        self, parameters: Iterable[Tensor], weight_decay: float, bfloat16: bool, scaled: Sequence[Scaled] = ()
    ) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay, "steps": 0})
        self._dtype, self._scaled = torch.bfloat16 if bfloat16 else torch.float32, scaled
        for parameter in self.param_groups[0]["params"]:
            size = parameter.detach().square().mean().sqrt()
            state = self.state[parameter] = {"momentum": torch.zeros_like(parameter)}
            if _is_matrix(parameter):
                state["size"] = size.clamp_min(0.05 / math.sqrt(parameter[0].numel()))
            else:
                state["size"], state["variance"] = size.clamp_min(0.05), torch.zeros_like(parameter)
        for weight, bias, scale in scaled:
            self.state[weight]["size"] = weight.new_tensor(_SCALED_PACE / math.sqrt(weight[0].numel()))
            self.state[bias]["size"] = _SCALED_PACE * scale.output_spread.flatten()

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        group["steps"] += 1
        scaled: list[Any] = [each for each in self._scaled if each[0].grad is not None]
        for weight, bias, scale in scaled:
            weight.grad.addcmul_(bias.grad.view(-1, 1, 1, 1), scale.input_mean, value=-1).mul_(scale.unit)
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        torch._foreach_lerp_(
            [self.state[p]["momentum"] for p in parameters], [p.grad for p in parameters], 1 - _MOMENTUM
        )
        if group["weight_decay"]:
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        alike, updates = defaultdict(list), dict[Any, Tensor]()
        for parameter in filter(_is_matrix, parameters):
            alike[parameter.shape].append(parameter)
        for matrices in alike.values():
            updates.update(zip(matrices, self._muon(matrices), strict=True))
        if others := [parameter for parameter in parameters if not _is_matrix(parameter)]:
            updates.update(zip(others, self._adam(others, group["steps"]), strict=True))
        for weight, bias, scale in scaled:
            updates[bias].sub_((updates[weight].mul_(scale.unit) * scale.input_mean).sum((1, 2, 3)))
        torch._foreach_add_(list(updates), list(updates.values()), alpha=-group["lr"])

    def _muon(self, parameters: list[Any]) -> Sequence[Tensor]:
        # With the channels last, flattening moves no memory.
        ahead = torch.stack([p.grad.lerp(self.state[p]["momentum"], _MOMENTUM).movedim(1, -1) for p in parameters])
        directions = orthogonalised(ahead.flatten(2).to(self._dtype))
        sizes = torch.stack([self.state[p]["size"] for p in parameters]) * math.sqrt(max(directions.shape[1:]))
        return (directions * sizes[:, None, None]).reshape(ahead.shape).movedim(-1, 2).unbind()

    def _adam(self, parameters: list[Any], steps: int) -> Sequence[Tensor]:
        momenta, variances, sizes = (
            [self.state[p][key] for p in parameters] for key in ("momentum", "variance", "size")
        )
        torch._foreach_lerp_(variances, torch._foreach_pow([p.grad for p in parameters], 2), 1 - _VARIANCE_MOMENTUM)
        divisors = torch._foreach_sqrt(variances)
        torch._foreach_add_(divisors, 1e-10)
        updates = torch._foreach_div(momenta, divisors)
        torch._foreach_mul_(updates, sizes)
        torch._foreach_mul_(updates, math.sqrt(1 - _VARIANCE_MOMENTUM**steps) / (1 - _MOMENTUM**steps))
        return updates


class RelativeAdam(torch.optim.Optimizer):
    """Adam, with each step a share of its filter's or its tensor's own size. A step costs far less than Muon's."""

    def __init__(self, parameters: list[Tensor], weight_decay: float) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})
        # The fused kernel has one rate for a whole tensor, so it works out the steps in tensors of their own.
        self._steps = [torch.zeros_like(each) for each in parameters]
        self._adam = torch.optim.Adam(self._steps, 1.0, betas=(_MOMENTUM, 0.98), eps=1e-9, fused=True)
        self._sizes = [
            squares.mean((1, 2, 3), keepdim=True).sqrt()
            if squares.ndim == 4
            else squares.mean().sqrt().clamp_min(_LEAST_VECTOR_SIZE * (squares.ndim == 1))
            for squares in (each.detach().square() for each in parameters)
        ]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for step, parameter in zip(self._steps, group["params"], strict=True):
            step.zero_().grad = parameter.grad
        self._adam.step()
        if group["weight_decay"]:
            torch._foreach_mul_(group["params"], 1 - group["lr"] * group["weight_decay"])
        torch._foreach_addcmul_(group["params"], self._steps, self._sizes, group["lr"])

    def state_dict(self) -> dict[str, Any]:
        return self._adam.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._adam.load_state_dict(state_dict)


def _is_matrix(parameter: Tensor) -> bool:
    """Depthwise filters and embeddings are stacks of separate vectors."""
    return parameter.ndim in (2, 4) and min(parameter.shape[:2]) > 1


def build_optimizer(
    parameters: list[Tensor], options: TrainingOptions, bfloat16: bool, scaled: Sequence[Scaled] = ()
) -> torch.optim.Optimizer:
    if options.optimizer == "sgd":
        return torch.optim.SGD(parameters, options.learning_rate, _MOMENTUM, weight_decay=options.weight_decay)
    if options.optimizer == "adam":
        return RelativeAdam(parameters, options.weight_decay)
    return RelativeMuon(parameters, options.weight_decay, bfloat16, scaled)


def learning_rate(options: TrainingOptions, starting_error: float, progress: float, step: int) -> float:
    if options.optimizer == "sgd":
        return options.learning_rate * (1 + math.cos(math.pi * progress)) / 2
    # A student that starts near the teacher has more to lose from large steps than to gain.
    pace = min(max(math.sqrt(starting_error / _USUAL_ERROR), 0.05), 2.5)
    # The first steps follow a few gradients only, however short the run.
    return options.learning_rate * pace * min((step + 1) / 20, progress / _WARM_UP + 0.05, 1.0) * (1 - progress)
