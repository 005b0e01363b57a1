"""Finds results whose channels can be scaled together, because only convolutions make them and read them."""

from collections.abc import Iterator
from typing import NamedTuple

from stillhouse.graph.operators import SPATIAL
from stillhouse.graph.structure import Graph, Node
from stillhouse.runtime.int8 import is_depthwise, quantisable


class Stream(NamedTuple):
    """Its `results` are linked by ReLU, pooling and sums. Those that go straight into a ReLU are not `rounded`."""

    writers: list[Node]
    readers: list[Node]
    results: list[str]
    rounded: list[str]


def is_join(node: Node) -> bool:
    return node.op == "add.Tensor" and node.args["alpha"] == 1 and len(node.inputs) == 2


def streams(graph: Graph) -> Iterator[Stream]:
    readers, links = graph.readers(), {node.name for node in graph.nodes if _passes_scale(node)}
    convolutions = {layer.name: layer for layer in quantisable(graph) if layer.op == "conv2d"}
    weights = {name: graph.tensors[layer["weight"]] for name, layer in convolutions.items()}
    takers = {n for n, layer in convolutions.items() if layer.args["groups"] == 1 or is_depthwise(layer, weights[n])}
    for results in _linked(graph):
        makers = [name for name in results if name not in links]
        ends = [each for name in results for each in readers[name] if each.name not in links]
        is_closed = convolutions.keys() >= set(makers) and takers >= {each.name for each in ends}
        # A sum may spread one channel over many.
        if is_closed and graph.output not in results and len({len(weights[name]) for name in makers}) == 1:
            rounded = [name for name in results if [each.op for each in readers[name]] != ["relu"]]
            yield Stream([convolutions[name] for name in makers], ends, results, rounded)


def _passes_scale(node: Node) -> bool:
    return node.op == "relu" or node.op in SPATIAL or is_join(node)


def _linked(graph: Graph) -> list[list[str]]:
    groups = {node.name: [node.name] for node in graph.nodes}
    for node in filter(_passes_scale, graph.nodes):
        merged = [node.name, *dict.fromkeys(name for each in node.inputs for name in groups.get(each, [each]))]
        groups |= dict.fromkeys(merged, merged)
    return list({id(group): group for group in groups.values()}.values())
