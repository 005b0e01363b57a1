"""The teacher as a run uses it: frozen, with its batch norms folded away, on the device."""

import copy
import time
from collections.abc import Collection
from math import prod

import torch
from torch import Tensor

from stillhouse.graph.folding import fold
from stillhouse.graph.hardware import Hardware
from stillhouse.graph.network import value_shapes
from stillhouse.graph.structure import Graph
from stillhouse.models.classifier import Classifier
from stillhouse.stand_ins.statistics import output_statistics


class Teacher:
    def __init__(self, classifier: Classifier, hardware: Hardware) -> None:
        self.original, self.description, self.hardware = classifier.graph, classifier.description, hardware
        self.graph = fold(classifier.graph)
        self.network = hardware.frozen(self.graph)
        shapes = value_shapes(self.graph)
        self.values_per_image = sum(prod(shapes[node.name]) for node in self.graph.nodes)
        self.statistics = [
            each.to(hardware.device) for each in output_statistics(self.original) if each.result in shapes
        ]

    def with_graph(self, graph: Graph) -> "Teacher":
        """A re-centred or reshaped copy."""
        other = copy.copy(self)
        other.graph, other.network = graph, self.hardware.frozen(graph)
        return other

    @torch.no_grad()
    def answer(self, images: Tensor, taps: Collection[str] = ()) -> tuple[Tensor, dict[str, Tensor]]:
        with self.hardware.autocast():
            logits, features = self.network.tapped(self.hardware.floats(images), taps)
        return logits.float(), features

    def logits(self, images: Tensor, batch: int) -> Tensor:
        return torch.cat([self.answer(chunk)[0] for chunk in images.split(batch)])

    @torch.no_grad()
    def exact_logits(self, images: Tensor, batch: int) -> Tensor:
        """In float32 and on the CPU afterwards: an agreement that is stated must be the one that `evaluate` finds."""
        network = self.hardware.network(self.graph, self.graph.tensors)
        with self.hardware.exact():
            return torch.cat([network(self.hardware.floats(chunk)) for chunk in images.split(batch)]).cpu()

    def seconds_per_image(self, batch: int) -> float:
        images = torch.full((batch, *self.description.input_shape), 0.5)
        times: list[float] = []
        while len(times) < 2 or (len(times) < 6 and sum(times) < 1):
            start = time.perf_counter()
            self.answer(images)
            self.hardware.wait()
            times.append(time.perf_counter() - start)
        return min(times) / batch
