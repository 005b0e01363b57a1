"""The generator of the `feedback` method: one linear layer and two upsampling convolutions."""

import torch
from torch import Tensor, nn


class Generator(nn.Module):
    def __init__(self, latent_size: int, width: int, image_shape: tuple[int, int, int]) -> None:
        super().__init__()
        channels, height, image_width = image_shape
        # Large images start from a small map too, or the linear layer would outweigh the teacher.
        self.start = min(-(-height // 4), 14), min(-(-image_width // 4), 14)

        def upsampling(size: tuple[int, int], inputs: int, outputs: int) -> list[nn.Module]:
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            return [nn.Upsample(size), convolution, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2)]

        self.linear = nn.Linear(latent_size, 2 * width * self.start[0] * self.start[1])
        self.convolutions = nn.Sequential(
            nn.BatchNorm2d(2 * width),
            *upsampling((height // 2, image_width // 2), 2 * width, 2 * width),
            *upsampling((height, image_width), 2 * width, width),
            nn.Conv2d(width, channels, 3, padding=1),
        )

    def forward(self, noise: Tensor) -> Tensor:
        start = self.linear(noise).view(len(noise), *self.start, -1).permute(0, 3, 1, 2)
        return torch.sigmoid(self.convolutions(start).float())
