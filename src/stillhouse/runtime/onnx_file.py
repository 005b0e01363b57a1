"""Writes graphs as ONNX."""

import logging
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import onnx
import torch
from torch import Tensor, nn

from stillhouse.errors import InputError, first_line
from stillhouse.graph.folding import fold
from stillhouse.graph.network import value_shapes
from stillhouse.graph.structure import Graph
from stillhouse.runtime.equalising import equalised
from stillhouse.runtime.int8 import Int8, Int8Writer
from stillhouse.runtime.spellings import spelt
from stillhouse.runtime.writer import Writer

DEFAULT_OPSET = 18


@contextmanager
def quietly() -> Iterator[None]:
    """The ONNX tools' notes are about their own insides, and nothing that a user can act on."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


class _Applied(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, value: Tensor) -> Tensor:
        return self.function(value)


def function_to_onnx(
    function: Callable[[Tensor], Tensor], example: Tensor, names: tuple[str, str], opset: int
) -> onnx.ModelProto:
    """`example` is a batch of two; the file takes any number."""
    try:
        with quietly():
            program = torch.onnx.export(
                _Applied(function).eval(),
                (example,),
                input_names=[names[0]],
                output_names=[names[1]],
                dynamic_shapes=({0: "batch"},),
                opset_version=opset,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(
            f"this model cannot be written as ONNX with opset {opset}: {first_line(error.__cause__ or error)}"
        ) from error
    assert program is not None
    model = program.model_proto
    if opset_of(model) != opset:
        raise InputError(f"this model cannot be written with opset {opset}: try {DEFAULT_OPSET}")
    # These hold stack traces, and with them paths on the machine that made the file.
    graph = model.graph
    for part in (graph, *graph.node, *graph.value_info, *graph.input, *graph.output, *graph.initializer):
        del part.metadata_props[:]
    return model


def opset_of(model: onnx.ModelProto) -> int:
    return next(entry.version for entry in model.opset_import if entry.domain == "")


def outline_to_onnx(graph: Graph, int8: Collection[str]) -> onnx.ModelProto:
    """As fast as the real file would be, with made-up ranges: for timing only."""
    shapes = value_shapes(graph) if int8 else {}
    rectified = {node.name for node in graph.nodes if node.op in ("relu", "relu6", "hardtanh")}
    ranges = {
        name: torch.tensor([[0.0 if name in rectified else -4.0], [4.0], [0.0]]).expand(3, shape[1])
        for name, shape in shapes.items()
        if len(shape) == 4 and name not in graph.tensors
    }
    return graph_to_onnx(graph, int8=Int8(list(int8), ranges))


def graph_to_onnx(graph: Graph, opset: int = DEFAULT_OPSET, int8: Int8 | None = None) -> onnx.ModelProto:
    # A layer that folds only now takes another name, and keeps that of its weight.
    weights = {layer["weight"] for layer in graph.layers() if int8 and layer.name in int8.layers}
    graph = fold(graph)
    if int8 and int8.layers:
        layers = [layer.name for layer in graph.layers() if layer.name in int8.layers or layer["weight"] in weights]
        graph, ranges = equalised(graph, int8.ranges, layers)
        int8_writer = Int8Writer(graph, opset, Int8(layers, ranges))
        for node in graph.nodes:
            int8_writer.write(node)
        return int8_writer.model()
    writer = Writer(graph, opset)
    for node in graph.nodes:
        writer.names[node.name] = spelt(writer, node)
    return writer.model()
