"""Moves scale between two layers in a row, so that one eight-bit range suits all the channels between them."""

from collections.abc import Collection

import torch
from torch import Tensor

from stillhouse.graph.structure import Graph, Node, Ref
from stillhouse.runtime.int8 import SILENT_BELOW, is_depthwise, quantisable
from stillhouse.runtime.ranges import Ranges

# A channel that the stand-ins leave asleep may wake on real images, and must not then be magnified.
_LEAST_SHARE = 0.3
SCALED = "#scaled"  # How the names of the products around a gate end.


def equalised(graph: Graph, ranges: Ranges, layers: Collection[str]) -> tuple[Graph, Ranges]:
    """The same function, and its ranges. Only results that one of `layers` reads are changed."""
    return _through_gates(*_through_relu(graph, ranges, layers), layers)


def _through_relu(graph: Graph, ranges: Ranges, layers: Collection[str]) -> tuple[Graph, Ranges]:
    tensors, ranges, readers = dict(graph.tensors), dict(ranges), graph.readers()
    convolutions = _convolutions(graph)
    for first in convolutions.values():
        between, reader = [first.name], _only(readers[first.name])
        if reader and reader.op == "relu":
            between, reader = [first.name, reader.name], _only(readers[reader.name])
        if not reader or reader.name not in layers or reader.name not in convolutions:
            continue
        weight, scale = tensors[reader["weight"]], _sizes(ranges[between[-1]])
        # A depthwise filter has a scale of its own. Otherwise the burden is shared with the weights.
        if is_depthwise(reader, weight):
            tensors[reader["weight"]] = weight * scale.view(-1, 1, 1, 1)
        elif reader.args["groups"] == 1:
            rows = weight / weight.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-20)
            scale = (scale / _relative(rows.square().mean((0, 2, 3)).sqrt()).clamp_min(1e-3)).sqrt()
            tensors[reader["weight"]] = weight * scale.view(1, -1, 1, 1)
        else:
            continue
        _divide_outputs(first, scale, tensors)
        ranges |= {name: ranges[name] / scale for name in between}
    return graph.edited(tensors=tensors), ranges


def _through_gates(graph: Graph, ranges: Ranges, layers: Collection[str]) -> tuple[Graph, Ranges]:
    """Into depthwise layers. Scale does not pass through a gate, so it is put back before, and taken out after."""
    tensors, ranges, readers = dict(graph.tensors), dict(ranges), graph.readers()
    convolutions, nodes = _convolutions(graph), {node.name: [node] for node in graph.nodes}
    depthwise = {
        n for n, layer in convolutions.items() if n in layers and is_depthwise(layer, tensors[layer["weight"]])
    }
    for first in convolutions.values():
        gate = _only(readers[first.name])
        if not gate or gate.op not in SILENT_BELOW:
            continue
        reader = _only([each for each in readers[gate.name] if each.name in depthwise])
        if not reader:
            continue
        before = ranges[first.name].clamp_min(SILENT_BELOW[gate.op])
        if first.name in layers:
            scale = _sizes(before)
            _divide_outputs(first, scale, tensors)
            restored = _product(first.name, scale, tensors)
            nodes[gate.name] = [restored, gate.renamed({first.name: restored.name})]
            ranges[first.name] = before / scale
        scale = _sizes(ranges[gate.name])
        even = _product(gate.name, 1 / scale, tensors)
        nodes[reader.name] = [even, reader.renamed({gate.name: even.name})]
        tensors[reader["weight"]] = tensors[reader["weight"]] * scale.view(-1, 1, 1, 1)
        ranges[even.name] = ranges[gate.name] / scale
    return graph.edited([node for each in nodes.values() for node in each], tensors), ranges


def _convolutions(graph: Graph) -> dict[str, Node]:
    return {layer.name: layer for layer in quantisable(graph) if layer.op == "conv2d"}


def _divide_outputs(layer: Node, scale: Tensor, tensors: dict[str, Tensor]) -> None:
    for name in filter(None, (layer.ref("weight"), layer.ref("bias"))):
        tensors[name] = (tensors[name].movedim(0, -1) / scale).movedim(-1, 0)


def _product(result: str, scale: Tensor, tensors: dict[str, Tensor]) -> Node:
    tensors[f"{result}#scale"] = scale.view(1, -1, 1, 1)
    return Node(result + SCALED, "mul.Tensor", {"self": Ref(result), "other": Ref(f"{result}#scale")})


def _only(nodes: list[Node]) -> Node | None:
    return nodes[0] if len(nodes) == 1 else None


def _sizes(channels: Tensor) -> Tensor:
    return _relative(torch.maximum(channels[1], -channels[0])).clamp_min(_LEAST_SHARE)


def _relative(sizes: Tensor) -> Tensor:
    return sizes / sizes.quantile(0.75).clamp_min(1e-3 * sizes.max() + 1e-20)
