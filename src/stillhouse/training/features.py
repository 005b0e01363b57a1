"""Pairs the student's features with the teacher's, and aligns their shapes."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillhouse.graph.landmarks import feature_maps, last_features, pooled_features
from stillhouse.graph.network import value_shapes
from stillhouse.graph.structure import Graph


def _positions(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(shape[2:] if len(shape) == 4 else shape[1:-1])


def _stage_ends(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> dict[tuple[int, ...], str]:
    return {_positions(shapes[name]): name for name in feature_maps(graph, shapes)}


def feature_pairs(student: Graph, teacher: Graph, every_stage: bool) -> list[tuple[str, str]]:
    """Names in the student and in the teacher. The last pair is the last feature map."""
    ours, theirs = value_shapes(student), value_shapes(teacher)
    last = last_features(student, ours), last_features(teacher, theirs)
    shapes = ours[last[0]], theirs[last[1]]
    if _positions(shapes[0]) != _positions(shapes[1]) and not len(shapes[0]) == len(shapes[1]) == 4:
        last = pooled_features(student), pooled_features(teacher)
    our_ends, their_ends = _stage_ends(student, ours), _stage_ends(teacher, theirs)
    stages = [(name, their_ends[size]) for size, name in our_ends.items() if every_stage and size in their_ends]
    return [pair for pair in stages if pair[0] != last[0] and pair[1] != last[1]] + [last]


def _channels_last(features: Tensor) -> Tensor:
    return features.movedim(1, -1) if features.ndim == 4 else features


class FeatureMapping(nn.Module):
    """r: the student's features in the teacher's shape. It starts as the least-squares fit on a sample of both."""

    def __init__(self, student: Tensor, teacher: Tensor) -> None:
        super().__init__()
        self.shape = teacher.shape[1:]
        self.pooled = student.ndim != teacher.ndim or (student.ndim != 4 and student.shape[1:-1] != self.shape[:-1])
        inputs, targets = (_channels_last(each).flatten(0, -2).float() for each in self._aligned(student, teacher))
        centred = inputs - inputs.mean(0)
        gram = centred.T @ centred
        gram.diagonal().add_(gram.diagonal().mean() * (1e-3 + len(gram) / len(inputs)) + 1e-12)
        prior = torch.eye(len(gram), targets.shape[1], device=gram.device) * (len(gram) == targets.shape[1])
        weight = prior + torch.linalg.solve(gram, centred.T @ (targets - inputs @ prior))
        self.weight = nn.Parameter(weight.T.contiguous())
        self.bias = nn.Parameter(targets.mean(0) - inputs.mean(0) @ weight)

    def _aligned(self, student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
        if self.pooled:
            return pooled(student), pooled(teacher)
        if student.ndim == 4 and student.shape[2:] != self.shape[1:]:
            student = F.adaptive_avg_pool2d(student, (self.shape[1], self.shape[2]))
        return student, teacher

    def forward(self, student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
        student, teacher = self._aligned(student, teacher)
        return F.linear(_channels_last(student), self.weight, self.bias), _channels_last(teacher)


def pooled(features: Tensor) -> Tensor:
    """Images × channels."""
    features = _channels_last(features)
    return features.reshape(len(features), -1, features.shape[-1]).mean(1)
