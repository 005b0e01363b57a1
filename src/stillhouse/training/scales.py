"""The sizes of what each layer reads and gives, so that a step can be measured by how much it changes the output."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.cuts.units import channel_dim
from stillhouse.graph.network import results
from stillhouse.graph.structure import Graph

# A channel that the stand-ins leave asleep may wake on real images, and must not then have a large weight.
_LEAST_SPREAD = 0.5
# Where a layer's whole input sleeps, only its weights give a scale: a unit is at most so many times a filter's length.
_LARGEST_UNIT = 3.0


@dataclass(frozen=True)
class LayerScale:
    """Names of tensors, and values that broadcast to the weight's shape."""

    weight: str
    bias: str | None
    input_mean: Tensor
    output_spread: Tensor
    unit: Tensor  # A weight of this size would give the output its spread from one input alone.


@torch.no_grad()
def layer_scales(graph: Graph, images: Tensor) -> list[LayerScale]:
    """For each convolution. With batch norm folded in, their channels differ in scale a hundredfold."""
    readers, layers = graph.readers(), {layer.name: layer for layer in graph.layers() if layer.op == "conv2d"}
    inputs, scales = {}, []
    for name, value in results(graph, images):
        for reader in (each for each in readers[name] if each.name in layers and each["input"] == name):
            inputs[reader.name] = _mean_and_spread(value, channel_dim(reader, value.ndim))
        if (layer := layers.get(name)) and name in inputs:
            weight, groups = graph.tensors[layer["weight"]], layer.args.get("groups", 1)
            trailing = [1] * (weight.ndim - 2)
            mean, spread = inputs.pop(name)
            spread = spread if groups > 1 else spread.clamp_min(_LEAST_SPREAD * spread.median())
            mean, spread = (
                each.view(groups, -1, *trailing).repeat_interleave(len(weight) // groups if groups > 1 else 1, 0)
                for each in (mean, spread.clamp_min(0.05 * spread.median() + 1e-6))
            )
            outputs = _mean_and_spread(value, channel_dim(layer, value.ndim))[1].view(-1, 1, *trailing)
            lengths = weight.to(images.device).flatten(1).norm(dim=1).view_as(outputs)
            unit = (outputs / spread).minimum(_LARGEST_UNIT * lengths)
            scales.append(LayerScale(layer["weight"], layer.ref("bias"), mean, outputs, unit))
    return scales


def _mean_and_spread(value: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    rows = value.movedim(dim, -1).reshape(-1, value.shape[dim])
    mean = rows.mean(0)
    return mean, (rows - mean).square_().mean(0).sqrt()
