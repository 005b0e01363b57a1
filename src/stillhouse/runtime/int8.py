"""Writes chosen layers in eight bits.

A convolution gets fixed ranges, as QuantizeLinear and DequantizeLinear pairs that a runtime fuses with it. A linear
layer takes its range from each input as it comes, since a transformer's vary too much to be fixed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.graph.structure import Graph, Node
from stillhouse.runtime.ranges import Ranges
from stillhouse.runtime.spellings import spelt
from stillhouse.runtime.spellings.layers import window
from stillhouse.runtime.stems import in_fours
from stillhouse.runtime.writer import Writer

# Without VNNI, x86 adds two products in 16 bits, and 2 × 255 × 64 is the most that fits.
WEIGHT_LEVELS = 64
# Real images excite a network more than stand-ins do.
HEADROOM = 1.3
_RECTIFIERS = ("relu", "relu6", "hardtanh")
# These stay in eight bits where all that they read is, and with the range of their input.
_SAME_RANGE = ("max_pool2d", "relu")
_OWN_RANGE = ("add.Tensor", "mul.Tensor", "cat", "silu", "adaptive_avg_pool2d", "mean.dim")


@dataclass(frozen=True)
class Int8:
    """The names of the layers, in a graph whose batch norms are folded."""

    layers: list[str]
    ranges: Ranges


def quantisable(graph: Graph) -> list[Node]:
    return [layer for layer in graph.layers() if layer.ref("bias") in (None, *graph.tensors)]


def span(channels: Tensor, headroom: float = HEADROOM) -> tuple[float, float]:
    """The one range for all the channels of a result. It holds zero, which padding needs."""
    low, high = min(float(channels[0].min()), 0.0), max(float(channels[1].max()), 1e-6)
    return low * headroom, high * headroom


def rounded(weight: Tensor, finest: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
    """Whole numbers, and the step of each output channel."""
    steps = (weight.flatten(1).abs().amax(1) / WEIGHT_LEVELS).clamp_min(finest + 1e-12)
    return (weight.flatten(1) / steps[:, None]).round().view(weight.shape), steps


class Int8Writer(Writer):
    def __init__(self, graph: Graph, opset: int, int8: Int8) -> None:
        super().__init__(graph, opset)
        self.layers, self.ranges = set(int8.layers), int8.ranges
        self.nodes, self.readers = graph.by_name(), graph.readers()
        self._eight_bit: dict[str, tuple[str, tuple[float, float]]] = {}  # Each such result's name and range.
        self._native: set[str] = set()  # Those that are made in eight bits, and not converted for a reader.
        self._awaiting_rectifier: set[str] = set()

    def write(self, node: Node) -> None:
        inputs = node.inputs
        if node.name in self.layers and node.op == "linear":
            self.names[node.name] = self._dynamic_linear(node)
        elif node.name in self.layers:
            self._finish(node, self._convolution(node))
        elif inputs and inputs[0] in self._awaiting_rectifier:
            self._finish(node, spelt(self, node))
        elif node.op == "add.Tensor" and self._is_between_int8(node):
            self._finish(node, self.emit("Add", *map(self._in_eight_bits, inputs)))
        elif not inputs or not self._native.issuperset(inputs) or node.name not in self.ranges:
            self.names[node.name] = spelt(self, node)
        elif node.op in _SAME_RANGE:
            self.names[node.name] = spelt(self, node)
            self._keep(node.name, self.names[node.name], self._eight_bit[inputs[0]][1])
        elif node.op == "silu":
            gate = self._pair(self.emit("Sigmoid", self.names[inputs[0]]), (0.0, 1.0))
            self._finish(node, self.emit("Mul", self.names[inputs[0]], gate))
        elif node.op in _OWN_RANGE:
            self._finish(node, spelt(self, node))
        else:
            self.names[node.name] = spelt(self, node)

    def _is_between_int8(self, join: Node) -> bool:
        """One float shortcut must not take every later sum out of eight bits."""
        if len(join.inputs) != 2 or join.args["alpha"] != 1 or not self.ranges.keys() >= {join.name, *join.inputs}:
            return False
        readers = self.readers[join.name]
        readers = self.readers[readers[0].name] if [each.op for each in readers] == ["relu"] else readers
        return not self._native.isdisjoint(join.inputs) and any(each.name in self.layers for each in readers)

    def _in_eight_bits(self, result: str) -> str:
        if result not in self._eight_bit:
            bounds = span(self.ranges[result])
            self._eight_bit[result] = self._pair(self.names[result], bounds), bounds
        return self._eight_bit[result][0]

    def _finish(self, node: Node, name: str) -> None:
        """A runtime folds a rectifier into the range, so the result is quantised after it."""
        readers = self.readers[node.name]
        if node.op not in _RECTIFIERS and len(readers) == 1 and readers[0].op in _RECTIFIERS:
            self.names[node.name] = name
            self._awaiting_rectifier.add(node.name)
            return
        low, high = span(self.ranges[node.name])
        if node.op in ("relu6", "hardtanh"):
            low, high = max(low, node.args.get("min_val", 0.0)), min(high, node.args.get("max_val", 6.0))
        elif [reader.op for reader in readers] in (["hardswish"], ["silu"]):
            # Below this, both give next to nothing.
            low = max(low, -3.0 if readers[0].op == "hardswish" else -8.0)
        self._keep(node.name, name, (low, high))

    def _keep(self, result: str, name: str, bounds: tuple[float, float]) -> None:
        self.names[result] = self._pair(name, bounds)
        self._eight_bit[result] = self.names[result], bounds
        self._native.add(result)

    def _pair(self, name: str, bounds: tuple[float, float]) -> str:
        step = _step(bounds)
        how = self.value(step), self.constant(min(max(round(-bounds[0] / step), 0), 255), torch.uint8)
        return self.emit("DequantizeLinear", self.emit("QuantizeLinear", name, *how), *how)

    def _dequantised(self, numbers: Tensor, dtype: torch.dtype, steps: Tensor, name: str) -> str:
        zeros = self.constant(torch.zeros(len(steps)), dtype)
        return self.emit("DequantizeLinear", self.constant(numbers, dtype, name), self.constant(steps), zeros, axis=0)

    def _convolution(self, node: Node) -> str:
        source, weight, groups = node["input"], self.graph.tensors[node["weight"]], node.args["groups"]
        attributes = window(weight.shape[2:], node.args["stride"], node.args["padding"], node.args["dilation"])
        x, bounds = self._eight_bit.get(source, ("", span(self.ranges[source])))
        bias = self.graph.tensors[node["bias"]] if node.ref("bias") else torch.zeros(len(weight))
        # A filter of all but zeros must still have a step in which its bias fits 32 bits.
        numbers, steps = rounded(weight, bias.abs() / _step(bounds) / 2**29)
        # What rounding adds on average is taken out of the bias.
        errors = (numbers * steps.view(-1, 1, 1, 1) - weight).sum((2, 3)).unflatten(0, (groups, -1))
        bias = bias - (errors * self.ranges[source][2].view(groups, 1, -1)).sum(2).flatten()
        if not x and groups == 1 and weight.shape[1] < 4:
            x, numbers = in_fours(self, self.names[source], self.types[source][0][2:], numbers, attributes)
            x = self._pair(x, bounds)
        else:
            x = self._in_eight_bits(source)
        bias_steps = steps * _step(bounds)
        filters = self._dequantised(numbers, torch.int8, steps, node["weight"])
        biases = self._dequantised((bias / bias_steps).round(), torch.int32, bias_steps, "bias")
        return self.emit("Conv", x, filters, biases, group=groups, **attributes)

    def _dynamic_linear(self, node: Node) -> str:
        numbers, steps = rounded(self.graph.tensors[node["weight"]])
        x, step, zero = self.emit_several(3, "DynamicQuantizeLinear", self.value(node.args["input"]))
        weight, zeros = self.constant(numbers.T, torch.int8, node["weight"]), self.constant(0 * steps, torch.int8)
        product = self.cast(self.emit("MatMulInteger", x, weight, zero, zeros), torch.float32)
        result = self.emit("Mul", product, self.emit("Mul", step, self.constant(steps)))
        return self.emit("Add", result, self.value(node.args["bias"])) if node.ref("bias") else result


def _step(bounds: tuple[float, float]) -> float:
    return (bounds[1] - bounds[0]) / 255
