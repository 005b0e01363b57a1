"""Places in a graph that matter, found from its structure alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stillhouse.graph.structure import INPUT, Graph, Node


def bottlenecks(graph: Graph) -> list[str]:
    """The results through which everything passes, in running order."""
    position = {node.name: index for index, node in enumerate(graph.nodes)}
    readers, varying, found = graph.readers(), {INPUT}, []
    reach = position[readers[INPUT][-1].name]
    for index, node in enumerate(graph.nodes):
        if varying.intersection(node.inputs):
            varying.add(node.name)
            if reach <= index:
                found.append(node.name)
            reach = max([reach, *(position[reader.name] for reader in readers[node.name])])
    return found


def feature_maps(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """Bottlenecks after the first layer that still have positions and channels, each after its activation."""
    nodes, layers = graph.by_name(), {layer.name for layer in graph.layers()}
    order = {name: index for index, name in enumerate(nodes)}
    first = min((order[name] for name in layers), default=0)
    maps = [n for n in bottlenecks(graph) if order[n] >= first and sum(size > 1 for size in shapes[n]) > 1]
    # Of those that follow each other with no layer between, the last stands for all.
    return (
        [
            name
            for name, following in zip(maps, [*maps[1:], None], strict=True)
            if following is None or any(order[name] < order[layer] <= order[following] for layer in layers)
        ]
        if maps
        else []
    )


def last_features(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> str:
    """The last feature map or, in a network without one, what its classifier reads."""
    maps = feature_maps(graph, shapes)
    return maps[-1] if maps else pooled_features(graph)


def pooled_features(graph: Graph) -> str:
    layers = graph.layers()
    return layers[-1]["input"] if layers else graph.output


@dataclass(frozen=True)
class Block:
    """A residual block: `join` adds `branch`, which `nodes` compute, to its own input `shortcut`."""

    join: str
    shortcut: str
    branch: str
    nodes: frozenset[str]


def residual_blocks(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> list[Block]:
    readers, layers = graph.readers(), {layer.name for layer in graph.layers()}
    blocks = []
    for index, join in enumerate(graph.nodes):
        if join.op != "add.Tensor" or len(set(join.inputs)) != 2 or join.args["alpha"] != 1:
            continue
        for shortcut, branch in (join.inputs, join.inputs[::-1]):
            # Whatever only the branch needs goes with it.
            inside = {branch} if len(readers[branch]) == 1 else set()
            for node in reversed(graph.nodes[:index]):
                if node.name != shortcut and all(reader.name in inside for reader in readers[node.name]):
                    inside.add(node.name)
            read = {name for node in graph.nodes[:index] if node.name in inside for name in node.inputs}
            reads_only_shortcut = read - inside - graph.tensors.keys() == {shortcut}
            if reads_only_shortcut and inside & layers and shapes[shortcut] == shapes[join.name]:
                blocks.append(Block(join.name, shortcut, branch, frozenset(inside)))
    return blocks


def layer_tensors(graph: Graph, layer: Node) -> set[str]:
    """A layer's own tensors, and those of a batch norm straight after it."""
    norms = [node for node in graph.readers()[layer.name] if node.op == "batch_norm"]
    return {name for node in (layer, *norms) for name in node.inputs} & graph.tensors.keys()
