"""Turns any module into a graph that takes batches of any size."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from stillhouse.errors import InputError, first_line
from stillhouse.graph.network import evaluate_node, last_reads
from stillhouse.graph.operators import OPERATORS
from stillhouse.graph.recording import Recording, unsupported
from stillhouse.graph.structure import INPUT, Graph, Node, PerImage, Ref

_FEW, _MORE = 2, 3


def probe_images(count: int, shape: tuple[int, ...]) -> Tensor:
    """Noise of several brightnesses, made without touching the caller's random state."""
    noise = torch.rand(count, *shape, generator=torch.Generator().manual_seed(count))
    return noise * torch.linspace(1, 0.4, count).view(-1, 1, 1, 1)


def trace(forward: Callable[[Tensor], Tensor], module: nn.Module, input_shape: tuple[int, int, int]) -> Graph:
    """`forward` calls `module`, which is in evaluation mode and on the CPU, and whose tensors keep their names.

    Two passes with different batch sizes show which sizes follow the batch. The graph takes its constants from the
    first, and must give the answers of the second.
    """
    named, images = named_tensors(module), probe_images(_MORE, input_shape)
    few, output = record(forward, named, probe_images(_FEW, input_shape))
    more, expected = record(forward, named, images.clone())
    if [node.op for node in few.nodes] != [node.op for node in more.nodes]:
        raise InputError("the model runs different operators for different batch sizes, so it has no fixed graph")
    graph = _Builder(few, dict(module.named_parameters())).build(more, input_shape, output)
    if not expected.isfinite().all():
        raise InputError("the model's outputs are not finite: check its weights and normalisation")
    if differ(run_graph(graph, images), expected):
        raise InputError("the model's traced graph gives other answers than the model: is it random at run time?")
    return graph


def trace_one_image(
    forward: Callable[[Tensor], Tensor], named: Mapping[str, Tensor], input_shape: tuple[int, int, int]
) -> Graph:
    """A graph that takes a batch of exactly one, and in which nothing is learned."""
    recording, output = record(forward, named, probe_images(1, input_shape))
    return _Builder(recording, ()).build(recording, input_shape, output)


def run_graph(graph: Graph, images: Tensor) -> Tensor:
    """Unlike a `Network`, this makes no copy of the weights."""
    values, released = graph.tensors | {INPUT: images}, last_reads(graph)
    for node in graph.nodes:
        values[node.name] = evaluate_node(node, values, len(images))
        for name in released[node.name]:
            del values[name]
    return values[graph.output]


def differ(found: Tensor, expected: Tensor) -> bool:
    """By more than the order of float32 arithmetic explains."""
    return found.shape != expected.shape or not (found - expected).abs().max() <= 1e-3 * expected.abs().max() + 1e-6


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


@contextmanager
def _plain_attention() -> Iterator[None]:
    """PyTorch's own transformer layers would otherwise run as one opaque operator."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


def record(forward: Callable[[Tensor], Any], named: Mapping[str, Tensor], images: Tensor) -> tuple[Recording, Any]:
    recording = Recording(named, images)
    try:
        with _plain_attention(), torch.inference_mode(), recording:
            output = forward(images)
    except InputError:
        raise
    except Exception as error:
        shape = "x".join(map(str, images.shape[1:]))
        raise InputError(f"the model fails on images of shape {shape}: {first_line(error)}") from error
    return recording, output


class _Builder:
    """Merges two recordings, and gives every use of a constant a stored tensor of its own."""

    def __init__(self, recording: Recording, parameters: Collection[str]) -> None:
        self.recording = recording
        self.parameters = parameters
        self.nodes: list[Node] = []
        self.tensors: dict[str, Tensor] = {}
        self.learned: set[str] = set()

    def build(self, other: Recording, input_shape: tuple[int, int, int], output: Tensor) -> Graph:
        if output not in self.recording.results:
            raise InputError("the model's output does not follow from its input by PyTorch operators")
        for few, more in zip(self.recording.nodes, other.nodes, strict=True):
            args = {key: self._merge(value, more.args[key]) for key, value in few.args.items()}
            self.nodes.append(Node(few.name, few.op, args))
        graph = Graph(input_shape, self.nodes, self.tensors, frozenset(self.learned))
        graph = graph.ending_at(self.recording.results[output])
        for node in graph.nodes:
            if node.op not in OPERATORS:
                raise unsupported(node.op)
        return graph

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
        origin = self.recording.origins.get(few, "constant")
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
