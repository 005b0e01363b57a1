"""Refuses a model over the size limit before its weights take up memory. Sizes are in float32."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import onnx
import torch
from google.protobuf.message import DecodeError
from torch import nn
from torch.overrides import TorchFunctionMode

from stillhouse import limits

_BYTES_PER_WEIGHT = 4
_ALLOCATORS = {torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn}
_LARGE_TENSOR_BYTES = 100_000


class _OverBudget(BaseException):
    """Not an `Exception`, so that it passes through the handlers of the code that it stops."""


class _Allocations(TorchFunctionMode):
    """Counts new tensors before they exist, and stops at `budget` bytes of real ones."""

    def __init__(self, budget: int, hollow: bool = False) -> None:
        super().__init__()
        self.budget, self.hollow, self.spent = budget, hollow, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ALLOCATORS and "out" not in kwargs:
            sides = args[:1] if func is torch.full else args
            size = torch.empty(*sides or [kwargs["size"]], device="meta").numel() * _BYTES_PER_WEIGHT
            # Small tensors stay real: constructors compute with them.
            if self.hollow and size > _LARGE_TENSOR_BYTES:
                return func(*args, **kwargs | {"device": "meta"})
            self.spent += size
            if self.spent > self.budget:
                raise _OverBudget(self.spent)
        return func(*args, **kwargs)


def check_module(module: nn.Module) -> nn.Module:
    tensors = chain(module.parameters(), module.buffers())
    limits.check_model_size(_BYTES_PER_WEIGHT * sum(each.numel() for each in tensors if not nn.parameter.is_lazy(each)))
    return module


def sketch(build: Callable[[], nn.Module]) -> nn.Module:
    """The module for its names and shapes only, if it is within the limit. Its large tensors hold no data."""
    try:
        module = None
        with suppress(Exception), warnings.catch_warnings(action="ignore"), _Allocations(limits.MAX_MODEL_BYTES, True):
            module = build()
        if module is None:
            # It needs real values, or has a fault of its own to report.
            with _Allocations(limits.MAX_MODEL_BYTES):
                module = build()
    except _OverBudget as stop:
        raise limits.model_too_large(f"at least {stop.args[0] / 1e9:.1f}") from None
    return check_module(module)


def built_within_limit(build: Callable[[], nn.Module]) -> nn.Module:
    """An ordinary model is built once. One that turns out large is sketched first."""
    with suppress(_OverBudget), _Allocations(limits.MAX_MODEL_BYTES // 8):
        return check_module(build())
    sketch(build)
    return build()


def check_file(path: Path) -> None:
    """A file that is missing or damaged is for its reader to report."""
    if not path.is_file():
        return
    limits.check_model_size(path.stat().st_size)
    if path.suffix.lower() == ".onnx":
        with suppress(DecodeError):
            graph = onnx.load(path, format="protobuf", load_external_data=False).graph
            limits.check_model_size(_BYTES_PER_WEIGHT * sum(math.prod(each.dims) for each in _onnx_tensors(graph)))


def _onnx_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("g"):
            yield from _onnx_tensors(attribute.g)
