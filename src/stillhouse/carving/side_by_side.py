"""Runs a student that is still being fitted beside its teacher, and gives each layer its examples.

An early layer finds enough examples in a few images, and a late one needs hundreds. So the images go in groups, and a
group is run only once a layer needs it. By then its results are small, and the memory stays about the same.
"""

from collections import ChainMap
from collections.abc import Mapping
from math import ceil, prod

import torch
from torch import Tensor

from stillhouse.cuts.protocol import Draft
from stillhouse.cuts.units import channel_dim
from stillhouse.graph.network import evaluate_node, last_reads, value_shapes
from stillhouse.graph.operators import LAYERS
from stillhouse.graph.structure import INPUT, Graph, Node

_POSITIONS, _FEWEST_IMAGES = 24_000, 32
_LONG_SUM = 192


class _Run:
    """A graph on a group of images, only as far as it is asked to go."""

    def __init__(
        self, tensors: dict[str, Tensor], released: Mapping[str, list[str]], images: Tensor, bfloat16: bool
    ) -> None:
        self.values, self.released, self.bfloat16 = ChainMap({INPUT: images}, tensors), released, bfloat16
        self.count, self.done = len(images), 0

    def step(self, node: Node) -> None:
        if self.bfloat16 and _has_long_sums(node, self.values):
            with torch.autocast("cpu", torch.bfloat16):
                self.values[node.name] = evaluate_node(node, self.values, self.count).float()
        else:
            self.values[node.name] = evaluate_node(node, self.values, self.count)
        self.done += 1
        for name in self.released[node.name]:
            del self.values[name]


class SideBySide:
    """The student is the `nodes` appended so far, with `tensors`. Those of later nodes may still be changed."""

    def __init__(self, draft: Draft, images: Tensor, batch: int, bfloat16: bool = False) -> None:
        """`images` are bytes. With `bfloat16`, the layers that take the most time multiply in it."""
        student, self.teacher, self._bfloat16 = draft.graph, draft.reference, bfloat16
        self.tensors, self._teachers = (
            {name: tensor.to(images.device) for name, tensor in each.tensors.items()}
            for each in (student, self.teacher)
        )
        self.nodes: list[Node] = []
        self._kept, self._readers, self._released = draft.kept, student.readers(), last_reads(student)
        self._order = {node.name: index for index, node in enumerate(self.teacher.nodes)}
        self._groups, self._runs = images.split(batch), list[tuple[_Run, _Run]]()
        self._wanted = _images_wanted(student)

    def append(self, *parts: Node) -> None:
        """A finished node, or the two halves of a layer."""
        self.nodes += parts
        for first in parts[:-1]:
            self._released[first.name] = []
            self._released[parts[-1].name].append(first.name)

    def examples(self, layer: Node) -> tuple[Tensor, Tensor | None]:
        """What the next layer reads, and what it should give where that is known. For a linear one they are rows."""
        pairs = []
        for index in range(min(ceil(self._wanted[layer.name] / len(self._groups[0])), len(self._groups))):
            student, teacher = self._caught_up(index)
            pairs.append((student.values[layer["input"]], self._target(layer, student, teacher)))
        inputs, targets = [each for each, _ in pairs], [each for _, each in pairs if each is not None]
        return _joined(layer, inputs), _joined(layer, targets) if len(targets) == len(inputs) else None

    def _caught_up(self, index: int) -> tuple[_Run, _Run]:
        if index == len(self._runs):
            images = (self._groups[index] / 255).contiguous(memory_format=torch.channels_last)
            teacher = _Run(self._teachers, last_reads(self.teacher), images, self._bfloat16)
            self._runs.append((_Run(self.tensors, self._released, images, self._bfloat16), teacher))
        student, teacher = self._runs[index]
        for node in self.nodes[student.done :]:
            student.step(node)
            if node.op == "argsort" and (choice := self._taught(node.name, teacher)) is not None:
                # Tokens can be compared only where both keep the same ones.
                student.values[node.name] = choice
        return student, teacher

    def _taught(self, name: str, teacher: _Run) -> Tensor | None:
        """None where the teacher has run past it."""
        for node in self.teacher.nodes[teacher.done : self._order[name] + 1]:
            teacher.step(node)
        return teacher.values.get(name)

    def _target(self, layer: Node, student: _Run, teacher: _Run) -> Tensor | None:
        # A layer that feeds a residual sum aims at the sum, and so also makes up for earlier errors.
        goal, beside, readers = layer.name, None, self._readers[layer.name]
        if len(readers) == 1 and (join := readers[0]).op == "add.Tensor":
            others = [name for name in join.inputs if name != layer.name]
            if len(others) == 1 and others[0] in student.values and join.args["alpha"] == 1:
                goal, beside = join.name, student.values[others[0]]
        if (target := self._taught(goal, teacher)) is None:
            return None
        if goal in self._kept:
            dim, kept = self._kept[goal]
            target = target.index_select(dim, kept.to(target.device))
        target = target if beside is None else target - beside
        inputs, outputs = student.values[layer["input"]], len(self.tensors[layer["weight"]])
        return (
            target if target.ndim == inputs.ndim and target.shape[channel_dim(layer, target.ndim)] == outputs else None
        )


def _has_long_sums(node: Node, values: Mapping[str, Tensor]) -> bool:
    """Rounding evens out in them, and they gain more than converting costs."""
    return node.op in LAYERS and prod(values[node["weight"]].shape[1:]) >= _LONG_SUM


def _joined(layer: Node, parts: list[Tensor]) -> Tensor:
    return torch.cat([each.reshape(-1, each.shape[-1]) for each in parts] if layer.op == "linear" else parts)


def _images_wanted(graph: Graph) -> dict[str, int]:
    """For each layer, by the most positions that it or a later one has. So the count never falls."""
    shapes, most, wanted = value_shapes(graph), 1, {}
    for layer in reversed(graph.layers()):
        shape = shapes[layer.name]
        most = max(most, prod(shape) // shape[channel_dim(layer, len(shape))])
        wanted[layer.name] = max(_POSITIONS // most, _FEWEST_IMAGES)
    return wanted
