"""Finds cuts that meet `--shrink` or `--speedup`, and confirms them on the real graph."""

import time
from dataclasses import replace

from stillhouse.cuts.carver import Carver
from stillhouse.cuts.cost_model import CostModel
from stillhouse.cuts.protocol import Plan
from stillhouse.errors import InputError
from stillhouse.graph.cost import count_macs
from stillhouse.graph.structure import Graph
from stillhouse.runtime.onnx_file import graph_to_onnx
from stillhouse.runtime.target import Target, latencies

# Timings vary from one clock to the next, and the promise is "at least".
_MARGIN, _ENOUGH_MARGIN, _TOO_MUCH_MARGIN = 1.08, 1.05, 1.16
_ATTEMPTS = 6
MACS = CostModel(multiple=2)
# In MACs. Counting these as well favours fewer, wider layers, which train and run faster at the same MACs.
_OVERHEADS = CostModel(element=10.0, call=5e4)


def most_shrink(carver: Carver) -> float:
    """Rounded down, so that asking for it succeeds."""
    return int(9.8 * carver.whole(MACS) / max(carver.smallest(MACS).cost, 1)) / 10


def _too_small(shrink: float, most: float) -> InputError:
    return InputError(f"--shrink {shrink:g} is out of reach: the most for this teacher is {max(most, 1.0)}")


def check_shrink(carver: Carver, shrink: float) -> None:
    if shrink > (most := most_shrink(carver)):
        raise _too_small(shrink, most)


def cuts_for_shrink(carver: Carver, shrink: float) -> Plan:
    graph = carver.graph
    whole = count_macs(graph)
    # In a very small model, calls must not outweigh the MACs that the user asked about.
    steering = replace(_OVERHEADS, call=min(_OVERHEADS.call, whole / 3 / len(graph.nodes)))
    for costs, slack in ((steering, 1.0), (MACS, 0.99), (MACS, 0.9)):
        cuts = carver.best(slack * whole / shrink, costs, MACS).plan
        if (reached := whole / count_macs(carver.draft(cuts).without_refit())) >= shrink:
            return cuts
    raise _too_small(shrink, int(10 * reached) / 10)


class Timer:
    """Times graphs against the teacher."""

    def __init__(self, teacher: Graph, target: Target) -> None:
        began = time.monotonic()
        self.teacher_file = graph_to_onnx(teacher)
        self.seconds_per_graph = time.monotonic() - began
        self.target, self._teacher = target, target.runner(self.teacher_file)

    def speedup(self, graph: Graph) -> float:
        teacher, student = latencies([self._teacher, self.target.runner(graph_to_onnx(graph))])
        return teacher / student


def _too_fast(speedup: float, most: float) -> InputError:
    safe = max(int(most / _MARGIN * 10) / 10, 1.0)
    return InputError(f"--speedup {speedup:g} is out of reach: the most for this teacher on this machine is {safe}")


def check_speedup(carver: Carver, speedup: float, costs: CostModel, timer: Timer) -> None:
    """The smallest graph is timed only where the cost model leaves doubt."""
    smallest = carver.smallest(costs)
    if speedup * smallest.cost > 0.4 * carver.whole(costs):
        most = timer.speedup(carver.draft(smallest.plan).without_refit())
        if speedup * _ENOUGH_MARGIN > most:
            raise _too_fast(speedup, most)


def cuts_for_speedup(carver: Carver, speedup: float, costs: CostModel, timer: Timer) -> Plan:
    target = carver.whole(costs) / (speedup * _MARGIN)
    met: list[tuple[float, Plan]] = []
    for attempt in range(_ATTEMPTS):
        offer = carver.best(target if met or attempt < _ATTEMPTS - 1 else 0.0, costs)
        measured = timer.speedup(carver.draft(offer.plan).without_refit())
        if measured >= speedup * _ENOUGH_MARGIN:
            met.append((measured, offer.plan))
            if measured <= speedup * _TOO_MUCH_MARGIN or len(met) > 1:
                break
        elif met:
            break
        # Each miss aims a little further past the target.
        target = min(offer.cost, target) * measured / (speedup * _MARGIN * (1 + 0.03 * attempt))
    if not met:
        raise _too_fast(speedup, measured)
    return min(met, key=lambda each: each[0])[1]
