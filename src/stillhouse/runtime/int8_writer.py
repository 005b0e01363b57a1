"""Writes chosen layers in eight bits: each reads its input and its weights through a DequantizeLinear."""

import onnx
import torch
from torch import Tensor

from stillhouse.graph.structure import Graph, Node, Ref
from stillhouse.runtime.int8 import Bounds, Int8, real, rounded, span
from stillhouse.runtime.ranges import read_by
from stillhouse.runtime.spellings import spelt
from stillhouse.runtime.spellings.layers import window
from stillhouse.runtime.streams import is_join
from stillhouse.runtime.writer import Writer

RECTIFIERS = ("relu", "relu6", "hardtanh")
# In float, a classifier with fewer weights than this takes a few microseconds.
_SMALL = 2**16


class Int8Writer(Writer):
    """For a runtime whose kernels take in whatever follows a layer, up to the next QuantizeLinear."""

    has_dynamic_ranges = False

    def __init__(self, graph: Graph, opset: int, int8: Int8) -> None:
        super().__init__(graph, opset)
        self.nodes, self.readers, self.ranges = graph.by_name(), graph.readers(), int8.ranges
        self.layers = set(int8.layers) - _small_classifier(graph)
        self.eight_bit: dict[str, tuple[str, Bounds]] = {}  # Each such result's name and range.

    def written(self) -> onnx.ModelProto:
        for node in self.graph.nodes:
            self.names[node.name] = self.write(node)
        return self.model()

    def write(self, node: Node) -> str:
        """The ONNX name of the node's result."""
        if node.name in self.layers and node.op == "conv2d":
            return self.convolution(node)
        if node.name in self.layers and read_by(node) in self.ranges:
            return self.linear(node)
        if is_join(node) and not self.eight_bit.keys().isdisjoint(node.inputs):
            # A shortcut that is in eight bits already needs no float copy.
            terms = (self.in_eight_bits(n) if n in self.eight_bit else self.value(Ref(n)) for n in node.inputs)
            return self.emit("Add", *terms)
        return spelt(self, node)

    def bounds(self, result: str) -> Bounds:
        if result in self.eight_bit:
            return self.eight_bit[result][1]
        (low, high), node = span(self.ranges[result]), self.nodes.get(result)
        if node and node.op in RECTIFIERS:
            floor, ceiling = limits(node)
            return max(low, floor), min(high, ceiling)
        return low, high

    def in_eight_bits(self, result: str) -> str:
        if result not in self.eight_bit:
            bounds = self.bounds(result)
            self.eight_bit[result] = self.pair(self.names[result], bounds), bounds
        return self.eight_bit[result][0]

    def step(self, bounds: Bounds) -> float:
        return (bounds[1] - bounds[0]) / 255

    def zero(self, bounds: Bounds) -> str:
        return self.constant(min(max(round(-bounds[0] / self.step(bounds)), 0), 255), torch.uint8)

    def shift(self, bounds: Bounds) -> float:
        """What is taken from a linear layer's input, and made up for in its bias."""
        return 0.0

    def pair(self, name: str, bounds: Bounds) -> str:
        how = self.value(self.step(bounds)), self.zero(bounds)
        return self.emit("DequantizeLinear", self.emit("QuantizeLinear", name, *how), *how)

    def dequantised(self, numbers: Tensor, dtype: torch.dtype, steps: Tensor, name: str, axis: int = 0) -> str:
        stored, zeros = self.constant(numbers, dtype, name), self.constant(torch.zeros(len(steps)), dtype)
        return self.emit("DequantizeLinear", stored, self.constant(steps), zeros, axis=axis)

    def bias(self, values: Tensor, steps: Tensor) -> str:
        """`steps` are those of the layer's sums."""
        return self.constant(values)

    def parameters(self, layer: Node, bounds: Bounds) -> tuple[Tensor, Tensor, Tensor]:
        """The whole numbers of the weights, their steps, and the bias, for an input within `bounds`."""
        weight, groups = self.graph.tensors[layer["weight"]], layer.args.get("groups", 1)
        bias = self.graph.tensors[layer["bias"]] if layer.ref("bias") else torch.zeros(len(weight))
        # A filter of all but zeros must still have a step in which its bias fits 32 bits.
        numbers, steps = rounded(layer, weight, bias.abs() / self.step(bounds) / 2**29)
        # What rounding adds on average is taken out of the bias.
        errors = (real(numbers, steps) - weight).reshape(groups, len(weight) // groups, weight.shape[1], -1).sum(3)
        return numbers, steps, bias - (errors * self.ranges[read_by(layer)][2].view(groups, 1, -1)).sum(2).flatten()

    def convolution(self, node: Node) -> str:
        bounds = self.bounds(node["input"])
        numbers, steps, bias = self.parameters(node, bounds)
        attributes = window(numbers.shape[2:], node.args["stride"], node.args["padding"], node.args["dilation"])
        x, numbers = self.convolved(node, numbers, attributes)
        filters = self.dequantised(numbers, torch.int8, steps, node["weight"])
        biases = self.bias(bias, steps * self.step(bounds))
        return self.emit("Conv", x, filters, biases, group=node.args["groups"], **attributes)

    def convolved(self, node: Node, numbers: Tensor, window: dict[str, list[int]]) -> tuple[str, Tensor]:
        """A convolution's input and weights, as its kernel likes them."""
        return self.in_eight_bits(node["input"]), numbers

    def linear(self, node: Node) -> str:
        (low, high), x = span(self.ranges[read_by(node)]), self.value(node.args["input"])
        shift = self.shift((low, high))
        bounds = low - shift, high - shift
        numbers, steps, bias = self.parameters(node, bounds)
        x = self.pair(self.emit("Sub", x, self.value(shift)) if shift else x, bounds)
        bias = bias + shift * real(numbers, steps).sum(1)
        if len(self.shape(node.args["input"])) == 2:
            rows = self.dequantised(numbers, torch.int8, steps, node["weight"])
            return self.emit("Gemm", x, rows, self.bias(bias, steps * self.step(bounds)), transB=1)
        columns = self.dequantised(numbers.T, torch.int8, steps, node["weight"], axis=1)
        return self.emit("Add", self.emit("MatMul", x, columns), self.constant(bias))


class SymmetricWriter(Int8Writer):
    """As TensorRT requires: signed numbers, and every zero point 0."""

    def step(self, bounds: Bounds) -> float:
        return max(-bounds[0], bounds[1]) / 127

    def zero(self, bounds: Bounds) -> str:
        return self.constant(0, torch.int8)

    def shift(self, bounds: Bounds) -> float:
        """After a GELU, the negative half of the numbers would otherwise go to waste."""
        return sum(bounds) / 2


def _small_classifier(graph: Graph) -> set[str]:
    """It stays in float: no later layer would average its rounding away."""
    return {
        last.name
        for last in graph.layers()[-1:]
        if last.name == graph.output and last.op == "linear" and graph.tensors[last["weight"]].numel() < _SMALL
    }


def limits(rectifier: Node) -> Bounds:
    if rectifier.op == "relu":
        return 0.0, float("inf")
    return rectifier.args.get("min_val", 0.0), rectifier.args.get("max_val", 6.0)
