"""Where the student will run, and so what "faster" means."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import onnx
from torch import Tensor

from stillhouse.graph.structure import Graph
from stillhouse.runtime.int8 import Int8
from stillhouse.runtime.onnx_file import graph_to_onnx
from stillhouse.runtime.sessions import file_logits, open_session

_DTYPES = {"tensor(float16)": np.float16, "tensor(uint8)": np.uint8}
_STEADY, _MOST_SPELLS = 1.04, 5

Runner = Callable[[], object]


@dataclass(frozen=True)
class Target:
    """ONNX Runtime on this machine's processor, with so many images a call and so many threads."""

    batch: int = 1
    threads: int = 1

    def file(self, graph: Graph, int8: Int8 | None = None) -> onnx.ModelProto:
        return graph_to_onnx(graph, int8=int8)

    def logits(self, model: onnx.ModelProto, images: Tensor) -> Tensor:
        """`images` are bytes."""
        return file_logits(model, images)

    def runner(self, model: onnx.ModelProto) -> Runner:
        session = open_session(model.SerializeToString(), self.threads)
        (image,) = session.get_inputs()
        shape = [size if isinstance(size, int) else self.batch for size in image.shape]
        feed = {image.name: np.random.default_rng(0).random(shape).astype(_DTYPES.get(image.type, np.float32))}
        return lambda: session.run(None, feed)

    def latencies(self, models: Sequence[onnx.ModelProto], seconds: float = 1.0) -> list[float]:
        return latencies([self.runner(model) for model in models], seconds)


def latencies(runners: Sequence[Runner], seconds: float = 1.0) -> list[float]:
    """The median seconds of each. They take turns, so that a busy spell slows all of them alike."""
    samples: list[list[float]] = [[] for _ in runners]
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(samples[0]) < 4:
        for run, times in zip(runners, samples, strict=True):
            run()  # Its weights come back into the cache.
            for _ in range(2):
                start = time.perf_counter()
                run()
                times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples]


def steady_latencies(runners: Sequence[Runner], seconds: float) -> list[float]:
    """Measures until two spells agree on how the last compares with the first, and gives the less flattering."""
    spells = [latencies(runners, seconds / 2)]
    while True:
        spells = sorted([*spells, latencies(runners, seconds / 2 * len(spells))], key=_ratio)
        for slower, faster in pairwise(spells):
            if _ratio(faster) <= _STEADY * _ratio(slower):
                return slower
        if len(spells) == _MOST_SPELLS:
            return spells[1]


def _ratio(spell: list[float]) -> float:
    return spell[0] / spell[-1]
