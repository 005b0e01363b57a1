"""How a model wants its images."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class Convention:
    """The model's own input is (pixel × input_range − mean) / std, with mean and std in its own channel order."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    layout: Literal["nchw", "nhwc"] = "nchw"
    channel_order: Literal["rgb", "bgr"] = "rgb"
    input_range: Literal[1, 255] = 1

    def _affine(self) -> tuple[Tensor, Tensor]:
        return torch.tensor(self.mean).view(-1, 1, 1), torch.tensor(self.std).view(-1, 1, 1)

    def apply(self, images: Tensor) -> Tensor:
        if self.channel_order == "bgr":
            images = images.flip(1)
        if self.input_range != 1 or any(self.mean) or set(self.std) != {1}:
            mean, std = self._affine()
            images = (images - mean / self.input_range) * (self.input_range / std)
        return images.permute(0, 2, 3, 1) if self.layout == "nhwc" else images

    def undo(self, native: Tensor) -> Tensor:
        mean, std = self._affine()
        images = ((native.permute(0, 3, 1, 2) if self.layout == "nhwc" else native) * std + mean) / self.input_range
        return images.flip(1) if self.channel_order == "bgr" else images


def without_channel_axis(images: Tensor, axes: int) -> Tensor:
    """For a file that takes `axes` axes after the batch: all three, a grey image's two, or one row of pixels."""
    if axes == 2:
        return images.squeeze(1 if images.shape[1] == 1 else 3)
    return images.flatten(1) if axes == 1 else images
