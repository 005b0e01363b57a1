"""Finds cuts that meet `--shrink` or `--speedup`, and confirms them on the real graph."""

import time
from dataclasses import replace

from stillhouse.cuts.choices import Choices
from stillhouse.cuts.options import Options
from stillhouse.cuts.planning import Cuts, Tariff
from stillhouse.errors import InputError
from stillhouse.graph.cost import count_macs
from stillhouse.graph.structure import Graph
from stillhouse.runtime.latency import latencies, runner
from stillhouse.runtime.onnx_file import graph_to_onnx

# Timings vary from one clock to the next, and the promise is "at least".
_MARGIN, _ENOUGH_MARGIN, _TOO_MUCH_MARGIN = 1.08, 1.05, 1.16
_ATTEMPTS = 6
MACS = Tariff(multiple=2)
# In MACs. Counting these as well favours fewer, wider layers, which train and run faster at the same MACs.
_OVERHEADS = Tariff(element=10.0, call=5e4)


def most_shrink(choices: Choices) -> float:
    """Rounded down, so that asking for it succeeds."""
    return int(9.8 * choices.whole(MACS) / max(choices.smallest(MACS)[0].cost, 1)) / 10


def _too_small(shrink: float, most: float) -> InputError:
    return InputError(f"--shrink {shrink:g} is out of reach: the most for this teacher is {max(most, 1.0)}")


def check_shrink(choices: Choices, shrink: float) -> None:
    if shrink > (most := most_shrink(choices)):
        raise _too_small(shrink, most)


def cuts_for_shrink(choices: Choices, options: Options, shrink: float) -> Cuts:
    graph = choices.anatomy.graph
    whole = count_macs(graph)
    # In a very small model, calls must not outweigh the MACs that the user asked about.
    steering = replace(_OVERHEADS, call=min(_OVERHEADS.call, whole / 3 / len(graph.nodes)))
    for tariff, slack in ((steering, 1.0), (MACS, 0.99), (MACS, 0.9)):
        cuts = choices.best(options, slack * whole / shrink, tariff, MACS).cuts
        if (reached := whole / count_macs(choices.carved(options, cuts).graph)) >= shrink:
            return cuts
    raise _too_small(shrink, int(10 * reached) / 10)


class Stopwatch:
    """Times graphs against the teacher."""

    def __init__(self, teacher: Graph) -> None:
        began = time.monotonic()
        self.teacher_file = graph_to_onnx(teacher)
        self.seconds_per_graph = time.monotonic() - began
        self._teacher = runner(self.teacher_file)

    def speedup(self, graph: Graph) -> float:
        teacher, student = latencies([self._teacher, runner(graph_to_onnx(graph))])
        return teacher / student


def _too_fast(speedup: float, most: float) -> InputError:
    safe = max(int(most / _MARGIN * 10) / 10, 1.0)
    return InputError(f"--speedup {speedup:g} is out of reach: the most for this teacher on this machine is {safe}")


def check_speedup(choices: Choices, speedup: float, tariff: Tariff, stopwatch: Stopwatch) -> None:
    """The smallest graph is timed only where the tariff leaves doubt."""
    smallest, options = choices.smallest(tariff)
    if speedup * smallest.cost > 0.4 * choices.whole(tariff):
        most = stopwatch.speedup(choices.carved(options, smallest.cuts).graph)
        if speedup * _ENOUGH_MARGIN > most:
            raise _too_fast(speedup, most)


def cuts_for_speedup(choices: Choices, options: Options, speedup: float, tariff: Tariff, stopwatch: Stopwatch) -> Cuts:
    target = choices.whole(tariff) / (speedup * _MARGIN)
    met: list[tuple[float, Cuts]] = []
    for attempt in range(_ATTEMPTS):
        offer = choices.best(options, target if met or attempt < _ATTEMPTS - 1 else 0.0, tariff)
        measured = stopwatch.speedup(choices.carved(options, offer.cuts).graph)
        if measured >= speedup * _ENOUGH_MARGIN:
            met.append((measured, offer.cuts))
            if measured <= speedup * _TOO_MUCH_MARGIN or len(met) > 1:
                break
        elif met:
            break
        # Each miss aims a little further past the target.
        target = min(offer.cost, target) * measured / (speedup * _MARGIN * (1 + 0.03 * attempt))
    if not met:
        raise _too_fast(speedup, measured)
    return min(met, key=lambda each: each[0])[1]
