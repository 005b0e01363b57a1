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
# From this width, the ridge outweighs the rounding of bfloat16.
_WIDE = 1024
# A squared error under this share of the result's is rounding.
_NOISE, _BFLOAT16_NOISE = 1e-8, 1e-5


@torch.no_grad()
def refit(draft: Draft, images: Tensor, fixed: Collection[str], batch: int, bfloat16: bool = False) -> Graph:
    """`images` are bytes. Layers with a tensor in `fixed` stay as they are. `bfloat16` is for a CPU that has it."""
    graph, tensors = draft.graph, dict(draft.graph.tensors)
    free = {layer.name for layer in dense_layers(graph) if not set(layer.inputs) & set(fixed)}
    graph = graph.edited([with_bias(node, tensors) if node.name in free else node for node in graph.nodes], tensors)
    runs = SideBySide(replace(draft, graph=graph), images, batch, bfloat16)
    for node in graph.nodes:
        if node.name in free or node.name in draft.splits:
            inputs, target = runs.examples(node)
            values = runs.tensors | {node["input"]: inputs}
            parts = _fitted(node, values, target if node.name in free else None, draft, bfloat16)
            runs.tensors |= {part[role]: values[part[role]] for part in parts for role in ("weight", "bias")}
            runs.append(*parts)
        else:
            runs.append(node)
    return graph.edited(runs.nodes, {name: tensor.cpu() for name, tensor in runs.tensors.items()})


def _fitted(
    layer: Node, values: dict[str, Tensor], target: Tensor | None, draft: Draft, bfloat16: bool
) -> tuple[Node, ...]:
    """The layer or its two halves, whose tensors go into `values`."""
    weight = values[layer["weight"]]
    # A layer that was not cut has little to gain, and with so few examples it would learn them by heart.
    is_whole = weight.shape == draft.reference.tensors[layer["weight"]].shape
    if target is not None and (not is_whole or target.numel() / len(weight) > 2 * weight[0].numel()):
        _fit(layer, values, target, bfloat16)
    if layer.name not in draft.splits:
        return (layer,)
    # Split last, so that both halves start from the refitted weights and the student's own activations.
    first, second = draft.splits[layer.name](layer, values)
    if target is not None:
        values[first.name] = evaluate_node(first, values, 0)
        _fit(second, values, target, bfloat16)
    return first, second


def _fit(layer: Node, values: dict[str, Tensor], target: Tensor, bfloat16: bool) -> None:
    """Ridge least squares for a *change* to the weights, so that what the images never show stays the teacher's."""
    weight, dim = values[layer["weight"]], channel_dim(layer, target.ndim)
    width = weight[0].numel()
    targets = target.movedim(dim, -1).reshape(-1, len(weight))
    chosen = torch.randperm(len(targets))[: max(_ROWS, 3 * width) if width <= _WIDEST else _WIDEST].sort().values
    inputs, targets = _inputs_at(layer, values, chosen, target.shape), targets[chosen]
    kind = torch.bfloat16 if bfloat16 and width >= _WIDE else inputs.dtype
    centre = inputs.mean(0)
    inputs, weights = inputs.sub_(centre).to(kind), weight.flatten(1)
    errors = targets - F.linear(centre, weights, values[layer["bias"]]) - F.linear(inputs, weights.to(kind))
    if errors.square().mean() < (_BFLOAT16_NOISE if bfloat16 else _NOISE) * targets.square().mean():
        return
    offset = errors.mean(0)
    change = _ridge_solution(inputs, errors - offset)
    values[layer["weight"]] = weight + change.T.reshape(weight.shape)
    values[layer["bias"]] = values[layer["bias"]] + offset - centre @ change


def _ridge_solution(inputs: Tensor, errors: Tensor) -> Tensor:
    """Both are centred. The answer is in float32, also where `inputs` are in bfloat16."""
    rows, width = inputs.shape
    gram = products(inputs.T if rows < width else inputs).float()
    diagonal = gram.diagonal()
    ridge = diagonal.sum() / width * (_RIDGE + _RIDGE_FOR_FEW_ROWS * width / rows) + 1e-12
    # Rounding its entries moves the matrix by less than this, so it stays positive definite beside a loud channel.
    diagonal += (diagonal * torch.finfo(inputs.dtype).eps / 4 * len(gram) ** 0.5).clamp_min(ridge)
    factor = torch.linalg.cholesky(gram)
    if rows < width:
        return inputs.T.float() @ torch.cholesky_solve(errors, factor)
    return torch.cholesky_solve((inputs.T @ errors.to(inputs.dtype)).float(), factor)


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
