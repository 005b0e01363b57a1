"""Runs an ONNX file on one image with PyTorch operators."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass
from torch import Tensor, nn

from stillhouse.errors import InputError, first_line
from stillhouse.graph.network import Network
from stillhouse.graph.structure import INPUT
from stillhouse.models.onnx_import import arithmetic, arranging, fused, layers, quantised, resizing
from stillhouse.models.onnx_import.calls import Call, Fidelity, Table, as_tensor
from stillhouse.models.sources.onnx_files import read_model
from stillhouse.models.weights import check_finite

OPERATORS: Table = arithmetic.TABLE | arranging.TABLE | layers.TABLE | resizing.TABLE | quantised.TABLE | fused.TABLE
_DOMAINS = ("", "ai.onnx", "com.microsoft")
_RESERVED = {INPUT, "constant", *dir(Network), *dir(nn.Module())}

Values = dict[ir.Value, Any]


class Interpreter:
    """Only the nodes that `output` needs are run. `batch` is the number of images that the file was made for.

    `clipping` has the quantisers whose ranges hold in the float graph too.
    """

    def __init__(self, path: Path, output: str, batch: int) -> None:
        model = ir.from_proto(_without_types(read_model(path)))
        ir.external_data.set_base_dir(model.graph, path.parent)
        if model.functions:
            InlinePass()(model)
        model.graph.sort()
        self.path, self.output, self._batch = path, output, batch
        self._opset = model.opset_imports.get("") or model.opset_imports["ai.onnx"]
        self._input = next(value for value in model.graph.inputs if value.name not in model.graph.initializers)
        self.nodes = _needed(list(model.graph), output)
        self.clipping: Collection[ir.Node] = ()
        self.overshoots: dict[ir.Node, float] = {}
        self._varying = {self._input}
        self._constants: Values = {}
        for node in _with_branches(self.nodes):
            self._prepare(node)
        self._last_reader = {value: node for node in self.nodes for value in _reads(node)}
        check_finite({str(value.name): tensor for value, tensor in self._constants.items()})

    def _prepare(self, node: ir.Node) -> None:
        if node.domain not in _DOMAINS or node.op_type not in {*OPERATORS, "Constant", "If"}:
            raise InputError(f"{self.path} uses the operator {node.op_type}, which is not supported in a teacher")
        for value in _reads(node):
            if value.const_value is not None and value not in self._constants:
                self._constants[value] = as_tensor(value.const_value)
        if node.op_type == "Constant":
            (stated,) = node.attributes.values()
            is_tensor = stated.type == ir.AttributeType.TENSOR
            self._constants[node.outputs[0]] = as_tensor(stated.value) if is_tensor else torch.tensor(stated.value)
        elif node.op_type not in ("Shape", "Size"):
            reads = node.inputs[:1] if node.op_type == "CastLike" else _reads(node)
            if self._varying.intersection(reads):
                # A dynamic quantiser is read as a scale of 1 and a zero point of 0, whatever the image.
                self._varying.update(node.outputs[:1] if node.op_type == "DynamicQuantizeLinear" else node.outputs)

    def varies(self, value: ir.Value) -> bool:
        return value in self._varying

    def named_constants(self) -> dict[str, Tensor]:
        """Under names that a `Network` can hold: no part is empty or reserved, and none is the path to another."""
        names = {value: re.sub(r"[#:]+", "_", str(value.name)) for value in self._constants}
        paths = {name[:end] for name in names.values() for end, letter in enumerate(name) if letter == "."}
        named: dict[str, Tensor] = {}
        for value, name in names.items():
            if name in paths or name in named or any(not part or part in _RESERVED for part in name.split(".")):
                name = f"{name.replace('.', '_')}_{len(named)}"
            named[name] = self._constants[value]
        return named

    def run(self, image: Tensor, watched: Collection[str] = (), fidelity: Fidelity = "float") -> dict[str, Tensor]:
        """The output, and the results named in `watched`."""
        values, found = self._constants | {self._input: image}, dict[str, Tensor]()
        for node in self.nodes:
            self._step(node, values, fidelity)
            found |= {str(v.name): values[v] for v in node.outputs if v.name == self.output or v.name in watched}
            for value in _reads(node):
                if self._last_reader[value] is node:
                    values.pop(value, None)
        return found

    def _step(self, node: ir.Node, values: Values, fidelity: Fidelity) -> None:
        if node.op_type == "Constant":
            return
        inputs = [None if value is None else values[value] for value in node.inputs]
        fidelity = "saturated" if fidelity == "float" and node in self.clipping else fidelity
        call = Call(node, inputs, self._opset, self._varying, self._batch, fidelity, self.overshoots)
        try:
            results = self._branch(call, values) if node.op_type == "If" else OPERATORS[node.op_type](call)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"the {node.op_type} in {self.path} cannot be converted: {first_line(error)}") from error
        results = results if isinstance(results, tuple) else (results,)
        if any(value in self._last_reader for value in node.outputs[len(results) :]):
            raise call.unsupported("its extra outputs")
        values.update(zip(node.outputs, results, strict=False))

    def _branch(self, call: Call, values: Values) -> tuple[Any, ...]:
        branch = call.attribute("then_branch" if call.number("a condition", 0) else "else_branch")
        for node in branch:
            self._step(node, values, call.fidelity)
        return tuple(values[value] for value in branch.outputs)


def _without_types(model: onnx.ModelProto) -> onnx.ModelProto:
    """Running the file shows them, and `onnx_ir` cannot read the type of a map."""
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.ClearField("type")
    return model


def _branches(node: ir.Node) -> list[ir.Graph]:
    return [each.value for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]


def _with_branches(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    for node in nodes:
        for branch in _branches(node):
            yield from _with_branches(branch)
        yield node


def _reads(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and whatever its branches read."""
    found = [value for value in node.inputs if value is not None]
    for branch in _branches(node):
        found += [*branch.outputs, *(value for inner in branch for value in _reads(inner))]
    return found


def _needed(nodes: Sequence[ir.Node], output: str) -> list[ir.Node]:
    needed, kept = {output}, []
    for node in reversed(nodes):
        if any(value.name in needed for value in node.outputs):
            needed.update(str(value.name) for value in _reads(node))
            kept.append(node)
    return kept[::-1]
