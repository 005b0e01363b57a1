"""Splits a layer into a narrow one that looks down the image, and one that looks across it.

Each column of a kernel adds its own part to the output. A few directions carry most of those parts, and the narrow
layer computes only these. A linear or pointwise layer has one column, and so this is its plain low-rank form.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod

import torch
from torch import Tensor

from stillhouse.cuts.protocol import NARROW, Cut, Depths, Draft, Place, Prices, smaller_widths
from stillhouse.cuts.sensitivity import Moments, Site, some, spread
from stillhouse.cuts.units import channel_dim, dense_layers
from stillhouse.graph.cost import Call, Shapes
from stillhouse.graph.folding import with_bias
from stillhouse.graph.network import evaluate_node
from stillhouse.graph.structure import Node, Ref

# The correlation of features one column apart.
_NEIGHBOURS = 0.5
# Real images wake directions that made-up ones do not: each that the weights allow gets this share of the spread.
_UNSEEN = 0.1
_PLAIN = {"stride": 1, "padding": 0, "dilation": 1}
_WIDEST, _ROWS = 2048, 8192


class Factor(Cut):
    key = "ranks"

    def find_places(self) -> dict[str, Place]:
        # The first and last layers are cheap, and every error in them reaches the answer.
        inner = {n.name: (n, self.shapes[n["weight"]]) for n in dense_layers(self.graph)[1:-1] if self.is_free([n])}
        self.layers = {name: n for name, (n, shape) in inner.items() if 8 <= shape[0] <= _WIDEST / column_count(shape)}
        self.parts: Mapping[Hashable, Moments] = {}
        ranks = {name: smaller_widths(full_rank(inner[name][1]), self.multiple) for name in self.layers}
        return {name: Place(depths, frozenset([name])) for name, depths in ranks.items()}

    def sites(self) -> dict[Hashable, Site]:
        return {
            name: Site(
                name, channel_dim(n, len(self.shapes[name])), source=n["input"], derived=partial(column_parts, n)
            )
            for name, n in self.layers.items()
        }

    def price(self, moments: Mapping[Hashable, Moments]) -> Prices:
        self.parts, errors = moments, {}
        for name, layer in self.layers.items():
            lost = spectrum(moments[name], self.graph.tensors[layer["weight"]])
            errors[name] = {rank: float(lost[rank:].sum()) for rank in self.places[name].depths}
        return errors

    def recost(self, node: Node, calls: list[Call], depths: Depths, shapes: Shapes) -> list[Call]:
        if (rank := depths.get(node.name)) is None:
            return calls
        (whole,), (outputs, *fan_in), columns = calls, shapes[node["weight"]], column_count(shapes[node["weight"]])
        read, taps = whole.elements / outputs * rank, prod(fan_in) / columns
        # Only the second layer strides across.
        narrow = read * shapes[node["input"]][-1] / shapes[node.name][-1] if columns > 1 else read
        return [
            whole._replace(macs=narrow * taps, elements=narrow, weights=rank * taps, outputs_kept=1.0),
            whole._replace(macs=read * columns * outputs, weights=rank * columns * outputs, inputs_kept=1.0),
        ]

    def apply(self, draft: Draft, depths: Depths) -> Draft:
        splits = {name: partial(self._split, rank, draft.kept.get(name)) for name, rank in depths.items()}
        return replace(draft, splits=draft.splits | splits)

    def describe(self, depths: Depths) -> str:
        return f"{len(depths)} layer(s) factored"

    def _split(
        self,
        rank: int,
        kept: tuple[int, Tensor] | None,
        layer: Node,
        values: dict[str, Tensor],
        shapes_only: bool = False,
    ) -> tuple[Node, Node]:
        if shapes_only:
            parts = torch.eye(len(_by_column(values[layer["weight"]])), rank)
            return _halves(layer, parts, parts.T, torch.zeros(len(parts)), values)
        shape = self.shapes[layer["weight"]]
        count = shape[0] * column_count(shape)
        whole = self.parts.get(layer.name) or Moments(torch.zeros(count), torch.eye(count), torch.eye(shape[0]))
        outputs = kept[1] if kept else torch.arange(shape[0])
        gradients = whole.gradients[outputs][:, outputs]
        if layer["input"] in values:
            parts = column_parts(layer, values)
            rows = some(Site(layer.name, channel_dim(layer, parts.ndim)).rows(parts), _ROWS)
            return factored(layer, rank, spread(rows, gradients), values)
        own = (torch.arange(0, count, shape[0])[:, None] + outputs).flatten()
        return factored(layer, rank, Moments(whole.mean[own], whole.covariance[own][:, own], gradients), values)


def column_count(weight_shape: Sequence[int]) -> int:
    return weight_shape[3] if len(weight_shape) == 4 else 1


def full_rank(weight_shape: Sequence[int]) -> int:
    """Ranks from here up save nothing."""
    outputs, columns = weight_shape[0], column_count(weight_shape)
    inputs = prod(weight_shape[1:]) // columns
    return outputs if columns == 1 else inputs * outputs * columns // (inputs + outputs * columns) + 1


def _along(layer: Node, axis: int, columns: int) -> Node:
    """The layer with its stride, padding and dilation on one axis only: 0 is down, and 1 across."""
    if layer.op != "conv2d":
        return layer
    # With one column, the narrow layer can take the whole stride.
    own = [axis] if columns > 1 else [0, 1] if axis == 0 else []
    return layer.with_args(
        **{name: [(layer.args[name] * 2)[i] if i in own else plain for i in (0, 1)] for name, plain in _PLAIN.items()}
    )


def _by_column(weight: Tensor) -> Tensor:
    """The weights of a layer with an output for each column of each filter."""
    return weight if column_count(weight.shape) == 1 else weight.permute(3, 0, 1, 2).flatten(0, 1)[..., None]


def column_parts(layer: Node, values: Mapping[str, Tensor]) -> Tensor:
    """What each column of each filter adds to the output. `values` holds the layer's input and weight."""
    weight = values[layer["weight"]]
    first = _along(layer, 0, column_count(weight.shape)).with_args(bias=None)
    return evaluate_node(first, dict(values), 0, weight=_by_column(weight))


def _root(gradients: Tensor, columns: int) -> Tensor:
    """L, with L·Lᵀ = G over the parts. No direction counts as free: the images that measured G were not real ones."""
    places = torch.arange(columns, device=gradients.device)
    floor = torch.eye(len(gradients), device=gradients.device) * (0.1 * gradients.diagonal().mean() + 1e-20)
    across, down = (
        torch.linalg.cholesky(m) for m in (_NEIGHBOURS ** (places - places[:, None]).abs(), gradients + floor)
    )
    return torch.kron(across.contiguous(), down.contiguous())


def _weighed(parts: Moments, weight: Tensor, root: Tensor) -> tuple[Tensor, Tensor | None]:
    """Lᵀ·C·L for the parts' covariance C. A layer that widens reaches few directions: it is then in their basis."""
    filters = _by_column(weight).flatten(1)
    basis = torch.linalg.qr(root.T @ filters).Q if 2 * filters.shape[1] <= len(filters) else None
    root = root if basis is None else root @ basis
    possible = root.T @ filters
    unseen = _UNSEEN * parts.covariance.trace() / filters.square().sum().clamp_min(1e-20)
    return root.T @ parts.covariance @ root + unseen * possible @ possible.T, basis


def spectrum(parts: Moments, weight: Tensor) -> Tensor:
    """The error of leaving out each direction, largest first."""
    root = _root(parts.gradients, column_count(weight.shape))
    return torch.linalg.eigvalsh(_weighed(parts, weight, root)[0]).flip(0).clamp_min(0)


def factored(layer: Node, rank: int, parts: Moments, tensors: dict[str, Tensor]) -> tuple[Node, Node]:
    """The two layers. Their weights go into `tensors`; the second keeps the layer's names."""
    weight = tensors[layer["weight"]]
    root = _root(parts.gradients, column_count(weight.shape))
    weighed, basis = _weighed(parts, weight, root)
    directions = torch.linalg.eigh(weighed).eigenvectors[:, -rank:]
    directions = directions if basis is None else basis @ directions
    widen, narrow = torch.linalg.solve_triangular(root.T, directions, upper=True), (root @ directions).T
    lengths = widen.norm(dim=0)
    return _halves(layer, widen / lengths, narrow * lengths[:, None], parts.mean, tensors)


def _halves(layer: Node, widen: Tensor, narrow: Tensor, mean: Tensor, tensors: dict[str, Tensor]) -> tuple[Node, Node]:
    layer = with_bias(layer, tensors)
    weight = tensors[layer["weight"]]
    columns, narrow_name, filters = column_count(weight.shape), layer["weight"] + NARROW, _by_column(weight)
    tensors[narrow_name] = (narrow @ filters.flatten(1)).view(-1, *filters.shape[1:])
    across = widen.reshape(columns, len(weight), -1).permute(1, 2, 0)
    tensors[layer["weight"]] = (across[:, :, None] if weight.ndim == 4 else across[..., 0]).contiguous()
    lost = mean - widen @ (narrow @ mean)
    tensors[layer["bias"]] = tensors[layer["bias"]] + lost.view(columns, -1).sum(0)
    first = with_bias(_along(layer, 0, columns).with_args(weight=Ref(narrow_name), bias=None), tensors)
    name = layer.name + NARROW
    return Node(name, first.op, first.args), _along(layer, 1, columns).with_args(input=Ref(name))
