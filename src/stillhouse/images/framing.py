"""How a photograph becomes a model's input."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]

# Past this many times the input's area, only the part that is kept gets resized.
_MOST_WASTE = 16


@dataclass(frozen=True)
class Framing:
    """Resize, then cut the input's size from the centre, padding whatever falls short.

    `resize` is the shorter side, or an exact height and width. Without it the photograph keeps its proportions and
    just covers the input or, with `crop_share`, a box of which the input's sides are that share. With a `border`
    colour it fits inside that box instead. `round_down` is for libraries that place an uneven cut that way.
    """

    resize: int | tuple[int, int] | None = None
    interpolation: Interpolation = "bilinear"
    crop_share: float | None = None
    border: tuple[int, ...] | None = None
    round_down: bool = False

    def __post_init__(self) -> None:
        if self.crop_share is not None and not 0.01 < self.crop_share < 4:
            raise ValueError(f"a crop cannot keep {self.crop_share} of an image's side")

    def __str__(self) -> str:
        box = "the input" if self.crop_share in (None, 1) else f"the input / {self.crop_share:g}"
        size = self.resize or f"{'fit inside' if self.border else 'cover'} {box}"
        return f"resized to {size} ({self.interpolation}), then {'padded and ' if self.border else ''}centre-cropped"

    def apply(self, picture: Image.Image, input_shape: tuple[int, int, int]) -> Tensor:
        """A C × H × W tensor of bytes."""
        channels, height, width = input_shape
        if picture.mode != (mode := "L" if channels == 1 else "RGB"):
            picture = picture.convert(mode)
        rows, columns = self._resized(picture.height, picture.width, height, width)
        top, left = self._offset(rows - height), self._offset(columns - width)
        kept = max(left, 0), max(top, 0), min(left + width, columns), min(top + height, rows)
        resample = Image.Resampling[self.interpolation.upper()]
        if rows * columns <= _MOST_WASTE * height * width:
            picture = picture.resize((columns, rows), resample).crop(kept)
        else:
            x0, x1 = (x * picture.width / columns for x in kept[::2])
            y0, y1 = (y * picture.height / rows for y in kept[1::2])
            picture = picture.resize((kept[2] - kept[0], kept[3] - kept[1]), resample, (x0, y0, x1, y1))
        if picture.size != (width, height):
            padded = Image.new(mode, (width, height), self.border[:channels] if self.border else 0)
            padded.paste(picture, (max(-left, 0), max(-top, 0)))
            picture = padded
        return torch.from_numpy(np.array(picture)).view(height, width, channels).permute(2, 0, 1)

    def _resized(self, rows: int, columns: int, height: int, width: int) -> tuple[int, int]:
        if isinstance(self.resize, tuple):
            return self.resize
        if self.resize is None and self.crop_share is not None:
            height, width = int(height / self.crop_share), int(width / self.crop_share)
            if self.border or height != width:
                # As timm's ResizeKeepRatio, which rounds where torchvision's Resize truncates.
                ratio = (max if self.border else min)(rows / height, columns / width)
                return max(round(rows / ratio), 1), max(round(columns / ratio), 1)
        scale = max(height / rows, width / columns, (self.resize or 0) / min(rows, columns))
        return max(int(rows * scale + 1e-6), height), max(int(columns * scale + 1e-6), width)

    def _offset(self, excess: int) -> int:
        return int(excess / 2) if self.round_down or excess < 0 else round(excess / 2)
