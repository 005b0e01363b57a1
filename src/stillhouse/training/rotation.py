"""The joint class and rotation task, by which the student says what it still finds hard."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def joint_labels(classes: Tensor, turns: Tensor, rotations: int) -> Tensor:
    """k = n·M + m. Rotation alone would mislead: a 6 turned over is a 9."""
    return classes * rotations + turns


def rotate(images: Tensor, turns: Tensor, rotations: int) -> Tensor:
    """Turn each image by its own multiple of 360° / M. A non-square one is resized back to its shape."""
    turned = [images.rot90(turn * 4 // rotations, (2, 3)) for turn in range(rotations)]
    turned = [x if x.shape == images.shape else F.interpolate(x, images.shape[2:], mode="bilinear") for x in turned]
    chosen = torch.stack(turned)[turns, torch.arange(len(images), device=images.device)]
    return chosen.contiguous(memory_format=torch.channels_last)


class AuxiliaryClassifier(nn.Module):
    """Two fully connected layers on the student's features."""

    def __init__(self, features: int, classes: int, rotations: int) -> None:
        super().__init__()
        self.rotations = rotations
        hidden = min(max(features, 64), 512)
        self.layers = nn.Sequential(nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, classes * rotations))

    def forward(self, features: Tensor) -> Tensor:
        # Unit length bounds the loss, which synthesis would otherwise drive up without end.
        return F.normalize(self.layers(features).float(), dim=1)
