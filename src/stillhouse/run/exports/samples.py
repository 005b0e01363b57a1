"""A few images and a student's answers to them, with which to check its file on a device."""

import io

import numpy as np
import onnx
import torch
from torch import Tensor

from stillhouse.images.bank import to_bytes
from stillhouse.images.photographs import photo_crops
from stillhouse.models.classifier import Description
from stillhouse.runtime.sessions import file_logits

SAMPLES_FILE = "samples.npz"

_SAMPLES = 8
_MOST_VALUES = 2**24  # Large images come in smaller numbers.


def built_in_images(shape: tuple[int, int, int], most: int) -> Tensor:
    """Bytes: always the same crops of the public photographs in this package. They owe nothing to a teacher."""
    channels, height, width = shape
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        crops = photo_crops(min(most, max(_MOST_VALUES // (3 * height * width), 1)), height, width)
    return to_bytes(crops if channels == 3 else crops.mean(1, keepdim=True))


def samples_bytes(file: onnx.ModelProto, description: Description) -> bytes:
    """`logits` are ONNX Runtime's, for one image a call."""
    images, content = built_in_images(description.input_shape, _SAMPLES), io.BytesIO()
    image = images.contiguous().numpy() / np.float32(255)
    np.savez_compressed(content, image=image, logits=file_logits(file, images).numpy())
    return content.getvalue()
