"""Runs a layer in eight bits. The graph stays float: the layers are named in the draft, and written so in ONNX."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from stillhouse.cuts.protocol import Cut, Depths, Draft, Place, Prices
from stillhouse.cuts.sensitivity import Change, Site
from stillhouse.graph.cost import Call, Shapes
from stillhouse.graph.network import evaluate_node
from stillhouse.graph.structure import Node
from stillhouse.runtime.int8 import HEADROOM, quantisable, real, rounded

_BITS = 8


class Quantise(Cut):
    key = "int8"

    def find_places(self) -> dict[str, Place]:
        self.layers = {layer.name: layer for layer in quantisable(self.graph)}
        return {name: Place([_BITS], frozenset([name])) for name in self.layers}

    def sites(self) -> dict[Hashable, Site | Change]:
        return {name: Change(name, layer["input"], partial(_in_int8, layer)) for name, layer in self.layers.items()}

    def price(self, measured: Mapping[Hashable, float]) -> Prices:
        return {name: {_BITS: measured[name]} for name in self.layers}

    def recost(self, node: Node, calls: list[Call], depths: Depths, shapes: Shapes) -> list[Call]:
        return [call._replace(int8=True) for call in calls] if node.name in depths else calls

    def apply(self, draft: Draft, depths: Depths) -> Draft:
        return replace(draft, int8=frozenset(depths))

    def to_record(self, depths: Depths) -> list[str]:
        return list(depths)

    def from_record(self, stored: list[str]) -> Depths:
        return dict.fromkeys(stored, _BITS)

    def describe(self, depths: Depths) -> str:
        return "int8 in every layer" if len(depths) == len(self.layers) else f"int8 in {len(depths)} layer(s)"


def _in_int8(layer: Node, values: Mapping[str, Tensor]) -> Tensor:
    weight = real(*rounded(layer, values[layer["weight"]]))
    if layer.op == "linear":
        return evaluate_node(layer, dict(values), 0, input=_coarse(values[layer["input"]], 1.0), weight=weight)
    result = evaluate_node(layer, dict(values), 0, input=_coarse(values[layer["input"]], HEADROOM), weight=weight)
    return _coarse(result, HEADROOM)


def _coarse(value: Tensor, headroom: float) -> Tensor:
    step = (headroom * (value.max().clamp_min(0) - value.min().clamp_max(0)) / 255).clamp_min(1e-20)
    return torch.round(value / step).mul_(step)
