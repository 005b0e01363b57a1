"""Carries a change in the number of positions through the rest of a graph."""

from collections.abc import Mapping, Sequence
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.graph.network import evaluate_node, last_reads
from stillhouse.graph.operators import ELEMENTWISE
from stillhouse.graph.structure import INPUT, Graph, Node, PerImage

Size = tuple[int, int]


def followed(graph: Graph, nodes: list[Node], before: Mapping[str, torch.Size]) -> Graph | None:
    """The graph with these nodes. Those that had the shapes `before` get the sizes that their inputs now call for.

    None if the graph depends on its size in a way that we cannot follow, as a flattened feature map does.
    """
    values = graph.tensors | {INPUT: torch.zeros(1, *graph.input_shape)}
    released = last_reads(Graph(graph.input_shape, nodes, graph.tensors))
    grids: dict[Size, Size] = {}
    changed = []
    for node in nodes:
        try:
            if node.name in before:
                node = _adjusted(node, graph, values, before, grids)
            values[node.name] = evaluate_node(node, values, 1)
        except (RuntimeError, ValueError, IndexError, KeyError, StopIteration):
            return None
        if node.op == "conv2d":
            grids[last_two(before[node.name])] = last_two(values[node.name].shape)
        for name in released[node.name]:
            del values[name]
        changed.append(node)
    if values[graph.output].shape != before[graph.output]:
        return None
    return graph.edited(changed, {name: values[name] for name in graph.tensors})


def _adjusted(
    node: Node, graph: Graph, values: dict[str, Tensor], before: Mapping[str, torch.Size], grids: dict[Size, Size]
) -> Node:
    if node.op == "reshape":
        shape = _reshaped(before[node["self"]], values[node["self"]].shape, before[node.name], grids)
        pairs = zip(node.args["shape"], shape, strict=True)
        return node.with_args(shape=[PerImage(new) if isinstance(old, PerImage) else new for old, new in pairs])
    if node.op in ELEMENTWISE and (stored := [name for name in node.inputs if name in graph.tensors]):
        other = next(name for name in node.inputs if name not in stored)
        values[stored[0]] = _positions_resampled(values[stored[0]], before[other], values[other].shape, grids)
    return node


def last_two(shape: Sequence[int]) -> Size:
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
