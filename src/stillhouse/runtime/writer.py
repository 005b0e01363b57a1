"""The ONNX graph that is being written, and the few things that every operator needs of it."""

import copy
from collections.abc import Sequence
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from stillhouse.graph.network import value_types
from stillhouse.graph.structure import INPUT, Graph, PerImage, Ref

OUTPUT = "logits"


class Writer:
    def __init__(self, graph: Graph, opset: int) -> None:
        self.graph, self.opset, self.types = graph, opset, value_types(graph)
        self.names = {INPUT: INPUT}  # The ONNX name of each result and tensor written so far.
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def emit_several(self, outputs: int, op: str, *inputs: str, **attributes: Any) -> list[str]:
        name = f"{op}_{len(self._nodes)}"
        names = [f"{name}:{index}" for index in range(outputs)]
        self._nodes.append(helper.make_node(op, inputs, names, name, **attributes))
        return names

    def emit(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.emit_several(1, op, *inputs, **attributes)[0]

    def constant(self, value: Any, dtype: torch.dtype | None = None, name: str | None = None) -> str:
        array = torch.as_tensor(value, dtype=dtype).contiguous().numpy()
        self._constants.append(numpy_helper.from_array(array, f"{name or 'constant'}:{len(self._constants)}"))
        return self._constants[-1].name

    def integers(self, values: Any) -> str:
        return self.constant(values, torch.int64)

    def value(self, argument: Any, dtype: torch.dtype | None = None) -> str:
        """An operator's argument, as `dtype` if that is given. One that is left out is the empty name."""
        if not isinstance(argument, Ref):
            return "" if argument is None else self.constant(argument, dtype or torch.float32)
        if argument.name not in self.names:
            self.names[argument.name] = self.constant(self.graph.tensors[argument.name], name=argument.name)
        name = self.names[argument.name]
        return name if dtype in (None, self.dtype(argument)) else self.cast(name, dtype)

    def cast(self, name: str, dtype: Any) -> str:
        return self.emit("Cast", name, to=helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=dtype).numpy().dtype))

    def stored(self, argument: Any) -> Tensor | None:
        return self.graph.tensors.get(argument.name) if isinstance(argument, Ref) else None

    def shape(self, argument: Ref) -> torch.Size:
        """For a batch of one."""
        return self.types[argument.name][0]

    def dtype(self, argument: Ref) -> torch.dtype:
        return self.types[argument.name][1]

    def sizes(self, sizes: Sequence[int | PerImage]) -> str:
        if not any(isinstance(size, PerImage) for size in sizes):
            return self.integers(list(sizes))
        batch = self.emit("Gather", self.emit("Shape", INPUT), self.integers([0]))
        each = self.integers([size.count if isinstance(size, PerImage) else 0 for size in sizes])
        fixed = self.integers([0 if isinstance(size, PerImage) else size for size in sizes])
        return self.emit("Add", self.emit("Mul", batch, each), fixed)

    def reduce(self, op: str, name: str, axes: Sequence[int], keep: bool) -> str:
        if self.opset >= 18 or op == "ReduceSum":
            return self.emit(op, name, self.integers(list(axes)), keepdims=int(keep))
        return self.emit(op, name, axes=list(axes), keepdims=int(keep))

    def model(self) -> onnx.ModelProto:
        self._nodes.append(helper.make_node("Identity", [self.names[self.graph.output]], [OUTPUT], OUTPUT))
        image, logits = (
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *self.types[own][0][1:]])
            for name, own in ((INPUT, INPUT), (OUTPUT, self.graph.output))
        )
        graph = helper.make_graph(_each_with_its_own_copy(self._nodes), "student", [image], [logits], self._constants)
        opsets = [helper.make_opsetid("", self.opset)]
        # The oldest that has this opset, so that a runtime of its age opens the file.
        ir_version = helper.find_min_ir_version_for(opsets)
        return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version, producer_name="stillhouse")


def _each_with_its_own_copy(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """OpenCV removes a DequantizeLinear once it has fused one of its readers, so every reader gets one."""
    shared = {node.output[0]: node for node in nodes if node.op_type == "DequantizeLinear"}
    written: list[onnx.NodeProto] = []
    for node in nodes:
        for index, name in enumerate(node.input):
            if name in shared:
                written.append(own := copy.copy(shared[name]))
                own.name = own.output[0] = node.input[index] = f"{node.name}/{index}"
        if node.output[0] not in shared:
            written.append(node)
    return written
