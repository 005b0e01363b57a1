"""What a round of synthesis optimises: noise with a generator, or the pixels of existing images."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillhouse.stand_ins.generator import Generator

_FINE = 0.5


class GeneratedCanvas(nn.Module):
    """x = G(z). Its parameters are z and those of G."""

    def __init__(self, generator: Generator, count: int) -> None:
        super().__init__()
        self.generator = generator
        self.noise = nn.Parameter(
            torch.randn(count, generator.linear.in_features, device=generator.linear.weight.device)
        )

    def forward(self) -> Tensor:
        return self.generator(self.noise)


class PixelCanvas(nn.Module):
    """Images plus changes at several scales. Single pixels alone would move into noise that only fools the teacher."""

    def __init__(self, images: Tensor, levels: int = 4) -> None:
        super().__init__()
        self.images = images
        count, channels, height, width = images.shape
        sizes = [(-(-height // 2**level), -(-width // 2**level)) for level in range(levels)]
        self.changes = nn.ParameterList(images.new_zeros(count, *size, channels).movedim(3, 1) for size in sizes)

    def forward(self) -> Tensor:
        change = self.changes[-1]
        for finer in list(self.changes)[-2::-1]:
            weight = _FINE if finer is self.changes[0] else 1.0
            change = F.interpolate(change, finer.shape[2:], mode="bilinear") + weight * finer
        images = self.images + change
        # The gradient passes the clamp, so that a saturated pixel can come back.
        return images + (images.clamp(0, 1) - images).detach()
