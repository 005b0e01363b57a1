"""The architectures behind `builtin:` names."""

import re
from collections import OrderedDict

import torch.nn.functional as F
from torch import Tensor, nn


def _conv3x3(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return conv


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = _conv3x3(inputs, outputs, stride)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = _conv3x3(outputs, outputs)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.padding = (outputs - inputs) // 2

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        if self.padding:
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
        return F.relu(branch + x)


class CifarResNet(nn.Module):
    """He et al. 2016, section 4.2, with the shortcut that has no weights."""

    def __init__(self, depth: int, classes: int, channels: int) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int) -> nn.Sequential:
            rest = (BasicBlock(outputs, outputs, 1) for _ in range((depth - 2) // 6 - 1))
            return nn.Sequential(BasicBlock(inputs, outputs, outputs // inputs), *rest)

        self.conv1 = _conv3x3(channels, 16)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = stage(16, 16), stage(16, 32), stage(32, 64)
        self.linear = nn.Linear(64, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(F.relu(self.bn1(self.conv1(x))))))
        return self.linear(x.mean((2, 3)))


class WideBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = _conv3x3(inputs, outputs, stride)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.conv2 = _conv3x3(outputs, outputs)
        self.convShortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        activated = F.relu(self.bn1(x))
        branch = self.conv2(F.relu(self.bn2(self.conv1(activated))))
        return branch + (x if self.convShortcut is None else self.convShortcut(activated))


class WideResNet(nn.Module):
    """Zagoruyko and Komodakis 2016. Tensors have the names that published checkpoints use."""

    def __init__(self, depth: int, widen: int, classes: int, channels: int) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int, stride: int) -> nn.Sequential:
            rest = (WideBlock(outputs, outputs, 1) for _ in range((depth - 4) // 6 - 1))
            return nn.Sequential(OrderedDict(layer=nn.Sequential(WideBlock(inputs, outputs, stride), *rest)))

        self.conv1 = _conv3x3(channels, 16)
        self.block1 = stage(16, 16 * widen, 1)
        self.block2 = stage(16 * widen, 32 * widen, 2)
        self.block3 = stage(32 * widen, 64 * widen, 2)
        self.bn1 = nn.BatchNorm2d(64 * widen)
        self.fc = nn.Linear(64 * widen, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.block3(self.block2(self.block1(self.conv1(x))))
        return self.fc(F.relu(self.bn1(x)).mean((2, 3)))


def build(name: str, classes: int, channels: int) -> nn.Module | None:
    """`cifar-resnetD` with D = 6n + 2, or `wrn-D-K` with D = 6n + 4; None for any other name."""
    if (match := re.fullmatch(r"cifar-resnet(\d{1,4})", name)) and int(match[1]) in range(8, 1203, 6):
        return CifarResNet(int(match[1]), classes, channels)
    if (match := re.fullmatch(r"wrn-(\d\d)-([1-9]|1\d)", name)) and int(match[1]) % 6 == 4:
        return WideResNet(int(match[1]), int(match[2]), classes, channels)
    return None
