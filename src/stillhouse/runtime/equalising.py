"""Moves scale from layers to those that read them, so that one eight-bit range suits all the channels between."""

from collections.abc import Collection

import torch
from torch import Tensor

from stillhouse.graph.structure import Graph, Node, Ref
from stillhouse.runtime.int8 import SILENT_BELOW, is_depthwise, quantisable
from stillhouse.runtime.ranges import Ranges
from stillhouse.runtime.streams import streams

# A channel that the stand-ins leave asleep may wake on real images, and must not then be magnified.
_LEAST_SHARE = 0.3
# Evening out a result's channels makes the weights that read it uneven. Weights suffer less from that.
_FOR_THE_RESULTS = 0.7
SCALED = "#scaled"  # How the names of the products around a gate end.


def equalised(graph: Graph, ranges: Ranges, layers: Collection[str]) -> tuple[Graph, Ranges]:
    """The same function, and its ranges. Only results that one of `layers` reads are changed."""
    return _through_gates(*_along_streams(graph, ranges, layers), layers)


def _along_streams(graph: Graph, ranges: Ranges, layers: Collection[str]) -> tuple[Graph, Ranges]:
    tensors, ranges = dict(graph.tensors), dict(ranges)
    for stream in streams(graph):
        if not any(each.name in layers for each in stream.readers) or not ranges.keys() >= set(stream.results):
            continue
        scale = _sizes(torch.cat([ranges[name] for name in stream.rounded]))
        # A depthwise filter has a scale of its own. Otherwise the burden is shared with the weights.
        if dense := [tensors[each["weight"]] for each in stream.readers if each.args["groups"] == 1]:
            rows = (weight / weight.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-20) for weight in dense)
            columns = torch.stack([each.square().mean((0, 2, 3)) for each in rows]).mean(0).sqrt()
            scale = scale**_FOR_THE_RESULTS / _relative(columns).clamp_min(1e-3) ** (1 - _FOR_THE_RESULTS)
        for reader in stream.readers:
            shape = (1, -1, 1, 1) if reader.args["groups"] == 1 else (-1, 1, 1, 1)
            tensors[reader["weight"]] = tensors[reader["weight"]] * scale.view(shape)
        for writer in stream.writers:
            _divide_outputs(writer, scale, tensors)
        ranges |= {name: ranges[name] / scale for name in stream.results}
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


def _sizes(values: Tensor) -> Tensor:
    """Of each channel, from rows of its values."""
    return _relative(values.abs().amax(0)).clamp_min(_LEAST_SHARE)


def _relative(sizes: Tensor) -> Tensor:
    return sizes / sizes.quantile(0.75).clamp_min(1e-3 * sizes.max() + 1e-20)
