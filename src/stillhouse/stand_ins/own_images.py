"""The user's own images."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from stillhouse.errors import InputError
from stillhouse.images.files import PictureSet, open_pictures
from stillhouse.models.classifier import Description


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
