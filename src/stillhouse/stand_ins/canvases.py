"""What a round of synthesis optimises: noise with a generator, or the pixels of existing images."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillhouse.stand_ins.generator import Generator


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

    def __init__(self, images: Tensor, paces: Sequence[float] = (0.5, 1, 1, 1), colour: float | None = None) -> None:
        """`paces` weigh each scale, finest first. `colour` weighs a change of hue against one of brightness."""
        super().__init__()
        self.images, self.paces, self.colour = images, paces, colour
        count, channels, height, width = images.shape
        sizes = [(-(-height // 2**level), -(-width // 2**level)) for level in range(len(paces))]
        self.changes = nn.ParameterList(images.new_zeros(count, *size, channels).movedim(3, 1) for size in sizes)

    def forward(self) -> Tensor:
        change = self.changes[-1]
        for finer, pace in list(zip(self.changes, self.paces, strict=True))[-2::-1]:
            change = F.interpolate(change, finer.shape[2:], mode="bilinear") + pace * finer
        if self.colour is not None and change.shape[1] == 3:
            # Adam moves every number alike, so in red, green and blue it would paint noise of all hues.
            light, warm, green = change.unbind(1)
            warm, green = self.colour * 1.5**0.5 * warm, self.colour * 0.5**0.5 * green
            change = torch.stack([light + warm + green, light - 2 * green, light - warm + green], 1)
        images = self.images + change
        # The gradient passes the clamp, so that a saturated pixel can come back.
        return images + (images.clamp(0, 1) - images).detach()
