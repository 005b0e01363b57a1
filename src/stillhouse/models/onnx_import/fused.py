"""The fused operators that ONNX Runtime's optimisers write into a file."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.models.onnx_import.calls import Call, Table
from stillhouse.models.onnx_import.layers import attend, attention, convolution, gemm, matrix_product

_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "Clip": torch.clamp,
    "HardSigmoid": lambda x, alpha, beta: (x * alpha + beta).clamp(0, 1),
    "LeakyRelu": F.leaky_relu,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
}


def _plus(x: Tensor, addend: Tensor | None) -> Tensor:
    return x if addend is None else x + addend


def _activated(call: Call, x: Tensor) -> Tensor:
    if not (name := call.attribute("activation")):
        return x
    if name not in _ACTIVATIONS:
        raise call.unsupported(f"the activation {name}")
    named = (call.attribute(f"activation_{letter}") for letter in ("alpha", "beta"))
    return _ACTIVATIONS[name](x, *call.attribute("activation_params", [each for each in named if each is not None]))


def _matrix_product(call: Call) -> Tensor:
    def operand(x: Tensor, letter: str) -> Tensor:
        x = x.movedim(0, -2) if call.attribute(f"transBatch{letter}") else x
        return x.mT if call.attribute(f"trans{letter}") else x

    result, alpha = matrix_product(operand(call[0], "A"), operand(call[1], "B")), call.attribute("alpha", 1.0)
    return result if alpha == 1 else result * alpha


def _skip_layer_norm(call: Call) -> tuple[Tensor, None, None, Tensor]:
    """The second and third outputs are statistics, for training."""
    total = _plus(call[0], call[4]) + call[1]
    normalised = F.layer_norm(total, total.shape[-1:], eps=call.attribute("epsilon", 1e-12))
    return _plus(normalised * call[2], call[3]), None, None, total


def _packed_attention(call: Call) -> Tensor:
    if call[3] is not None or call[4] is not None or call.attribute("unidirectional") or call.attribute("do_rotary"):
        raise call.unsupported("a mask, a cache or rotary embeddings")
    packed = _plus(matrix_product(call[0], call[1]), call[2])
    operands = packed.split(call.attribute("qkv_hidden_sizes") or packed.shape[-1] // 3, -1)
    return attend(call, operands, call[5], call.attribute("num_heads"))


TABLE: Table = {
    "Attention": lambda c: _packed_attention(c) if c.node.domain == "com.microsoft" else attention(c),
    "BiasGelu": lambda c: F.gelu(c[0] + c[1]),
    "FastGelu": lambda c: F.gelu(_plus(c[0], c[1]), approximate="tanh"),
    "FusedConv": lambda c: _activated(c, _plus(convolution(c, c[0], c[1], c[2]), c[3])),
    "FusedGemm": lambda c: _activated(c, gemm(c, c[0], c[1], c[2])),
    "FusedMatMul": _matrix_product,
    "QuickGelu": lambda c: c[0] * (c[0] * c.attribute("alpha", 1.702)).sigmoid(),
    "SkipLayerNormalization": _skip_layer_norm,
}
