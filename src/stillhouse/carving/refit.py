"""Refits a carved student, layer by layer, so that its own activations map to the teacher's."""

from collections.abc import Collection
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.carving.side_by_side import SideBySide
from stillhouse.cuts.protocol import Draft
from stillhouse.cuts.sensitivity import products
from stillhouse.cuts.units import channel_dim, dense_layers
from stillhouse.graph.folding import with_bias
from stillhouse.graph.network import evaluate_node
from stillhouse.graph.structure import Graph, Node

_ROWS, _WIDEST = 12288, 8192
_RIDGE, _RIDGE_FOR_FEW_ROWS = 1e-3, 0.6


@torch.no_grad()
def refit(draft: Draft, images: Tensor, fixed: Collection[str], batch: int) -> Graph:
    """`images` are bytes. Layers with a tensor in `fixed` stay as they are."""
    graph, tensors = draft.graph, dict(draft.graph.tensors)
    free = {layer.name for layer in dense_layers(graph) if not set(layer.inputs) & set(fixed)}
    graph = graph.edited([with_bias(node, tensors) if node.name in free else node for node in graph.nodes], tensors)
    runs = SideBySide(replace(draft, graph=graph), images, batch)
    for node in graph.nodes:
        if node.name in free or node.name in draft.splits:
            inputs, target = runs.examples(node)
            values = runs.tensors | {node["input"]: inputs}
            parts = _fitted(node, values, target if node.name in free else None, draft)
            runs.tensors |= {part[role]: values[part[role]] for part in parts for role in ("weight", "bias")}
            runs.append(*parts)
        else:
            runs.append(node)
    return graph.edited(runs.nodes, {name: tensor.cpu() for name, tensor in runs.tensors.items()})


def _fitted(layer: Node, values: dict[str, Tensor], target: Tensor | None, draft: Draft) -> tuple[Node, ...]:
    """The layer or its two halves, whose tensors go into `values`."""
    weight = values[layer["weight"]]
    # A layer that was not cut has little to gain, and with so few examples it would learn them by heart.
    is_whole = weight.shape == draft.reference.tensors[layer["weight"]].shape
    if target is not None and (not is_whole or target.numel() / len(weight) > 2 * weight[0].numel()):
        _fit(layer, values, target)
    if layer.name not in draft.splits:
        return (layer,)
    # Split last, so that both halves start from the refitted weights and the student's own activations.
    first, second = draft.splits[layer.name](layer, values)
    if target is not None:
        values[first.name] = evaluate_node(first, values, 0)
        _fit(second, values, target)
    return first, second


def _fit(layer: Node, values: dict[str, Tensor], target: Tensor) -> None:
    """Ridge least squares for a *change* to the weights, so that what the images never show stays the teacher's."""
    weight, dim = values[layer["weight"]], channel_dim(layer, target.ndim)
    width = weight[0].numel()
    targets = target.movedim(dim, -1).reshape(-1, len(weight))
    chosen = torch.randperm(len(targets))[: max(_ROWS, 3 * width) if width <= _WIDEST else _WIDEST].sort().values
    inputs, targets = _inputs_at(layer, values, chosen, target.shape), targets[chosen]
    errors = targets - F.linear(inputs, weight.flatten(1), values[layer["bias"]])
    if errors.square().mean() < 1e-8 * targets.square().mean():
        return
    centre, offset = inputs.mean(0), errors.mean(0)
    inputs, errors = inputs - centre, errors - offset
    ridge = inputs.square().sum() / width * (_RIDGE + _RIDGE_FOR_FEW_ROWS * width / len(inputs)) + 1e-12
    few_rows = len(inputs) < width
    gram = products(inputs.T if few_rows else inputs)
    gram.diagonal().add_(ridge)
    factor = torch.linalg.cholesky(gram)
    change = (
        inputs.T @ torch.cholesky_solve(errors, factor) if few_rows else torch.cholesky_solve(inputs.T @ errors, factor)
    )
    values[layer["weight"]] = weight + change.T.reshape(weight.shape)
    values[layer["bias"]] = values[layer["bias"]] + offset - centre @ change


def _inputs_at(layer: Node, values: dict[str, Tensor], positions: Tensor, output_shape: torch.Size) -> Tensor:
    """What the layer's weights multiply at each of the chosen output positions."""
    patches = values[layer["input"]]
    if layer.op == "linear":
        return patches.reshape(-1, patches.shape[-1])[positions]
    stride, padding, dilation = ((layer.args[name] * 2)[:2] for name in ("stride", "padding", "dilation"))
    patches = F.pad(patches, (padding[1], padding[1], padding[0], padding[0]))
    for axis, size in enumerate(values[layer["weight"]].shape[2:]):
        patches = patches.unfold(2 + axis, (size - 1) * dilation[axis] + 1, stride[axis])[..., :: dilation[axis]]
    image, row, column = torch.unravel_index(positions, (output_shape[0], *output_shape[2:]))
    return patches[image, :, row, column].flatten(1)
