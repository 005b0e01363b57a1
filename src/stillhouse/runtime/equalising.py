"""Moves scale between two layers in a row, so that one eight-bit range suits all the channels between them."""

from collections.abc import Collection

import torch

from stillhouse.graph.structure import Graph, Node
from stillhouse.runtime.ranges import Ranges

# A channel that the stand-ins leave asleep may wake on real images, and must not then be magnified.
_LEAST_SHARE = 0.3


def equalised(graph: Graph, ranges: Ranges, layers: Collection[str]) -> tuple[Graph, Ranges]:
    """The same function, and its ranges. Only results that one of `layers` reads are changed."""
    tensors, ranges, readers = dict(graph.tensors), dict(ranges), graph.readers()
    convolutions = {layer.name: layer for layer in graph.layers() if layer.op == "conv2d"}
    for first in convolutions.values():
        between, reader = [first.name], _only(readers[first.name])
        if reader and reader.op == "relu":
            between, reader = [first.name, reader.name], _only(readers[reader.name])
        if not reader or reader.name not in layers or reader.name not in convolutions:
            continue
        weight, (low, high, _) = tensors[reader["weight"]], ranges[between[-1]]
        is_depthwise = weight.shape[:2] == (reader.args["groups"], 1)
        if (reader.args["groups"] > 1 and not is_depthwise) or first.ref("bias") not in (None, *tensors):
            continue
        scale = _relative(torch.maximum(high, -low)).clamp_min(_LEAST_SHARE)
        # A depthwise filter has a scale of its own. Otherwise the burden is shared with the weights.
        if not is_depthwise:
            rows = weight / weight.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-20)
            scale = (scale / _relative(rows.square().mean((0, 2, 3)).sqrt()).clamp_min(1e-3)).sqrt()
        for name in filter(None, (first.ref("weight"), first.ref("bias"))):
            tensors[name] = (tensors[name].movedim(0, -1) / scale).movedim(-1, 0)
        tensors[reader["weight"]] = weight * scale.view((-1, 1, 1, 1) if is_depthwise else (1, -1, 1, 1))
        ranges |= {name: ranges[name] / scale for name in between}
    return graph.edited(tensors=tensors), ranges


def _only(nodes: list[Node]) -> Node | None:
    return nodes[0] if len(nodes) == 1 else None


def _relative(sizes: torch.Tensor) -> torch.Tensor:
    return sizes / sizes.quantile(0.75).clamp_min(1e-3 * sizes.max() + 1e-20)
