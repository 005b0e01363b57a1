"""Runs a graph as an `nn.Module`."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from stillhouse.graph import depthwise
from stillhouse.graph.operators import LAYERS, resolve
from stillhouse.graph.structure import INPUT, Graph, Node, PerImage, Ref, map_leaves


def evaluate_node(node: Node, values: Mapping[str, Tensor], batch: int, **overrides: Any) -> Tensor:
    def concrete(leaf: Any) -> Any:
        if isinstance(leaf, Ref):
            return values[leaf.name]
        return leaf.count * batch if isinstance(leaf, PerImage) else leaf

    return resolve(node.op)(**{key: map_leaves(value, concrete) for key, value in node.args.items()} | overrides)


def last_reads(graph: Graph) -> dict[str, list[str]]:
    """For each node, the results that nothing needs once it has run."""
    released: dict[str, list[str]] = {node.name: [] for node in graph.nodes}
    for name, readers in graph.readers().items():
        if name not in graph.tensors:
            released[readers[-1].name].append(name)
    return released


def results(graph: Graph, images: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The input and each node's result, in running order. None is kept longer than the graph needs it."""
    values = {name: tensor.to(images.device) for name, tensor in graph.tensors.items()} | {INPUT: images}
    released = last_reads(graph)
    yield INPUT, images
    for node in graph.nodes:
        values[node.name] = evaluate_node(node, values, len(images))
        yield node.name, values[node.name]
        for name in released[node.name]:
            del values[name]


def value_types(graph: Graph) -> dict[str, tuple[torch.Size, torch.dtype]]:
    """The shape and type of every tensor and result, for a batch of one."""
    values = chain(graph.tensors.items(), results(graph, torch.zeros(1, *graph.input_shape)))
    return {name: (value.shape, value.dtype) for name, value in values}


def value_shapes(graph: Graph) -> dict[str, torch.Size]:
    return {name: shape for name, (shape, _) in value_types(graph).items()}


def _takes_own_gradients(node: Node, values: dict[str, Tensor]) -> bool:
    if node.op != "conv2d" or not torch.is_grad_enabled() or not values[node["input"]].is_cpu:
        return False
    return any(values[name].requires_grad for name in node.inputs) and depthwise.suits(node, values[node["weight"]])


class Network(nn.Module):
    """Images in [0, 1] in, logits out. It owns a copy of the graph's tensors, under their own names.

    Tensors in `fixed` get no gradient, and batch norms whose statistics are fixed never update them.
    """

    def __init__(self, graph: Graph, fixed: Collection[str] = ()) -> None:
        super().__init__()
        self._graph = replace(graph, tensors={})
        self._fixed = frozenset(fixed)
        self._released = last_reads(graph)
        self._homes: dict[str, tuple[nn.Module, str]] = {}
        for name, tensor in graph.tensors.items():
            *path, leaf = name.split(".")
            home: nn.Module = self
            for part in path:
                if part not in home._modules:
                    home.add_module(part, nn.Module())
                home = home.get_submodule(part)
            if name in graph.learned:
                home.register_parameter(leaf, nn.Parameter(tensor.clone(), requires_grad=name not in self._fixed))
            else:
                home.register_buffer(leaf, tensor.clone())
            self._homes[name] = home, leaf
        readers = graph.readers()
        # No backward pass needs these results, so a ReLU that is their only reader may overwrite them.
        self._scratch = {
            node.name for node in graph.nodes if node.op in {*LAYERS, "add.Tensor"} and len(readers[node.name]) == 1
        }
        self.eval()

    def named_tensors(self) -> dict[str, Tensor]:
        return {name: getattr(home, leaf) for name, (home, leaf) in self._homes.items()}

    def to_graph(self) -> Graph:
        tensors = {name: tensor.detach().cpu().clone().contiguous() for name, tensor in self.named_tensors().items()}
        return replace(self._graph, tensors=tensors)

    def forward(self, image: Tensor) -> Tensor:
        return self.tapped(image, ())[0]

    def tapped(self, image: Tensor, taps: Collection[str]) -> tuple[Tensor, dict[str, Tensor]]:
        """The logits, and the results of the nodes named in `taps`."""
        values = self.named_tensors() | {INPUT: image}
        for node in self._graph.nodes:
            if node.op == "relu" and node["self"] in self._scratch and node["self"] not in taps:
                values[node.name] = values[node["self"]].relu_()
            elif _takes_own_gradients(node, values):
                values[node.name] = depthwise.convolve(node, values)
            elif node.op == "batch_norm" and self.training and node.ref("running_mean") not in self._fixed:
                values[node.name] = evaluate_node(node, values, image.shape[0], training=True)
            else:
                values[node.name] = evaluate_node(node, values, image.shape[0])
            for name in self._released[node.name]:
                if name not in taps:
                    del values[name]
        return values[self._graph.output], {name: values[name] for name in taps}
