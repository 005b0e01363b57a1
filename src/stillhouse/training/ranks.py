"""The processes that `torchrun` starts, or just this one."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from stillhouse.errors import DivergedError, InputError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    local_rank: int | None = None
    # Decisions travel over Gloo even beside GPUs, so that a broadcast never waits for the device.
    control: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def broadcast(self, decide: Callable[[], T]) -> T:
        """The first rank decides, and all get its answer or its complaint."""
        if self.count == 1:
            return decide()
        outcome: list[Any] = [None]
        if self.leads:
            try:
                outcome = [decide()]
            except Exception as error:
                dist.broadcast_object_list([self._sendable(error)], group=self.control)
                raise
        dist.broadcast_object_list(outcome, group=self.control)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error on any rank is raised on all, so that none waits for ever. The ranks must not talk inside."""
        try:
            yield
        except Exception as error:
            self._errors(self._sendable(error))
            raise
        if errors := self._errors(None):
            raise errors[0]

    def _errors(self, own: Exception | None) -> list[Exception]:
        errors = [own] * self.count
        if self.count > 1:
            dist.all_gather_object(errors, own, group=self.control)
        return [error for error in errors if error]

    def _sendable(self, error: Exception) -> Exception:
        """A library's error may not survive pickling."""
        kinds = (kind for kind in (InputError, DivergedError, OSError) if isinstance(error, kind))
        return kind(str(error)) if (kind := next(kinds, None)) else RuntimeError(f"rank {self.rank} failed: {error!r}")

    def gathered(self, value: T) -> list[T]:
        """Every rank's value for the first rank, and nothing for the others. Tensors that travel arrive on the CPU."""
        if self.count == 1:
            return [value]
        values: list[Any] | None = [None] * self.count if self.leads else None
        # A pickled CUDA tensor would be rebuilt on its sender's GPU, which the first rank must not use or may not have.
        torch.save(value, packed := io.BytesIO())
        dist.gather_object(packed.getvalue(), values, group=self.control)
        return [torch.load(io.BytesIO(each), map_location="cpu", weights_only=False) for each in values or []]

    @contextmanager
    def on_all_cores(self) -> Iterator[None]:
        """For work that the first rank does while the others wait. `torchrun` leaves each process one thread."""
        if self.count == 1 or not self.leads:
            yield
            return
        threads = torch.get_num_threads()
        torch.set_num_threads(max(threads, _cores()))
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def synchronised(self, module: nn.Module) -> nn.Module:
        return module if self.count == 1 else DistributedDataParallel(module, find_unused_parameters=True)


def _cores() -> int:
    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(physical, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else physical


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def joined() -> Iterator[Ranks]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Ranks()
        return
    ours = not dist.is_initialized()
    # The others wait while the first rank carves.
    patience = timedelta(hours=6)
    if ours:
        # Some builds for CUDA, such as those for Windows, have no NCCL. Gloo then carries the GPUs' gradients too.
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=patience)
    try:
        control = dist.new_group(backend="gloo", timeout=patience)
        yield Ranks(dist.get_rank(), dist.get_world_size(), int(os.environ.get("LOCAL_RANK", "0")), control)
    finally:
        if ours:
            dist.destroy_process_group()
