"""ONNX operators that work element by element, and reductions."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.models.onnx_import.calls import Call, Table, torch_dtype
from stillhouse.models.onnx_import.layers import softmax_of_opset
from stillhouse.models.onnx_import.quantised import stands_for_real

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": torch.abs,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Floor": torch.floor,
    "HardSwish": F.hardswish,
    "IsInf": lambda x: x.abs() == torch.inf,
    "IsNaN": lambda x: torch.zeros_like(x, dtype=torch.bool),  # Exporters guard attention with it; NaNs are refused.
    "Log": torch.log,
    "Mish": F.mish,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Round": torch.round,
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Sqrt": torch.sqrt,
    "Tanh": torch.tanh,
}


def _divide(first: Tensor, second: Tensor | float) -> Tensor:
    return first / second if first.is_floating_point() else (first.double() / second).to(first.dtype)


# These take a plain number as their second operand, as a module's own arithmetic would.
_WITH_NUMBERS: dict[str, Callable[[Any, Any], Tensor]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Pow": lambda base, exponent: (base**exponent).to(base.dtype),
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}
_WITH_TENSORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": lambda first, second: torch.logical_not(first == second),
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Sum": operator.add,
}
_REDUCTIONS: dict[str, Callable[[Tensor, list[int], bool], Tensor]] = {
    "ReduceMean": torch.mean,
    "ReduceSum": torch.sum,
    "ReduceMax": torch.amax,
    "ReduceMin": torch.amin,
    "ReduceL1": lambda x, axes, keep: x.abs().sum(axes, keep),
    "ReduceL2": lambda x, axes, keep: torch.linalg.vector_norm(x, 2, axes, keep),
    "ReduceSumSquare": lambda x, axes, keep: x.square().sum(axes, keep),
    "ReduceLogSum": lambda x, axes, keep: x.sum(axes, keep).log(),
    "ReduceLogSumExp": lambda x, axes, keep: (x - x.amax(axes, True)).exp().sum(axes, keep).log() + x.amax(axes, keep),
    "ReduceProd": lambda x, axes, keep: _product(x, axes, keep),
}


def _binary(call: Call) -> Tensor:
    name, order = call.node.op_type, [0, 1]
    if name in ("Add", "Mul") and not call.varies(0):
        order.reverse()
    first, second = (call[index] for index in order)
    if call.varies(order[0]) and not call.varies(order[1]):
        if call.batch > 1 and second.ndim == first.ndim > 0 and len(second) == call.batch * len(first):
            second = second[: len(first)]  # The exporter repeated it for each image of a fixed batch.
        if second.numel() == 1 and second.ndim <= first.ndim:
            second = second.item()
    return _WITH_NUMBERS[name](first, second)


def _where(call: Call) -> Tensor:
    condition, chosen, other = call.inputs
    producer = call.node.inputs[0].producer() if call.node.inputs[0] else None
    if producer and producer.op_type == "IsNaN" and condition.shape == other.shape:
        return other
    return torch.where(condition, chosen, other)


def _cast(call: Call) -> Tensor:
    if stands_for_real(call.node.inputs[0]):
        return call[0]
    dtype = call[1].dtype if call.node.op_type == "CastLike" else torch_dtype(ir.DataType(call.attribute("to")))
    is_integer = not dtype.is_floating_point and dtype != torch.bool
    return call[0].to(torch.int64 if is_integer and call.varies(0) else dtype)


def _clip(call: Call) -> Tensor:
    if call.varies(1) or call.varies(2):
        floored = call[0] if call[1] is None else torch.maximum(call[0], call[1])
        return floored if call[2] is None else torch.minimum(floored, call[2])
    low, high = call.number("min", 1), call.number("max", 2)
    return call[0] if low is None and high is None else call[0].clamp(low, high)


def _selu(call: Call) -> Tensor:
    return call.attribute("gamma", 1.0507009873554805) * F.elu(call[0], call.attribute("alpha", 1.6732632423543772))


def _prelu(call: Call) -> Tensor:
    x, slope = call[0], call[1]
    sizes = [1] * (x.ndim - slope.ndim) + list(slope.shape)
    if x.ndim > 1 and not call.varies(1) and slope.numel() == sizes[1]:
        return F.prelu(x, slope.flatten())
    return x.relu() - slope * (-x).relu()


def _image_scaler(call: Call) -> Tensor:
    return call[0] * call.attribute("scale", 1.0) + torch.tensor(call.attribute("bias", [0.0])).view(-1, 1, 1)


def _softmax(call: Call) -> Tensor:
    x, squash = call[0], torch.softmax if call.node.op_type == "Softmax" else torch.log_softmax
    return softmax_of_opset(squash, x, call.attribute("axis"), call.opset)


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return reduce(lambda result, axis: result.prod(axis, keep), sorted(axes, reverse=True), x)


def _reduce(call: Call) -> Tensor:
    x, axes = call[0], call.setting("axes", 1)
    if axes in (None, []) and call.attribute("noop_with_empty_axes"):
        return x
    axes = [axes] if isinstance(axes, int) else axes or range(x.ndim)
    keep = bool(call.attribute("keepdims", 1))
    return _REDUCTIONS[call.node.op_type](x, sorted(axis % x.ndim for axis in axes), keep)


def _cumulative_sum(call: Call) -> Tensor:
    x, axis = call[0], call.number("axis", 1)
    total = x.flip(axis).cumsum(axis).flip(axis) if call.attribute("reverse") else x.cumsum(axis)
    return total - x if call.attribute("exclusive") else total


TABLE: Table = {
    **dict.fromkeys(_UNARY, lambda c: _UNARY[c.node.op_type](c[0])),
    **dict.fromkeys(_WITH_NUMBERS, _binary),
    **dict.fromkeys(_WITH_TENSORS, lambda c: reduce(_WITH_TENSORS[c.node.op_type], c.inputs)),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "Affine": lambda c: c[0] * c.attribute("alpha", 1.0) + c.attribute("beta", 0.0),
    "Cast": _cast,
    "CastLike": _cast,
    "Celu": lambda c: F.celu(c[0], c.attribute("alpha", 1.0)),
    "Clip": _clip,
    "CumSum": _cumulative_sum,
    "Elu": lambda c: F.elu(c[0], c.attribute("alpha", 1.0)),
    "Gelu": lambda c: F.gelu(c[0], approximate=c.attribute("approximate", "none")),
    "HardSigmoid": lambda c: (c[0] * c.attribute("alpha", 0.2) + c.attribute("beta", 0.5)).clamp(0, 1),
    "ImageScaler": _image_scaler,
    "LeakyRelu": lambda c: F.leaky_relu(c[0], c.attribute("alpha", 0.01)),
    "LogSoftmax": _softmax,
    "Mean": lambda c: reduce(operator.add, c.inputs) / len(c.inputs),
    "Mod": lambda c: torch.fmod(c[0], c[1]) if c.attribute("fmod") else torch.remainder(c[0], c[1]),
    "PRelu": _prelu,
    "Scale": lambda c: c[0] * c.attribute("scale", 1.0),
    "Selu": _selu,
    "Softmax": _softmax,
    "Swish": lambda c: c[0] * (c[0] * c.attribute("alpha", 1.0)).sigmoid(),
    "ThresholdedRelu": lambda c: F.threshold(c[0], c.attribute("alpha", 1.0), 0.0),
    "Where": _where,
}
