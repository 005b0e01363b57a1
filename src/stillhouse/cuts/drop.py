"""Drops a residual block, so that only its shortcut remains."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from statistics import median

from stillhouse.cuts.protocol import Cut, Depths, Draft, Place, Prices
from stillhouse.cuts.sensitivity import REMOVAL_CAUTION, WIDEST, Moments, Site
from stillhouse.cuts.units import channel_dim, find_units
from stillhouse.graph.landmarks import residual_blocks
from stillhouse.graph.structure import Node


class Drop(Cut):
    key, removes = "dropped", True

    def find_places(self) -> dict[str, Place]:
        nodes, found = self.graph.by_name(), residual_blocks(self.graph, self.shapes)
        found = [block for block in found if max(self.shapes[block.join][1], self.shapes[block.join][-1]) <= WIDEST]
        self.blocks = {block.join: block for block in found if self.is_free([nodes[name] for name in block.nodes])}
        return {join: Place([0], block.nodes | {join}) for join, block in self.blocks.items()}

    def sites(self) -> dict[Hashable, Site]:
        sites: dict[Hashable, Site] = {}
        for join, block in self.blocks.items():
            last = [layer for layer in self.graph.layers() if layer.name in block.nodes][-1]
            sites[join] = Site(block.branch, channel_dim(last, len(self.shapes[block.branch])))
        return sites

    def price(self, moments: Mapping[Hashable, Moments]) -> Prices:
        caution, errors = REMOVAL_CAUTION * self._caution(), {}
        for join in self.blocks:
            branch = moments[join]
            error = ((branch.covariance + branch.mean.outer(branch.mean)) * branch.gradients).sum()
            errors[join] = {0: caution * float(error)}
        return errors

    def _caution(self) -> float:
        """Small cuts do about the harm that is foreseen, and large ones more.

        So a dropped block counts extra, unless channels come in such coarse steps that thinning is a large cut too.
        """
        widths = [len(group.units) for group in find_units(self.graph, self.protected).groups]
        return min(max(0.3 * median(widths or [self.multiple]) / self.multiple, 0.6), 3.0)

    def apply(self, draft: Draft, depths: Depths) -> Draft:
        nodes = draft.graph.by_name()
        shortcuts = {join: next(n for n in nodes[join].inputs if n != self.blocks[join].branch) for join in depths}
        return replace(draft, graph=draft.graph.edited(_without_blocks(draft.graph.nodes, shortcuts)))

    def describe(self, depths: Depths) -> str:
        return f"{len(depths)} block(s) dropped"

    def to_record(self, depths: Depths) -> list[str]:
        return list(depths)

    def from_record(self, stored: list[str]) -> Depths:
        return dict.fromkeys(stored, 0)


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
