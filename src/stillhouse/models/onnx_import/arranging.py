"""ONNX operators that move elements about, and those that make shapes and indices."""

from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.models.onnx_import.calls import Call, Table, as_tensor

aten = torch.ops.aten

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_KEEP_VALUES = {"Cast", "Expand", "Identity", "Reshape", "Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze"}


def _reshape(call: Call) -> Tensor:
    x, sizes = call[0], call.setting("shape", 1)
    if not call.attribute("allowzero"):
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    if call.batch > 1 and call.varies(0):
        sizes = _for_one_image(sizes, x.shape, call.batch)
    return x.reshape(sizes)


def _for_one_image(sizes: list[int], source: torch.Size, batch: int) -> list[int]:
    """A fixed batch is a factor of the first size that differs from the source's and can hold it."""
    if (-1 in sizes and sizes[0] != batch) or prod(sizes) == prod(source):
        return sizes
    if sizes[0] == batch and 1 not in source[1:]:  # Such as batch × heads parted, with as many heads as images.
        return [1, *sizes[1:]]
    holders = [axis for axis, size in enumerate(sizes) if size > 0 and size % batch == 0]
    axis = next((axis for axis in holders if tuple(sizes[: axis + 1]) != source[: axis + 1]), holders[0])
    return [*sizes[:axis], sizes[axis] // batch, *sizes[axis + 1 :]]


def _flatten(call: Call) -> Tensor:
    return call[0].reshape(prod(call[0].shape[: call.attribute("axis", 1)]), -1)


def _axes(call: Call) -> list[int]:
    axes = call.setting("axes", 1, [])
    return [axes] if isinstance(axes, int) else axes


def _squeeze(call: Call) -> Tensor:
    return call[0].squeeze(axes) if (axes := _axes(call)) else call[0].squeeze()


def _unsqueeze(call: Call) -> Tensor:
    sizes, axes = list(call[0].shape), _axes(call)
    for axis in sorted(axis % (call[0].ndim + len(axes)) for axis in axes):
        sizes.insert(axis, 1)
    return call[0].reshape(sizes)


def _concat(call: Call) -> Tensor:
    parts, axis = call.inputs, call.attribute("axis", 1)
    varying = [part for index, part in enumerate(parts) if call.varies(index)]
    if call.batch > 1 and varying and axis % varying[0].ndim:
        parts = [part[: len(varying[0])] for part in parts]  # A class token, repeated for each image of a fixed batch.
    return torch.cat([part for part in parts if part.numel()] or parts, axis)


def _expand(call: Call) -> Tensor:
    x, sizes = call[0], call.setting("shape", 1)
    if call.varies(0) and len(sizes) == x.ndim > 0 and sizes[0] == call.batch * len(x):
        sizes[0] = len(x)
    return x.expand(torch.broadcast_shapes(x.shape, tuple(sizes)))


def _tile(call: Call) -> Tensor:
    return call[0].repeat(call.setting("repeats", 1))


def _slice(call: Call) -> Tensor:
    x, starts, ends = call[0], call.setting("starts", 1), call.setting("ends", 2)
    axes, steps = call.setting("axes", 3, range(len(starts))), call.setting("steps", 4, [1] * len(starts))
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        size = x.shape[axis]
        if step < 0:
            start, end, _ = slice(max(start, -size), end, step).indices(size)
            x, start, end, step = x.flip(axis), size - 1 - start, size - 1 - end, -step
        # An open end stays open, so that the slice still fits when the image is made smaller.
        x = aten.slice(x, axis, max(start, -size), None if end >= size else max(end, -size), step)
    return x


def _split(call: Call) -> tuple[Tensor, ...]:
    x, axis = call[0], call.attribute("axis", 0)
    return tuple(x.split(call.setting("split", 1) or -(-x.shape[axis] // len(call.node.outputs)), axis))


def _split_to_sequence(call: Call) -> list[Tensor]:
    x, axis, sizes = call[0], call.attribute("axis", 0), call.setting("split", 1)
    return list(x.unbind(axis) if sizes is None and not call.attribute("keepdims", 1) else x.split(sizes or 1, axis))


def _pad(call: Call) -> Tensor:
    x, pads = call[0], call.setting("pads", 1)
    axes = [axis % x.ndim for axis in call.setting("axes", 3, range(x.ndim))]
    amounts = {axis: (pads[index], pads[len(axes) + index]) for index, axis in enumerate(axes)}
    padded = [axis for axis, pair in amounts.items() if any(pair)]
    mode = _PAD_MODES[call.attribute("mode", "constant")]
    if not padded:
        return x
    if mode == "constant" or (x.ndim == 4 and min(padded) >= 2 and mode != "circular"):
        first = min(padded) if mode == "constant" else 2
        flat = [amount for axis in reversed(range(first, x.ndim)) for amount in amounts.get(axis, (0, 0))]
        return F.pad(x, flat, mode, call.number("value", 2, 0.0) if mode == "constant" else None)
    for axis in padded:
        x = x.index_select(axis, F.pad(torch.arange(x.shape[axis]).double()[None], amounts[axis], mode)[0].long())
    return x


def _from_the_front(call: Call, size: int) -> Tensor:
    """The indices in the second input, with none negative. Those from a sort never are."""
    indices, source = call[1], call.node.inputs[1]
    while source is not None and (node := source.producer()):
        if node.op_type in ("TopK", "ArgMax", "ArgMin"):
            return indices
        source = node.inputs[0] if node.op_type in _KEEP_VALUES else None
    return torch.where(indices < 0, indices + size, indices)


def _gather(call: Call) -> Tensor:
    x, indices = call[0], call[1]
    axis = call.attribute("axis", 0) % x.ndim
    if indices.ndim == 0 and not call.varies(1):
        return x.select(axis, int(indices))
    flat = _from_the_front(call, x.shape[axis]).flatten()
    if call.varies(1):
        spread = flat.reshape([-1 if dim == axis else 1 for dim in range(x.ndim)])
        chosen = x.gather(axis, spread.expand([len(flat) if dim == axis else n for dim, n in enumerate(x.shape)]))
    else:
        chosen = x.index_select(axis, flat)
    return chosen.reshape([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


def _gather_elements(call: Call) -> Tensor:
    axis = call.attribute("axis", 0)
    return call[0].gather(axis, _from_the_front(call, call[0].shape[axis]))


def _rows(call: Call) -> tuple[Tensor, Tensor]:
    """The data with its indexed axes made one, and the indices into that."""
    x, indices = call[0], call[1]
    if call.varies(1) or call.attribute("batch_dims") or call.attribute("reduction", "none") != "none":
        raise call.unsupported("indices computed from the image, batch axes or a reduction")
    indexed = x.shape[: indices.shape[-1]]
    places = torch.arange(prod(indexed)).reshape(indexed)[indices.unbind(-1)]
    return x.reshape(-1, *x.shape[len(indexed) :]), places


def _gather_nd(call: Call) -> Tensor:
    rows, places = _rows(call)
    return rows.index_select(0, places.flatten()).reshape([*places.shape, *rows.shape[1:]])


def _scatter_nd(call: Call) -> Tensor:
    rows, places = _rows(call)
    sources = torch.arange(len(rows)).index_put((places.flatten(),), len(rows) + torch.arange(places.numel()))
    return torch.cat([rows, call[2].reshape(-1, *rows.shape[1:])]).index_select(0, sources).reshape(call[0].shape)


def _scatter_elements(call: Call) -> Tensor:
    if call.varies(1) or call.attribute("reduction", "none") != "none":
        raise call.unsupported("indices computed from the image, or a reduction")
    x, axis, indices = call[0], call.attribute("axis", 0), call[1]
    places = torch.arange(x.numel() + indices.numel())
    old, new = places[: x.numel()].view(x.shape), places[x.numel() :].view(indices.shape)
    sources = old.scatter(axis, _from_the_front(call, x.shape[axis]), new).flatten()
    return torch.cat([x.reshape(1, -1), call[2].reshape(1, -1)], 1).index_select(1, sources).reshape(x.shape)


def _top(call: Call) -> tuple[Tensor, Tensor]:
    values, indices = call[0].topk(call.number("k", 1), call.attribute("axis", -1), bool(call.attribute("largest", 1)))
    return values, indices


def _place_of_extreme(call: Call) -> Tensor:
    if call.attribute("select_last_index"):
        raise call.unsupported("select_last_index")
    axis = call.attribute("axis", 0)
    place = call[0].argsort(dim=axis, descending=call.node.op_type == "ArgMax").narrow(axis, 0, 1)
    return place if call.attribute("keepdims", 1) else place.squeeze(axis)


def _depth_to_space(call: Call) -> Tensor:
    x, side = call[0], call.attribute("blocksize")
    if call.attribute("mode", "DCR") == "DCR":
        x = x.unflatten(1, (side * side, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, side)


def _space_to_depth(call: Call) -> Tensor:
    side = call.attribute("blocksize")
    return F.pixel_unshuffle(call[0], side).unflatten(1, (-1, side * side)).transpose(1, 2).flatten(1, 2)


def _constant_of_shape(call: Call) -> Tensor:
    stated = call.attribute("value")
    value = torch.zeros(()) if stated is None else as_tensor(stated).reshape(())
    return value.expand(call.setting("shape", 0)).clone()


def _range(call: Call) -> Tensor:
    return torch.arange(call.number("start", 0), call.number("limit", 1), call.number("delta", 2), dtype=call[0].dtype)


def _triangle(call: Call) -> Tensor:
    keep, diagonal = torch.ones(call[0].shape[-2:], dtype=call[0].dtype), call.number("k", 1, 0)
    return call[0] * (keep.triu(diagonal) if call.attribute("upper", 1) else keep.tril(diagonal))


def _dropout(call: Call) -> Tensor:
    if call.number("training_mode", 2) and call.number("ratio", 1, 0.5):
        raise call.unsupported("training_mode, which is random: export the model in evaluation mode")
    return call[0]


TABLE: Table = {
    "ArgMax": _place_of_extreme,
    "ArgMin": _place_of_extreme,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Dropout": _dropout,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Identity": lambda c: c[0],
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "SequenceAt": lambda c: c[0][c.number("position", 1)],
    "SequenceConstruct": lambda c: list(c.inputs),
    "Shape": lambda c: torch.tensor(c[0].shape[c.attribute("start") : c.attribute("end")], dtype=torch.int64),
    "Size": lambda c: torch.tensor(c[0].numel()),
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "TopK": _top,
    "Transpose": lambda c: c[0].permute(c.attribute("perm", list(reversed(range(c[0].ndim))))),
    "Trilu": _triangle,
    "Unsqueeze": _unsqueeze,
}
