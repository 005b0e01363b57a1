"""Small teachers for 28 × 28 grey images, unlike the built-in ResNets. Load them as `small_teachers.py:NAME`."""

from torch import nn


def plain_two_class() -> nn.Module:
    """No batch norm, no shortcuts, and a flattened feature map."""
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 48, 3, padding=1), nn.ReLU(), nn.Conv2d(48, 48, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(48 * 7 * 7, 96), nn.ReLU(), nn.Linear(96, 2)),
    )


def stack() -> nn.Module:
    """A VGG-like stack with batch norm."""

    def layer(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(
        *(*layer(1, 24), nn.MaxPool2d(2)),
        *(*layer(24, 48), *layer(48, 48), nn.MaxPool2d(2)),
        *(*layer(48, 96), *layer(96, 96)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 10)),
    )
