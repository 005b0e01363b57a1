"""Drops the tokens of a transformer that its class token attends to least, and fuses them into one.

The count that remains is fixed, so the graph keeps fixed shapes. No weight changes, and so no data is needed.
"""

from dataclasses import replace
from typing import Any

import torch

from stillhouse.cuts.protocol import Cut, Depths, Draft, Place
from stillhouse.cuts.reshaping import followed
from stillhouse.graph.landmarks import Block, residual_blocks
from stillhouse.graph.network import results, value_shapes
from stillhouse.graph.structure import Graph, Node, PerImage, Ref
from stillhouse.graph.tracing import probe_images

_TOKENS = "tokens"
# How far through the blocks each drop comes.
_AFTER = (1 / 3, 1 / 2, 2 / 3)
_FEWEST = 4


class Tokens(Cut):
    """Its one place is all the tokens, and a depth is the percentage that each drop keeps.

    At any depth, the last block works on the class tokens alone, which changes no answer.
    """

    key, reshapes = "tokens", True

    def find_places(self) -> dict[str, Place]:
        self.blocks = _attention_blocks(self.graph, self.shapes)
        self.leading = next((count for count in (1, 2) if self.blocks and self._reads_only(count)), 0)
        return {_TOKENS: Place([100, 85, 70, 60, 50, 40, 30], frozenset())} if self.leading else {}

    def _reads_only(self, leading: int) -> bool:
        """Whether the answer comes from so many leading tokens, and no others."""
        if (trimmed := _with_fewer_tokens(self.graph, self.blocks, leading, 100)) is None:
            return False
        image = probe_images(1, self.graph.input_shape)
        ours, theirs = (next(v for n, v in results(g, image) if n == g.output) for g in (trimmed, self.graph))
        return torch.allclose(ours, theirs, atol=1e-4 * float(theirs.abs().max()))

    def apply(self, draft: Draft, depths: Depths) -> Draft | None:
        graph = _with_fewer_tokens(draft.graph, self.blocks, self.leading, depths[_TOKENS])
        return replace(draft, graph=graph, reference=graph) if graph else None

    def describe(self, depths: Depths) -> str:
        kept = depths[_TOKENS]
        return "class token only in the last block" if kept == 100 else f"{kept}% of tokens kept at each drop"


def _attention_blocks(graph: Graph, shapes: Any) -> list[tuple[Node, Block]]:
    attentions = [node for node in graph.nodes if node.op == "scaled_dot_product_attention"]
    blocks, found = residual_blocks(graph, shapes) if attentions else [], []
    for node in attentions:
        block = min((b for b in blocks if node.name in b.nodes), key=lambda b: len(b.nodes), default=None)
        query, key = shapes[node["query"]], shapes[node["key"]]
        is_plain = len(query) == 4 and query == key and not node.ref("attn_mask") and not node.args["is_causal"]
        if not block or not is_plain or shapes[block.join][:-1] != (1, query[2]):
            return []
        found.append((node, block))
    return found


def _with_fewer_tokens(graph: Graph, blocks: list[tuple[Node, Block]], leading: int, percent: int) -> Graph | None:
    shapes, (last_attention, last_block) = value_shapes(graph), blocks[-1]
    count, width = shapes[last_block.join][1:]
    places = {max(round(share * len(blocks)) - 1, 0) for share in _AFTER} - {len(blocks) - 1}
    drops = {blocks[index][1].join: blocks[index][0] for index in places}
    nodes, renamed, count = list[Node](), dict[str, str](), count - leading
    for node in graph.nodes:
        node = Node(node.name, node.op, node.renamed(renamed).args)
        if node.name == last_attention.name:
            nodes.append(_slice(f"{node.name}#query", node["query"], 2, 0, leading))
            node = node.with_args(query=Ref(nodes[-1].name))
        elif node.name == last_block.join:
            shortcut = next(name for name in node.inputs if name != last_block.branch)
            nodes.append(_slice(f"{node.name}#leading", shortcut, 1, 0, leading))
            node = node.renamed({shortcut: nodes[-1].name})
        nodes.append(node)
        if node.name in drops and (keep := max(round(count * percent / 100), _FEWEST)) < count - 1:
            attention = drops[node.name]
            scale = attention.args.get("scale") or shapes[attention["query"]][-1] ** -0.5
            nodes += _drop(node.name, attention, scale, leading, count, keep, width)
            renamed[node.name], count = nodes[-1].name, keep + 1
            shapes[nodes[-1].name] = shapes[node.name]
    return followed(graph, nodes, shapes)


def _slice(name: str, source: str, dim: int, start: int, end: int | None) -> Node:
    return Node(name, "slice.Tensor", {"self": Ref(source), "dim": dim, "start": start, "end": end, "step": 1})


def _drop(tokens: str, attention: Node, scale: float, leading: int, count: int, keep: int, width: int) -> list[Node]:
    """The last of these nodes has the leading tokens, the `keep` best of the other `count`, and the fused one."""
    nodes: list[Node] = []

    def add(op: str, source: Ref | list[Ref], **args: Any) -> Ref:
        nodes.append(Node(f"{tokens}#drop{len(nodes)}", op, {"tensors" if op == "cat" else "self": source, **args}))
        return Ref(nodes[-1].name)

    def part(source: Ref, dim: int, start: int, end: int | None) -> Ref:
        return add("slice.Tensor", source, dim=dim, start=start, end=end, step=1)

    query = add("permute", part(attention.args["query"], 2, 0, 1), dims=[0, 1, 3, 2])
    scores = add("mul.Scalar", add("matmul", attention.args["key"], other=query), other=scale)
    scores = add("softmax.int", add("select.int", scores, dim=3, index=0), dim=2)
    weights = part(add("mean.dim", scores, dim=[1], keepdim=False), 1, leading, None)
    order = add("argsort", weights, dim=1, descending=True)
    index = add("expand", add("reshape", order, shape=[PerImage(1), count, 1]), size=[-1, -1, width])
    ranked = add("gather", part(Ref(tokens), 1, leading, None), dim=1, index=index)
    rest = add("clamp_min", add("gather", weights, dim=1, index=part(order, 1, keep, None)), min=1e-12)
    shares = add("div.Tensor", rest, other=add("sum.dim_IntList", rest, dim=[1], keepdim=True))
    shares = add("reshape", shares, shape=[PerImage(1), 1, count - keep])
    fused = add("matmul", shares, other=part(ranked, 1, keep, None))
    add("cat", [part(Ref(tokens), 1, 0, leading), part(ranked, 1, 0, keep), fused], dim=1)
    return nodes
