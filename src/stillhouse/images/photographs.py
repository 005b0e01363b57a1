"""Crops of the built-in photographs."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from stillhouse.images.augmentation import recolour
from stillhouse.images.files import find_pictures, read_picture


@cache
def _photographs() -> list[Image.Image]:
    return [read_picture(path) for path in find_pictures(Path(__file__).parent.parent / "data/photos")]


def photo_crops(count: int, height: int, width: int) -> Tensor:
    """Floats in [0, 1]. A crop is never enlarged more than 1.5 times, which would only show blur."""
    crops = []
    for which, zoom, across, down in torch.rand(count, 4).tolist():
        photo = _photographs()[int(which * len(_photographs()))]
        largest = min(photo.height / height, photo.width / width)
        scale = largest * min(max(0.12, 1 / (1.5 * largest)), 1) ** zoom
        left, top = across * (photo.width - width * scale), down * (photo.height - height * scale)
        box = max(left, 0), max(top, 0), min(left + width * scale, photo.width), min(top + height * scale, photo.height)
        crops.append(np.asarray(photo.resize((width, height), Image.Resampling.BILINEAR, box)))
    return recolour(torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2) / 255, 0.4)
