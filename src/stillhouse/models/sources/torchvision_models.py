"""`torchvision:NAME` and `torchvision:NAME.WEIGHTS`."""

from typing import Any

from torch import nn
from torchvision import models

from stillhouse.images.framing import Framing
from stillhouse.models.checkpoint import Checkpoint
from stillhouse.models.sizing import sketch
from stillhouse.models.source import Source
from stillhouse.models.weights import build_to_fit
from stillhouse.settings.options import TeacherOptions


def _published(name: str) -> Any:
    architecture, _, version = name.partition(".")
    return models.get_model_weights(architecture)[version.upper() or "DEFAULT"]


def untrained(name: str, classes: int, channels: int, side: int | None = None) -> nn.Module:
    architecture = name.partition(".")[0]
    arguments: dict[str, Any] = {"image_size": side} if side and architecture.startswith("vit_") else {}
    if architecture in ("googlenet", "inception_v3"):
        arguments = {"aux_logits": False, "init_weights": False}
    return models.get_model(architecture, weights=None, num_classes=classes, **arguments)


def _trained(name: str) -> nn.Module:
    published = _published(name)
    sketch(lambda: untrained(name, len(published.meta["categories"]), 3))
    return models.get_model(name.partition(".")[0], weights=published)


def backbone(name: str, classes: int, sides: tuple[int, ...]) -> Source:
    """Published weights under a new classifier."""
    module, preset = _trained(name), _published(name).transforms()
    *_, (place, old) = (each for each in module.named_modules() if isinstance(each[1], nn.Linear | nn.Conv2d))
    features = old.weight.shape[1]
    new = nn.Linear(features, classes) if isinstance(old, nn.Linear) else nn.Conv2d(features, classes, 1)
    module.set_submodule(place, new)
    return Source(module, mean=tuple(preset.mean), std=tuple(preset.std))


def teacher(name: str, checkpoint: Checkpoint | None, options: TeacherOptions) -> Source:
    published = _published(name)
    preset = published.transforms()
    crop, resize, interpolation = preset.crop_size[0], preset.resize_size[0], preset.interpolation.value
    module: Any
    if checkpoint is None:
        module, names = _trained(name), tuple(published.meta["categories"])
    else:
        side = options.input_shape[1] if options.input_shape else crop
        module, _ = build_to_fit(lambda classes, channels: untrained(name, classes, channels, side), checkpoint)
        names = None
        if hasattr(module, "transform_input"):
            # GoogLeNet and Inception turn this on when they load the weights that a fine-tune starts from.
            module.transform_input = True
    return Source(
        module,
        input_shape=(3, crop, crop),
        mean=tuple(preset.mean),
        std=tuple(preset.std),
        framing=Framing(resize, interpolation),
        classes=names,
    )
