"""The device, its precision, and networks set up to run fast on it."""

import ctypes
import platform
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.errors import InputError, first_line
from stillhouse.graph.network import Network
from stillhouse.graph.structure import Graph


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bfloat16: bool

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)

    def floats(self, images: Tensor) -> Tensor:
        """Bytes or floats from anywhere, as the networks want them."""
        images = images.to(self.device)
        return (images / 255 if images.dtype == torch.uint8 else images).contiguous(memory_format=torch.channels_last)

    def network(self, graph: Graph, fixed: Collection[str]) -> Network:
        network = Network(graph, fixed).to(self.device)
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

    def random_state(self) -> list[Tensor]:
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state(self.device)] if self.device.type == "cuda" else [])]

    def set_random_state(self, state: list[Tensor]) -> None:
        torch.set_rng_state(state[0])
        if self.device.type == "cuda":
            torch.cuda.set_rng_state(state[1], self.device)

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def choose_hardware(name: str, precision: str, local_rank: int = 0) -> Hardware:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(f"cuda:{local_rank}" if name == "cuda" else name)
        if device.type not in ("cpu", "cuda"):
            raise ValueError("the devices are cpu and cuda")
        torch.zeros(1, device=device)
    except Exception as error:
        raise InputError(f"cannot use the device {name!r}: {first_line(error)}") from error
    # Where the hardware lacks bfloat16, PyTorch emulates it, far more slowly than float32.
    if device.type == "cuda":
        torch.cuda.set_device(device)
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
