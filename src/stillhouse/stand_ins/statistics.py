"""What batch norms remember of the training data, and how far a batch is from it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stillhouse.graph.folding import batch_norm_affine
from stillhouse.graph.operators import PRODUCTS
from stillhouse.graph.structure import Graph, Node


@dataclass(frozen=True)
class BatchNormStatistics:
    """The mean and variance of each channel of a result, over the training data."""

    result: str
    mean: Tensor
    variance: Tensor

    def to(self, device: torch.device) -> "BatchNormStatistics":
        return BatchNormStatistics(self.result, self.mean.to(device), self.variance.to(device))


def _batch_norms(graph: Graph) -> list[Node]:
    """Those that hold statistics. One ahead of every layer scales the image, often by figures from another data set."""
    past_a_layer: set[str] = set()
    for node in graph.nodes:
        if node.op in PRODUCTS or not past_a_layer.isdisjoint(node.inputs):
            past_a_layer.add(node.name)
    norms = (node for node in graph.nodes if node.op == "batch_norm" and node.ref("running_mean"))
    return [node for node in norms if node.name in past_a_layer and _was_measured(node, graph.tensors)]


def _was_measured(norm: Node, tensors: dict[str, Tensor]) -> bool:
    """Converters spell a plain shift or scale as a batch norm, and one that was folded or never trained is as blank."""
    mean, variance = tensors[norm["running_mean"]], tensors[norm["running_var"]]
    is_uniform = len(variance) > 1 and bool((variance == variance[0]).all())
    is_unit = bool(((variance == 1) | ((variance + norm.args["eps"] - 1).abs() < 1e-6)).all())
    return bool(mean.any()) and not is_uniform and not is_unit


def remembered_inputs(graph: Graph) -> list[BatchNormStatistics]:
    """The statistics as stored: those of each batch norm's input."""
    tensors = graph.tensors
    return [
        BatchNormStatistics(n["input"], tensors[n["running_mean"]], tensors[n["running_var"]])
        for n in _batch_norms(graph)
    ]


def output_statistics(graph: Graph) -> list[BatchNormStatistics]:
    """The same at each batch norm's output, which still exists once the norm is folded away."""
    found = []
    for node, stored in zip(_batch_norms(graph), remembered_inputs(graph), strict=True):
        scale, shift = batch_norm_affine(node, graph.tensors)
        found.append(BatchNormStatistics(node.name, stored.mean * scale + shift, stored.variance * scale.square()))
    return found


class _ChannelMoments(torch.autograd.Function):
    """`torch.var_mean` over all but the channels, with a backward pass of one operation in place of several."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> tuple[Tensor, Tensor]:
        ones = torch.ones(value.shape[1], device=value.device)
        _, mean, inverse_deviation = torch.native_batch_norm(value, ones, ones, None, None, True, 0.0, 1e-12)
        ctx.save_for_backward(value, mean)
        return mean, inverse_deviation**-2

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        (value, mean), (by_mean, by_variance) = ctx.saved_tensors, gradients
        count = value.numel() / value.shape[1]
        return torch.batch_norm(
            value, 2 * by_variance / count, by_mean / count, mean, torch.ones_like(mean), False, 0.0, 1e-12, False
        )


def channel_moments(value: Tensor) -> tuple[Tensor, Tensor]:
    return _ChannelMoments.apply(value)


def absolute_distance(values: dict[str, Tensor], statistics: list[BatchNormStatistics]) -> Tensor:
    """Σ ‖μ(x) − μ‖₂ + ‖σ²(x) − σ²‖₂ over the layers."""
    terms = []
    for stored in statistics:
        mean, variance = channel_moments(values[stored.result])
        terms.append((mean - stored.mean).norm() + (variance - stored.variance).norm())
    return torch.stack(terms).sum()


def relative_distance(values: dict[str, Tensor], statistics: list[BatchNormStatistics]) -> Tensor:
    """The same in units of each layer's deviation, and averaged, so that one weight suits every teacher."""
    terms = []
    for stored in statistics:
        mean, variance = channel_moments(values[stored.result])
        unit = stored.variance + 0.1 * stored.variance.mean() + 1e-12
        gaps = (mean - stored.mean).square() + (variance.sqrt() - stored.variance.sqrt()).square()
        terms.append(((gaps / unit).mean() + 1e-12).sqrt())
    return torch.stack(terms).mean()
