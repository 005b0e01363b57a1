"""Operators that only move values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stillhouse.graph.structure import PerImage, Ref
from stillhouse.runtime.writer import Writer

_TO_THE_END = 2**63 - 1


def _reshape(w: Writer, out: Ref, self: Ref, shape: list[Any]) -> str:
    # A constant shape leaves the runtime free to plan its memory.
    is_inferable = sum(isinstance(size, PerImage) for size in shape) == 1
    sizes = [-1 if is_inferable and isinstance(size, PerImage) else size for size in shape]
    return w.emit("Reshape", w.value(self), w.sizes(sizes))


def _slice(w: Writer, out: Ref, self: Ref, dim: int, start: Any, end: Any, step: int) -> str:
    bounds = w.sizes([start or 0]), w.sizes([_TO_THE_END if end is None else end])
    return w.emit("Slice", w.value(self), *bounds, w.integers([dim]), w.integers([step]))


def _taken(w: Writer, name: str, dim: int, indices: Tensor | int) -> str:
    return w.emit("Gather", name, w.integers(indices), axis=dim)


def _pad(w: Writer, out: Ref, self: Ref, pad: list[int], mode: str, value: float | None) -> str:
    x, shape = w.value(self), w.shape(self)
    if mode == "circular":
        for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
            x = _taken(w, x, -axis, torch.arange(-before, shape[-axis] + after) % shape[-axis])
        return x
    sides = [*pad, *[0] * (2 * len(shape) - len(pad))]
    pads = w.integers(sides[-2::-2] + sides[::-2])
    return w.emit("Pad", x, pads, w.value(value or 0, w.dtype(out)), mode="edge" if mode == "replicate" else mode)


def _flip(w: Writer, out: Ref, self: Ref, dims: list[int]) -> str:
    x = w.value(self)
    for dim in dims:
        x = _taken(w, x, dim, torch.arange(w.shape(self)[dim]).flip(0))
    return x


def _roll(w: Writer, out: Ref, self: Ref, shifts: list[int], dims: list[int]) -> str:
    x = w.value(self)
    for shift, dim in zip(shifts, dims, strict=True):
        x = _taken(w, x, dim, torch.arange(w.shape(self)[dim]).roll(shift))
    return x


def _scatter(w: Writer, self: Ref, source: str, dim: int, replaced: slice) -> str:
    size = w.shape(self)[dim]
    order = torch.arange(size)
    order[replaced] = size + torch.arange(len(order[replaced]))
    return _taken(w, w.emit("Concat", w.value(self), source, axis=dim), dim, order)


def _select_scatter(w: Writer, out: Ref, self: Ref, src: Ref, dim: int, index: int) -> str:
    source = w.emit("Unsqueeze", w.value(src, w.dtype(out)), w.integers([dim]))
    return _scatter(w, self, source, dim, slice(index, index + 1 or None))


def _unfold(w: Writer, out: Ref, self: Ref, dimension: int, size: int, step: int) -> str:
    shape = w.shape(self)
    axis = dimension % len(shape)
    windows = _taken(w, w.value(self), axis, torch.arange(shape[axis]).unfold(0, size, step))
    return w.emit("Transpose", windows, perm=[*range(axis + 1), *range(axis + 2, len(shape) + 1), axis + 1])


def _by_labels(op: Callable[..., Tensor]) -> Callable[..., str]:
    """For an operator on feature maps: follow where it puts each position of one channel. Padding has the label 0."""

    def spelling(w: Writer, out: Ref, self: Ref, **arguments: Any) -> str:
        height, width = w.shape(self)[2:]
        labels = op(torch.arange(1.0, height * width + 1).view(1, 1, height, width), **arguments)
        rows = w.emit("Reshape", w.value(self), w.integers([0, 0, -1]))
        moved = _taken(w, w.emit("Pad", rows, w.integers([0, 0, 1, 0, 0, 0])), 2, labels.flatten().long())
        return w.emit("Reshape", moved, w.integers([0, *w.shape(out)[1:]]))

    return spelling


def _expand(w: Writer, out: Ref, self: Ref, size: Sequence[Any], implicit: bool = False) -> str:
    return w.emit("Expand", w.value(self), w.sizes([1 if each == -1 else each for each in size]))


def _repeat(w: Writer, out: Ref, self: Ref, repeats: Sequence[Any]) -> str:
    return w.emit("Tile", w.emit("Expand", w.value(self), w.integers([1] * len(repeats))), w.sizes(repeats))


def _argsort(w: Writer, out: Ref, self: Ref, dim: int, descending: bool) -> str:
    return w.emit_several(2, "TopK", w.value(self), w.integers([w.shape(self)[dim]]), axis=dim, largest=descending)[1]


SPELLINGS: dict[str, Callable[..., str]] = {
    "reshape": _reshape,
    "permute": lambda w, out, self, dims: w.emit("Transpose", w.value(self), perm=[dim % len(dims) for dim in dims]),
    "slice.Tensor": _slice,
    "select.int": lambda w, out, self, dim, index: _taken(w, w.value(self), dim, index),
    "index_select": lambda w, out, self, dim, index: w.emit("Gather", w.value(self), w.value(index), axis=dim),
    "gather": lambda w, out, self, dim, index, **_: w.emit("GatherElements", w.value(self), w.value(index), axis=dim),
    "cat": lambda w, out, tensors, dim: w.emit("Concat", *(w.value(each, w.dtype(out)) for each in tensors), axis=dim),
    "expand": _expand,
    "repeat": _repeat,
    "pad": _pad,
    "flip": _flip,
    "roll": _roll,
    "unfold": _unfold,
    "argsort": _argsort,
    "select_scatter": _select_scatter,
    "slice_scatter": lambda w, out, self, src, dim, start, end, step: _scatter(
        w, self, w.value(src, w.dtype(out)), dim, slice(start, end, step)
    ),
    "pixel_shuffle": lambda w, out, self, upscale_factor: w.emit(
        "DepthToSpace", w.value(self), blocksize=upscale_factor, mode="CRD"
    ),
    "pixel_unshuffle": _by_labels(torch.ops.aten.pixel_unshuffle),
    "im2col": _by_labels(torch.ops.aten.im2col),
}
