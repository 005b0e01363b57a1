"""Times files against the teacher, and learns how far off the cost model is."""

import math

import onnx

from stillhouse.carving.carver import Route
from stillhouse.cuts.protocol import Draft
from stillhouse.graph.structure import Graph
from stillhouse.runtime.target import Target, steady_latencies, steady_timing
from stillhouse.runtime.timing import Timing

_HOPE = 0.03


class Timer:
    def __init__(self, teacher: Graph, target: Target, given: onnx.ModelProto | None = None) -> None:
        """`given` is the teacher's own int8 file. Where that is faster than the float one, it is the one to beat."""
        self.target, self._shape, self.baseline = target, teacher.input_shape, target.file(teacher)
        self._teacher = target.runner(self.baseline)
        self.beats_int8 = given is not None and self._ratio(given, 0.3) > 1
        if given is not None and self.beats_int8:
            self.baseline, self._teacher = given, target.runner(given, self._shape)
        # A measured speed-up, as a multiple of the modelled one.
        self.corrections: dict[Route, float] = {}

    def correction(self, route: Route) -> float:
        """That of the nearest route that was timed, and more hopeful further off, so that those get timed too."""

        def steps(other: Route) -> int:
            apart = sum(abs(a - b) for a, b in zip(route.reshaping, other.reshaping, strict=True))
            return apart + (route.int8 != other.int8)

        nearest = min(self.corrections, key=lambda other: (other.int8 != route.int8, steps(other)), default=None)
        if nearest is None:
            return 1.0
        return min(self.corrections[nearest] * (1 + _HOPE * steps(nearest)), max(self.corrections[nearest], 1.0))

    def of_draft(self, draft: Draft, enough: float = math.inf) -> float:
        """Among many tries one is lucky, so a figure that is `enough` must hold a second time, in new sessions."""
        graph = draft.without_refit(shapes_only=True)
        file = self.target.outline(graph, draft.int8_layers(graph))
        if (first := self._ratio(file, 0.25)) < enough:
            return first
        self._teacher = self.target.runner(self.baseline, self._shape)
        return min(first, self._ratio(file, 0.4))

    def of_file(self, file: onnx.ModelProto) -> float:
        return self._ratio(file, 0.5)

    def afresh(self, file: onnx.ModelProto) -> Timing:
        """The teacher's seconds and the file's. Where a session lies in memory changes its speed, so three are made."""
        files = self.baseline, file
        timings = [steady_timing([self.target.runner(each, self._shape) for each in files], 0.4) for _ in range(3)]
        slowest, middle, fastest = sorted(timings, key=_ratio_of)
        return Timing(middle.seconds, max(middle.spread, _ratio_of(fastest) / _ratio_of(slowest)))

    def _ratio(self, file: onnx.ModelProto, seconds: float) -> float:
        teachers, others = steady_latencies([self._teacher, self.target.runner(file, self._shape)], seconds)
        return teachers / others


def _ratio_of(timing: Timing) -> float:
    return timing.seconds[0] / timing.seconds[1]
