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
from stillhouse.graph.structure import Graph
from stillhouse.runtime.equalising import equalised
from stillhouse.runtime.int8 import Int8
from stillhouse.runtime.int8_writer import Int8Writer
from stillhouse.runtime.onnx_runtime import FusingWriter
from stillhouse.runtime.ranges import record_ranges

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


def outline_to_onnx(graph: Graph, int8: Collection[str], writer: type[Int8Writer] = FusingWriter) -> onnx.ModelProto:
    """As fast as the real file would be, with made-up ranges: for timing only."""
    noise = torch.randint(256, (1, *graph.input_shape), generator=torch.Generator().manual_seed(0))
    # Only whether a result is ever negative can change a kernel's speed.
    ranges = {
        name: torch.tensor([[-4.0 if rows[0].min() < 0 else 0.0], [4.0], [0.0]]).expand_as(rows)
        for name, rows in (record_ranges(graph, noise) if int8 else {}).items()
    }
    return graph_to_onnx(graph, int8=Int8(list(int8), ranges, fixed=list(int8)), writer=writer)


def graph_to_onnx(
    graph: Graph, opset: int = DEFAULT_OPSET, int8: Int8 | None = None, writer: type[Int8Writer] = FusingWriter
) -> onnx.ModelProto:
    """`writer` spells the layers that are in int8. A float file is the same for every runtime."""
    int8, folded = int8 or Int8([], {}), fold(graph)

    def renamed(names: Collection[str]) -> list[str]:
        """A layer that folds only now takes another name, and keeps that of its weight."""
        weights = {layer["weight"] for layer in graph.layers() if layer.name in names}
        return [layer.name for layer in folded.layers() if layer.name in names or layer["weight"] in weights]

    layers = renamed(int8.layers)
    even, ranges = equalised(folded, int8.ranges, layers)
    return writer(even, opset, Int8(layers, ranges, renamed(int8.fixed))).written()
