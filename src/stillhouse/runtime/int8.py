"""Which layers run in eight bits, and how their numbers are rounded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from stillhouse.graph.structure import Graph, Node
from stillhouse.runtime.ranges import Ranges

# Without VNNI, x86 adds two products in 16 bits, and 2 × 255 × 64 is the most that fits. Depthwise kernels add in 32.
_LEVELS, _DEPTHWISE_LEVELS = 64, 127
_MOST_FLIPS = 4
# Real images excite a network more than stand-ins do.
HEADROOM = 1.3
# Below these, the gates give next to nothing.
SILENT_BELOW = {"hardswish": -3.0, "silu": -8.0, "gelu": -4.0}

Bounds = tuple[float, float]


@dataclass(frozen=True)
class Int8:
    """The names of the layers, in a graph whose batch norms are folded.

    In ONNX Runtime, a transformer's linear layers take their range from each input, but for those in `fixed`.
    """

    layers: list[str]
    ranges: Ranges
    fixed: Sequence[str] = ()


def quantisable(graph: Graph) -> list[Node]:
    return [layer for layer in graph.layers() if layer.ref("bias") in (None, *graph.tensors)]


def transformer_linears(graph: Graph) -> list[Node]:
    """None in a network without attention."""
    has_attention = any(node.op in ("scaled_dot_product_attention", "matmul") for node in graph.nodes)
    return [layer for layer in graph.layers() if has_attention and layer.op == "linear"]


def span(channels: Tensor) -> Bounds:
    """The one range for all the channels of a result. It holds zero, which padding needs."""
    low, high = min(float(channels[0].min()), 0.0), max(float(channels[1].max()), 1e-6)
    return low * HEADROOM, high * HEADROOM


def is_depthwise(layer: Node, weight: Tensor) -> bool:
    return weight.shape[:2] == (layer.args.get("groups"), 1) and len(weight) > 1


def rounded(layer: Node, weight: Tensor, finest: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
    """Whole numbers, and the step of each output channel."""
    levels = _DEPTHWISE_LEVELS if is_depthwise(layer, weight) else _LEVELS
    steps = (weight.flatten(1).abs().amax(1) / levels).clamp_min(finest + 1e-12)
    exact = (weight.flatten(1) / steps[:, None]).reshape(*weight.shape[:2], -1)
    numbers = exact.round()
    # Neighbouring pixels are alike, so what counts most is a window's sum. Its closest calls round the other way.
    for _ in range(min(math.isqrt(exact.shape[2]) - 1, _MOST_FLIPS)):
        missing = exact - numbers
        direction = missing.sum(2, keepdim=True).round().sign()
        numbers.scatter_add_(2, (missing * direction).argmax(2, keepdim=True), direction)
    return numbers.clamp(-levels, levels).reshape(weight.shape), steps


def real(numbers: Tensor, steps: Tensor) -> Tensor:
    """The weights that `rounded` stands for."""
    return (numbers.movedim(0, -1) * steps).movedim(-1, 0)
