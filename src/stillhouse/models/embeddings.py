"""Tells an embedding from logits, by what follows the model's last layer."""

from collections.abc import Mapping

import torch

from stillhouse.errors import InputError
from stillhouse.graph.network import value_shapes
from stillhouse.graph.operators import PRODUCTS
from stillhouse.graph.structure import INPUT, Graph, Node
from stillhouse.models.endings import made_up_scores

_ACTIVATIONS = {"relu", "relu6", "hardtanh", "leaky_relu", "prelu", "elu", "selu", "gelu", "silu", "mish", "hardswish"}
_NORMS = {"layer_norm", "group_norm"}
# Layers have round widths, and numbers of classes seldom do. Each pair is the least width, and its multiple.
_ROUND, _WIDE_AND_ROUND = (32, 16), (512, 64)

Shapes = Mapping[str, torch.Size]


def refuse_embedding(graph: Graph) -> None:
    shapes = value_shapes(graph)
    ending = _ending(graph, shapes)
    if all(node.op == "reshape" for node in ending):
        return
    if _has_fixed_length(graph):
        sign = "always have the same length, as a vector"
    elif _ends_in_features(graph, ending, shapes):
        sign = "are features, with no classifier after them"
    else:
        return
    raise InputError(
        f"the model gives an embedding, not a score for each class: its {shapes[graph.output][1]:,} outputs {sign}. "
        "Add its classifier or, if they are the scores of classes, say so with --outputs softmax"
    )


def _has_fixed_length(graph: Graph) -> bool:
    scores = made_up_scores(graph)
    scores = scores[scores.isfinite().all(1) & scores.any(1)]  # A ReLU may leave nothing to normalise.
    lengths = scores.norm(dim=1)
    return len(scores.unique(dim=0)) > 2 and bool(lengths.max() - lengths.min() < 1e-3 * lengths.max())


def _ending(graph: Graph, shapes: Shapes) -> list[Node]:
    """The nodes after the last layers. Spreading features over classes, as distances to prototypes do, is a layer."""
    varying, needed, ending = _varying(graph), {graph.output}, []
    for node in reversed(graph.nodes):
        read = sum(shapes[name].numel() for name in node.inputs if name in varying)
        if node.name in needed and node.op not in PRODUCTS and shapes[node.name].numel() <= read:
            needed.update(node.inputs)
            ending.append(node)
    return ending


def _varying(graph: Graph) -> set[str]:
    varying = {INPUT}
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs):
            varying.add(node.name)
    return varying


def _ends_in_features(graph: Graph, ending: list[Node], shapes: Shapes) -> bool:
    ops, width, varying = {node.op for node in ending}, shapes[graph.output][1], _varying(graph)
    if ops.isdisjoint(_ACTIVATIONS | _NORMS):
        return False
    maps = (node for node in ending if shapes[node.name].numel() > width)
    if any(node.op in ("add.Tensor", "cat") and len(varying.intersection(node.inputs)) > 1 for node in maps):
        return True  # The branches of the last block meet here.
    if _is_multiple(width, *_WIDE_AND_ROUND):
        return True
    read = {name for node in ending for name in node.inputs}
    weights = [graph.tensors[layer["weight"]] for layer in graph.layers() if layer.name in read]
    # SqueezeNet's classifier is a 1×1 convolution and a ReLU, and any layer that narrows may be one.
    is_plain = ops & {*_ACTIVATIONS, *_NORMS, "batch_norm"} == {"relu"} and all(w[0, 0].numel() == 1 for w in weights)
    narrows = ops.isdisjoint(_NORMS) and any(len(weight) < weight.shape[1] for weight in weights)
    return _is_multiple(width, *_ROUND) and not is_plain and not narrows


def _is_multiple(width: int, least: int, multiple: int) -> bool:
    return width >= least and width % multiple == 0
