"""Tells a regressor from a classifier with one logit: a classifier has a boundary between yes and no."""

import torch

from stillhouse.errors import InputError
from stillhouse.graph.network import value_shapes
from stillhouse.graph.structure import Graph
from stillhouse.graph.tracing import probe_images, run_graph

_NEAR = 2.0  # A logit this small leaves 12% to the other answer.
_STEPS, _FIRST_STEP, _LAST_STEP = 30, 0.25, 0.01
_MOST_VALUES = 300_000_000  # A backward pass keeps them all.


def refuse_regressor(graph: Graph) -> None:
    """A classifier of a narrow domain may give one answer on all noise, so follow the gradient towards the other."""
    probes = probe_images(2, graph.input_shape)
    numbers = run_graph(graph, probes).flatten()
    side, image = numbers[0].sign(), probes[numbers.abs().argmin()][None]
    if (side * numbers).min() < _NEAR or sum(s.numel() for s in value_shapes(graph).values()) > _MOST_VALUES:
        return
    nearest, direction = float(numbers.abs().min()), torch.zeros_like(image)
    for step in torch.linspace(_FIRST_STEP, _LAST_STEP, _STEPS):
        with torch.enable_grad():
            distance = side * run_graph(graph, image.requires_grad_()).sum()
            (gradient,) = torch.autograd.grad(distance, image)
        nearest = min(nearest, distance.item())
        if nearest < _NEAR:
            return
        direction = direction / 2 + gradient / gradient.abs().mean().clamp_min(1e-30)
        image = (image.detach() - step * direction.sign()).clamp(0, 1)
    raise InputError(
        f"the model looks like a regressor, not a classifier: no image brought its one output nearer to 0 than "
        f"{side * nearest:.3g}. If that output is the logit of yes against no, say so with --outputs sigmoid"
    )
