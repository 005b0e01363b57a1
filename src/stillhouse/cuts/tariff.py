"""Measures what each kind of work costs in ONNX Runtime on this machine, with small chains of one operator."""

from collections.abc import Callable

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from stillhouse.cuts.planning import Tariff
from stillhouse.runtime.latency import latencies, runner

_LENGTH = 16


def _chain(channels: int, side: int, kernel: int, groups: int = 1) -> Callable[[], object]:
    shape = [1, channels, side, side]
    # An average keeps the values ordinary: tiny ones would be slow.
    weight = np.full((channels, channels // groups, kernel, kernel), groups / channels / kernel**2, np.float32)
    nodes = [
        helper.make_node("Conv", [f"x{index}", "weight"], [f"x{index + 1}"], group=groups, pads=[kernel // 2] * 4)
        for index in range(_LENGTH)
    ]
    ends = [[helper.make_tensor_value_info(f"x{index}", TensorProto.FLOAT, shape)] for index in (0, _LENGTH)]
    graph = helper.make_graph(nodes, "chain", ends[0], ends[1], [numpy_helper.from_array(weight, "weight")])
    return runner(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9))


def measure_tariff() -> Tariff:
    widths = {4: 36, 8: 40, 16: 48}  # Each is a multiple of its key, and of no larger key.
    chains = [
        _chain(16, 1, 1),
        _chain(64, 28, 1, 64),
        _chain(64, 28, 5, 64),
        *(_chain(w, 14, 3) for w in widths.values()),
    ]
    call, touching, depthwise, *dense = (seconds / _LENGTH for seconds in latencies(chains, 0.4))
    elements = 64 * 28 * 28
    rates = {
        step: seconds / (width**2 * 9 * 14**2) for (step, width), seconds in zip(widths.items(), dense, strict=True)
    }
    return Tariff(
        dense_mac=min(rates.values()),
        depthwise_mac=max(depthwise - touching, touching) / (24 * elements),
        element=touching / elements,
        call=call,
        multiple=min(step for step, rate in rates.items() if rate < 1.1 * min(rates.values())),
    )
