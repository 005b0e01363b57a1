"""How a photograph becomes a model's input."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]


@dataclass(frozen=True)
class Framing:
    """Resize, then cut the input's size from the centre.

    `resize` is the shorter side, or an exact height and width. None is the least that covers the input.
    """

    resize: int | tuple[int, int] | None = None
    interpolation: Interpolation = "bilinear"

    def apply(self, picture: Image.Image, input_shape: tuple[int, int, int]) -> Tensor:
        """A C × H × W tensor of bytes."""
        channels, height, width = input_shape
        if isinstance(self.resize, tuple):
            size = self.resize
        else:
            scale = max(height / picture.height, width / picture.width, (self.resize or 0) / min(picture.size))
            size = max(int(picture.height * scale + 1e-6), height), max(int(picture.width * scale + 1e-6), width)
        picture = picture.convert("L" if channels == 1 else "RGB")
        picture = picture.resize(size[::-1], Image.Resampling[self.interpolation.upper()])
        top, left = round((size[0] - height) / 2), round((size[1] - width) / 2)
        pixels = np.array(picture.crop((left, top, left + width, top + height)))
        return torch.from_numpy(pixels).view(height, width, channels).permute(2, 0, 1)
