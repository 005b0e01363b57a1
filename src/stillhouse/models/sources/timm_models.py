"""`timm:NAME` and `timm:FOLDER`."""

import json
from pathlib import Path
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import nn

from stillhouse.errors import InputError
from stillhouse.images.framing import Framing
from stillhouse.models.source import Source
from stillhouse.models.weights import build_to_fit


def _timm_name(name: str) -> str:
    if Path(name).is_dir():
        return f"local-dir:{name}"
    return f"hf-hub:{name}" if "/" in name and ":" not in name else name


def untrained(name: str, classes: int, channels: int) -> nn.Module:
    return timm.create_model(_timm_name(name), pretrained=False, num_classes=classes, in_chans=channels)


def teacher(name: str, weights: Path | None) -> Source:
    if weights is None:
        module = timm.create_model(_timm_name(name), pretrained=True)
        channels = module.pretrained_cfg["input_size"][0]
    else:
        module, _, channels = build_to_fit(lambda classes, channels: untrained(name, classes, channels), weights)
    if module.num_classes == 0:
        raise InputError(f"timm:{name} is no classifier: it is a backbone without a head")
    config = stated = module.pretrained_cfg
    if Path(name).is_dir():
        # timm fills in ImageNet's figures where a folder has none.
        stated = json.loads((Path(name) / "config.json").read_text(encoding="utf-8-sig"))
        stated = stated.get("pretrained_cfg", stated)
    source = Source(module, classes=_class_names(module, fine_tuned=weights is not None))
    if "input_size" in stated:
        _, height, width = config["input_size"]
        resized = int(height / config.get("crop_pct", 0.875)), int(width / config.get("crop_pct", 0.875))
        source.input_shape = (channels, height, width)
        squash = config.get("crop_mode") == "squash"
        source.framing = Framing(resized if squash else min(resized), config.get("interpolation", "bicubic"))
    if len(stated.get("mean", ())) == len(stated.get("std", ())) == channels:
        source.mean, source.std = tuple(stated["mean"]), tuple(stated["std"])
    return source


def _class_names(module: Any, fine_tuned: bool) -> tuple[str, ...] | None:
    config = module.pretrained_cfg
    if names := config.get("label_names"):
        names = list(names.values()) if isinstance(names, dict) else names
        return tuple(map(str, names)) if len(names) == module.num_classes else None
    if not fine_tuned and (subset := infer_imagenet_subset(module)):
        return tuple(ImageNetInfo(subset).label_descriptions())
    return None
