"""Refits a carved student, layer by layer, so that its own activations map to the teacher's."""

from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.cuts.protocol import Draft
from stillhouse.cuts.sensitivity import products
from stillhouse.cuts.units import channel_dim, dense_layers
from stillhouse.graph.folding import with_bias
from stillhouse.graph.network import evaluate_node, last_reads
from stillhouse.graph.structure import INPUT, Graph, Node

_ROWS, _WIDEST = 12288, 8192
_RIDGE, _RIDGE_FOR_FEW_ROWS = 1e-3, 0.3


class _Run:
    """A graph run on all the images at once, only as far as it is asked to go."""

    def __init__(self, graph: Graph, images: Tensor) -> None:
        self.values = {name: tensor.to(images.device) for name, tensor in graph.tensors.items()} | {INPUT: images}
        self.batch, self.waiting, self.released = len(images), iter(graph.nodes), last_reads(graph)

    def step(self, node: Node) -> None:
        self.values[node.name] = evaluate_node(node, self.values, self.batch)
        for name in self.released[node.name]:
            del self.values[name]

    def up_to(self, name: str) -> Tensor:
        while name not in self.values:
            self.step(next(self.waiting))
        return self.values[name]


class _Targets:
    """What each layer of the student should give, asked for in running order."""

    def __init__(self, draft: Draft, images: Tensor) -> None:
        self.taught, self.kept, self.readers = _Run(draft.reference, images), draft.kept, draft.graph.readers()
        self.order, self.reached = {node.name: index for index, node in enumerate(draft.reference.nodes)}, -1

    def choice(self, node: Node, own: Tensor) -> Tensor:
        if self.order[node.name] > self.reached:
            self.reached = self.order[node.name]
            self.taught.up_to(node.name)
        return self.taught.values.get(node.name, own)

    def of(self, layer: Node, values: dict[str, Tensor]) -> Tensor | None:
        """None where the teacher has run past it."""
        # A layer that feeds a residual sum aims at the sum, and so also makes up for earlier errors.
        goal, beside, readers = layer.name, None, self.readers[layer.name]
        if len(readers) == 1 and (join := readers[0]).op == "add.Tensor":
            others = [name for name in join.inputs if name != layer.name]
            if len(others) == 1 and others[0] in values and join.args["alpha"] == 1:
                goal, beside = join.name, values[others[0]]
        if self.order[goal] <= self.reached and goal not in self.taught.values:
            return None
        self.reached = max(self.reached, self.order[goal])
        target = self.taught.up_to(goal)
        if goal in self.kept:
            dim, kept = self.kept[goal]
            target = target.index_select(dim, kept.to(target.device))
        return target if beside is None else target - beside


@torch.no_grad()
def refit(draft: Draft, images: Tensor, fixed: Collection[str]) -> Graph:
    """`images` are bytes. Layers with a tensor in `fixed` stay as they are."""
    graph, tensors = draft.graph, dict(draft.graph.tensors)
    free = {layer.name for layer in dense_layers(graph) if not set(layer.inputs) & set(fixed)}
    graph = graph.edited([with_bias(node, tensors) if node.name in free else node for node in graph.nodes], tensors)
    images = (images / 255).contiguous(memory_format=torch.channels_last)
    targets, student = _Targets(draft, images), _Run(graph, images)
    values, nodes, names = student.values, [], list(graph.tensors)
    for node in graph.nodes:
        if (target := targets.of(node, values) if node.name in free else None) is not None:
            weight = values[node["weight"]]
            # A layer that was not cut has little to gain, and with so few examples it would learn them by heart.
            is_whole = weight.shape == draft.reference.tensors[node["weight"]].shape
            if not is_whole or target.numel() / len(weight) > 2 * weight[0].numel():
                _fit(node, values, target)
        if node.name in draft.splits:
            # Split last, so that both halves start from the refitted weights and the student's own activations.
            first, node = draft.splits[node.name](node, values)
            names += [first["weight"], first["bias"], node["bias"]]
            values[first.name] = evaluate_node(first, values, student.batch)
            student.released[node.name].append(first.name)
            nodes.append(first)
            if target is not None:
                _fit(node, values, target)
        nodes.append(node)
        student.step(node)
        if node.op == "argsort":
            # Tokens can be compared only where both keep the same ones.
            values[node.name] = targets.choice(node, values[node.name])
    return graph.edited(nodes, {name: values[name].cpu() for name in names})


def _fit(layer: Node, values: dict[str, Tensor], target: Tensor) -> None:
    """Ridge least squares for a *change* to the weights, so that what the images never show stays the teacher's."""
    weight, dim = values[layer["weight"]], channel_dim(layer, target.ndim)
    if target.shape[dim] != len(weight) or target.ndim != values[layer["input"]].ndim:
        return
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
