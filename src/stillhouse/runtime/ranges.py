"""What values a graph's results take, channel by channel: all that int8 needs to know of the data."""

from collections import defaultdict

import torch
from torch import Tensor

from stillhouse.graph.network import results
from stillhouse.graph.structure import Graph

# For each feature map, three rows: the lowest value, the highest and the mean of each channel.
Ranges = dict[str, Tensor]

_IMAGES_AT_ONCE, _MOST_IMAGES = 8, 32


@torch.no_grad()
def record_ranges(graph: Graph, images: Tensor) -> Ranges:
    """`images` are bytes. Extremes within a few images are averaged, so that one outlier does not coarsen a scale."""
    seen = defaultdict(list)
    for chunk in images[:_MOST_IMAGES].split(_IMAGES_AT_ONCE):
        for name, value in results(graph, (chunk / 255).contiguous(memory_format=torch.channels_last)):
            if value.ndim == 4 and value.is_floating_point():
                rows = value.permute(0, 2, 3, 1).flatten(0, 2)
                seen[name].append(torch.stack([rows.amin(0), rows.amax(0), rows.mean(0)]))
    return {name: torch.stack(each).mean(0).nan_to_num().cpu() for name, each in seen.items()}
