"""What a node costs: in MACs, or in seconds at rates measured on the target with small chains of one layer."""

from dataclasses import dataclass
from math import prod

import torch

from stillhouse.graph.cost import Call, Shapes, node_macs
from stillhouse.graph.structure import INPUT, Graph, Node, PerImage, Ref
from stillhouse.runtime.target import Target

_LENGTH = 16
_FREE = frozenset({"reshape", "relu", "hardtanh", "relu6"})  # A runtime fuses these away.
# In MACs of its own kind: reading a weight from memory, which a layer with few positions waits for.
_WEIGHT = 6.0


def calls_of(node: Node, shapes: Shapes) -> list[Call]:
    kind = "linear" if node.op != "conv2d" else "depthwise" if node.args["groups"] > 1 else "dense"
    weights = prod(shapes[node["weight"]]) if node.op in ("conv2d", "linear") else 0
    return [] if node.op in _FREE else [Call(node_macs(node, shapes), prod(shapes[node.name]), weights, kind)]


@dataclass(frozen=True)
class CostModel:
    """The default counts MACs alone. `rates` are for a MAC, by kind and int8. Widths are multiples of `multiple`."""

    rates: dict[tuple[str, bool], float] | None = None
    element: float = 0.0
    call: float = 0.0
    multiple: int = 1

    def of(self, call: Call) -> float:
        work = (call.macs + _WEIGHT * call.weights) * self.rates[call.kind, call.int8] if self.rates else call.macs
        return self.call + (self.element * call.elements + work * call.inputs_kept) * call.outputs_kept


def _chain(channels: int, side: int, kernel: int | None, groups: int = 1) -> Graph:
    """Without a kernel, of linear layers. Each averages its input: tiny values would be slow."""
    shape = (channels, channels // groups, kernel, kernel) if kernel else (channels, channels)
    tensors = {f"weight{index}": torch.full(shape, 1 / prod(shape[1:])) for index in range(_LENGTH)}
    sizes = [PerImage(1), channels, side, side] if kernel else [PerImage(1), side * side, channels]
    op, window = "linear", {}
    if kernel:
        op, window = "conv2d", {"stride": [1], "padding": [kernel // 2], "dilation": [1], "groups": groups}
    nodes = [Node("start", "reshape", {"self": Ref(INPUT), "shape": sizes})]
    for name in tensors:
        nodes.append(Node(f"{name}:", op, {"input": Ref(nodes[-1].name), "weight": Ref(name), "bias": None} | window))
    return Graph((channels, side, side), nodes, tensors)


def measure_cost_model(target: Target, int8: bool) -> CostModel:
    widths = {4: 36, 8: 40, 16: 48}  # Each is a multiple of its key, and of no larger key.
    kinds = {"dense": _chain(128, 14, 3), "depthwise": _chain(64, 28, 5, 64), "linear": _chain(384, 8, None)}
    floats = [_chain(16, 1, 1), _chain(64, 28, 1, 64), *(_chain(width, 14, 3) for width in widths.values())]
    files = [target.outline(graph, ()) for graph in floats]
    keys = [(kind, eight) for kind in kinds for eight in (False, True)]
    files += [target.outline(kinds[k], [n.name for n in kinds[k].layers()] if eight else ()) for k, eight in keys]
    call, touching, *seconds = (each / _LENGTH for each in target.latencies(files, 0.6))
    macs = {"dense": 128**2 * 9 * 14**2, "depthwise": 64 * 25 * 28**2, "linear": 384**2 * 8**2}
    by_width = {step: each / width**2 for (step, width), each in zip(widths.items(), seconds, strict=False)}
    rates = {key: each / macs[key[0]] for key, each in zip(keys, seconds[len(widths) :], strict=True)}
    # Between layers in int8, one in float would cost two conversions as well.
    rates["depthwise", True] = min(rates["depthwise", True], 0.8 * rates["depthwise", False])
    float_multiple = min(step for step, rate in by_width.items() if rate < 1.1 * min(by_width.values()))
    return CostModel(
        rates=rates,
        element=touching / (64 * 28**2),
        call=call,
        multiple=target.engine.int8_channels if int8 else float_multiple,
    )
