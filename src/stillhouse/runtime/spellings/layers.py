"""Convolutions, matrix products, norms, pooling and resizing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from stillhouse.graph.structure import Ref
from stillhouse.runtime.writer import Writer


def _each(values: Sequence[int] | int, axes: int) -> list[int]:
    return ([values] * axes if isinstance(values, int) else list(values) * axes)[:axes]


def window(kernel: Sequence[int], stride: Any, padding: Any, dilation: Any) -> dict[str, list[int]]:
    strides, pads, dilations = (_each(each, len(kernel)) for each in (stride, padding, dilation))
    return {"kernel_shape": list(kernel), "strides": strides, "pads": pads * 2, "dilations": dilations}


def _convolution(op: str, w: Writer, out: Ref, input: Ref, weight: Ref, bias: Any, groups: int, **sizes: Any) -> str:
    attributes = window(w.shape(weight)[2:], sizes["stride"], sizes["padding"], sizes["dilation"])
    if "output_padding" in sizes:
        attributes["output_padding"] = _each(sizes["output_padding"], 2)
    return w.emit(op, *(w.value(each) for each in (input, weight, bias) if each), group=groups, **attributes)


def _linear(w: Writer, out: Ref, input: Ref, weight: Ref, bias: Ref | None) -> str:
    if len(w.shape(input)) == 2:
        return w.emit("Gemm", *(w.value(each) for each in (input, weight, bias) if each), transB=1)
    stored = w.stored(weight)
    columns = w.emit("Transpose", w.value(weight)) if stored is None else w.constant(stored.T, name=weight.name)
    product = w.emit("MatMul", w.value(input), columns)
    return w.emit("Add", product, w.value(bias)) if bias else product


def _attention(w: Writer, out: Ref, query: Ref, key: Ref, value: Ref, attn_mask: Ref | None, **options: Any) -> str:
    keys, values, ndim = w.value(key), w.value(value), len(w.shape(key))
    if options.get("enable_gqa"):
        heads = torch.arange(w.shape(key)[-3]).repeat_interleave(w.shape(query)[-3] // w.shape(key)[-3])
        keys, values = (w.emit("Gather", each, w.integers(heads), axis=-3) for each in (keys, values))
    keys = w.emit("Transpose", keys, perm=[*range(ndim - 2), ndim - 1, ndim - 2])
    scale = options.get("scale") or w.shape(query)[-1] ** -0.5
    scores = w.emit("Mul", w.emit("MatMul", w.value(query), keys), w.value(scale))
    if options.get("is_causal"):
        scores = w.emit("Add", scores, w.constant(torch.full((w.shape(query)[-2], w.shape(key)[-2]), -1e30).triu(1)))
    if attn_mask and w.dtype(attn_mask) == torch.bool:
        scores = w.emit("Where", w.value(attn_mask), scores, w.value(-1e30))
    elif attn_mask:
        scores = w.emit("Add", scores, w.value(attn_mask))
    return w.emit("MatMul", w.emit("Softmax", scores, axis=-1), values)


def _or_filled(w: Writer, argument: Ref | None, shape: Sequence[int], fill: float) -> str:
    return w.value(argument) or w.constant(torch.full(tuple(shape), fill))


def _by_channel(w: Writer, name: str, ndim: int) -> str:
    return w.emit("Reshape", name, w.integers([-1, *[1] * (ndim - 2)]))


def _batch_norm(w: Writer, out: Ref, input: Ref, weight: Any, bias: Any, eps: float, **stored: Any) -> str:
    channels = w.shape(input)[1:2]
    affine = _or_filled(w, weight, channels, 1.0), _or_filled(w, bias, channels, 0.0)
    statistics = w.value(stored["running_mean"]), w.value(stored["running_var"])
    return w.emit("BatchNormalization", w.value(input), *affine, *statistics, epsilon=eps)


def _layer_norm(w: Writer, out: Ref, input: Ref, weight: Any, bias: Any, eps: float, **options: Any) -> str:
    x, shape = w.value(input), options["normalized_shape"]
    scale, shift, axes = _or_filled(w, weight, shape, 1.0), _or_filled(w, bias, shape, 0.0), range(-len(shape), 0)
    if w.opset >= 17:
        return w.emit("LayerNormalization", x, scale, shift, axis=axes[0], epsilon=eps)
    x = w.emit("Sub", x, w.reduce("ReduceMean", x, axes, True))
    variance = w.reduce("ReduceMean", w.emit("Pow", x, w.value(2)), axes, True)
    x = w.emit("Div", x, w.emit("Sqrt", w.emit("Add", variance, w.value(eps))))
    return w.emit("Add", w.emit("Mul", x, scale), shift)


def _group_norm(w: Writer, out: Ref, input: Ref, num_groups: int, weight: Any, bias: Any, eps: float, **_: Any) -> str:
    shape, plain = w.shape(input), (_or_filled(w, None, [num_groups], fill) for fill in (1.0, 0.0))
    groups = w.emit("Reshape", w.value(input), w.integers([0, num_groups, -1]))
    x = w.emit("Reshape", w.emit("InstanceNormalization", groups, *plain, epsilon=eps), w.integers([0, *shape[1:]]))
    for op, each in (("Mul", weight), ("Add", bias)):
        x = w.emit(op, x, _by_channel(w, w.value(each), len(shape))) if each else x
    return x


def _on_maps(w: Writer, x: Ref, axes: int, spell: Callable[[str], str]) -> str:
    """PyTorch also pools a tensor that has no batch axis, and ONNX does not."""
    if len(w.shape(x)) == axes + 2:
        return spell(w.value(x))
    return w.emit("Squeeze", spell(w.emit("Unsqueeze", w.value(x), w.integers([0]))), w.integers([0]))


def _pooling(old: Sequence[int], new: Sequence[int], sliding: dict[str, list[int]], ceil_mode: bool) -> dict[str, Any]:
    """PyTorch leaves out a window that would start in the padding. Before opset 22, ONNX's `ceil_mode` counts it."""
    kernel, strides, pads = sliding["kernel_shape"], sliding["strides"], sliding["pads"][: len(old)]
    axes = zip(old, new, kernel, strides, sliding["dilations"], pads, strict=True)
    reaches = [(count - 1) * s + (k - 1) * d + 1 - size - pad for size, count, k, s, d, pad in axes]
    if not ceil_mode or all(reach >= pad for reach, pad in zip(reaches, pads, strict=True)):
        return sliding | {"ceil_mode": ceil_mode}
    ends = [max(reach, 0) for reach in reaches]
    # ONNX Runtime wants less padding than the kernel, which only a dilated window can exceed.
    allowed = [min(end, size - 1) for end, size in zip(ends, kernel, strict=True)]
    return sliding | {"pads": pads + allowed, "ceil_mode": allowed != ends}


def _max_pool(w: Writer, out: Ref, self: Ref, kernel_size: Any, stride: Any, padding: Any, **options: Any) -> str:
    sliding = window(_each(kernel_size, 2), stride or kernel_size, padding, options["dilation"])
    attributes = _pooling(w.shape(self)[-2:], w.shape(out)[-2:], sliding, options["ceil_mode"])
    return _on_maps(w, self, 2, lambda x: w.emit("MaxPool", x, **attributes))


def _average_pool(axes: int, w: Writer, out: Ref, self: Ref, kernel_size: Any, stride: Any, **options: Any) -> str:
    sliding = window(_each(kernel_size, axes), stride or kernel_size, options["padding"], 1)
    attributes = _pooling(w.shape(self)[-axes:], w.shape(out)[-axes:], sliding, options["ceil_mode"])
    del attributes["dilations"]
    # The two libraries divide differently at the edges, so ask PyTorch what it makes of ones.
    pool = getattr(torch.ops.aten, f"avg_pool{axes}d")
    edges = pool(torch.ones(1, *w.shape(self)[-axes:]), kernel_size, stride, **options)
    pooled = _on_maps(w, self, axes, lambda x: w.emit("AveragePool", x, count_include_pad=0, **attributes))
    return pooled if torch.allclose(edges, torch.ones(())) else w.emit("Mul", pooled, w.constant(edges))


def _adaptive_pool(w: Writer, out: Ref, self: Ref, output_size: Any) -> str:
    old, new = w.shape(self)[-2:], w.shape(out)[-2:]
    if new == (1, 1):
        return _on_maps(w, self, 2, partial(w.emit, "GlobalAveragePool"))
    if old[0] % new[0] == old[1] % new[1] == 0:
        kernel = [old[0] // new[0], old[1] // new[1]]
        return _on_maps(w, self, 2, partial(w.emit, "AveragePool", kernel_shape=kernel, strides=kernel))
    down, across = (F.adaptive_avg_pool1d(torch.eye(before), after) for before, after in zip(old, new, strict=True))
    return w.emit("MatMul", w.constant(down.T), w.emit("MatMul", w.value(self), w.constant(across)))


def _resize(mode: str, w: Writer, out: Ref, input: Ref, output_size: Any, scale_factors: Any, **options: Any) -> str:
    is_aligned = options.get("align_corners")
    places = "asymmetric" if mode == "nearest" else "align_corners" if is_aligned else "half_pixel"
    if scale_factors and not is_aligned:
        how = [w.constant([1.0, 1.0, *scale_factors])]
    else:
        leading = w.emit("Slice", w.emit("Shape", w.value(input)), w.integers([0]), w.integers([2]))
        how = ["", w.emit("Concat", leading, w.integers(w.shape(out)[2:]), axis=0)]
    return w.emit(
        "Resize", w.value(input), "", *how, mode=mode, coordinate_transformation_mode=places, nearest_mode="floor"
    )


SPELLINGS: dict[str, Callable[..., str]] = {
    "conv1d": partial(_convolution, "Conv"),
    "conv2d": partial(_convolution, "Conv"),
    "conv_transpose2d.input": partial(_convolution, "ConvTranspose"),
    "linear": _linear,
    "matmul": lambda w, out, self, other: w.emit("MatMul", w.value(self), w.value(other)),
    "scaled_dot_product_attention": _attention,
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "prelu": lambda w, out, self, weight: w.emit(
        "PRelu", w.value(self), _by_channel(w, w.value(weight), len(w.shape(self)))
    ),
    "max_pool2d": _max_pool,
    **{f"avg_pool{axes}d": partial(_average_pool, axes) for axes in (1, 2, 3)},
    "adaptive_avg_pool2d": _adaptive_pool,
    "upsample_nearest2d.vec": partial(_resize, "nearest"),
    "upsample_bilinear2d.vec": partial(_resize, "linear"),
    "upsample_bicubic2d.vec": partial(_resize, "cubic"),
}
