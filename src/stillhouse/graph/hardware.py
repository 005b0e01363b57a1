"""The device, its precision, and networks set up to run fast on it."""

import ctypes
import math
import platform
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from stillhouse.errors import InputError, first_line
from stillhouse.graph.network import Network
from stillhouse.graph.structure import Graph, map_leaves

_LARGEST_BFLOAT16 = torch.finfo(torch.bfloat16).max


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bfloat16: bool

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)

    @contextmanager
    def exact(self) -> Iterator[None]:
        """Float32 keeps all its bits. By default cuDNN's convolutions round it to TF32, which has ten of the 23."""
        kinds: list[Any] = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
        rounding = [kind for kind in kinds if self.is_gpu and kind.fp32_precision == "tf32"]
        try:
            for kind in rounding:
                kind.fp32_precision = "ieee"
            yield
        finally:
            for kind in rounding:
                kind.fp32_precision = "tf32"

    def floats(self, images: Tensor) -> Tensor:
        """Bytes or floats from anywhere, as the networks want them."""
        images = images.to(self.device)
        return (images / 255 if images.dtype == torch.uint8 else images).contiguous(memory_format=torch.channels_last)

    def network(self, graph: Graph, fixed: Collection[str]) -> Network:
        network = Network(_within_bfloat16(graph) if self.bfloat16 else graph, fixed).to(self.device)
        for tensor in network.named_tensors().values():
            if tensor.ndim == 4:
                tensor.data = tensor.data.contiguous(memory_format=torch.channels_last)
        return network

    def frozen(self, graph: Graph) -> Network:
        """For use under `autocast`, with the weights cast once and not at every call."""
        network = self.network(graph, fixed=graph.tensors)
        tensors = network.named_tensors()
        for name in {name for layer in graph.layers() for name in layer.inputs} & tensors.keys():
            tensors[name].data = tensors[name].data.to(torch.bfloat16 if self.bfloat16 else torch.float32)
        return network

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def _generators(self) -> list[torch.Generator]:
        return [torch.default_generator, *([torch.cuda.default_generators[self.device.index]] if self.is_gpu else [])]

    def seed(self, seed: int) -> None:
        """`torch.manual_seed` would seed every GPU, the caller's others too."""
        for generator in self._generators:
            generator.manual_seed(seed)

    def random_state(self) -> list[Tensor]:
        return [generator.get_state() for generator in self._generators]

    def set_random_state(self, state: list[Tensor]) -> None:
        """A state from another kind of device has the CPU's part in common."""
        for generator, part in zip(self._generators, state, strict=False):
            generator.set_state(part)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """This device is the current one. Afterwards that, and the random state, are as they were."""
        state = self.random_state()
        try:
            with torch.cuda.device(self.device.index if self.is_gpu else -1):
                yield
        finally:
            self.set_random_state(state)

    def wait(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize(self.device)


def _within_bfloat16(graph: Graph) -> Graph:
    """Padding, masks and open bounds use the extremes of float32, which in bfloat16 are an error or an infinity."""

    def number(leaf: Any) -> Any:
        is_too_large = isinstance(leaf, float) and _LARGEST_BFLOAT16 < abs(leaf) < math.inf
        return math.copysign(_LARGEST_BFLOAT16, leaf) if is_too_large else leaf

    def tensor(stored: Tensor) -> Tensor:
        if not stored.is_floating_point() or not (stored.abs() > _LARGEST_BFLOAT16).any():
            return stored
        return stored.clamp(-_LARGEST_BFLOAT16, _LARGEST_BFLOAT16).where(stored.isfinite(), stored)

    nodes = [replace(n, args={key: map_leaves(value, number) for key, value in n.args.items()}) for n in graph.nodes]
    return replace(graph, nodes=nodes, tensors={name: tensor(stored) for name, stored in graph.tensors.items()})


def choose_hardware(name: str, precision: str, local_rank: int | None = None) -> Hardware:
    """`local_rank` is this process's place on its machine, where the run has several."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        if device.type == "cuda" and local_rank is not None:
            if device.index is not None:
                raise ValueError("each process needs a GPU of its own, so choose them with CUDA_VISIBLE_DEVICES")
            device = torch.device("cuda", local_rank)
        if device.type not in ("cpu", "cuda"):
            raise ValueError("the devices are cpu and cuda")
        device = torch.zeros(1, device=device).device
    except Exception as error:
        raise InputError(f"cannot use the device {name!r}: {first_line(error)}") from error
    # Where the hardware lacks bfloat16, PyTorch emulates it, far more slowly than float32.
    if device.type == "cuda":
        with torch.cuda.device(device):
            native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return Hardware(device, native if precision == "auto" else precision == "bfloat16")


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and faulting it in again can take a third of a step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        library = ctypes.CDLL(None)
        library.mallopt(trim_threshold, 512 << 20)
        library.mallopt(mmap_threshold, 32 << 20)
