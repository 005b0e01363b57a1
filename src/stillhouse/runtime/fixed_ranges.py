"""Decides whether a transformer's linear layers can do with fixed ranges, so that no answer depends on its batch."""

from dataclasses import replace

import torch
from torch import Tensor

from stillhouse.graph.network import Network
from stillhouse.graph.structure import Graph
from stillhouse.runtime.int8 import Int8, transformer_linears
from stillhouse.runtime.onnx_file import graph_to_onnx
from stillhouse.runtime.sessions import file_logits

_IMAGES = 16
# Fixed ranges may raise the logits' squared error by this factor, or else up to this share of their variance.
_AS_WELL, _NEGLIGIBLE = 1.25, 0.01


@torch.no_grad()
def fixed_if_as_good(graph: Graph, int8: Int8, images: Tensor) -> Int8:
    """All or none, since one range that is taken at run time is enough to tie an answer to its batch."""
    fixed = replace(int8, fixed=[layer.name for layer in transformer_linears(graph) if layer.name in int8.layers])
    if not fixed.fixed:
        return int8
    images = images[:_IMAGES].cpu()
    network = Network(graph)
    exact = torch.cat([network(image[None] / 255) for image in images])

    def error(choice: Int8) -> Tensor:
        return (file_logits(graph_to_onnx(graph, int8=choice), images) - exact).square().mean()

    found = error(fixed)
    is_as_good = found <= _NEGLIGIBLE * exact.var(0, correction=0).mean() or found <= _AS_WELL * error(int8)
    return fixed if is_as_good else int8
