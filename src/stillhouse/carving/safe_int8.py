"""Finds how much of a finished float student can run in eight bits without changing its answers much."""

from dataclasses import replace

import torch
from torch import Tensor

from stillhouse.carving.carver import Carver
from stillhouse.cuts.quantise import Quantise
from stillhouse.graph.folding import fold
from stillhouse.graph.network import Network
from stillhouse.graph.structure import Graph
from stillhouse.models.logits import spread_errors
from stillhouse.runtime.int8 import Int8, quantisable
from stillhouse.runtime.target import Target

_TOLERANCE = 0.04
_SHARES = (0.9, 0.75, 0.5, 0.25)
_IMAGES = 32


def safe_int8(graph: Graph, images: Tensor, batch: int, multi_label: bool, target: Target | None = None) -> Int8:
    """Every layer or, where that costs too much, the least sensitive ones. `images` are bytes."""
    graph, shown, target = fold(graph), images[:_IMAGES].cpu(), target or Target()
    layers = [layer.name for layer in quantisable(graph)]
    whole = target.int8(graph, layers, images)
    with torch.no_grad():
        network = Network(graph)
        exact = torch.cat([network(chunk / 255) for chunk in shown.split(batch)])

    def is_safe(chosen: list[str]) -> bool:
        logits = target.logits(target.file(graph, replace(whole, layers=chosen)), shown)
        return float(spread_errors(logits, exact, multi_label).mean()) <= _TOLERANCE

    if is_safe(layers):
        return whole
    carver = Carver(graph, [Quantise])
    carver.price(shown, max(batch // 2, 1))
    layers.sort(key=lambda name: sum(carver.errors[Quantise.key][name].values()))
    fewer = [layers[: max(round(share * len(layers)), 1)] for share in _SHARES]
    return replace(whole, layers=next(filter(is_safe, fewer), fewer[-1]))
