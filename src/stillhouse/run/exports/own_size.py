"""A student without the resize at its start, for users who resize their photographs anyway."""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from stillhouse.cuts.rescale import inner_size
from stillhouse.errors import InputError
from stillhouse.graph.structure import INPUT, Graph
from stillhouse.images.bank import to_bytes
from stillhouse.models.classifier import Classifier
from stillhouse.runtime.int8 import Int8


def at_own_size(student: Classifier, int8: Int8 | None) -> tuple[Classifier, Int8 | None]:
    graph, description = student.graph, student.description
    channels, *sides = graph.input_shape
    if (size := inner_size(graph)) is None:
        raise InputError("--own-size changes nothing: this student works at the {}x{} that it takes".format(*sides))
    resize, *rest = graph.nodes
    graph = replace(graph, input_shape=(channels, *size), nodes=[node.renamed({resize.name: INPUT}) for node in rest])
    if int8 and resize.name in int8.ranges:
        int8 = replace(int8, ranges=int8.ranges | {INPUT: int8.ranges[resize.name]})
    # The same part of a photograph must fill the smaller input.
    framing, before = description.framing, description.framing.resize
    if isinstance(before, tuple):
        framing = replace(
            framing, resize=(round(before[0] * size[0] / sides[0]), round(before[1] * size[1] / sides[1]))
        )
    elif before:
        framing = replace(framing, resize=round(before * min(size) / min(sides)))
    return Classifier(graph, replace(description, input_shape=graph.input_shape, framing=framing)), int8


def resized(images: Tensor, graph: Graph) -> Tensor:
    """Bytes of the graph's size, smoothed as an image library does it. A student's own resize does not smooth."""
    if images.shape[1:] == graph.input_shape:
        return images
    return to_bytes(F.interpolate(images / 255, graph.input_shape[1:], mode="bilinear", antialias=True))
