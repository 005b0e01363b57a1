"""Multiply-accumulates (MACs) for one image: those of all convolutions and matrix products."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from stillhouse.graph.network import value_shapes
from stillhouse.graph.structure import Graph, Node

Shapes = Mapping[str, Sequence[int]]


class Call(NamedTuple):
    """One kernel that a runtime runs, and the shares of its channels that remain."""

    macs: float
    elements: float
    weights: float
    kind: str  # "dense", "depthwise" or "linear".
    int8: bool = False
    inputs_kept: float = 1.0
    outputs_kept: float = 1.0


def node_macs(node: Node, shapes: Shapes) -> int:
    outputs = prod(shapes[node.name])
    match node.op:
        case "conv2d" | "conv1d" | "linear":
            return outputs * prod(shapes[node["weight"]][1:])
        case "conv_transpose2d.input":
            return prod(shapes[node["input"]]) * prod(shapes[node["weight"]][1:])
        case "matmul":
            return outputs * shapes[node["self"]][-1]
        case "scaled_dot_product_attention":
            return (prod(shapes[node["query"]]) + outputs) * shapes[node["key"]][-2]
    return 0


def count_macs(graph: Graph) -> int:
    shapes = value_shapes(graph)
    return sum(node_macs(node, shapes) for node in graph.nodes)


def count_parameters(graph: Graph) -> int:
    return sum(graph.tensors[name].numel() for name in graph.learned)
