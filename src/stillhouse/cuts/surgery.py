"""Makes the chosen cuts. Results that survive keep their names, so the student's can be set against the teacher's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.cuts.factoring import factored
from stillhouse.cuts.options import Anatomy, Options
from stillhouse.cuts.planning import Cuts
from stillhouse.cuts.sensitivity import Moments
from stillhouse.cuts.units import is_depthwise
from stillhouse.graph.structure import Graph, Node, PerImage


@dataclass(frozen=True)
class Carved:
    """`unfactored` has every cut but those in `factoring`, which gives each layer's rank and gradient covariance.

    `kept` gives, for each thinned result, its dimension and which of the teacher's indices remain.
    """

    graph: Graph
    unfactored: Graph
    factoring: dict[str, tuple[int, Tensor]]
    kept: dict[str, tuple[int, Tensor]]


def cut(anatomy: Anatomy, options: Options, cuts: Cuts) -> Carved:
    graph, units = anatomy.graph, anatomy.units
    keep = torch.ones(units.count, dtype=torch.bool)
    for layer, width in cuts.widths.items():
        keep[options.ranking[layer][width:]] = False
    masks = {name: (axis.dim, keep[axis.units]) for name, axis in units.results.items() if not keep[axis.units].all()}
    tensors = dict(graph.tensors)
    for name, axes in units.tensors.items():
        for axis in axes:
            tensors[name] = tensors[name].index_select(axis.dim, keep[axis.units].nonzero()[:, 0])

    shortcuts = {block.join: block.shortcut for block in anatomy.blocks if block.join in cuts.dropped}
    unfactored = graph.edited(_without_blocks([_resized(n, anatomy, masks) for n in graph.nodes], shortcuts), tensors)
    nodes: list[Node] = []
    factoring = {}
    for node in unfactored.nodes:
        if node.name in cuts.ranks:
            whole = options.parts[node.name]
            rows = masks[node.name][1] if node.name in masks else torch.ones(len(whole.gradients), dtype=torch.bool)
            parts = rows.repeat(len(whole.mean) // len(rows))
            output = Moments(whole.mean[parts], whole.covariance[parts][:, parts], whole.gradients[rows][:, rows])
            nodes += factored(node, cuts.ranks[node.name], output, tensors)
            factoring[node.name] = cuts.ranks[node.name], output.gradients
        else:
            nodes.append(node)
    kept = {name: (dim, mask.nonzero()[:, 0]) for name, (dim, mask) in masks.items()}
    return Carved(graph.edited(nodes, tensors), unfactored, factoring, kept)


def _resized(node: Node, anatomy: Anatomy, masks: dict[str, tuple[int, Tensor]]) -> Node:
    """The node, with any size that it spells out brought into line with the thinned channels."""
    if node.op == "slice.Tensor" and node["self"] in masks:
        dim, mask = masks[node["self"]]
        if node.args["dim"] % len(anatomy.shapes[node.name]) == dim:
            start, end, _ = slice(node.args["start"], node.args["end"]).indices(len(mask))
            return node.with_args(start=int(mask[:start].sum()), end=int(mask[:end].sum()))
    if node.name not in masks:
        return node
    dim, mask = masks[node.name]
    if is_depthwise(node, anatomy.graph):
        return node.with_args(groups=int(mask.sum()))
    if node.op in ("reshape", "expand"):
        argument = "shape" if node.op == "reshape" else "size"
        sizes = list(node.args[argument])
        sizes[dim] = PerImage(int(mask.sum())) if isinstance(sizes[dim], PerImage) else int(mask.sum())
        return node.with_args(**{argument: sizes})
    return node


def _without_blocks(nodes: list[Node], shortcuts: dict[str, str]) -> list[Node]:
    aliases: dict[str, str] = {}
    remaining: dict[str, Node] = {}
    for node in nodes:
        if node.name in shortcuts:
            aliases[node.name] = aliases.get(shortcuts[node.name], shortcuts[node.name])
            continue
        node = node.renamed(aliases)
        before = remaining.get(node["self"]) if node.op == "relu" else None
        if before is not None and before.op == "relu":
            aliases[node.name] = before.name
        else:
            remaining[node.name] = node
    return list(remaining.values())
