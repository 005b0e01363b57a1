"""The user's own images."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from os import PathLike

import torch
from torch import Tensor

from stillhouse.errors import InputError
from stillhouse.images.files import Images, PictureSet, open_pictures
from stillhouse.models.classifier import Description

_MOST_TRIED = 200


def digest(image: Tensor) -> bytes:
    return hashlib.blake2b(image.contiguous().numpy().tobytes()).digest()


class OwnImages:
    """What `--images` names, or images in memory. They are read in a random order, and only as the run asks."""

    def __init__(self, sources: Sequence[Images], description: Description) -> None:
        is_grey = description.input_shape[0] == 1
        self.sets: list[PictureSet] = [open_pictures(source, for_grey_model=is_grey) for source in sources]
        self.description = description
        self.forbidden: set[bytes] = set()  # The digests of the check images.
        self.found, self.used, self.unreadable = sum(map(len, self.sets)), 0, 0
        for source, pictures in zip(sources, self.sets, strict=True):
            self._check_readable(pictures, f" in {source}" if isinstance(source, str | PathLike) else "")

    def _check_readable(self, pictures: PictureSet, where: str) -> None:
        errors = []
        for index in range(0, len(pictures), math.ceil(len(pictures) / _MOST_TRIED)):
            try:
                self._read(pictures, index)
                return
            except InputError as error:
                errors.append(str(error))
        raise InputError(f"none of the {len(errors)} images tried{where} can be read. The first: {errors[0]}")

    def _read(self, pictures: PictureSet, index: int) -> Tensor:
        shape = self.description.input_shape
        return self.description.framing.apply(pictures.read(index, at_least=2 * max(shape)), shape)

    def shuffled(self) -> Iterator[Tensor]:
        """Bytes, an image at a time. The sets take turns, so that a large one does not drown a small one."""
        orders = [torch.randperm(len(pictures)).tolist() for pictures in self.sets]
        for turn in range(max(map(len, orders), default=0)):
            for pictures, order in zip(self.sets, orders, strict=True):
                if turn >= len(order):
                    continue
                try:
                    image = self._read(pictures, order[turn])
                except InputError:
                    self.unreadable += 1
                else:
                    if self.forbidden and digest(image) in self.forbidden:
                        raise InputError("some --check-images are in --images too: a check needs images not trained on")
                    self.used += 1
                    yield image
