"""Small models and a small task, which tests also load as `teachers.py:NAME`."""

import torch
from torch import nn

CLASSES = ("across", "down", "checks", "rings")
SIDE = 16


def patterns(count, seed):
    """Noisy, tinted stripes, checks and rings, as floats in [0, 1], with their classes."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(*shape):
        return torch.rand(count, *shape, generator=generator)

    labels = torch.arange(count) % len(CLASSES)
    rows, columns = torch.arange(SIDE)[:, None] - SIDE * uniform(1, 1), torch.arange(SIDE) - SIDE * uniform(1, 1)
    rate = 0.7 + 0.8 * uniform(1, 1)
    across, down = (rows * rate).sin().expand(-1, -1, SIDE), (columns * rate).sin().expand(-1, SIDE, -1)
    waves = torch.stack([across, down, across * down, (rows.hypot(columns) * rate).sin()])[labels, torch.arange(count)]
    images = 0.3 + 0.4 * uniform(3, 1, 1) + 0.25 * waves[:, None] + 0.3 * (uniform(3, SIDE, SIDE) - 0.5)
    return images.clamp(0, 1), labels


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)

    def forward(self, x):
        return (x + self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))).relu()


class Small(nn.Module):
    def __init__(self, logits=4, channels=3, blocks=2, width=16):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(channels, width, 3, 2, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU())
        self.blocks = nn.Sequential(*(Block(width) for _ in range(blocks)))
        self.head = nn.Linear(width, logits)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


def small():
    return Small()


def shallow():
    return Small(blocks=1)


def narrow():
    return Small(blocks=1, width=12)


def segmenter():
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1))
