"""Folds constant shifts and scales, batch norm among them, into the layer before."""

from collections.abc import Collection

import torch
from torch import Tensor

from stillhouse.graph.structure import Graph, Node, Ref


def with_bias(layer: Node, tensors: dict[str, Tensor]) -> Node:
    """The layer with a bias. One that it lacked is added to `tensors` as zeros."""
    if layer.ref("bias"):
        return layer
    name = layer["weight"].removesuffix("weight") + "bias"
    name = f"{layer['weight']}#bias" if name in tensors else name
    tensors[name] = tensors[layer["weight"]].new_zeros(len(tensors[layer["weight"]]))
    return layer.with_args(bias=Ref(name))


def batch_norm_affine(node: Node, tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The scale and shift of each channel in evaluation mode."""
    scale = (tensors[node["running_var"]] + node.args["eps"]).rsqrt()
    if node.ref("weight"):
        scale = scale * tensors[node["weight"]]
    shift = -tensors[node["running_mean"]] * scale
    return scale, shift + tensors[node["bias"]] if node.ref("bias") else shift


def _affine(node: Node, layer: Node, tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor] | None:
    """What `node` does to each of the layer's channels, if that is a constant scale and shift."""
    if node.op == "batch_norm":
        is_foldable = layer.op == "conv2d" and node.ref("running_mean") and not node.args["training"]
        return batch_norm_affine(node, tensors) if is_foldable else None
    constants = [tensors[name] for name in node.inputs if name in tensors]
    if node.op not in ("add.Tensor", "mul.Tensor") or len(constants) != 1 or node.args.get("alpha", 1) != 1:
        return None
    channels = len(tensors[layer["weight"]])
    per_channel = [(channels, 1, 1), (1, channels, 1, 1)] if layer.op == "conv2d" else [(channels,)]
    if constants[0].shape not in per_channel:
        return None
    values = constants[0].flatten()
    return (torch.ones_like(values), values) if node.op == "add.Tensor" else (values, torch.zeros_like(values))


def fold(graph: Graph, leave: Collection[str] = ()) -> Graph:
    """A layer takes the name of the last node folded into it. Nodes that read a tensor in `leave` stay as they are."""
    readers, tensors = graph.readers(), dict(graph.tensors)
    folded: dict[str, Node] = {}
    for layer in graph.layers():
        while len(readers[layer.name]) == 1 and layer.ref("bias") in (None, *tensors):
            (following,) = readers[layer.name]
            affine = _affine(following, layer, tensors)
            if affine is None or any(name in leave for name in layer.inputs + following.inputs):
                break
            scale, shift = affine
            layer = with_bias(layer, tensors)
            weight = tensors[layer["weight"]]
            tensors[layer["weight"]] = weight * scale.view(-1, *[1] * (weight.ndim - 1))
            tensors[layer["bias"]] = tensors[layer["bias"]] * scale + shift
            layer = folded[following.name] = Node(following.name, layer.op, layer.args)
    return graph.edited([folded.get(node.name, node) for node in graph.nodes], tensors)
