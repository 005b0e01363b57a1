"""Element-wise operators and reductions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from stillhouse.graph.structure import Ref
from stillhouse.runtime.writer import Writer


def _plain(op: str, w: Writer, out: Ref, **arguments: Any) -> str:
    return w.emit(op, *(w.value(each, w.dtype(out)) for each in arguments.values()))


def _unary(formula: Callable[..., str], w: Writer, out: Ref, self: Ref, **arguments: Any) -> str:
    return formula(w, w.value(self, w.dtype(out)), **arguments)


def _sum(op: str, swapped: bool, w: Writer, out: Ref, self: Any, other: Any, alpha: float = 1) -> str:
    first, second = (w.value(each, w.dtype(out)) for each in ((other, self) if swapped else (self, other)))
    return w.emit(op, first, second if alpha == 1 else w.emit("Mul", second, w.value(alpha, w.dtype(out))))


def _compare(op: str, w: Writer, out: Ref, self: Ref, other: Any) -> str:
    return w.emit(op, w.value(self, torch.float32), w.value(other, torch.float32))


def _clamp(w: Writer, out: Ref, self: Ref, min: Any = None, max: Any = None) -> str:
    x, low, high = (w.value(each, w.dtype(out)) for each in (self, min, max))
    if not isinstance(min, Ref) and not isinstance(max, Ref):
        return w.emit("Clip", x, low, high)
    x = w.emit("Max", x, low) if low else x
    return w.emit("Min", x, high) if high else x


def _where(w: Writer, out: Ref, condition: Ref, self: Any, other: Any) -> str:
    return w.emit("Where", w.value(condition), w.value(self, w.dtype(out)), w.value(other, w.dtype(out)))


def _gelu(w: Writer, x: str, approximate: str = "none") -> str:
    """In the order that ONNX Runtime knows, and fuses into one kernel."""
    if approximate == "tanh":
        cubic = w.emit("Add", x, w.emit("Mul", w.emit("Pow", x, w.value(3.0)), w.value(0.044715)))
        gate = w.emit("Tanh", w.emit("Mul", cubic, w.value(math.sqrt(2 / math.pi))))
    else:
        gate = w.emit("Erf", w.emit("Div", x, w.value(math.sqrt(2))))
    return w.emit("Mul", w.emit("Mul", x, w.value(0.5)), w.emit("Add", gate, w.value(1.0)))


def _hardsigmoid(w: Writer, out: Ref, self: Ref) -> str:
    """Not HardSigmoid: OpenVINO has no fast kernel for it, and OpenCV takes any product with it for a hard-swish."""
    # With a value for each channel, all three steps fold into the convolution before.
    shape = w.shape(out)
    slope, middle = (torch.full((shape[1], 1, 1) if len(shape) == 4 else (), each) for each in (1 / 6, 0.5))
    line = w.emit("Add", w.emit("Mul", w.value(self, w.dtype(out)), w.constant(slope)), w.constant(middle))
    return w.emit("Clip", line, w.value(0), w.value(1))


def _hardswish(w: Writer, x: str) -> str:
    if w.opset >= 14:
        return w.emit("HardSwish", x)
    return w.emit("Mul", x, w.emit("HardSigmoid", x, alpha=1 / 6, beta=0.5))


def _softplus(w: Writer, x: str, beta: float = 1, threshold: float = 20) -> str:
    scaled = w.emit("Mul", x, w.value(beta))
    soft = w.emit("Div", w.emit("Softplus", scaled), w.value(beta))
    return w.emit("Where", w.emit("Greater", scaled, w.value(threshold)), x, soft)


def _elu(w: Writer, x: str, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> str:
    if input_scale != 1:
        x = w.emit("LeakyRelu", x, alpha=float(input_scale))
    return w.emit("Selu", x, alpha=float(alpha), gamma=float(scale))


_FORMULAS: dict[str, Callable[..., str]] = {
    "relu6": lambda w, x: w.emit("Clip", x, w.value(0), w.value(6)),
    "hardtanh": lambda w, x, min_val, max_val: w.emit("Clip", x, w.value(min_val), w.value(max_val)),
    "leaky_relu": lambda w, x, negative_slope: w.emit("LeakyRelu", x, alpha=float(negative_slope)),
    "elu": _elu,
    "celu": lambda w, x, alpha: w.emit("Celu", x, alpha=float(alpha)),
    "gelu": _gelu,
    "silu": lambda w, x: w.emit("Mul", x, w.emit("Sigmoid", x)),
    "mish": lambda w, x: w.emit("Mul", x, w.emit("Tanh", w.emit("Softplus", x))),
    "hardswish": _hardswish,
    "log_sigmoid": lambda w, x: w.emit("Neg", w.emit("Softplus", w.emit("Neg", x))),
    "softplus": _softplus,
    "threshold": lambda w, x, threshold, value: w.emit(
        "Where", w.emit("Greater", x, w.value(threshold)), x, w.value(value)
    ),
    "expm1": lambda w, x: w.emit("Sub", w.emit("Exp", x), w.value(1)),
    "log1p": lambda w, x: w.emit("Log", w.emit("Add", x, w.value(1))),
    "rsqrt": lambda w, x: w.emit("Reciprocal", w.emit("Sqrt", x)),
    "square": lambda w, x: w.emit("Mul", x, x),
    "type_as": lambda w, x, other: x,
    "to.dtype": lambda w, x, **_: x,
    "softmax.int": lambda w, x, dim, dtype=None: w.emit("Softmax", x, axis=dim),
    "log_softmax.int": lambda w, x, dim, dtype=None: w.emit("LogSoftmax", x, axis=dim),
    "cumsum": lambda w, x, dim, dtype=None: w.emit("CumSum", x, w.integers(dim)),
}


def _axes(w: Writer, x: Ref, dim: Any) -> list[int]:
    ndim = len(w.shape(x))
    return sorted(axis % ndim for axis in ([dim] if isinstance(dim, int) else dim or range(ndim)))


def _reduce(op: str, w: Writer, out: Ref, self: Ref, dim: Any, keepdim: bool = False, dtype: Any = None) -> str:
    x, axes = w.value(self, w.dtype(out)), _axes(w, self, dim)
    if op == "ReduceMean" and axes == [2, 3] and len(w.shape(self)) == 4:
        # This one runs in the layout of the convolutions around it, and in int8.
        pooled = w.emit("GlobalAveragePool", x)
        return pooled if keepdim else w.emit("Flatten", pooled)
    return w.reduce(op, x, axes, keepdim)


def _variance(w: Writer, out: Ref, self: Ref, dim: Any, correction: float | None, keepdim: bool) -> str:
    x, axes = w.value(self), _axes(w, self, dim)
    squares = w.reduce("ReduceSumSquare", w.emit("Sub", x, w.reduce("ReduceMean", x, axes, True)), axes, keepdim)
    count = math.prod(w.shape(self)[axis] for axis in axes)
    return w.emit("Div", squares, w.value(count - (1 if correction is None else correction)))


def _norm(w: Writer, out: Ref, self: Ref, ord: float, dim: Any, keepdim: bool, dtype: Any = None) -> str:
    x, axes = w.value(self), _axes(w, self, dim)
    if ord == 2:
        return w.reduce("ReduceL2", x, axes, keepdim)
    x = w.emit("Abs", x)
    if math.isinf(ord):
        return w.reduce("ReduceMax" if ord > 0 else "ReduceMin", x, axes, keepdim)
    if ord == 0:
        return w.reduce("ReduceSum", w.emit("Sign", x), axes, keepdim)
    return w.emit("Pow", w.reduce("ReduceSum", w.emit("Pow", x, w.value(ord)), axes, keepdim), w.value(1 / ord))


_SAME_NAME = "relu selu sigmoid tanh abs neg exp log sqrt erf sin cos reciprocal sign floor ceil round".split()  # noqa: SIM905
_RENAMED = {
    "maximum": "Max",
    "minimum": "Min",
    "logical_not": "Not",
    "logical_and": "And",
    "logical_or": "Or",
    **{f"pow.{overload}": "Pow" for overload in ("Tensor_Scalar", "Tensor_Tensor", "Scalar")},
    **{f"{op}.{overload}": op.title() for op in ("mul", "div") for overload in ("Tensor", "Scalar")},
}
_COMPARISONS = {"gt": "Greater", "ge": "GreaterOrEqual", "lt": "Less", "le": "LessOrEqual", "eq": "Equal"}
_REDUCTIONS = {"mean.dim": "ReduceMean", "sum.dim_IntList": "ReduceSum", "amax": "ReduceMax", "amin": "ReduceMin"}

SPELLINGS: dict[str, Callable[..., str]] = {
    **{name: partial(_plain, name.title()) for name in _SAME_NAME},
    **{name: partial(_plain, op) for name, op in _RENAMED.items()},
    **{name: partial(_unary, formula) for name, formula in _FORMULAS.items()},
    **{name: partial(_reduce, op) for name, op in _REDUCTIONS.items()},
    **{f"{name}.{kind}": partial(_compare, op) for name, op in _COMPARISONS.items() for kind in ("Tensor", "Scalar")},
    **{f"{op}.{kind}": partial(_sum, op.title(), False) for op in ("add", "sub") for kind in ("Tensor", "Scalar")},
    **dict.fromkeys(("clamp", "clamp.Tensor", "clamp_min", "clamp_max"), _clamp),
    "hardsigmoid": _hardsigmoid,
    "rsub.Scalar": partial(_sum, "Sub", True),
    "ne.Scalar": lambda w, out, self, other: w.emit("Not", _compare("Equal", w, out, self, other)),
    "where.self": _where,
    "masked_fill.Scalar": lambda w, out, self, mask, value: _where(w, out, mask, value, self),
    "var.correction": _variance,
    "linalg_vector_norm": _norm,
}
