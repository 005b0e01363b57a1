"""Random changes to whole batches, on their device. The teacher labels the result, so none can mislabel an image."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _rand(like: Tensor, *shape: int) -> Tensor:
    return torch.rand(len(like), *shape, device=like.device)


def shift(images: Tensor, flip: bool) -> Tensor:
    """Move each image by up to an eighth of its size, in whole pixels so that it stays sharp."""
    count, _, height, width = images.shape

    def indices(size: int) -> Tensor:
        moved = torch.arange(size, device=images.device) + ((_rand(images, 1) * 2 - 1) * size / 8).round().long()
        return (size - 1) - ((size - 1) - moved.abs()).abs()

    rows, columns = indices(height), indices(width)
    if flip:
        columns = torch.where(_rand(images, 1) < 0.5, columns.flip(1), columns)
    which = torch.arange(count, device=images.device)[:, None, None]
    return images.permute(0, 2, 3, 1)[which, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)


def warp(images: Tensor) -> Tensor:
    """Stretch each side of each image by up to a fifth, and turn it by up to seven degrees."""
    angle, *stretches = ((_rand(images, 3) * 2 - 1) * 0.2).unbind(1)
    return _resampled(images, stretches[0].exp(), stretches[1].exp(), 0.6 * angle, "bilinear", "reflection")


def _resampled(images: Tensor, across: Tensor, down: Tensor, angle: Tensor, mode: str, border: str) -> Tensor:
    cos, sin = angle.cos(), angle.sin()
    moves = torch.stack([across * cos, -down * sin, 0 * angle, across * sin, down * cos, 0 * angle], 1)
    grid = F.affine_grid(moves.view(-1, 2, 3), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, mode, border, align_corners=False)


def varied(images: Tensor, blending: float) -> Tensor:
    """Moved, flipped and relit. Half are also zoomed and turned, and a share is blended with its neighbour.

    The others stay sharp, since a teacher that looks at texture answers differently once an image is resampled.
    """
    images, half = shift(images, flip=blending > 0), len(images) // 2
    zoom, angle, aspect = (_rand(images[:half], 3) * 2 - 1).unbind(1)
    zoom, aspect = (0.2 * (zoom - 0.5)).exp(), (0.12 * aspect).exp()
    if half:
        turned = _resampled(images[:half], zoom * aspect, zoom / aspect, 0.2 * angle, "bicubic", "border")
        images = torch.cat([turned, images[half:]])
    mean = images.mean((1, 2, 3), keepdim=True)
    contrast, light = ((_rand(images, 2, 1, 1, 1) * 2 - 1) * 0.15).exp().unbind(1)
    images = (images - mean) * contrast + mean * light
    weight = _rand(images, 1, 1, 1) / 2 * (_rand(images, 1, 1, 1) < blending)
    return images.lerp(images.roll(1, 0), weight).clamp(0, 1)


def recolour(images: Tensor, strength: float) -> Tensor:
    """Vary contrast, brightness and the balance of the channels."""
    mean = images.mean((1, 2, 3), keepdim=True)
    contrast = ((_rand(images, 1, 1, 1) - 0.5) * 2 * strength).exp()
    offset = (_rand(images, 1, 1, 1) - 0.5 + (_rand(images, images.shape[1], 1, 1) - 0.5) / 2) * strength / 2
    return ((images - mean) * contrast + mean + offset).clamp(0, 1)


def mix(images: Tensor, share: float, others: Tensor | None = None) -> Tensor:
    """Blend `share` of the images with `others`, or their neighbours: half evenly, half by pasting a box."""
    _, _, height, width = images.shape

    def band(size: int) -> Tensor:
        return (torch.linspace(0, 1, size, device=images.device) - _rand(images, 1)).abs() < 0.15 + 0.3 * _rand(
            images, 1
        )

    box = (band(height)[:, :, None] & band(width)[:, None, :])[:, None].to(images.dtype)
    choice = _rand(images, 1, 1, 1)
    weight = torch.where(choice < share * 0.5, _rand(images, 1, 1, 1) / 2, box) * (choice < share)
    return images.lerp(images.roll(1, 0) if others is None else others, weight)
