"""Makes the chosen cuts. Results that survive keep their names, so the student's can be set against the teacher's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.carving.options import Anatomy, Options, gradient_roots
from stillhouse.carving.planning import Cuts
from stillhouse.carving.sensitivity import Moments
from stillhouse.carving.units import is_depthwise
from stillhouse.graph.folding import with_bias
from stillhouse.graph.structure import Graph, Node, PerImage, Ref


@dataclass(frozen=True)
class Carved:
    """`kept` gives, for each thinned result, its dimension and which of the teacher's indices remain."""

    graph: Graph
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

    nodes: list[Node] = []
    for node in graph.nodes:
        node = _resized(node, anatomy, masks)
        if node.name in cuts.ranks:
            rows = masks[node.name][1] if node.name in masks else slice(None)
            whole = options.outputs[node.name]
            output = Moments(whole.mean[rows], whole.covariance[rows][:, rows], whole.gradients[rows][:, rows])
            nodes += _factored(node, cuts.ranks[node.name], output, tensors)
        else:
            nodes.append(node)
    nodes = _without_blocks(
        nodes, {block.join: block.shortcut for block in anatomy.blocks if block.join in cuts.dropped}
    )
    kept = {name: (dim, mask.nonzero()[:, 0]) for name, (dim, mask) in masks.items()}
    return Carved(graph.edited(nodes, tensors), kept)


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


def _factored(layer: Node, rank: int, output: Moments, tensors: dict[str, Tensor]) -> list[Node]:
    """A narrow layer of the same kind, then a pointwise one. They keep the output's directions that matter most."""
    root, inverse_root = gradient_roots(output.gradients)
    directions = torch.linalg.eigh(root @ output.covariance @ root).eigenvectors[:, -rank:]
    widen, narrow = inverse_root @ directions, directions.T @ root
    lengths = widen.norm(dim=0)
    widen, narrow = widen / lengths, narrow * lengths[:, None]

    layer = with_bias(layer, tensors)
    weight, bias = tensors[layer["weight"]], tensors[layer["bias"]]
    narrow_name = f"{layer['weight']}#narrow"
    tensors[narrow_name] = (narrow @ weight.flatten(1)).view(-1, *weight.shape[1:])
    tensors[layer["weight"]] = widen.view(*widen.shape, *[1] * (weight.ndim - 2))
    tensors[layer["bias"]] = output.mean + widen @ narrow @ (bias - output.mean)
    first = Node(f"{layer.name}#narrow", layer.op, layer.args | {"weight": Ref(narrow_name), "bias": None})
    pointwise = {"stride": [1, 1], "padding": [0, 0], "dilation": [1, 1]} if layer.op == "conv2d" else {}
    return [first, layer.with_args(input=Ref(first.name), **pointwise)]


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
