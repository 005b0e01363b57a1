"""Checks the stated normalisation against the first batch norm, since re-centring would hide a wrong one."""

from dataclasses import replace

import torch
from torch import Tensor

from stillhouse.errors import InputError
from stillhouse.graph.network import Network
from stillhouse.graph.structure import Graph
from stillhouse.models.classifier import Classifier
from stillhouse.models.conventions import Convention
from stillhouse.stand_ins.statistics import BatchNormStatistics, remembered_inputs

# Padding, and running averages that lag the weights, blur both tests.
_MEAN_SLACK, _SPREAD_SLACK, _UNEXPLAINED = 0.25, 1.5, 0.3
_USUAL = {
    "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 1),
    "--mean 0.5 --std 0.5": ((0.5,), (0.5,), 1),
    "--mean 0 --std 1": ((0.0,), (1.0,), 1),
    "--input-range 255 --mean 127.5 --std 1": ((127.5,), (1.0,), 255),
    "--input-range 255 --mean 0 --std 1": ((0.0,), (1.0,), 255),
}


def check_normalisation(teacher: Classifier) -> None:
    """Refuses only where no images at all could give the statistics, so that a narrow, dull domain passes."""
    first = next(iter(remembered_inputs(teacher.graph)), None)
    # A batch norm that was never trained remembers nothing.
    if first is None or not first.mean.any():
        return
    stem, stated = teacher.graph.ending_at(first.result), teacher.description.native.convention
    if not stem.nodes or len(stem.layers()) > 1 or _is_possible(stem, first, stated, stated):
        return
    others = {
        options: replace(stated, mean=mean, std=std, input_range=white)  # type: ignore[arg-type]
        for options, (mean, std, white) in _USUAL.items()
        if len(mean) <= stem.input_shape[0]
    }
    fitting = [options for options, other in others.items() if _is_possible(stem, first, stated, other)]
    advice = f"These would fit: {'; or '.join(fitting)}" if fitting else "Check how the images were scaled in training"
    raise InputError(
        f"the normalisation (0 to {stated.input_range}, mean {list(stated.mean)}, std {list(stated.std)}) cannot be "
        f"the one that the teacher was trained with: no images give the statistics of its first batch norm. {advice}"
    )


def _is_possible(stem: Graph, stored: BatchNormStatistics, stated: Convention, tried: Convention) -> bool:
    network, channels = Network(stem, fixed=stem.tensors), stem.input_shape[0]

    def response(images: Tensor) -> Tensor:
        return network(stated.undo(tried.apply(images))).flatten(2)

    # Flat images: black, each colour alone, and grey.
    colours = torch.cat([torch.zeros(1, channels), torch.eye(channels), torch.full((1, channels), 0.5)])
    if network(torch.zeros(1, *stem.input_shape)).ndim != 4:
        return True
    black, *alone, grey = response(colours[:, :, None, None].expand(-1, *stem.input_shape)).mean(2)
    slopes = torch.stack(alone, 1) - black[:, None]
    if not torch.allclose(grey, black + slopes.sum(1) / 2, atol=1e-3 * float(slopes.abs().max() + black.abs().max())):
        return True  # It is not linear up to here.

    # The nearest that a mean colour within range comes to the stored means, beside the nearest of any colour.
    spread = stored.variance.sqrt() + 0.1 * stored.variance.mean().sqrt() + 1e-12
    slopes, wanted = slopes / spread[:, None], (stored.mean - black) / spread
    ridge = 1e-4 * slopes.square().sum() * torch.eye(channels) + 1e-12
    colour = 0.5 + torch.linalg.solve(slopes.T @ slopes + ridge, slopes.T @ (wanted - slopes.sum(1) / 2))
    free, bounded = (
        (slopes @ c - wanted).square().mean().sqrt() for c in (colour, colour.clamp(-_MEAN_SLACK, 1 + _MEAN_SLACK))
    )
    if bounded > 2 * free + _UNEXPLAINED:
        return False

    # No channel can vary by more than half the gap between its most and its least exciting image.
    with torch.enable_grad():
        image = torch.full((1, *stem.input_shape), 0.5, requires_grad=True)
        outputs = network(stated.undo(tried.apply(image)))[0]
        centre = outputs[:, outputs.shape[1] // 2, outputs.shape[2] // 2]
        chosen = stored.variance.argsort(descending=True)[:5].tolist()
        reach = [torch.autograd.grad(centre[c], image, retain_graph=True)[0].abs().sum() / 2 for c in chosen]
    return bool((stored.variance[chosen].sqrt() / torch.stack(reach)).median() <= _SPREAD_SLACK)
