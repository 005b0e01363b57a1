"""Pairs the student's features with the teacher's, and aligns their shapes."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillhouse.cuts.rescale import inner_size
from stillhouse.graph.landmarks import feature_maps, last_features, pooled_features
from stillhouse.graph.network import value_shapes
from stillhouse.graph.structure import Graph


def _positions(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(shape[2:] if len(shape) == 4 else shape[1:-1])


def _stage_ends(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> dict[tuple[int, ...], str]:
    """Not past a choice among tokens, which two models need not make alike."""
    unsorted = {node.name for node in takewhile(lambda node: node.op != "argsort", graph.nodes)}
    return {_positions(shapes[name]): name for name in feature_maps(graph, shapes) if name in unsorted}


def feature_pairs(student: Graph, teacher: Graph, which: str) -> list[tuple[str, str]]:
    """Names in the student and in the teacher. `which` is a value of `--features`."""
    read, every_stage = (pooled_features(student), pooled_features(teacher)), which == "stages"
    # A smaller image cannot give the teacher's feature maps, and a student that aims at them loses its answers.
    if which == "pooled" or (every_stage and inner_size(student) != inner_size(teacher)):
        return [read]
    ours, theirs = value_shapes(student), value_shapes(teacher)
    last = last_features(student, ours), last_features(teacher, theirs)
    shapes = ours[last[0]], theirs[last[1]]
    is_sorted = any(node.op == "argsort" for node in student.nodes)
    if is_sorted or (_positions(shapes[0]) != _positions(shapes[1]) and not len(shapes[0]) == len(shapes[1]) == 4):
        last = read
    our_ends, their_ends = _stage_ends(student, ours), _stage_ends(teacher, theirs)
    stages = [(name, their_ends[size]) for size, name in our_ends.items() if every_stage and size in their_ends]
    stages = [pair for pair in stages if pair[0] != last[0] and pair[1] != last[1]]
    return list(dict.fromkeys([*stages, last, *[read] * every_stage]))


def on_grid_of(student: Tensor, teacher: Tensor) -> Tensor:
    """The teacher's feature map, with the student's positions."""
    if student.ndim == teacher.ndim == 4 and student.shape[2:] != teacher.shape[2:]:
        return F.interpolate(teacher, student.shape[2:], mode="bilinear")
    return teacher


def feature_error(student: Tensor, teacher: Tensor) -> Tensor:
    """As a share of how the teacher's features vary, so that one weight suits every layer. No image can dominate."""
    student, teacher = _channels_last(student), _channels_last(teacher)
    sizes = (teacher - teacher.mean(list(range(teacher.ndim - 1)))).square().flatten(1).mean(1)
    errors = F.mse_loss(student, teacher, reduction="none").flatten(1).mean(1)
    return (errors / sizes.maximum(sizes.quantile(0.5)).clamp_min(1e-12)).mean()


def _channels_last(features: Tensor) -> Tensor:
    return features.movedim(1, -1) if features.ndim == 4 else features


class FeatureMapping(nn.Module):
    """r: the student's features in the teacher's shape. It starts as the least-squares fit on a sample of both."""

    def __init__(self, student: Tensor, teacher: Tensor) -> None:
        super().__init__()
        self.pooled = student.ndim != teacher.ndim or (student.ndim != 4 and student.shape[1:-1] != teacher.shape[1:-1])
        inputs, targets = (_channels_last(each).flatten(0, -2).float() for each in self._aligned(student, teacher))
        centred = inputs - inputs.mean(0)
        gram = centred.T @ centred
        gram.diagonal().add_(gram.diagonal().mean() * (1e-3 + len(gram) / len(inputs)) + 1e-12)
        prior = torch.eye(len(gram), targets.shape[1], device=gram.device) * (len(gram) == targets.shape[1])
        weight = prior + torch.linalg.solve(gram, centred.T @ (targets - inputs @ prior))
        self.weight = nn.Parameter(weight.T.contiguous())
        self.bias = nn.Parameter(targets.mean(0) - inputs.mean(0) @ weight)

    def _aligned(self, student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
        return (pooled(student), pooled(teacher)) if self.pooled else (student, teacher)

    def forward(self, student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
        student, teacher = self._aligned(student, teacher)
        mapped = F.linear(_channels_last(student), self.weight, self.bias)
        return mapped.movedim(-1, 1) if mapped.ndim == 4 else mapped, teacher


def pooled(features: Tensor) -> Tensor:
    """Images × channels."""
    features = _channels_last(features)
    return features.reshape(len(features), -1, features.shape[-1]).mean(1)
