"""Images drawn from nothing: noise, and overlapping textured shapes ("dead leaves"). All are floats in [0, 1]."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def _uniform(low: float, high: float, *shape: int) -> Tensor:
    return low + (high - low) * torch.rand(shape)


def spectral_noise(count: int, channels: int, height: int, width: int, slopes: tuple[float, float]) -> Tensor:
    """Noise of unit variance whose amplitude falls as 1 / frequency^slope. Photographs have a slope near 1."""
    frequency = torch.hypot(torch.fft.fftfreq(height)[:, None], torch.fft.rfftfreq(width))
    amplitude = frequency.clamp_min(1 / max(height, width)) ** -_uniform(*slopes, count, 1, 1, 1)
    spectrum = torch.randn(count, channels, *frequency.shape, dtype=torch.complex64) * amplitude
    field = torch.fft.irfft2(spectrum, (height, width))
    return field / field.std((1, 2, 3), keepdim=True)


def noise(count: int, height: int, width: int) -> Tensor:
    """From white to cloudy, and from grey to vivid."""
    field = spectral_noise(count, 4, height, width, (0.0, 2.0))
    field = field[:, :1] + _uniform(0, 1, count, 1, 1, 1) * field[:, 1:]
    return (_uniform(0.3, 0.7, count, 1, 1, 1) + _uniform(0.08, 0.25, count, 1, 1, 1) * field).clamp(0, 1)


def shapes(count: int, height: int, width: int, leaves: int = 24) -> Tensor:
    """Ellipses, boxes and diamonds from large to small: in some images all over, in others heaped into one object."""
    rows, columns = torch.linspace(-1, 1, height)[:, None], torch.linspace(-1, 1, width)
    # Warping the plane bends every outline.
    warp = spectral_noise(count, 2, height, width, (2.0, 3.0)) * _uniform(0, 0.2, count, 1, 1, 1)
    rows, columns = rows + warp[:, :1], columns + warp[:, 1:]
    spread, saturation = _uniform(0.25, 1.0, count, 1, 1, 1), _uniform(0.0, 0.5, count, 1, 1, 1)
    tint, density = torch.randn(count, 3, 1, 1) * 0.07, _uniform(0.3, 1.0, count, 1, 1, 1)
    texture = spectral_noise(count, 1, height, width, (0.5, 1.8))

    def paint(grain: float) -> Tensor:
        colour = _uniform(-0.05, 1.05, count, 1, 1, 1) + tint + saturation * _uniform(-0.5, 0.5, count, 3, 1, 1)
        return colour + texture * torch.randn(count, 1, 1, 1) * grain

    image = paint(0.06)
    for leaf in range(leaves):
        angle, across, down, stretch, kind = (
            _uniform(low, high, count, 1, 1, 1) for low, high in ((0, math.pi), (-1, 1), (-1, 1), (-0.9, 0.9), (0, 1))
        )
        angle = angle * (torch.rand_like(angle) < 0.6)
        x, y = columns - across * spread, rows - down * spread
        radius = 0.75 * spread.sqrt() * (leaf + 1) ** -0.6
        u = (x * angle.cos() + y * angle.sin()).abs() / stretch.exp()
        v = (y * angle.cos() - x * angle.sin()).abs() * stretch.exp()
        distance = torch.where(kind < 0.5, torch.hypot(u, v), torch.where(kind < 0.85, u.maximum(v), (u + v) * 0.7))
        cover = ((radius - distance) * min(height, width) / 2 + 0.5).clamp(0, 1) * (torch.rand_like(kind) < density)
        image = image.lerp(paint(0.08), cover)
    blurred = F.avg_pool2d(image, 3, 1, 1, count_include_pad=False)
    return image.lerp(blurred, _uniform(0, 0.6, count, 1, 1, 1)).clamp(0, 1)


def cut_out(images: Tensor) -> Tensor:
    """An object with each image as its surface, on a plain ground that is often black or white. Half are symmetric."""
    count, _, height, width = images.shape

    def each(low: float, high: float) -> Tensor:
        return _uniform(low, high, count, 1, 1, 1)

    rows, columns, squareness = torch.linspace(-1, 1, height)[:, None], torch.linspace(-1, 1, width), each(1.5, 5)
    reach = (rows / each(0.35, 1.05)).abs() ** squareness + (columns / each(0.35, 1.05)).abs() ** squareness
    inside = 1 - reach ** (1 / squareness) + spectral_noise(count, 1, height, width, (1.5, 2.5)) * each(0.05, 0.45)
    mirrored = (each(0, 1) < 0.5) & (columns > 0)
    inside = torch.where(mirrored, inside.flip(3), inside)
    surface = torch.where(mirrored & (each(0, 1) < 0.5), images.flip(3), images)
    plain = each(0.1, 0.9) + surface.mean((2, 3), keepdim=True) - surface.mean((1, 2, 3), keepdim=True)
    surface = surface.lerp(plain, each(0, 0.8)).clamp(0, 1)
    ground = each(-0.8, 1.4).clamp(0, 1).expand_as(images)
    return ground.lerp(surface, (inside * min(height, width) / 3 + 0.5).clamp(0, 1))
