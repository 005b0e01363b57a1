"""Sets the planner's cuts at each image size against each other."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from stillhouse.cuts.options import Anatomy, Options, unpriced
from stillhouse.cuts.planning import Cuts, Offer, Planner, Tariff
from stillhouse.cuts.rescaling import Size, rescaled, smaller_sizes
from stillhouse.cuts.surgery import Carved, cut
from stillhouse.graph.hardware import Hardware
from stillhouse.graph.network import value_shapes
from stillhouse.training.losses import logit_error

_EVEN_SIDE = 80


class Choices:
    """The teacher's anatomy at its own image size (the key None), and at each smaller one that it allows."""

    def __init__(self, anatomy: Anatomy, may_resize: bool, protected: set[str]) -> None:
        self.anatomy, self._protected = anatomy, protected
        self._sizes = smaller_sizes(anatomy.graph) if may_resize else []
        self._anatomies: dict[Size | None, Anatomy | None] = {None: anatomy}
        # With many small images, training mends other cuts better than it mends resizing. A few large ones mend
        # little, and show only part of the harm that other cuts do.
        self._resizing_weight = min((_EVEN_SIDE / min(anatomy.graph.input_shape[1:])) ** 2, 2.0)
        self._errors: dict[Size | None, float] = {None: 0.0}

    def at(self, size: Size | None) -> Anatomy | None:
        if size not in self._anatomies:
            whole = self.anatomy.graph
            graph = rescaled(whole, size) if size and size in self._sizes else None
            if graph and any(
                graph.tensors[n].shape != whole.tensors[n].shape for n in self._protected & whole.tensors.keys()
            ):
                graph = None
            self._anatomies[size] = replace(self.anatomy, graph=graph, shapes=value_shapes(graph)) if graph else None
        return self._anatomies[size]

    def whole(self, tariff: Tariff) -> float:
        return Planner(self.anatomy, Options({}, {}, {}, {}, {}), tariff).whole(tariff)

    def carved(self, options: Options, cuts: Cuts) -> Carved:
        anatomy = self.at(cuts.size)
        assert anatomy is not None
        return cut(anatomy, options, cuts)

    def smallest(self, tariff: Tariff) -> tuple[Offer, Options]:
        """The deepest cuts there are, whatever their error."""
        options = unpriced(self.anatomy, tariff.multiple)
        size, anatomy = next((s, a) for s in [*self._sizes[::-1], None] if (a := self.at(s)))
        offer = Planner(anatomy, options, tariff).plan(0.0)
        return replace(offer, cuts=replace(offer.cuts, size=size)), options

    def use_images(self, images: Tensor, hardware: Hardware, batch: int) -> None:
        """Resizing is priced by trying it on these, which are bytes."""
        self._images, self._hardware, self._batch = images, hardware, batch

    @torch.no_grad()
    def _logits(self, anatomy: Anatomy) -> Tensor:
        network = self._hardware.frozen(anatomy.graph)
        with self._hardware.autocast():
            return torch.cat([network(self._hardware.floats(x)).float() for x in self._images.split(self._batch)])

    @cached_property
    def _full_size_logits(self) -> Tensor:
        return self._logits(self.anatomy)

    def best(self, options: Options, target: float, tariff: Tariff, measure: Tariff | None = None) -> Offer:
        """The least error at a cost of `target` or, where nothing reaches that, the least cost."""
        offers: list[Offer] = []
        for size in [None, *self._sizes]:
            if (anatomy := self.at(size)) is None:
                continue
            if size not in self._errors:
                self._errors[size] = self._resizing_weight * float(
                    logit_error(self._logits(anatomy), self._full_size_logits)
                )
            if any(offer.cost <= target and offer.error < self._errors[size] for offer in offers):
                break
            offer = Planner(anatomy, options, tariff).plan(target, measure)
            offers.append(Offer(replace(offer.cuts, size=size), offer.cost, offer.error + self._errors[size]))
            if offer.cuts == Cuts():
                break
        return min(offers, key=lambda offer: (max(offer.cost, target), offer.error))
