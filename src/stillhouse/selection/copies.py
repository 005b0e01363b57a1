"""Finds images that show the same thing: copies, re-saved files, and frames of one scene."""

import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

_COARSE, _FINE, _WAVES = 12, 64, 3.0
# The correlation of fine detail, at the best shift, from which two images count as one.
_ALIKE = 0.66
# Of 255. The light may change from frame to frame, but hardly the hue.
_SAME_HUE = 10
_NEIGHBOURS, _MOST_COMPARED, _AT_ONCE = 6, 4000, 256


def scenes(images: Tensor) -> Tensor:
    """A number for each image, which near copies have in common. `images` are bytes.

    Each image is compared with the few that look most like it from afar, among the first 4,000.
    """
    if len(images) < 2:
        return torch.zeros(len(images), dtype=torch.long)
    grey = torch.cat([_shrunk(chunk.cpu().float().mean(1, keepdim=True), _FINE) for chunk in images.split(_AT_ONCE)])
    coarse, colour = _outline(grey), torch.stack([image.float().mean((1, 2)) for image in images.cpu()])
    hue = colour - colour.mean(1, keepdim=True)
    ways = coarse[:_MOST_COMPARED], _outline(grey[:_MOST_COMPARED].flip(3))
    links = []
    for chosen in torch.arange(len(images)).split(_AT_ONCE):
        likeness, is_mirrored = torch.stack([coarse[chosen] @ way.T for way in ways]).max(0)
        # Earlier images only: so copies of a scene cannot use up each other's neighbours and leave it in islands.
        likeness[chosen[:, None] <= torch.arange(likeness.shape[1])] = -torch.inf
        for others in likeness.topk(min(_NEIGHBOURS, likeness.shape[1])).indices.T:
            mirrored = is_mirrored.gather(1, others[:, None]).bool()[..., None, None]
            alike = _correlation(grey[chosen], torch.where(mirrored, grey[others].flip(3), grey[others])) >= _ALIKE
            alike |= (grey[chosen] == grey[others]).flatten(1).all(1)
            alike &= (hue[chosen] - hue[others]).abs().amax(1) <= _SAME_HUE
            links.append(torch.stack([chosen, others])[:, alike])
    ends = torch.cat(links, 1).numpy()
    graph = coo_array((torch.ones(ends.shape[1]).numpy(), tuple(ends)), (len(images), len(images)))
    return torch.from_numpy(connected_components(graph, directed=False)[1]).long()


def first_of_each(scene: Tensor) -> Tensor:
    """The place of one image of every scene, in order."""
    places = torch.full((int(scene.max()) + 1,), len(scene)).scatter_reduce(0, scene, torch.arange(len(scene)), "amin")
    return places[places < len(scene)].sort().values


def _outline(grey: Tensor) -> Tensor:
    """The image from afar, and the strengths of its slow waves, which stay the same when it moves."""
    coarse = _unit(_shrunk(grey, _COARSE))
    waves = torch.fft.fft2(grey).abs().roll((_COARSE // 2,) * 2, (2, 3))[..., :_COARSE, :_COARSE]
    return torch.cat([coarse, _WAVES * _unit(waves.log1p())], 1).flatten(1)


def _shrunk(images: Tensor, side: int) -> Tensor:
    return F.interpolate(images, [min(side, size) for size in images.shape[2:]], mode="bilinear", antialias=True)


def _unit(images: Tensor) -> Tensor:
    images = images - images.mean((2, 3), keepdim=True)
    return images / images.norm(dim=(2, 3), keepdim=True).clamp_min(1e-6)


def _correlation(first: Tensor, second: Tensor) -> Tensor:
    """Of their detail alone, since images of one narrow kind all have the same outline."""
    sides = first.shape[2:]
    spectra = (torch.fft.rfft2(_detail(each)) for each in (first, second))
    return torch.fft.irfft2(next(spectra) * next(spectra).conj(), sides).flatten(1).amax(1)


def _detail(images: Tensor) -> Tensor:
    """Straight lines go and strong edges are damped, or a shared frame would outweigh all that differs within it."""
    detail = images - F.avg_pool2d(images, 5, 1, 2, count_include_pad=False)
    for axis in (2, 3):
        detail = detail - detail.mean(axis, keepdim=True)
    return _unit(detail / (F.avg_pool2d(detail.square(), 7, 1, 3).sqrt() + detail.std((2, 3), keepdim=True) + 1e-3))
