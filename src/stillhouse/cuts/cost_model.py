"""What a node costs: in MACs, or in seconds at rates measured on the target with small chains of one operator."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from stillhouse.graph.cost import Shapes, node_macs
from stillhouse.graph.structure import Node
from stillhouse.runtime.target import Target

_LENGTH = 16
_FREE = frozenset({"reshape", "relu", "hardtanh", "relu6"})  # A runtime fuses these away.


class Call(NamedTuple):
    """One kernel that a runtime runs, and the shares of its channels that remain."""

    macs: float
    elements: float
    depthwise: bool
    inputs_kept: float = 1.0
    outputs_kept: float = 1.0


def calls_of(node: Node, shapes: Shapes) -> list[Call]:
    grouped = node.op == "conv2d" and node.args["groups"] > 1
    return [] if node.op in _FREE else [Call(node_macs(node, shapes), prod(shapes[node.name]), grouped)]


@dataclass(frozen=True)
class CostModel:
    """The default counts MACs alone. Widths should be multiples of `multiple`."""

    dense_mac: float = 1.0
    depthwise_mac: float = 1.0
    element: float = 0.0
    call: float = 0.0
    multiple: int = 1

    def of(self, call: Call) -> float:
        rate = self.depthwise_mac if call.depthwise else self.dense_mac
        return self.call + (self.element * call.elements + rate * call.macs * call.inputs_kept) * call.outputs_kept


def _chain(channels: int, side: int, kernel: int, groups: int = 1) -> ModelProto:
    shape = ["batch", channels, side, side]
    # An average keeps the values ordinary: tiny ones would be slow.
    weight = np.full((channels, channels // groups, kernel, kernel), groups / channels / kernel**2, np.float32)
    nodes = [
        helper.make_node("Conv", [f"x{index}", "weight"], [f"x{index + 1}"], group=groups, pads=[kernel // 2] * 4)
        for index in range(_LENGTH)
    ]
    ends = [[helper.make_tensor_value_info(f"x{index}", TensorProto.FLOAT, shape)] for index in (0, _LENGTH)]
    graph = helper.make_graph(nodes, "chain", ends[0], ends[1], [numpy_helper.from_array(weight, "weight")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def measure_cost_model(target: Target) -> CostModel:
    widths = {4: 36, 8: 40, 16: 48}  # Each is a multiple of its key, and of no larger key.
    chains = [
        _chain(16, 1, 1),
        _chain(64, 28, 1, 64),
        _chain(64, 28, 5, 64),
        *(_chain(w, 14, 3) for w in widths.values()),
    ]
    call, touching, depthwise, *dense = (seconds / _LENGTH for seconds in target.latencies(chains, 0.4))
    elements = 64 * 28 * 28
    rates = {
        step: seconds / (width**2 * 9 * 14**2) for (step, width), seconds in zip(widths.items(), dense, strict=True)
    }
    return CostModel(
        dense_mac=min(rates.values()),
        depthwise_mac=max(depthwise - touching, touching) / (24 * elements),
        element=touching / elements,
        call=call,
        multiple=min(step for step, rate in rates.items() if rate < 1.1 * min(rates.values())),
    )
