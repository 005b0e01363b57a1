"""Gives a depthwise convolution spare channels of zeros, where its kernel is far slower without them."""

import torch.nn.functional as F

from stillhouse.graph.structure import Graph, Node, Ref
from stillhouse.runtime.int8 import Int8, is_depthwise, quantisable

# With a smaller window, adding and removing the channels costs as much as it saves.
_LEAST_WINDOW = 49


def widened(graph: Graph, int8: Int8, multiple: int) -> tuple[Graph, Int8, set[str]]:
    """The same function, and the names of the slices that take the spare channels away again."""
    tensors, ranges, layers, slices = dict(graph.tensors), dict(int8.ranges), list(int8.layers), set()
    nodes = {node.name: [node] for node in graph.nodes}
    for layer in quantisable(graph):
        weight, source = tensors[layer["weight"]], layer["input"]
        spare = -len(weight) % multiple
        if not (spare and layer.name in layers and is_depthwise(layer, weight) and weight[0].numel() >= _LEAST_WINDOW):
            continue
        padding = {"self": Ref(source), "pad": [0, 0, 0, 0, 0, spare], "mode": "constant", "value": 0.0}
        pad = Node(f"{layer.name}#padded", "pad", padding)
        wide = Node(
            f"{layer.name}#wide", layer.op, layer.args | {"input": Ref(pad.name), "groups": len(weight) + spare}
        )
        kept = {"self": Ref(wide.name), "dim": 1, "start": 0, "end": len(weight), "step": 1}
        nodes[layer.name] = [pad, wide, Node(layer.name, "slice.Tensor", kept)]
        for name in filter(None, (layer.ref("weight"), layer.ref("bias"))):
            tensors[name] = F.pad(tensors[name].movedim(0, -1), (0, spare)).movedim(-1, 0)
        ranges |= {new.name: F.pad(ranges[old], (0, spare)) for new, old in ((pad, source), (wide, layer.name))}
        layers[layers.index(layer.name)] = wide.name
        slices.add(layer.name)
    edited = graph.edited([node for each in nodes.values() for node in each], tensors)
    return edited, Int8(layers, ranges, int8.fixed), slices
