"""The cut that keeps every weight: the student shrinks the image itself, and all its layers see fewer positions."""

from collections.abc import Sequence
from dataclasses import replace
from math import lcm, prod

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.cuts.protocol import Cut, Depths, Draft, Place
from stillhouse.graph.network import evaluate_node, value_shapes
from stillhouse.graph.operators import ELEMENTWISE
from stillhouse.graph.structure import INPUT, Graph, Node, PerImage, Ref

Size = tuple[int, int]

_RESIZED = "resized"
_SMALLEST_SHARE, _STEPS = 0.45, 14


class Rescale(Cut):
    """Its one place is the image, and a depth is the shorter side."""

    key, reshapes = "size", True

    def find_places(self) -> dict[str, Place]:
        self.sizes = {min(size): size for size in smaller_sizes(self.graph)}
        return {INPUT: Place(list(self.sizes), frozenset())}

    def apply(self, draft: Draft, depths: Depths) -> Draft | None:
        graph, before = rescaled(draft.graph, self.sizes[depths[INPUT]]), draft.graph.tensors
        if graph is None or any(graph.tensors[n].shape != before[n].shape for n in before if n in self.protected):
            return None
        return replace(draft, graph=graph, reference=graph)

    def to_record(self, depths: Depths) -> Size | None:
        return self.sizes[depths[INPUT]] if depths else None

    def from_record(self, stored: Sequence[int] | None) -> Depths:
        return {INPUT: min(stored)} if stored else {}


def inner_size(graph: Graph) -> Size | None:
    """What the graph shrinks its images to, if it is a rescaled one."""
    first = graph.nodes[0]
    return _last_two(first.args["output_size"]) if first.name == _RESIZED else None


def smaller_sizes(graph: Graph) -> list[Size]:
    """Sizes worth trying, largest first. They are whole patches, where the first layer reads patches."""
    height, width = inner_size(graph) or graph.input_shape[1:]
    stride = graph.layers()[0].args.get("stride", [1])[0]
    step = lcm(stride, 2 ** max((min(height, width) // _STEPS).bit_length() - 1, 0))
    shorter = min(height, width)
    sides = [side for side in range(step, shorter, step) if side >= _SMALLEST_SHARE * shorter]
    return [(round(height * s / shorter / step) * step, round(width * s / shorter / step) * step) for s in sides[::-1]]


def rescaled(graph: Graph, size: Size) -> Graph | None:
    """None if the graph depends on its size in a way that we cannot follow, as a flattened feature map does."""
    before = value_shapes(graph)
    resize = {"input": Ref(INPUT), "output_size": list(size), "align_corners": False, "scale_factors": None}
    nodes = [Node(_RESIZED, "upsample_bilinear2d.vec", resize)]
    values = graph.tensors | {INPUT: torch.zeros(1, *graph.input_shape)}
    values[_RESIZED] = evaluate_node(nodes[0], values, 1)
    before.setdefault(_RESIZED, before[INPUT])
    grids: dict[Size, Size] = {}
    for node in graph.nodes[1:] if inner_size(graph) else graph.nodes:
        node = node.renamed({INPUT: _RESIZED})
        try:
            if node.op == "reshape":
                shape = _reshaped(before[node["self"]], values[node["self"]].shape, before[node.name], grids)
                pairs = zip(node.args["shape"], shape, strict=True)
                node = node.with_args(shape=[PerImage(new) if isinstance(old, PerImage) else new for old, new in pairs])
            elif node.op in ELEMENTWISE and (stored := [name for name in node.inputs if name in graph.tensors]):
                other = next(name for name in node.inputs if name not in stored)
                values[stored[0]] = _positions_resampled(values[stored[0]], before[other], values[other].shape, grids)
            values[node.name] = evaluate_node(node, values, 1)
        except (RuntimeError, ValueError, IndexError, StopIteration):
            return None
        if node.op == "conv2d":
            grids[_last_two(before[node.name])] = _last_two(values[node.name].shape)
        nodes.append(node)
    if values[graph.output].shape != before[graph.output]:
        return None
    return graph.edited(nodes, {name: values[name] for name in graph.tensors})


def at_size_of(student: Graph, teacher: Graph) -> Graph:
    """The teacher, seeing images as small as the student sees them."""
    size = inner_size(student)
    return (rescaled(teacher, size) if size and size != inner_size(teacher) else None) or teacher


def _last_two(shape: Sequence[int]) -> Size:
    return shape[-2], shape[-1]


def _reshaped(
    old_source: torch.Size, new_source: torch.Size, old_result: torch.Size, grids: dict[Size, Size]
) -> list[int]:
    """A reshape joins and splits runs of axes. Those that changed may be joined, or split into a known grid."""
    sources, result = [(old, new) for old, new in zip(old_source, new_source, strict=True) if old > 1], list(old_result)
    axes = [axis for axis, size in enumerate(result) if size > 1]
    while sources:
        read, written = [sources.pop(0)], [axes.pop(0)]
        while (have := prod(old for old, _ in read)) != (need := prod(result[axis] for axis in written)):
            read.append(sources.pop(0)) if have < need else written.append(axes.pop(0))
        if all(old == new for old, new in read):
            continue
        if len(written) == 1:
            result[written[0]] = prod(new for _, new in read)
        elif len(written) == 2 and (grid := grids.get((result[written[0]], result[written[1]]))):
            result[written[0]], result[written[1]] = grid
        else:
            raise ValueError("the positions are split into windows")
    return result


def _positions_resampled(table: Tensor, old: torch.Size, new: torch.Size, grids: dict[Size, Size]) -> Tensor:
    """A position embedding, tokens × channels with any class tokens first, for the smaller grid."""
    if len(old) != 3 or table.ndim < 2 or old[1] == new[1] or table.shape[-2] != old[1]:
        return table
    grid, smaller = next((a, b) for a, b in grids.items() if old[1] - prod(a) == new[1] - prod(b) >= 0)
    leading, patches = table.reshape(old[1], -1).split([old[1] - prod(grid), prod(grid)])
    patches = F.interpolate(patches.T.reshape(1, -1, *grid), smaller, mode="bicubic").flatten(2)[0].T
    return torch.cat([leading, patches]).reshape(*table.shape[:-2], new[1], -1)
