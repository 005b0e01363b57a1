"""Moves the teacher to the stand-ins, which takes one forward pass, where moving them to the teacher takes hundreds.

In the re-centred copy, each channel behind a batch norm has on the stand-ins the mean and spread that it has on real
images in the teacher. A student is carved from the copy and learns from it, and is then moved back.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from stillhouse.graph.network import results
from stillhouse.graph.structure import Graph
from stillhouse.stand_ins.statistics import BatchNormStatistics, channel_moments

_MOST_CHANGE = 5.0

Kept = Mapping[str, tuple[int, Tensor]]


@dataclass(frozen=True)
class Recentring:
    """A scale and a shift for each channel of the results that it names. The default changes nothing."""

    affines: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def applied(self, graph: Graph, kept: Kept | None = None) -> Graph:
        """`kept` says which of the teacher's channels a thinned result has."""
        if not self.affines:
            return graph
        tensors = {}
        for node in graph.nodes:
            if node.name in self.affines and node.ref("bias"):
                channels = kept[node.name][1] if kept and node.name in kept else slice(None)
                scale, shift = (each[channels] for each in self.affines[node.name])
                weight = graph.tensors[node["weight"]]
                tensors[node["weight"]] = weight * scale.view(-1, *[1] * (weight.ndim - 1))
                tensors[node["bias"]] = graph.tensors[node["bias"]] * scale + shift
        return graph.edited(tensors=tensors)

    def inverse(self) -> "Recentring":
        return Recentring({name: (1 / scale, -shift / scale) for name, (scale, shift) in self.affines.items()})


@torch.no_grad()
def recentring_for(graph: Graph, statistics: list[BatchNormStatistics], images: Tensor) -> Recentring:
    """`graph` has its batch norms folded, and `images` are bytes. Each layer reads the moved ones before it."""
    nodes, affines = graph.by_name(), {}
    wanted = {each.result: each for each in statistics if nodes[each.result].ref("bias")}
    for name, value in results(graph, (images / 255).contiguous(memory_format=torch.channels_last)):
        if stored := wanted.get(name):
            mean, variance = channel_moments(value)
            scale = (stored.variance / variance).sqrt().nan_to_num(1.0).clamp(1 / _MOST_CHANGE, _MOST_CHANGE)
            shift = stored.mean - mean * scale
            value.movedim(1, -1).mul_(scale).add_(shift)
            affines[name] = scale.cpu(), shift.cpu()
    return Recentring(affines)
