"""Two made-to-order teachers for the calibration: one where fine detail decides, one with several labels an image."""

import runpy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jobs import HERE
from stillhouse.images.bank import to_bytes

Examples = Callable[[int], tuple[Tensor, Tensor]]


def faint_lines(count: int) -> tuple[Tensor, Tensor]:
    """A noisy grey surface. Half the images have a line on it, one pixel wide."""
    images, labels = 0.5 + 0.05 * torch.randn(count, 1, 64, 64), torch.arange(count) % 2
    for image in images[1::2]:
        place, start, is_upright = (int(torch.randint(4, high, ())) for high in (60, 24, 6))
        (image[0].T if is_upright % 2 else image[0])[place, start : start + 36] += 0.09
    return images.clamp(0, 1), F.one_hot(labels).float()


def pairs_of_clothes() -> Examples:
    """Two Fashion-MNIST images side by side, with the labels of both."""
    script = runpy.run_path(str(HERE.parent / "scripts/train_teachers.py"))
    images, labels = map(torch.tensor, script["read_split"](script["FASHION_MNIST"], "train"))

    def examples(count: int) -> tuple[Tensor, Tensor]:
        chosen = torch.randint(len(images), (2, count))
        return torch.cat([*images[chosen]], 2).permute(0, 3, 1, 2) / 255, F.one_hot(labels[chosen], 10).amax(0).float()

    return examples


def trained_on(examples: Examples, steps: int, multi_label: bool) -> tuple[nn.Module, Tensor]:
    """The teacher, which takes images in [0, 1], and fresh images in bytes."""
    torch.manual_seed(0)

    def layer(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, examples(2)[1].shape[1])
    module = nn.Sequential(
        *layer(1, 16, 1), *layer(16, 32, 2), *layer(32, 48, 2), *layer(48, 64, 2), *layer(64, 64, 1), *head
    )
    optimizer = torch.optim.Adam(module.to(memory_format=torch.channels_last).parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, steps)
    for _ in range(steps):
        images, labels = examples(32)
        optimizer.zero_grad()
        (F.binary_cross_entropy_with_logits if multi_label else F.cross_entropy)(module(images), labels).backward()
        optimizer.step()
        schedule.step()
    return module.eval(), to_bytes(examples(500)[0])
