"""Every cut that could be made, with the error that each depth of it would cause."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch
from torch import Tensor

from stillhouse.cuts.factoring import column_count, column_parts, full_rank, spectrum
from stillhouse.cuts.sensitivity import Moments, Site, measure
from stillhouse.cuts.units import Group, Units, channel_dim, dense_layers, find_units
from stillhouse.graph.landmarks import Block, residual_blocks
from stillhouse.graph.network import value_shapes
from stillhouse.graph.structure import Graph, Node

_LEVELS = 16
# Made-up images leave asleep some channels that real ones wake, so each is taken to vary by this share of the mean.
_UNSEEN = 0.1
# Removing channels or blocks does several times the harm that is foreseen; factoring does about that harm.
_REMOVAL = 3.0
_WIDEST_FACTORED = 2048


@dataclass(frozen=True)
class Anatomy:
    """What a graph's structure allows, whatever its weights."""

    graph: Graph
    shapes: dict[str, torch.Size]
    units: Units
    blocks: list[Block]
    factorable: list[Node]


@dataclass(frozen=True)
class Options:
    """Errors by channels kept for each group, by rank for each layer, and of dropping each block.

    `parts` has, for each layer that can be factored, the spread of its columns' parts and its output's gradients.
    """

    thinning: dict[str, dict[int, float]]
    factoring: dict[str, dict[int, float]]
    dropping: dict[str, float]
    ranking: dict[str, Tensor]
    parts: dict[str, Moments]


def dissect(graph: Graph, protected: Collection[str] = ()) -> Anatomy:
    shapes, nodes = value_shapes(graph), graph.by_name()

    def is_free(names: Collection[str]) -> bool:
        return not any(tensor in protected for name in names for tensor in nodes[name].inputs)

    blocks = [block for block in residual_blocks(graph, shapes) if is_free(block.nodes)]
    # The first and last layers are cheap, and every error in them reaches the answer.
    inner = [layer for layer in dense_layers(graph)[1:-1] if is_free([layer.name])]
    weights = {layer.name: shapes[layer["weight"]] for layer in inner}
    factorable = [n for n in inner if 8 <= weights[n.name][0] <= _WIDEST_FACTORED / column_count(weights[n.name])]
    return Anatomy(graph, shapes, find_units(graph, protected), blocks, factorable)


def sizes(whole: int, multiple: int) -> list[int]:
    """The smaller sizes to consider, largest first."""
    step = -(-whole // (_LEVELS * multiple)) * multiple
    return list(range(step, whole, step))[::-1]


def group_sizes(group: Group, multiple: int) -> list[int]:
    return sizes(len(group.units), 1 if group.heads else multiple)


def price(anatomy: Anatomy, images: Tensor, batch: int, multiple: int) -> Options:
    """Channel counts and ranks are multiples of `multiple`."""
    shapes, results = anatomy.shapes, anatomy.units.results
    sites: dict[Hashable, Site] = {}
    for group in anatomy.units.groups:
        for reading in group.readings:
            axis = results[reading]
            columns = (axis.units == group.units[:, None]).nonzero()[:, 1]
            if len(columns) % len(group.units) == 0:
                sites[group.layer, reading] = Site(reading, axis.dim, columns.view(len(group.units), -1))
    for layer in anatomy.factorable:
        dim = channel_dim(layer, len(shapes[layer.name]))
        sites[layer.name] = Site(layer.name, dim, source=layer["input"], derived=partial(column_parts, layer))
    last_layers = {b.join: [n for n in anatomy.graph.layers() if n.name in b.nodes][-1] for b in anatomy.blocks}
    for block in anatomy.blocks:
        sites["block", block.join] = Site(block.branch, channel_dim(last_layers[block.join], len(shapes[block.branch])))
    moments = measure(anatomy.graph, images, sites, batch)

    options = Options({}, {}, {}, {}, {layer.name: moments[layer.name] for layer in anatomy.factorable})
    for group in anatomy.units.groups:
        if seen := [moments[key] for reading in group.readings if (key := (group.layer, reading)) in moments]:
            order, errors = _eliminate(seen, group_sizes(group, multiple))
            options.thinning[group.layer] = {size: _REMOVAL * error for size, error in errors.items()}
            options.ranking[group.layer] = group.units[order]
    for layer in anatomy.factorable:
        weight = anatomy.graph.tensors[layer["weight"]]
        lost, ranks = spectrum(moments[layer.name], weight), sizes(full_rank(weight.shape), multiple)
        options.factoring[layer.name] = {rank: float(lost[rank:].sum()) for rank in ranks}
    caution = _REMOVAL * _caution_in_dropping(anatomy, multiple)
    for block in anatomy.blocks:
        branch = moments["block", block.join]
        options.dropping[block.join] = caution * float(
            ((branch.covariance + branch.mean.outer(branch.mean)) * branch.gradients).sum()
        )
    return options


def _caution_in_dropping(anatomy: Anatomy, multiple: int) -> float:
    """Small cuts do about the harm that is foreseen, and large ones more.

    So a dropped block counts extra, unless channels come in such coarse steps that thinning is a large cut too.
    """
    usual_width = median([len(group.units) for group in anatomy.units.groups] or [multiple])
    return min(max(0.3 * usual_width / multiple, 0.6), 3.0)


def unpriced(anatomy: Anatomy, multiple: int) -> Options:
    """Only the deepest form of each cut, with no error: enough to find how small a student can be."""
    options = Options({}, {}, dict.fromkeys((block.join for block in anatomy.blocks), 0.0), {}, {})
    for group in anatomy.units.groups:
        options.thinning[group.layer] = dict.fromkeys(group_sizes(group, multiple)[-1:], 0.0)
        options.ranking[group.layer] = group.units
    for layer in anatomy.factorable:
        shape = anatomy.shapes[layer["weight"]]
        options.factoring[layer.name] = dict.fromkeys(sizes(full_rank(shape), multiple)[-1:], 1.0)
        parts = shape[0] * column_count(shape)
        options.parts[layer.name] = Moments(torch.zeros(parts), torch.eye(parts), torch.eye(shape[0]))
    return options


def _eliminate(readings: list[Moments], keep: list[int]) -> tuple[Tensor, dict[int, float]]:
    """Remove first the channels that the others can best stand in for, as in optimal brain surgeon.

    Returns the channels, most needed first, and the error at each size in `keep`.
    """
    states = []
    for reading in readings:
        variance = reading.covariance.diagonal().double()
        ridge = (1e-3 * variance + _UNSEEN * variance.mean() + 1e-12).diag()
        states.append((torch.linalg.inv(reading.covariance.double() + ridge), reading.gradients.double()))
    alive, removed, total, errors = torch.arange(len(readings[0].mean)), [], 0.0, {}
    for size in keep:
        # A few at a time: two copies of one channel each look free to remove.
        for count in torch.linspace(len(alive), size, 5).round().long().unique().flip(0)[1:].tolist():
            order = sum((g.diagonal() / p.diagonal() for p, g in states), torch.tensor(0.0)).argsort(descending=True)
            stay, go = order[:count], order[count:]
            for index, (precision, gradients) in enumerate(states):
                p_go, g_go = precision[go], gradients[go]
                unexplained = torch.linalg.inv(p_go[:, go])
                total += float((unexplained * g_go[:, go]).sum())
                stand_in = unexplained @ p_go[:, stay]
                cross = stand_in.T @ (g_go[:, stay] - g_go[:, go] @ stand_in / 2)
                states[index] = (
                    precision[stay][:, stay] - p_go[:, stay].T @ stand_in,
                    gradients[stay][:, stay] - cross - cross.T,
                )
            removed.append(alive[go])
            alive = alive[stay]
        errors[size] = total
    return torch.cat([alive, *removed[::-1]]), errors
