"""Depthwise convolution on a CPU, with gradients that go through the quick forward kernel.

PyTorch's own take up to twenty times longer than the forward pass for wide filters, for strides and in bfloat16.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from stillhouse.graph.structure import Node

_WIDEST_QUICK_FILTER = 3


def suits(node: Node, weight: Tensor) -> bool:
    """One filter a channel, with no dilation, and no more padding than keeps the size."""
    if node.args["groups"] == 1 or weight.shape[:2] != (node.args["groups"], 1) or max(node.args["dilation"]) > 1:
        return False
    return 2 * max(node.args["padding"]) < min(weight.shape[2:])


def convolve(node: Node, values: dict[str, Tensor]) -> Tensor:
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32
    bias = values[node["bias"]].to(dtype) if node.ref("bias") else None
    stride, padding = ((node.args[name] * 2)[:2] for name in ("stride", "padding"))
    return _Depthwise.apply(values[node["input"]].to(dtype), values[node["weight"]].to(dtype), bias, stride, padding)


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.window = stride, padding
        return F.conv2d(x, weight, bias, stride, padding, 1, len(weight))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (x, weight), wanted = gradients, ctx.saved_tensors, ctx.needs_input_grad
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        return (
            _by_input(gradient, x, weight, *ctx.window) if wanted[0] else None,
            _by_weight(gradient, x, weight, *ctx.window) if wanted[1] else None,
            gradient.sum((0, 2, 3)) if wanted[2] else None,
            None,
            None,
        )


def _by_input(gradient: Tensor, x: Tensor, weight: Tensor, stride: list[int], padding: list[int]) -> Tensor:
    """The gradient, spread out by the stride, under the filter turned half round."""
    kernel = weight.shape[2:]
    if max(stride) > 1:
        sides = [x.shape[2 + axis] + 2 * padding[axis] - kernel[axis] + 1 for axis in (0, 1)]
        spread = gradient.new_zeros(len(x), *sides, len(weight)).movedim(3, 1)
        spread[:, :, :: stride[0], :: stride[1]] = gradient
        gradient = spread
    return F.conv2d(gradient, weight.flip(2, 3), None, 1, [kernel[a] - 1 - padding[a] for a in (0, 1)], 1, len(weight))


def _by_weight(gradient: Tensor, x: Tensor, weight: Tensor, stride: list[int], padding: list[int]) -> Tensor:
    height, width = weight.shape[2:]
    if max(height, width) <= _WIDEST_QUICK_FILTER:
        return conv2d_weight(x.float(), weight.shape, gradient.float(), stride, padding, 1, len(weight))
    # Each channel of each image, filtered by its own gradient.
    planes = F.pad(x.permute(2, 3, 0, 1).flatten(2), (0, 0, padding[1], padding[1], padding[0], padding[0]))
    filters = gradient.flatten(0, 1)[:, None]
    each = F.conv2d(planes[None].movedim(3, 1), filters, None, 1, 0, stride, len(filters))[..., :height, :width]
    return each.reshape(len(x), *weight.shape).sum(0, dtype=torch.float32)
