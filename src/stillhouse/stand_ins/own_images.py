"""Natural images: crops of the built-in photographs, and the user's own."""

import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from stillhouse.errors import InputError
from stillhouse.images.augmentation import recolour
from stillhouse.images.files import PictureSet, find_pictures, open_pictures, read_picture
from stillhouse.models.classifier import Description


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


class OwnImages:
    """What `--images` names. Files are read in a random order, and only as many as the run asks for."""

    def __init__(self, paths: tuple[Path, ...], description: Description) -> None:
        self.sets: list[PictureSet] = [open_pictures(path) for path in paths]
        self.description = description
        self.found, self.used, self.unreadable = sum(map(len, self.sets)), 0, 0
        for path, pictures in zip(paths, self.sets, strict=True):
            tried = range(0, len(pictures), math.ceil(len(pictures) / 200))
            if all(self._read(pictures, index) is None for index in tried):
                raise InputError(f"none of the {len(tried)} images tried in {path} can be read")

    def _read(self, pictures: PictureSet, index: int) -> Tensor | None:
        shape = self.description.input_shape
        try:
            return self.description.framing.apply(pictures.read(index, at_least=2 * max(shape)), shape)
        except InputError:
            return None

    def shuffled(self) -> Iterator[Tensor]:
        """Bytes, an image at a time. The sets take turns, so that a large one does not drown a small one."""
        orders = [torch.randperm(len(pictures)).tolist() for pictures in self.sets]
        for turn in range(max(map(len, orders), default=0)):
            for pictures, order in zip(self.sets, orders, strict=True):
                if turn < len(order):
                    image = self._read(pictures, order[turn])
                    self.used += image is not None
                    self.unreadable += image is None
                    if image is not None:
                        yield image
