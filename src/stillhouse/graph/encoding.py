"""A graph's nodes as JSON, and back. Decoding trusts nothing: it only ever names operators on the fixed list."""

import math
from typing import Any

import torch
from torch import Tensor

from stillhouse.graph.operators import DTYPES, resolve
from stillhouse.graph.structure import INPUT, Graph, Node, PerImage, Ref, map_leaves


def encode(graph: Graph) -> dict[str, Any]:
    nodes = [
        {"name": node.name, "op": node.op, "args": {k: map_leaves(v, _encode_leaf) for k, v in node.args.items()}}
        for node in graph.nodes
    ]
    return {"input_shape": list(graph.input_shape), "nodes": nodes, "learned": sorted(graph.learned)}


def decode(data: dict[str, Any], tensors: dict[str, Tensor]) -> Graph:
    """Raises ValueError, KeyError or TypeError for data that is no graph."""
    known, nodes = {INPUT, *tensors}, []
    for entry in data["nodes"]:
        node = Node(entry["name"], entry["op"], {k: map_leaves(v, _decode_leaf) for k, v in entry["args"].items()})
        resolve(node.op)
        if missing := set(node.inputs) - known:
            raise ValueError(f"the node {node.name!r} reads {min(missing)!r}, which does not exist")
        if node.name in known:
            raise ValueError(f"the name {node.name!r} is used twice")
        known.add(node.name)
        nodes.append(node)
    channels, height, width = map(int, data["input_shape"])
    return Graph((channels, height, width), nodes, tensors, frozenset(data["learned"])).ending_at(nodes[-1].name)


def _encode_leaf(leaf: Any) -> Any:
    match leaf:
        case Ref(name):
            return {"ref": name}
        case PerImage(count):
            return {"per_image": count}
        case torch.dtype():
            return {"dtype": str(leaf).removeprefix("torch.")}
        case float() if not math.isfinite(leaf):
            return {"float": str(leaf)}
    return leaf


def _decode_leaf(leaf: Any) -> Any:
    match leaf:
        case {"ref": str(name)}:
            return Ref(name)
        case {"per_image": int(count)}:
            return PerImage(count)
        case {"dtype": str(name)}:
            return DTYPES[name]
        case {"float": str(text)}:
            return float(text)
        case dict():
            raise ValueError(f"unknown argument {leaf!r}")
    return leaf
