"""Images held as NumPy arrays or tensors."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from stillhouse.errors import InputError

_CHANNEL_COUNTS = (1, 3, 4)
# Resizing in floating point leaves values a little outside [0, 1].
_ROUNDING = 1e-3


def as_array(values: np.ndarray | Tensor) -> np.ndarray:
    if not isinstance(values, Tensor):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def as_batch(images: np.ndarray | Tensor, for_grey_model: bool) -> np.ndarray:
    """One image or several, with channels first or last, as N × H × W × C. It shares the caller's memory."""
    batch = _channels_last(as_array(images), for_grey_model)
    if batch.dtype != np.uint8 and batch.dtype.kind != "f":
        raise InputError(f"the images are {batch.dtype}: give uint8 from 0 to 255, or floats from 0 to 1")
    if batch.dtype.kind == "f" and not (batch.min() >= -_ROUNDING and batch.max() <= 1 + _ROUNDING):
        raise InputError(
            f"the images' values go from {batch.min():.3g} to {batch.max():.3g}: give uint8 from 0 to 255, or floats "
            "from 0 to 1, without the model's normalisation"
        )
    return batch


def _channels_last(array: np.ndarray, for_grey_model: bool) -> np.ndarray:
    shape = array.shape
    if array.size == 0:
        raise InputError(f"there are no images in an array of the shape {shape}")
    if array.ndim == 2:
        return array[None, :, :, None]
    if array.ndim == 3:
        if shape[0] == 3 and for_grey_model:
            raise InputError(f"the shape {shape} could be one colour image or three grey ones: give N x C x H x W")
        if shape[0] not in (1, 3) and shape[2] not in _CHANNEL_COUNTS:
            return array[..., None]
        array = array[None]
    if array.ndim != 4 or (array.shape[1] in _CHANNEL_COUNTS) == (array.shape[3] in _CHANNEL_COUNTS):
        raise InputError(
            f"cannot tell the channels of images of the shape {shape}: give N x C x H x W or N x H x W x C, "
            "with 1, 3 or 4 channels"
        )
    return array if array.shape[3] in _CHANNEL_COUNTS else array.transpose(0, 2, 3, 1)


def as_picture(pixels: np.ndarray) -> Image.Image:
    """From H × W (× C) bytes, or floats in [0, 1]."""
    if pixels.dtype != np.uint8:
        pixels = (pixels.astype(np.float32) * 255).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
