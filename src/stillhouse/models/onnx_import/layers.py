"""ONNX's convolutions, matrix products, poolings and normalisations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.errors import InputError
from stillhouse.models.onnx_import.calls import Call, Table


@dataclass(frozen=True)
class _Window:
    """How a kernel slides along each spatial axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]

    def padded(self, x: Tensor, mode: str = "constant", value: float | None = None) -> Tensor:
        amounts = [amount for pair in zip(self.before[::-1], self.after[::-1], strict=True) for amount in pair]
        return F.pad(x, amounts, mode, value) if any(amounts) else x

    @property
    def suits_pooling(self) -> bool:
        """PyTorch's poolings pad both ends alike, by at most half the kernel."""
        return self.before == self.after and all(2 * p <= k for p, k in zip(self.before, self.kernel, strict=True))


def _window(call: Call, x: Tensor, kernel: Sequence[int]) -> _Window:
    count, auto = len(kernel), call.attribute("auto_pad", "NOTSET")
    strides, dilations = call.attribute("strides") or [1] * count, call.attribute("dilations") or [1] * count
    pads = (call.attribute("pads") if auto != "VALID" else None) or [0] * 2 * count
    before, after = pads[:count], pads[count:]
    if auto.startswith("SAME"):
        axes = zip(x.shape[2:], kernel, strides, dilations, strict=True)
        totals = [max((-(-size // s) - 1) * s + (k - 1) * d + 1 - size, 0) for size, k, s, d in axes]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        before, after = (less, more) if auto == "SAME_UPPER" else (more, less)
    return _Window(list(kernel), strides, dilations, before, after)


def _pooling_window(call: Call, x: Tensor) -> _Window:
    """A window that would start in the padding is left out. PyTorch cannot know that of padding that we add."""
    window = _window(call, x, call.attribute("kernel_shape"))
    if window.suits_pooling or not call.attribute("ceil_mode"):
        return window
    axes = zip(x.shape[2:], window.kernel, window.strides, window.dilations, window.before, window.after, strict=True)
    # Only as much as the last window that starts on the image reaches.
    after = [min(end, max((k - 1) * d - (size + start - 1) % s, 0)) for size, k, s, d, start, end in axes]
    return replace(window, after=after)


def convolution(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.ndim not in (3, 4):
        raise call.unsupported(f"{x.ndim - 2} spatial axes")
    window = _window(call, x, weight.shape[2:])
    x, padding = (x, window.before) if window.before == window.after else (window.padded(x), [0] * (x.ndim - 2))
    convolve = F.conv2d if x.ndim == 4 else F.conv1d
    return convolve(x, weight, bias, window.strides, padding, window.dilations, call.attribute("group", 1))


def _transposed_convolution(call: Call) -> Tensor:
    window = _window(call, call[0], call[1].shape[2:])
    if call.attribute("auto_pad", "").startswith("SAME") or call.attribute("output_shape") or call[0].ndim != 4:
        raise call.unsupported("auto_pad, output_shape or other than 2 spatial axes")
    extra, groups = call.attribute("output_padding", [0, 0]), call.attribute("group", 1)
    result = F.conv_transpose2d(call[0], call[1], call[2], window.strides, 0, extra, groups, window.dilations)
    (top, left), (bottom, right) = window.before, window.after
    return result[:, :, top : -bottom or None, left : -right or None]


def matrix_product(first: Tensor, second: Tensor) -> Tensor:
    if second.ndim == 1:
        return matrix_product(first, second[:, None]).squeeze(-1)
    return matrix_product(first[None], second).squeeze(-2) if first.ndim == 1 else torch.matmul(first, second)


def gemm(call: Call, first: Tensor, second: Tensor, addend: Tensor | None) -> Tensor:
    result = torch.matmul(
        first.T if call.attribute("transA") else first, second.T if call.attribute("transB") else second
    )
    alpha, beta = call.attribute("alpha", 1.0), call.attribute("beta", 1.0)
    result = result if alpha == 1 else result * alpha
    return result if addend is None else result + (addend if beta == 1 else addend * beta)


def _max_pool(call: Call) -> Tensor:
    x, window = call[0], _pooling_window(call, call[0])
    padding = window.before
    if not window.suits_pooling:
        # Repeating the edge changes no maximum, and unlike minus infinity it leaves the range fit for int8.
        x = window.padded(x, "replicate") if max(window.dilations) == 1 else window.padded(x, value=-torch.inf)
        padding = [0] * len(padding)
    ceil, lead = bool(call.attribute("ceil_mode")), [1] * (4 - x.ndim)
    sizes = lead + window.kernel, lead + window.strides, [0] * len(lead) + padding, lead + window.dilations
    return F.max_pool2d(x[:, :, None], *sizes, ceil).squeeze(2) if lead else F.max_pool2d(x, *sizes, ceil)


def average_pool(call: Call, x: Tensor) -> Tensor:
    window = _pooling_window(call, x)
    if max(window.dilations) > 1:
        raise call.unsupported("dilations")
    if window.kernel == list(x.shape[2:]) and not any(window.before + window.after):
        return global_average_pool(x)
    pool = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[x.ndim - 3]
    ceil, with_padding = bool(call.attribute("ceil_mode")), bool(call.attribute("count_include_pad"))
    if window.suits_pooling:
        return pool(x, window.kernel, window.strides, window.before, ceil, with_padding)
    means = pool(window.padded(x), window.kernel, window.strides, 0, ceil)
    inside = pool(window.padded(torch.ones(1, 1, *x.shape[2:])), window.kernel, window.strides, 0, ceil)
    return means if with_padding else means / inside


def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), True)


def _batch_norm(call: Call) -> Tensor:
    x, scale, shift, mean, variance = call.inputs
    epsilon = call.attribute("epsilon", 1e-5)
    if call.attribute("training_mode") or sum(bool(value.name) for value in call.node.outputs) > 1:
        if not call.varies(0):  # This is how timm standardises weights.
            return F.batch_norm(x, None, None, scale, shift, training=True, eps=epsilon)
        raise InputError(
            "the file's batch norms are in training mode, so its answer for an image depends on the rest of the "
            "batch: export the model in evaluation mode"
        )
    if scale.ndim > 1:
        return (x - mean) * (scale * (variance + epsilon).rsqrt()) + shift
    return torch.batch_norm(x, scale, shift, mean, variance, False, 0.1, epsilon, True)


def _layer_norm(call: Call) -> Tensor:
    sizes = call[0].shape[call.attribute("axis", -1) :]
    normalised = F.layer_norm(call[0], sizes, eps=call.attribute("epsilon", 1e-5)) * call[1]
    return normalised if call[2] is None else normalised + call[2]


def _rms_norm(call: Call) -> Tensor:
    axes = list(range(call[0].ndim))[call.attribute("axis", -1) :]
    return call[0] * (call[0].square().mean(axes, True) + call.attribute("epsilon", 1e-5)).rsqrt() * call[1]


def _group_norm(call: Call) -> Tensor:
    channels = call[0].shape[1]
    # Before opset 21 there is one scale and shift for each group.
    scale, shift = (call[index].repeat_interleave(channels // len(call[index])) for index in (1, 2))
    return F.group_norm(call[0], call.attribute("num_groups", channels), scale, shift, call.attribute("epsilon", 1e-5))


def _local_response_norm(call: Call) -> Tensor:
    settings = call.attribute("alpha", 1e-4), call.attribute("beta", 0.75), call.attribute("bias", 1.0)
    return F.local_response_norm(call[0], call.attribute("size"), *settings)


def attention(call: Call) -> Tensor:
    query, key, value, mask = (call[index] for index in range(4))
    if call[4] is not None or call.attribute("is_causal") or call.attribute("softcap"):
        raise call.unsupported("a cache, a causal mask or a soft cap")
    return attend(call, [query, key, value], mask, call.attribute("q_num_heads"))


def attend(call: Call, operands: Sequence[Tensor], mask: Tensor | None, heads: int) -> Tensor:
    """The query, keys and values have an axis for the heads, or hold them side by side in their last."""
    is_joined = operands[0].ndim == 3
    query, key, value = (x.unflatten(2, (heads, -1)).transpose(1, 2) if is_joined else x for x in operands)
    scores = query @ key.transpose(2, 3) * (call.attribute("scale") or query.shape[-1] ** -0.5)
    if mask is not None:
        scores = scores + (torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask)
    result = scores.softmax(-1) @ value
    return result.transpose(1, 2).flatten(2) if is_joined else result


def softmax_of_opset(squash: Callable[[Tensor, int], Tensor], x: Tensor, axis: int | None, opset: int) -> Tensor:
    """Before opset 13, a softmax covers its axis and all that follow."""
    axis = (axis if axis is not None else -1 if opset >= 13 else 1) % x.ndim
    if opset >= 13 or axis == x.ndim - 1:
        return squash(x, axis)
    return squash(x.flatten(axis), axis).reshape(x.shape)


TABLE: Table = {
    "AveragePool": lambda c: average_pool(c, c[0]),
    "BatchNormalization": _batch_norm,
    "Conv": lambda c: convolution(c, c[0], c[1], c[2]),
    "ConvTranspose": _transposed_convolution,
    "Einsum": lambda c: torch.einsum(c.attribute("equation"), *c.inputs),
    "Gemm": lambda c: gemm(c, c[0], c[1], c[2]),
    "GlobalAveragePool": lambda c: global_average_pool(c[0]),
    "GlobalMaxPool": lambda c: c[0].amax(list(range(2, c[0].ndim)), True),
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LRN": _local_response_norm,
    "LayerNormalization": _layer_norm,
    "LpNormalization": lambda c: F.normalize(c[0], c.attribute("p", 2), c.attribute("axis", -1)),
    "MatMul": lambda c: matrix_product(c[0], c[1]),
    "MaxPool": _max_pool,
    "RMSNormalization": _rms_norm,
}
