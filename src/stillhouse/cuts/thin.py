"""Removes channels or attention heads, with everything that is tied to them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from stillhouse.cuts.protocol import Cut, Depths, Draft, Place, Prices, smaller_widths
from stillhouse.cuts.sensitivity import REMOVAL_CAUTION, WIDEST, Moments, Site
from stillhouse.cuts.units import dense_layers, find_units, is_depthwise
from stillhouse.graph.cost import Call, Shapes
from stillhouse.graph.structure import Graph, Node, PerImage

# Made-up images leave asleep some channels that real ones wake, so each is taken to vary by this share of the mean.
_UNSEEN = 0.1


class Thin(Cut):
    key = "widths"

    def find_places(self) -> dict[str, Place]:
        units = find_units(self.graph, self.protected)
        self.units = replace(units, groups=[group for group in units.groups if len(group.units) <= WIDEST])
        self.dense = {layer.name for layer in dense_layers(self.graph)}
        # Each group's units, most needed first once they are priced.
        self.ranking = {group.layer: group.units for group in self.units.groups}
        self.widths = {group.layer: len(group.units) for group in self.units.groups}
        owner = {unit: group.layer for group in self.units.groups for unit in group.units.tolist()}
        # For each result, the share of its elements that belongs to each group.
        self.shares: dict[str, dict[str, float]] = defaultdict(dict)
        for name, axis in self.units.results.items():
            counts = Counter(owner[unit] for unit in axis.units.tolist() if unit in owner)
            self.shares[name] = {group: count / len(axis.units) for group, count in counts.items()}
        touched = defaultdict(set)
        for node in self.graph.nodes:
            for layer in {*self.shares[node.name], *self.shares[node.ref("input") or node.name]}:
                touched[layer].add(node.name)
        return {
            g.layer: Place(smaller_widths(len(g.units), 1 if g.heads else self.multiple), frozenset(touched[g.layer]))
            for g in self.units.groups
        }

    def sites(self) -> dict[Hashable, Site]:
        sites: dict[Hashable, Site] = {}
        for group in self.units.groups:
            for reading in group.readings:
                axis = self.units.results[reading]
                columns = (axis.units == group.units[:, None]).nonzero()[:, 1]
                if len(columns) % len(group.units) == 0:
                    sites[group.layer, reading] = Site(reading, axis.dim, columns.view(len(group.units), -1))
        return sites

    def price(self, moments: Mapping[Hashable, Moments]) -> Prices:
        errors = {}
        for group in self.units.groups:
            if seen := [moments[key] for reading in group.readings if (key := (group.layer, reading)) in moments]:
                order, lost = _eliminate(seen, self.places[group.layer].depths)
                errors[group.layer] = {width: REMOVAL_CAUTION * error for width, error in lost.items()}
                self.ranking[group.layer] = group.units[order]
        return errors

    def recost(self, node: Node, calls: list[Call], depths: Depths, shapes: Shapes) -> list[Call]:
        def kept(result: str) -> float:
            shares = self.shares[result].items()
            return 1 - sum(share * (1 - depths[g] / self.widths[g]) for g, share in shares if g in depths)

        inputs = kept(node["input"]) if node.name in self.dense else 1.0
        return [call._replace(inputs_kept=inputs, outputs_kept=kept(node.name)) for call in calls]

    def apply(self, draft: Draft, depths: Depths) -> Draft:
        graph, units = draft.graph, self.units
        keep = torch.ones(units.count, dtype=torch.bool)
        for layer, width in depths.items():
            keep[self.ranking[layer][width:]] = False
        masks = {name: (a.dim, keep[a.units]) for name, a in units.results.items() if not keep[a.units].all()}
        tensors = dict(graph.tensors)
        for name, axes in units.tensors.items():
            for axis in axes:
                tensors[name] = tensors[name].index_select(axis.dim, keep[axis.units].nonzero()[:, 0])
        nodes = [_resized(node, graph, self.shapes, masks) for node in graph.nodes]
        kept = {name: (dim, mask.nonzero()[:, 0]) for name, (dim, mask) in masks.items()}
        return replace(draft, graph=graph.edited(nodes, tensors), kept=kept)

    def describe(self, depths: Depths) -> str:
        return f"{len(depths)} layer(s) thinned"


def _resized(node: Node, graph: Graph, shapes: Shapes, masks: dict[str, tuple[int, Tensor]]) -> Node:
    """The node, with any size that it spells out brought into line with the thinned channels."""
    if node.op == "slice.Tensor" and node["self"] in masks:
        dim, mask = masks[node["self"]]
        if node.args["dim"] % len(shapes[node["self"]]) == dim:
            start, end, _ = slice(node.args["start"], node.args["end"]).indices(len(mask))
            return node.with_args(start=int(mask[:start].sum()), end=int(mask[:end].sum()))
    if node.name not in masks:
        return node
    dim, mask = masks[node.name]
    if is_depthwise(node, graph):
        return node.with_args(groups=int(mask.sum()))
    if node.op in ("reshape", "expand"):
        argument = "shape" if node.op == "reshape" else "size"
        sizes = list(node.args[argument])
        sizes[dim] = PerImage(int(mask.sum())) if isinstance(sizes[dim], PerImage) else int(mask.sum())
        return node.with_args(**{argument: sizes})
    return node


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
