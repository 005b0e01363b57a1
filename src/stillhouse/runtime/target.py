"""Where the student will run, and so what "faster" means."""

import math
import re
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from torch import Tensor

from stillhouse.errors import InputError, first_line
from stillhouse.graph.structure import Graph
from stillhouse.runtime.engine import Engine
from stillhouse.runtime.fixed_ranges import fixed_if_as_good
from stillhouse.runtime.int8 import Int8
from stillhouse.runtime.onnx_file import graph_to_onnx, outline_to_onnx
from stillhouse.runtime.onnx_runtime import OnnxRuntime
from stillhouse.runtime.open_vino import OpenVino
from stillhouse.runtime.ranges import record_ranges
from stillhouse.runtime.resources import batch_too_large, check_batch, check_threads
from stillhouse.runtime.timing import Runner, latencies, steady_latencies, steady_timing

__all__ = ["ENGINES", "Runner", "Target", "latencies", "steady_latencies", "steady_timing"]

ENGINES: dict[str, Engine] = {"onnxruntime": OnnxRuntime(), "openvino": OpenVino()}

_OUT_OF_MEMORY = re.compile(r"alloc|out of memory", re.IGNORECASE)


@dataclass(frozen=True)
class Target:
    """A runtime on this machine's processor, with so many images a call and so many threads."""

    batch: int = 1
    threads: int = 1
    runtime: str = "onnxruntime"

    def __post_init__(self) -> None:
        if not self.engine.is_installed():
            raise InputError(f"--runtime {self.runtime} needs an extra: pip install 'stillhouse[{self.runtime}]'")
        check_threads(self.threads)

    @property
    def engine(self) -> Engine:
        return ENGINES[self.runtime]

    def check_fits(self, graph: Graph) -> None:
        """Before any session takes the memory, since the system would then end the process without a word."""
        if self.batch > 1:
            check_batch(graph, self.batch)

    def file(self, graph: Graph, int8: Int8 | None = None) -> onnx.ModelProto:
        self.check_fits(graph)
        return graph_to_onnx(graph, int8=int8, writer=self.engine.writer)

    def outline(self, graph: Graph, int8: Collection[str]) -> onnx.ModelProto:
        """As fast as `file` with those layers in int8, and good for nothing but timing."""
        return outline_to_onnx(graph, int8, self.engine.writer)

    def int8(self, graph: Graph, layers: Collection[str], images: Tensor) -> Int8:
        """`graph` is folded, and `images` are bytes."""
        int8 = Int8(list(layers), record_ranges(graph, images))
        return fixed_if_as_good(graph, int8, images) if self.engine.writer.has_dynamic_ranges else int8

    def logits(self, model: onnx.ModelProto, images: Tensor) -> Tensor:
        """`images` are bytes."""
        return self.engine.logits(model, images)

    def runner(self, model: onnx.ModelProto, image_shape: tuple[int, int, int] | None = None) -> Runner:
        """Of `batch` images, in several calls if the file takes fewer. `image_shape` fills any sides it leaves free."""
        shape, dtype = _input_of(model, self.batch, image_shape)
        calls = math.ceil(self.batch / (shape[0] if len(shape) == 4 or shape[0] == self.batch else 1))
        try:
            session = self.engine.session(model, shape, self.threads)
            images = np.random.default_rng(0).random(shape, np.float32)
            images = (255 * images if dtype == np.uint8 else images).astype(dtype, copy=False)
            session(images)
        except Exception as error:
            if self.batch > 1 and (isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error))):
                raise batch_too_large(self.batch) from error
            raise InputError(f"{self.engine.title} cannot run this model: {first_line(error)}") from error
        return Runner(lambda: [session(images) for _ in range(calls)], time.process_time if self.threads == 1 else None)

    def latencies(self, models: Sequence[onnx.ModelProto], seconds: float = 1.0) -> list[float]:
        return latencies([self.runner(model) for model in models], seconds)


def _input_of(model: onnx.ModelProto, batch: int, image: tuple[int, int, int] | None) -> tuple[list[int], np.dtype]:
    stored = {tensor.name for tensor in model.graph.initializer}
    kind = next(value for value in model.graph.input if value.name not in stored).type.tensor_type
    sizes = [max(dim.dim_value, 0) for dim in kind.shape.dim]
    if image and len(sizes) == 4:
        usual = (*image[1:], image[0]) if sizes[3] == image[0] else image
        sizes[1:] = [size or given for size, given in zip(sizes[1:], usual, strict=True)]
    if not sizes or not all(sizes[1:]):
        raise InputError("this file cannot be timed: it leaves the size of its images free")
    return [sizes[0] or batch, *sizes[1:]], onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
