"""What values a graph's results take, channel by channel: all that int8 needs to know of the data."""

from collections import defaultdict

import torch
from torch import Tensor

from stillhouse.graph.network import results
from stillhouse.graph.structure import Graph, Node

# For each feature map, and each input of a linear layer, three rows: each channel's lowest, highest and mean.
Ranges = dict[str, Tensor]

_IMAGES_AT_ONCE, _MOST_IMAGES = 8, 32


def features(result: str) -> str:
    """The key of a result's range along its last axis, which is where a linear layer has its channels."""
    return f"{result}#features"


def read_by(layer: Node) -> str:
    """The key of the range of a layer's input."""
    return features(layer["input"]) if layer.op == "linear" else layer["input"]


@torch.no_grad()
def record_ranges(graph: Graph, images: Tensor) -> Ranges:
    """`images` are bytes. Extremes within a few images are averaged, so that one outlier does not coarsen a scale."""
    seen, linear_inputs = defaultdict(list), {layer["input"] for layer in graph.layers() if layer.op == "linear"}
    for chunk in images[:_MOST_IMAGES].split(_IMAGES_AT_ONCE):
        for name, value in results(graph, (chunk / 255).contiguous(memory_format=torch.channels_last)):
            if value.ndim == 4 and value.is_floating_point():
                seen[name].append(_summary(value.permute(0, 2, 3, 1)))
            if name in linear_inputs:
                seen[features(name)].append(_summary(value))
    return {name: torch.stack(each).mean(0).nan_to_num().cpu() for name, each in seen.items()}


def _summary(channels_last: Tensor) -> Tensor:
    rows = channels_last.reshape(-1, channels_last.shape[-1])
    return torch.stack([rows.amin(0), rows.amax(0), rows.mean(0)])
