"""The processes that `torchrun` starts, or just this one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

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
        """Every rank's value for the first rank, and nothing for the others."""
        if self.count == 1:
            return [value]
        values: list[Any] | None = [None] * self.count if self.leads else None
        dist.gather_object(value, values, group=self.control)
        return values or []

    def synchronised(self, module: nn.Module) -> nn.Module:
        return module if self.count == 1 else DistributedDataParallel(module, find_unused_parameters=True)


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
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=patience)
    try:
        control = dist.new_group(backend="gloo", timeout=patience)
        yield Ranks(dist.get_rank(), dist.get_world_size(), int(os.environ.get("LOCAL_RANK", "0")), control)
    finally:
        if ours:
            dist.destroy_process_group()
