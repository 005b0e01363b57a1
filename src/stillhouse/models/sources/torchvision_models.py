"""`torchvision:NAME` and `torchvision:NAME.WEIGHTS`."""

from pathlib import Path
from typing import Any

from torch import nn
from torchvision import models

from stillhouse.images.framing import Framing
from stillhouse.models.source import Source
from stillhouse.models.weights import build_to_fit


def untrained(name: str, classes: int, channels: int) -> nn.Module:
    return models.get_model(name.partition(".")[0], weights=None, num_classes=classes)


def teacher(name: str, weights: Path | None) -> Source:
    architecture, _, version = name.partition(".")
    published = models.get_model_weights(architecture)[version.upper() or "DEFAULT"]
    module: Any
    if weights is None:
        module, names = models.get_model(architecture, weights=published), tuple(published.meta["categories"])
    else:
        module, _, _ = build_to_fit(lambda classes, channels: untrained(name, classes, channels), weights)
        names = None
        if hasattr(module, "transform_input"):
            # GoogLeNet and Inception turn this on when they load the weights that a fine-tune starts from.
            module.transform_input = True
    preset = published.transforms()
    return Source(
        module,
        input_shape=(3, preset.crop_size[0], preset.crop_size[-1]),
        mean=tuple(preset.mean),
        std=tuple(preset.std),
        framing=Framing(preset.resize_size[0], preset.interpolation.value),
        classes=names,
    )
