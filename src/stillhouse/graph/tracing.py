"""Turns any module into a graph that takes batches of any size."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from stillhouse.errors import InputError, first_line
from stillhouse.graph.network import Network
from stillhouse.graph.recording import Recording
from stillhouse.graph.structure import Graph, Node, PerImage, Ref

_FEW, _MORE = 2, 3


def probe_images(count: int, shape: tuple[int, ...]) -> Tensor:
    """Noise of several brightnesses, made without touching the caller's random state."""
    noise = torch.rand(count, *shape, generator=torch.Generator().manual_seed(count))
    return noise * torch.linspace(1, 0.4, count).view(-1, 1, 1, 1)


def trace(forward: Callable[[Tensor], Tensor], module: nn.Module, input_shape: tuple[int, int, int]) -> Graph:
    """`forward` calls `module`, which is in evaluation mode and on the CPU, and whose tensors keep their names.

    Two passes with different batch sizes show which sizes follow the batch; a third checks the result.
    """
    (few, output), (more, _) = (_record(forward, module, probe_images(n, input_shape)) for n in (_FEW, _MORE))
    if [node.op for node in few.nodes] != [node.op for node in more.nodes]:
        raise InputError("the model runs different operators for different batch sizes, so it has no fixed graph")
    graph = _Builder(module, few).build(more, input_shape).ending_at(output)
    images = probe_images(4, input_shape)
    with torch.no_grad():
        expected = forward(images.clone())
        if not expected.isfinite().all():
            raise InputError("the model's outputs are not finite: check its weights and normalisation")
        if (Network(graph)(images) - expected).abs().max() > 1e-3 * expected.abs().max() + 1e-6:
            raise InputError("the model's traced graph gives other answers than the model: is it random at run time?")
    return graph


@contextmanager
def _plain_attention() -> Iterator[None]:
    """PyTorch's own transformer layers would otherwise run as one opaque operator."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


def _record(forward: Callable[[Tensor], Tensor], module: nn.Module, images: Tensor) -> tuple[Recording, str]:
    recording = Recording(module, images)
    try:
        with _plain_attention(), torch.inference_mode(), recording:
            output = forward(images)
    except InputError:
        raise
    except Exception as error:
        shape = "x".join(map(str, images.shape[1:]))
        raise InputError(f"the model fails on images of shape {shape}: {first_line(error)}") from error
    if id(output) not in recording.results:
        raise InputError("the model's output does not follow from its input by PyTorch operators")
    return recording, recording.results[id(output)]


class _Builder:
    """Merges two recordings, and gives every use of a constant a stored tensor of its own."""

    def __init__(self, module: nn.Module, recording: Recording) -> None:
        self.recording = recording
        self.parameters = dict(module.named_parameters())
        self.nodes: list[Node] = []
        self.tensors: dict[str, Tensor] = {}
        self.learned: set[str] = set()

    def build(self, other: Recording, input_shape: tuple[int, int, int]) -> Graph:
        for few, more in zip(self.recording.nodes, other.nodes, strict=True):
            args = {key: self._merge(value, more.args[key]) for key, value in few.args.items()}
            self.nodes.append(Node(few.name, few.op, args))
        return Graph(input_shape, self.nodes, self.tensors, frozenset(self.learned))

    def _merge(self, few: Any, more: Any) -> Any:
        if isinstance(few, list):
            return [self._merge(*pair) for pair in zip(few, more, strict=True)]
        if isinstance(few, Tensor):
            return self._constant(few, more)
        if few == more:
            return few
        if isinstance(few, int) and few * _MORE == more * _FEW:
            return PerImage(few // _FEW)
        raise InputError("the model's arithmetic depends on the batch size, so it has no fixed graph")

    def _constant(self, few: Tensor, more: Tensor) -> Ref:
        origin = self.recording.origins.get(id(few), "constant")
        name = origin if origin not in self.tensors else f"{origin}#{len(self.tensors)}"
        # A class token, say, was repeated for each image: store one, and repeat it when the graph runs.
        batch_axes = [axis for axis in range(few.ndim) if few.shape[axis] != more.shape[axis]]
        for axis in batch_axes:
            few = few.narrow(axis, 0, few.shape[axis] // _FEW)
        self.tensors[name] = (few.float() if few.is_floating_point() else few).detach().clone().contiguous()
        if origin in self.parameters and few.is_floating_point():
            self.learned.add(name)
        if not batch_axes:
            return Ref(name)
        repeats = [PerImage(1) if axis in batch_axes else 1 for axis in range(few.ndim)]
        self.nodes.append(Node(f"repeat:{name}", "repeat", {"self": Ref(name), "repeats": repeats}))
        return Ref(self.nodes[-1].name)
