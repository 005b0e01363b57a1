"""ONNX Runtime, the default. Its files give the same answers in OpenVINO and OpenCV, or do not open there."""

from collections.abc import Sequence

import onnx
import torch
from torch import Tensor

from stillhouse.graph.structure import Graph, Node
from stillhouse.runtime.engine import Engine, Session
from stillhouse.runtime.int8 import SILENT_BELOW, Bounds, Int8, rounded, transformer_linears
from stillhouse.runtime.int8_writer import RECTIFIERS, Int8Writer, is_join, limits
from stillhouse.runtime.sessions import file_logits, open_session
from stillhouse.runtime.spellings import spelt
from stillhouse.runtime.stems import in_fours

# These stay in eight bits where all that they read is. A product does not: OpenCV gets it wrong where it broadcasts.
_SAME_RANGE = ("max_pool2d", "relu")
_OWN_RANGE = ("cat", "adaptive_avg_pool2d", "mean.dim")


class FusingWriter(Int8Writer):
    """ONNX Runtime runs an operator in eight bits only where its result is quantised too."""

    def __init__(self, graph: Graph, opset: int, int8: Int8) -> None:
        super().__init__(graph, opset, int8)
        self._dynamic = ({layer.name for layer in transformer_linears(graph)} & self.layers) - set(int8.fixed)
        self._native: set[str] = set()  # The results that are made in eight bits, and not converted for a reader.
        self._awaiting_rectifier: set[str] = set()

    def write(self, node: Node) -> str:
        inputs = node.inputs
        if node.name in self._dynamic:
            return self._dynamic_linear(node)
        if node.name in self.layers:
            return self._finish(node, self.convolution(node)) if node.op == "conv2d" else super().write(node)
        if inputs and inputs[0] in self._awaiting_rectifier:
            return self._finish(node, self.names[inputs[0]])
        if is_join(node) and self._is_between_int8(node):
            return self._finish(node, self.emit("Add", *map(self.in_eight_bits, inputs)))
        if node.op == "hardsigmoid" and self.layers:
            # OpenCV would take this gate, and the product that reads it, for a hard-swish.
            return self.emit("Clip", spelt(self, node), self.value(0.0), self.value(1.0))
        if inputs and self._native.issuperset(inputs) and node.name in self.ranges:
            return self._after_eight_bits(node, inputs[0])
        return spelt(self, node)

    def _after_eight_bits(self, node: Node, source: str) -> str:
        x = self.names[source]
        if node.op in _SAME_RANGE:
            return self._keep(node.name, spelt(self, node), self.bounds(source))
        if node.op in _OWN_RANGE:
            return self._finish(node, spelt(self, node))
        if node.op == "silu":
            return self._finish(node, self.emit("Mul", x, self.pair(self.emit("Sigmoid", x), (0.0, 1.0))))
        if node.op == "hardswish":
            return self._finish(node, self.emit("HardSwish", x) if self.opset >= 14 else spelt(self, node))
        if node.op == "gelu":
            # GELU reads its input twice, and is fused into one kernel only if that is one float copy.
            self.names[source] = self.emit("Sum", x)
        return spelt(self, node)

    def bias(self, values: Tensor, steps: Tensor) -> str:
        return self.dequantised((values / steps).round(), torch.int32, steps, "bias")

    def convolved(self, node: Node, numbers: Tensor, window: dict[str, list[int]]) -> tuple[str, Tensor]:
        source = node["input"]
        if source in self.eight_bit or node.args["groups"] > 1 or numbers.shape[1] >= 4:
            return super().convolved(node, numbers, window)
        x, numbers = in_fours(self, self.names[source], self.types[source][0][2:], numbers, window)
        return self.pair(x, self.bounds(source)), numbers

    def _dynamic_linear(self, node: Node) -> str:
        numbers, steps = rounded(node, self.graph.tensors[node["weight"]])
        x, step, zero = self.emit_several(3, "DynamicQuantizeLinear", self.value(node.args["input"]))
        weight, zeros = self.constant(numbers.T, torch.int8, node["weight"]), self.constant(0 * steps, torch.int8)
        product = self.cast(self.emit("MatMulInteger", x, weight, zero, zeros), torch.float32)
        result = self.emit("Mul", product, self.emit("Mul", step, self.constant(steps)))
        return self.emit("Add", result, self.value(node.args["bias"])) if node.ref("bias") else result

    def _is_between_int8(self, join: Node) -> bool:
        """One float shortcut must not take every later sum out of eight bits."""
        if not self.ranges.keys() >= {join.name, *join.inputs}:
            return False
        readers = self.readers[join.name]
        readers = self.readers[readers[0].name] if [each.op for each in readers] == ["relu"] else readers
        return not self._native.isdisjoint(join.inputs) and any(each.name in self.layers for each in readers)

    def _finish(self, node: Node, name: str) -> str:
        """A rectifier that follows is not written: the range of its result cuts off the same values."""
        readers, (low, high) = self.readers[node.name], self.bounds(node.name)
        if len(readers) == 1:
            (reader,) = readers
            if reader.op in RECTIFIERS and node.op not in RECTIFIERS and limits(reader)[0] <= 0 < limits(reader)[1]:
                self._awaiting_rectifier.add(node.name)
                return name
            low = max(low, SILENT_BELOW.get(reader.op, low))
        return self._keep(node.name, name, (low, high))

    def _keep(self, result: str, name: str, bounds: Bounds) -> str:
        self.eight_bit[result] = self.pair(name, bounds), bounds
        self._native.add(result)
        return self.eight_bit[result][0]


class OnnxRuntime(Engine):
    title, writer, int8_channels = "ONNX Runtime", FusingWriter, 16

    def is_installed(self) -> bool:
        return True

    def session(self, model: onnx.ModelProto, shape: Sequence[int], threads: int) -> Session:
        session = open_session(model.SerializeToString(), threads)
        name = session.get_inputs()[0].name
        return lambda images: session.run(None, {name: images})[0]

    def logits(self, model: onnx.ModelProto, images: Tensor) -> Tensor:
        return file_logits(model, images)
