"""Whether this machine has the cores and the memory to time a target."""

import os
from contextlib import suppress

import psutil

from stillhouse.errors import InputError
from stillhouse.graph.network import last_reads, value_shapes
from stillhouse.graph.structure import INPUT, Graph
from stillhouse.limits import check_memory

# A teacher and a student are open together, and a runtime holds its feature maps in a second layout as well.
_COPIES = 3


def check_threads(threads: int) -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if threads > cores:
        raise InputError(f"--target-threads {threads} cannot be timed here: this process may use {cores} core(s)")


def check_batch(graph: Graph, batch: int) -> None:
    needed = _COPIES * batch * _peak_bytes(graph)
    try:
        check_memory(needed)
    except InputError as error:
        raise batch_too_large(batch) from error
    if needed > _room_under_limits():
        raise batch_too_large(batch)


def batch_too_large(batch: int) -> InputError:
    return InputError(f"--target-batch {batch} needs more memory than this process may have: choose a smaller one")


def _peak_bytes(graph: Graph) -> int:
    """Of the results that are alive together, for one image."""
    shapes, released = value_shapes(graph), last_reads(graph)
    alive = peak = shapes[INPUT].numel()
    for node in graph.nodes:
        alive += shapes[node.name].numel()
        peak = max(peak, alive)
        alive -= sum(shapes[name].numel() for name in released[node.name])
    return 4 * peak


def _room_under_limits() -> float:
    """What `ulimit` leaves. Only Linux and FreeBSD tell."""
    process, rooms = psutil.Process(), [float("inf")]
    with suppress(AttributeError):
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_DATA, used.data), (psutil.RLIMIT_AS, used.vms)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                rooms.append(limit - taken)
    return min(rooms)
