"""Runs models over a set of images, a batch at a time."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from stillhouse.images.files import PictureSet
from stillhouse.models.classifier import Description, class_logits
from stillhouse.progress import Progress

_LARGEST_BATCH, _MOST_VALUES_A_BATCH = 64, 2**21


class Model(NamedTuple):
    """`logits_of` takes images in [0, 1]."""

    logits_of: Callable[[Tensor], Tensor]
    description: Description


def logits_in_batches(
    models: Sequence[Model], pictures: PictureSet, progress: Progress, phase: str
) -> Iterator[tuple[range, list[Tensor]]]:
    """Which images, and each model's logits. An unreadable image is an error: leaving it out would change a score."""
    values_an_image = max(math.prod(model.description.input_shape) for model in models)
    size, count = max(1, min(_LARGEST_BATCH, _MOST_VALUES_A_BATCH // values_an_image)), len(pictures)
    started = time.monotonic()
    for done in range(0, count, size):
        left = (time.monotonic() - started) / done * (count - done) if done else None
        progress.show(phase, left, f"{done:,} of {count:,} images")
        indices = range(done, min(done + size, count))
        # Each photograph is decoded once, and dropped as soon as it is framed.
        framed = [_framed(pictures.read(index), models) for index in indices]
        with torch.no_grad():
            logits = [
                model.logits_of(_batch(images)) for model, images in zip(models, zip(*framed, strict=True), strict=True)
            ]
        yield indices, logits


def _framed(picture: Image.Image, models: Sequence[Model]) -> list[np.ndarray]:
    return [each.framing.apply(picture, each.input_shape).numpy().transpose(1, 2, 0) for _, each in models]


def _batch(images: Sequence[np.ndarray]) -> Tensor:
    # In NumPy, because PyTorch's threads would spin on afterwards, on the cores that ONNX Runtime needs.
    return torch.from_numpy(np.stack(images) / np.float32(255)).permute(0, 3, 1, 2)


def likeliest(logits: Tensor, count: int) -> Tensor:
    """The indices of each image's likeliest classes. Int8 logits often tie: the first then wins, as in `argmax`."""
    logits = class_logits(logits)
    return logits.scatter(1, logits.argmax(1, keepdim=True), math.inf).topk(min(count, logits.shape[1])).indices
