"""Checks the stated normalisation against the first batch norm, since re-centring would hide a wrong one."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stillhouse.errors import InputError
from stillhouse.graph.network import Network
from stillhouse.graph.structure import Graph
from stillhouse.models.classifier import Classifier
from stillhouse.models.conventions import Convention
from stillhouse.stand_ins.statistics import BatchNormStatistics, remembered_inputs

# Padding, and running averages that lag the weights, blur these tests.
_MEAN_SLACK, _SPREAD_SLACK, _UNEXPLAINED = 0.25, 1.5, 0.3
# As shares of the contrast of pure black and white. Ordinary photographs have about half of it.
_ABSURD_CONTRAST, _USUAL_CONTRAST = 1.1, 0.5
_NEAR_BLACK, _MOST_CHANNELS = 0.1, 16
_PER_TINT, _MUCH_ODDER = 2.0, 2.0
_USUAL = {
    "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 1),
    "--mean 0.5 --std 0.5": ((0.5,), (0.5,), 1),
    "--mean 0 --std 1": ((0.0,), (1.0,), 1),
    "--input-range 255 --mean 127.5 --std 1": ((127.5,), (1.0,), 255),
    "--input-range 255 --mean 0 --std 1": ((0.0,), (1.0,), 255),
}


@dataclass(frozen=True)
class _Implied:
    """What the training images must have been like, had they been scaled in some way."""

    is_possible: bool
    contrast: float
    tint: float

    @property
    def oddness(self) -> float:
        return abs(math.log(self.contrast / _USUAL_CONTRAST)) + _PER_TINT * self.tint


def check_normalisation(teacher: Classifier) -> None:
    """Refuses only where the images would have had to exceed their range, so that a narrow, dull domain passes."""
    first = next(iter(remembered_inputs(teacher.graph)), None)
    if first is None:
        return
    stem, stated = teacher.graph.ending_at(first.result), teacher.description.native.convention
    implied = _implied(stem, first, stated, stated) if len(stem.layers()) <= 1 else None
    # Variances all start at 1, and after a few steps of training they still tell of that and not of the images.
    has_settled = first.variance.max() > 1.5 * first.variance.min()
    if implied is None or (implied.is_possible and (implied.contrast <= _ABSURD_CONTRAST or not has_settled)):
        return
    fitting = _fitting(stem, first, stated)
    scaling = f"the normalisation (0 to {stated.input_range}, mean {list(stated.mean)}, std {list(stated.std)})"
    if not implied.is_possible:
        cause = "no images give the statistics of its first batch norm"
    elif fitting:
        cause = f"its first batch norm would need {implied.contrast:.1f} times the contrast of pure black and white"
    else:
        return
    advice = f"These would fit, the best first: {'; or '.join(fitting)}"
    raise InputError(
        f"{scaling} cannot be the one that the teacher was trained with: {cause}. "
        + (advice if fitting else "Check how the images were scaled in training")
    )


def _fitting(stem: Graph, stored: BatchNormStatistics, stated: Convention) -> list[str]:
    """The usual scalings that explain the statistics, from that with the most ordinary images."""
    oddness = {}
    for options, (mean, std, white) in _USUAL.items():
        other = replace(stated, mean=mean, std=std, input_range=white)  # type: ignore[arg-type]
        implied = _implied(stem, stored, stated, other) if len(mean) <= stem.input_shape[0] else None
        if implied and implied.is_possible and 0 < implied.contrast <= _ABSURD_CONTRAST:
            oddness[options] = implied.oddness
    ranked = sorted(oddness, key=oddness.__getitem__)
    return [options for options in ranked if oddness[options] <= oddness[ranked[0]] + _MUCH_ODDER]


def _implied(stem: Graph, stored: BatchNormStatistics, stated: Convention, tried: Convention) -> _Implied | None:
    """None where the stem is no linear filter, and so tells nothing."""
    network, channels = Network(stem, fixed=stem.tensors), stem.input_shape[0]

    def response(images: Tensor) -> Tensor:
        return network(stated.undo(tried.apply(images)))

    # Flat images: black, each colour alone, and grey.
    colours = torch.cat([torch.zeros(1, channels), torch.eye(channels), torch.full((1, channels), 0.5)])
    flat = response(colours[:, :, None, None].expand(-1, *stem.input_shape))
    if flat.ndim != 4:
        return None
    black, *alone, grey = flat.mean((2, 3))
    slopes = torch.stack(alone, 1) - black[:, None]
    if not torch.allclose(grey, black + slopes.sum(1) / 2, atol=1e-3 * float(slopes.abs().max() + black.abs().max())):
        return None
    colour, is_in_range = _mean_colour(stored, black, slopes)

    # Weak channels are left out: weight decay may have shrunk them faster than their averages followed.
    chosen = stored.variance.argsort(descending=True)[: max(min(len(black) // 2, _MOST_CHANNELS), 5)].tolist()
    with torch.enable_grad():
        image = torch.full((1, *stem.input_shape), 0.5, requires_grad=True)
        outputs = response(image)[0]
        centre = outputs[:, outputs.shape[1] // 2, outputs.shape[2] // 2]
        filters = torch.cat([torch.autograd.grad(centre[c], image, retain_graph=True)[0] for c in chosen])
    spreads = stored.variance[chosen].sqrt()
    # No channel can vary by more than half the gap between its most and its least exciting image.
    is_in_reach = (spreads / (filters.abs().sum((1, 2, 3)) / 2))[:5].median() <= _SPREAD_SLACK
    # Nor by more than its filter's highest gain, times the deviation of pixels that are all black or white.
    gains = torch.fft.rfft2(filters).abs().sum(1).amax((1, 2))
    level = colour.clamp(_NEAR_BLACK, 1 - _NEAR_BLACK)
    contrasts = (spreads / gains).nan_to_num(0, 0) / (level * (1 - level)).max().sqrt()
    return _Implied(is_in_range and bool(is_in_reach), float(contrasts.max()), float(colour.max() - colour.min()))


def _mean_colour(stored: BatchNormStatistics, black: Tensor, slopes: Tensor) -> tuple[Tensor, bool]:
    """That which comes nearest to the stored means, and whether one within range comes nearly as near."""
    spread = stored.variance.sqrt() + 0.1 * stored.variance.mean().sqrt() + 1e-12
    slopes, wanted = slopes / spread[:, None], (stored.mean - black) / spread
    ridge = 1e-4 * slopes.square().sum() * torch.eye(slopes.shape[1]) + 1e-12
    colour = 0.5 + torch.linalg.solve(slopes.T @ slopes + ridge, slopes.T @ (wanted - slopes.sum(1) / 2))
    free, bounded = (
        (slopes @ c - wanted).square().mean().sqrt() for c in (colour, colour.clamp(-_MEAN_SLACK, 1 + _MEAN_SLACK))
    )
    return colour, bool(bounded <= 2 * free + _UNEXPLAINED)
