"""The fixed list of operators that a graph may hold.

Each is a pure ATen operator: none reads a file, runs code or changes its arguments. Stored graphs depend on this
list, so names are only ever added to it.
"""

from functools import cache

import torch
from torch._ops import OpOverload

# Each output element depends on the same element of every input, after broadcasting.
ELEMENTWISE = frozenset(
    """
    relu relu6 hardtanh leaky_relu elu selu celu gelu silu mish hardswish hardsigmoid sigmoid log_sigmoid tanh softplus
    threshold abs neg exp expm1 log log1p sqrt rsqrt erf sin cos square reciprocal sign floor ceil round
    clamp clamp.Tensor clamp_min clamp_max maximum minimum where.self masked_fill.Scalar
    add.Tensor add.Scalar sub.Tensor sub.Scalar rsub.Scalar mul.Tensor mul.Scalar div.Tensor div.Scalar
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar type_as to.dtype logical_not logical_and logical_or
    gt.Scalar gt.Tensor ge.Scalar ge.Tensor lt.Scalar lt.Tensor le.Scalar le.Tensor eq.Scalar eq.Tensor ne.Scalar
    """.split()  # noqa: SIM905
)
# Each works on the last two axes and leaves channels apart.
SPATIAL = frozenset(
    {"max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "upsample_nearest2d.vec", "upsample_bilinear2d.vec"}
)
REDUCTIONS = frozenset({"mean.dim", "sum.dim_IntList", "amax", "amin", "var.correction", "linalg_vector_norm"})
LAYERS = frozenset({"conv2d", "linear"})
PRODUCTS = LAYERS | {"conv1d", "conv_transpose2d.input", "matmul", "scaled_dot_product_attention"}
_OTHERS = frozenset(
    """
    batch_norm layer_norm group_norm prelu softmax.int log_softmax.int matmul scaled_dot_product_attention
    conv1d conv_transpose2d.input avg_pool1d avg_pool3d upsample_bicubic2d.vec pixel_shuffle pixel_unshuffle im2col
    reshape permute slice.Tensor select.int cat expand repeat pad flip roll index_select gather cumsum unfold
    select_scatter slice_scatter argsort
    """.split()  # noqa: SIM905
)
OPERATORS = ELEMENTWISE | SPATIAL | REDUCTIONS | LAYERS | _OTHERS

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in (torch.float32, torch.int64, torch.int32, torch.bool)}


@cache
def resolve(name: str) -> OpOverload:
    if name not in OPERATORS:
        raise ValueError(f"the operator {name!r} is not on the fixed list")
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")
