"""Quantised operators, read as the float graph that they stand for.

Weights are dequantised. An activation is never made an integer: its real value is passed along in its place.
"""

from collections.abc import Callable

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.models.onnx_import.calls import Call, Table, torch_dtype
from stillhouse.models.onnx_import.layers import (
    average_pool,
    convolution,
    gemm,
    global_average_pool,
    matrix_product,
    softmax_of_opset,
)

INTEGER_PRODUCTS = frozenset(
    {"DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat", "QGemm", "QLinearConv", "QLinearMatMul"}
)


def stands_for_real(value: ir.Value | None) -> bool:
    """Whether the file has quantised integers here, for which we hold their real values."""
    while value is not None and (node := value.producer()) and node.inputs:
        if node.op_type in ("QuantizeLinear", "QGemm") or node.op_type.startswith("QLinear"):
            return node.op_type != "QGemm" or len(node.inputs) > 7
        if node.op_type in ("DequantizeLinear", "Shape", "Size") or "Integer" in node.op_type:
            return False
        value = node.inputs[0]
    return False


def _along(call: Call, parameter: Tensor | None, x: Tensor, axis: int) -> Tensor:
    """A scale or zero point, shaped to broadcast."""
    if parameter is None:
        return torch.zeros(())
    if block := call.attribute("block_size"):
        return parameter.float().repeat_interleave(block, axis).narrow(axis, 0, x.shape[axis])
    if parameter.numel() == 1:
        return parameter.float().reshape(())
    return parameter.float().reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _real(call: Call, index: int, axis: int = 1) -> Tensor:
    """The input at `index`, whose scale and zero point follow it."""
    x = call[index]
    if stands_for_real(call.node.inputs[index]):
        return x
    return (x.float() - _along(call, call[index + 2], x, axis)) * _along(call, call[index + 1], x, axis)


def _quantised(call: Call, x: Tensor, index: int) -> Tensor:
    """`x` as it leaves a quantiser whose scale is the input at `index`."""
    stated = torch_dtype(ir.DataType(call.attribute("output_dtype") or ir.DataType.UINT8))
    levels = torch.iinfo(stated if call[index + 1] is None else call[index + 1].dtype)
    scale, zero = (_along(call, call[index + i], x, call.attribute("axis", 1)) for i in (0, 1))
    low, high = (levels.min - zero) * scale, (levels.max - zero) * scale
    if call.node.outputs[0] not in call.varying:
        return ((x / scale).round() * scale).clamp(low, high)
    if call.varies(index):  # The range follows the image, so nothing passes it.
        return (x / scale).round() * scale if call.fidelity == "rounded" else x
    if call.fidelity == "rounded":
        # The root mean square, in steps. What a ReLU takes off is no overshoot.
        passed = (x - x.clamp(low.where(low != 0, -torch.inf), high)) / scale
        call.overshoots[call.node] = max(float(passed.square().mean().sqrt()), call.overshoots.get(call.node, 0))
        return ((x / scale).round() * scale).clamp(low, high)
    # Quantisers drop a ReLU or a Clip that the range implies.
    if scale.numel() == 1 and (bounds := _bounds_of_clip(float(low), float(high), float(scale))):
        return F.hardtanh(x, *bounds)
    if call.fidelity == "saturated":
        return F.hardtanh(x, float(low), float(high)) if scale.numel() == 1 else x.clamp(low, high)
    return x if low.any() else x.relu()


def _bounds_of_clip(low: float, high: float, step: float) -> tuple[float, float] | None:
    """Those of the Clip that a range stands for. Calibration by a histogram ends a little short, such as at 5.997."""
    width = high - low
    if 0.5 <= width <= 6 + step and abs(low - round(low)) < step and abs(high - round(high)) < step:
        return float(round(low)), float(round(high))
    return (low, high) if width >= 0.5 and abs(width - round(width)) < 1e-5 * width else None


def _dynamic(call: Call) -> Tensor:
    """The first input, as it leaves a quantiser that takes its range from it."""
    x = call[0]
    if call.fidelity != "rounded":
        return x
    step = ((x.max().clamp_min(0) - x.min().clamp_max(0)) / 255).clamp_min(1e-30)
    return (x / step).round() * step


def _dynamic_product(call: Call) -> Tensor:
    result = matrix_product(_dynamic(call), _real(call, 1, -1))
    return result if call[4] is None else result + call[4]


def _product_to_float(call: Call) -> Tensor:
    first, second = (_less(call[index], _along(call, call[index + 4], call[index], index - 2)) for index in (0, 1))
    result = matrix_product(first, second) * (call[2] * call[3])
    return result if call[6] is None else result + call[6]


def _less(x: Tensor, zero: Tensor) -> Tensor:
    return x.float() - zero if zero.any() else x.float()


def _centred(call: Call, index: int, axis: int) -> Tensor:
    """An operand of an integer product, less its zero point."""
    return _less(call[index], _along(call, call[index + 2], call[index], axis))


def _convolution(call: Call) -> Tensor:
    bias = None if call[8] is None else call[8].float() * call[1] * call[4]
    return _quantised(call, convolution(call, _real(call, 0), _real(call, 3, 0), bias), 6)


def _gemm(call: Call) -> Tensor:
    bias = None if call[6] is None else call[6].float() * call[1] * call[4] * call.attribute("alpha", 1.0)
    result = gemm(call, _real(call, 0), _real(call, 3, 0 if call.attribute("transB") else 1), bias)
    return result if call[7] is None else _quantised(call, result, 7)


def _concat(call: Call) -> Tensor:
    parts = [_real(call, index) for index in range(2, len(call.inputs), 3)]
    return _quantised(call, torch.cat(parts, call.attribute("axis")), 0)


def _unary(function: Callable[[Call, Tensor], Tensor]) -> Callable[[Call], Tensor]:
    def run(call: Call) -> Tensor:
        if call.attribute("channels_last"):
            raise call.unsupported("channels_last")
        return _quantised(call, function(call, _real(call, 0)), 3)

    return run


TABLE: Table = {
    "ConvInteger": lambda c: convolution(c, _centred(c, 0, 1), _centred(c, 1, 0), None),
    "DequantizeLinear": lambda c: _real(c, 0, c.attribute("axis", 1)),
    "DynamicQuantizeLinear": lambda c: (_dynamic(c), torch.ones(()), torch.zeros(())),
    "DynamicQuantizeMatMul": _dynamic_product,
    "MatMulInteger": lambda c: matrix_product(_centred(c, 0, -2), _centred(c, 1, -1)),
    "MatMulIntegerToFloat": _product_to_float,
    "QGemm": _gemm,
    "QLinearAdd": lambda c: _quantised(c, _real(c, 0) + _real(c, 3), 6),
    "QLinearAveragePool": _unary(average_pool),
    "QLinearConcat": _concat,
    "QLinearConv": _convolution,
    "QLinearGlobalAveragePool": _unary(lambda _, x: global_average_pool(x)),
    "QLinearLeakyRelu": _unary(lambda c, x: F.leaky_relu(x, c.attribute("alpha", 0.01))),
    "QLinearMatMul": lambda c: _quantised(c, matrix_product(_real(c, 0), _real(c, 3, -1)), 6),
    "QLinearMul": lambda c: _quantised(c, _real(c, 0) * _real(c, 3), 6),
    "QLinearSigmoid": _unary(lambda _, x: x.sigmoid()),
    "QLinearSoftmax": _unary(
        lambda c, x: softmax_of_opset(torch.softmax, x, c.attribute("axis"), c.attribute("opset"))
    ),
    "QuantizeLinear": lambda c: _quantised(c, c[0], 1),
}
