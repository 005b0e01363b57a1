"""Static int8 quantisation, from activation ranges recorded while distilling."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from torch import Tensor

from stillhouse.runtime.onnx_file import quietly
from stillhouse.runtime.sessions import open_session

Ranges = dict[str, tuple[float, float]]

RANGES_FILE = "ranges.json"
_IMAGES_AT_ONCE, _MOST_IMAGES = 4, 128
# Real images excite a network more than made-up ones do.
_HEADROOM = 1.3
_CONVOLUTIONAL = ["Conv", "Gemm", "MatMul", "Add", "Relu", "Clip", "MaxPool", "AveragePool", "Concat", "Pad", "Slice"]


def record_ranges(model: onnx.ModelProto, images: Tensor) -> Ranges:
    """Each activation's extremes within a few images, averaged, so that one outlier does not coarsen the scale."""
    watched = copy.deepcopy(model)
    floats = [value for value in model.graph.value_info if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT]
    computed = {name for node in model.graph.node for name in node.output}
    watched.graph.output.extend(value for value in floats if value.name in computed)
    session = open_session(watched.SerializeToString())
    extremes = [
        [(value.min(initial=0), value.max(initial=0)) for value in session.run(None, {"image": (chunk / 255).numpy()})]
        for chunk in images[:_MOST_IMAGES].contiguous().split(_IMAGES_AT_ONCE)
    ]
    means = np.nan_to_num(np.mean(extremes, axis=0)).tolist()
    # The quantiser replaces a Clip by its range, so that one must stay within the bounds.
    clipped = {node.output[0] for node in model.graph.node if node.op_type == "Clip"}
    ranges = {"image": (0.0, 1.0)}
    for output, (low, high) in zip(session.get_outputs(), means, strict=True):
        room = 1.0 if output.name in clipped else _HEADROOM
        ranges[output.name] = low * room, high * room
    return ranges


class _OneImage(CalibrationDataReader):
    """The quantiser insists on data, although the recorded ranges replace all that it learns from it."""

    def __init__(self, shape: tuple[int, int, int]) -> None:
        self._feeds = [{"image": np.full((1, *shape), 0.5, np.float32)}]

    def get_next(self) -> Any:
        return self._feeds.pop() if self._feeds else None


def quantised(model: onnx.ModelProto, ranges: Ranges, shape: tuple[int, int, int]) -> onnx.ModelProto:
    ranges, operators = dict(ranges), {node.op_type for node in model.graph.node}
    readers = [name for node in model.graph.node for name in node.input]
    for node in model.graph.node:
        # The quantiser folds such an activation into the range of the node before it.
        if node.op_type in ("Relu", "Clip") and readers.count(node.input[0]) == 1:
            ranges[node.input[0]] = ranges[node.output[0]]
    overrides = {name: [{"rmin": np.float32(low), "rmax": np.float32(high)}] for name, (low, high) in ranges.items()}
    # A transformer's residual stream has outliers that eight bits cannot hold: only its products are quantised.
    chosen = ["Conv", "Gemm", "MatMul"] if "LayerNormalization" in operators else _CONVOLUTIONAL
    with tempfile.TemporaryDirectory() as folder, quietly():
        quantize_static(
            copy.deepcopy(model),
            path := Path(folder, "int8.onnx"),
            _OneImage(shape),
            op_types_to_quantize=chosen,
            per_channel=True,
            activation_type=QuantType.QUInt8,
            extra_options={"TensorQuantOverrides": overrides, "MatMulConstBOnly": True},
        )
        result = onnx.load(path)
    del result.graph.value_info[:]
    for index, node in enumerate(result.graph.node):
        node.name = f"n{index}"
    return result
