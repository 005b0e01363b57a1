"""ONNX Runtime, the default. Its files give the same answers in OpenVINO and OpenCV, or do not open there."""

from collections.abc import Sequence

import onnx
import torch
from torch import Tensor

from stillhouse.graph.structure import INPUT, Graph, Node
from stillhouse.runtime.engine import Engine, Session
from stillhouse.runtime.equalising import SCALED
from stillhouse.runtime.int8 import SILENT_BELOW, Bounds, Int8, rounded, transformer_linears
from stillhouse.runtime.int8_writer import RECTIFIERS, Int8Writer, limits
from stillhouse.runtime.ranges import read_by
from stillhouse.runtime.sessions import file_logits, open_session
from stillhouse.runtime.spellings import spelt
from stillhouse.runtime.stems import in_fours
from stillhouse.runtime.streams import is_join
from stillhouse.runtime.widening import widened

_CHANNELS = 16
# These stay in eight bits where all that they read is. A sigmoid must not: OpenCV takes any product with it for SiLU.
_SAME_RANGE = ("max_pool2d", "relu")
_OWN_RANGE = ("cat", "adaptive_avg_pool2d", "mean.dim")


class FusingWriter(Int8Writer):
    """ONNX Runtime runs an operator in eight bits only where its result is quantised too."""

    has_dynamic_ranges = True

    def __init__(self, graph: Graph, opset: int, int8: Int8) -> None:
        graph, int8, self._slices = widened(graph, int8, _CHANNELS)
        super().__init__(graph, opset, int8)
        # Older runs hold no ranges for linear layers.
        unknown = [layer for layer in graph.layers() if layer.op == "linear" and read_by(layer) not in self.ranges]
        self._dynamic = ({each.name for each in transformer_linears(graph) + unknown} & self.layers) - set(int8.fixed)
        self._native: set[str] = set()  # The results that are made in eight bits, and not converted for a reader.
        self._awaiting_rectifier: set[str] = set()

    def write(self, node: Node) -> str:
        inputs = node.inputs
        if node.name in self._dynamic:
            return self._dynamic_linear(node)
        if node.name in self.layers:
            return self._finish(node, self.convolution(node)) if node.op == "conv2d" else super().write(node)
        if node.op == "conv2d" and node["input"] in self._native:
            # Straight after a DequantizeLinear, ONNX Runtime would round this float layer itself, and coarsely.
            return spelt(self, self._on_a_copy(node, node["input"]))
        if inputs and inputs[0] in self._awaiting_rectifier:
            return self._finish(node, self.names[inputs[0]])
        if is_join(node) and self._is_between_int8(node):
            return self._finish(node, self.emit("Add", *map(self.in_eight_bits, inputs)))
        if node.name.endswith(SCALED):
            # A product runs one stretch of its factor at a time, so the factor is repeated along a whole row.
            row = self.graph.tensors[node["other"]].expand(-1, -1, -1, self.types[node.name][0][3])
            return self.emit("Mul", self.names[node["self"]], self.constant(row))
        if self._is_halving(node):
            return self.emit("AveragePool", self.names[INPUT], kernel_shape=[2, 2], strides=[2, 2])
        if inputs and self._native.issuperset(inputs) and node.name in self.ranges:
            return self._after_eight_bits(node, inputs[0])
        return spelt(self, node)

    def _after_eight_bits(self, node: Node, source: str) -> str:
        x = self.names[source]
        if node.op in _SAME_RANGE or node.name in self._slices:
            return self._keep(node.name, spelt(self, node), self.bounds(source))
        if node.op in _OWN_RANGE:
            return self._finish(node, spelt(self, node))
        if node.op == "silu":
            return self._finish(node, self.emit("Mul", x, self.pair(self.emit("Sigmoid", x), (0.0, 1.0))))
        if node.op == "hardswish":
            return self._finish(node, spelt(self, node))
        if node.op == "gelu":
            # GELU reads its input twice, and is fused into one kernel only if that is one float copy.
            node = self._on_a_copy(node, source)
        return spelt(self, node)

    def _on_a_copy(self, node: Node, source: str) -> Node:
        """A sum of one term is the cheapest copy that ONNX Runtime does not optimise away."""
        copy = f"{source}#copy"
        self.names[copy], self.types[copy] = self.emit("Sum", self.names[source]), self.types[source]
        return node.renamed({source: copy})

    def _is_halving(self, node: Node) -> bool:
        """Of the image. It is then the mean of four pixels, which is quicker than Resize."""
        if node.op != "upsample_bilinear2d.vec" or node.inputs != [INPUT] or node.args["align_corners"]:
            return False
        return [2 * side for side in node.args["output_size"] or ()] == list(self.graph.input_shape[1:])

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
    title, writer, int8_channels = "ONNX Runtime", FusingWriter, _CHANNELS

    def is_installed(self) -> bool:
        return True

    def session(self, model: onnx.ModelProto, shape: Sequence[int], threads: int) -> Session:
        session = open_session(model.SerializeToString(), threads)
        name = session.get_inputs()[0].name
        return lambda images: session.run(None, {name: images})[0]

    def logits(self, model: onnx.ModelProto, images: Tensor) -> Tensor:
        return file_logits(model, images)
