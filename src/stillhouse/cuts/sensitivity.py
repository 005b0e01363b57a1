"""How each result varies over images, and how much the teacher's answer depends on it.

An error e in a result costs about eᵀ G e, where G is the covariance of the gradients there. One forward and one
backward pass give that for every place at once, so all cuts are priced on one scale without trying any of them.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.graph.landmarks import last_features
from stillhouse.graph.network import Network, value_shapes
from stillhouse.graph.structure import Graph

# Removing channels or blocks does several times the harm that is foreseen; factoring does about that harm.
REMOVAL_CAUTION = 3.0
_MAX_ROWS = 4096
# Moments take memory as the square of the channels, and time as the cube. Wider results are left whole.
WIDEST = 6144


@dataclass(frozen=True)
class Site:
    """Channels to watch in a result. `columns` is channels × indices; None is every index, one channel each.

    With `derived`, the spread is that of what it makes from the tensors and the result `source`.
    """

    result: str
    dim: int
    columns: Tensor | None = None
    source: str | None = None
    derived: Callable[[Mapping[str, Tensor]], Tensor] | None = None

    def rows(self, value: Tensor) -> Tensor:
        rows = value.detach().movedim(self.dim, -1).reshape(-1, value.shape[self.dim])
        return rows if self.columns is None else rows[:, self.columns.T].flatten(0, 1)


@dataclass(frozen=True)
class Change:
    """`changed` gives another value for a result, from the tensors and the result `source`."""

    result: str
    source: str
    changed: Callable[[Mapping[str, Tensor]], Tensor]


@dataclass(frozen=True)
class Moments:
    mean: Tensor
    covariance: Tensor
    gradients: Tensor


def some(rows: Tensor, most: int = _MAX_ROWS) -> Tensor:
    return rows[torch.randint(len(rows), (most,))] if len(rows) > most else rows


def products(rows: Tensor) -> Tensor:
    """rowsᵀ·rows. It is symmetric, so of a large one only the blocks on and above the diagonal are computed."""
    if rows.shape[1] < 256:
        return rows.T @ rows
    left, right = rows.tensor_split(2, 1)
    across = left.T @ right
    return torch.cat([torch.cat([products(left), across], 1), torch.cat([across.T, products(right)], 1)])


def spread(rows: Tensor, gradients: Tensor) -> Moments:
    mean = rows.mean(0)
    return Moments(mean, products(rows - mean) / len(rows), gradients.to(rows.device))


def _shrunk(matrix: Tensor, samples: int) -> Tensor:
    """Few samples make channels look more alike than they are: trust the off-diagonal part less."""
    trust = samples / (samples + len(matrix))
    return trust * matrix + (1 - trust) * matrix.diagonal().diag()


def measure(
    graph: Graph, images: Tensor, sites: Mapping[Hashable, Site | Change], batch: int
) -> dict[Hashable, Moments | float]:
    """The moments of each site, and the error of each change. `images` are bytes."""
    network = Network(graph, fixed=graph.tensors).to(images.device)
    features = last_features(graph, value_shapes(graph))
    watched = sorted({features, *(site.result for site in sites.values())})
    sources = {site.source for site in sites.values() if site.source}
    sums: dict[Hashable, list[Tensor]] = {}
    for chunk in images.split(batch):
        chunk = (chunk / 255).contiguous(memory_format=torch.channels_last)
        logits, values = network.tapped(chunk.requires_grad_(), {*watched, *sources})
        centred = logits - logits.mean(1, keepdim=True) if logits.shape[1] > 1 else logits
        probe = _random_projection(values[features]) + _random_projection(centred)
        found = torch.autograd.grad(probe, [values[name] for name in watched], materialize_grads=True)
        gradients, values = dict(zip(watched, found, strict=True)), network.named_tensors() | values
        for key, site in sites.items():
            terms = _terms(site, values, gradients[site.result], _MAX_ROWS * len(chunk) // len(images) * 2)
            sums[key] = [a.add_(b) for a, b in zip(sums[key], terms, strict=True)] if key in sums else terms
    measured: dict[Hashable, Moments | float] = {}
    for key, site in sites.items():
        if isinstance(site, Change):
            measured[key] = float(sums.pop(key)[0]) / len(images)
            continue
        count, first, second, slopes = (term.cpu() for term in sums.pop(key))
        mean = first / count
        covariance = second / count - mean.outer(mean)
        # Shrinking would add directions that the layer behind a derived value cannot give.
        covariance = covariance if site.derived else _shrunk(covariance, int(count))
        measured[key] = Moments(mean, covariance, _shrunk(slopes / len(images), int(count)))
    return measured


@torch.no_grad()
def _terms(site: Site | Change, values: Mapping[str, Tensor], gradient: Tensor, most_rows: int) -> list[Tensor]:
    if isinstance(site, Change):
        effects = (site.changed(values) - values[site.result]).mul_(gradient)
        return [effects.sum(list(range(1, effects.ndim))).square().sum()]
    rows = some(site.rows(site.derived(values) if site.derived else values[site.result]), most_rows)
    all_slopes = site.rows(gradient)
    slopes = some(all_slopes, most_rows)
    return [torch.tensor(len(rows)), rows.sum(0), products(rows), products(slopes) * (len(all_slopes) / len(slopes))]


def _random_projection(value: Tensor) -> Tensor:
    """The squared change of this, on average, is the value's squared change relative to its size."""
    size = (value.detach().square().sum() / len(value)).sqrt().clamp_min(1e-12)
    return (value * torch.randn_like(value)).sum() / size
