"""All the images that a student trains on, and each kind's share of a batch."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stillhouse.images.bank import Bank

# One synthesized image is drawn as often as this many arbitrary ones.
_SYNTHESIZED_WORTH = 8.0


@dataclass(frozen=True)
class Sampler:
    """Where the arbitrary images are `far` from the teacher's data, synthesized ones take their place."""

    arbitrary: Bank
    synthesized: Bank
    own: Bank
    own_share: float
    far: bool = False

    @property
    def _plain(self) -> Bank:
        return self.synthesized if self.far or not len(self.arbitrary) else self.arbitrary

    def sample(self, count: int, synthesized_worth: float = _SYNTHESIZED_WORTH) -> tuple[Tensor, Tensor]:
        """Bytes and labels, in random order."""
        worth = synthesized_worth * len(self.synthesized)
        synthesized_share = (1 - self.own_share) * worth / (worth + len(self.arbitrary))
        # Counted on the host, so that a GPU is never waited for.
        offset = float(torch.rand(()))
        own, own_or_synthesized = (
            min(int(count * s + offset), count) for s in (self.own_share, self.own_share + synthesized_share)
        )
        counts = (
            (self.own, own),
            (self.synthesized, own_or_synthesized - own),
            (self._plain, count - own_or_synthesized),
        )
        images, labels = (torch.cat(parts) for parts in zip(*(bank.sample(n) for bank, n in counts if n), strict=True))
        order = torch.randperm(count, device=images.device)
        return images[order], labels[order]

    def starts(self, classes: Tensor) -> Tensor:
        """An image for synthesis to start from, for each of `classes`: one of that class where there is any."""
        count, device = len(classes), classes.device

        def of_class(bank: Bank) -> Tensor:
            scores = (bank.labels == classes[:, None]) + torch.rand(count, len(bank), device=device)
            return bank.images[scores.argmax(1)]

        if not self.own_share:
            return of_class(self._plain)
        is_own = torch.rand(count, 1, 1, 1, device=device) < self.own_share
        return torch.where(is_own, of_class(self.own), of_class(self._plain))

    def to(self, device: torch.device) -> "Sampler":
        """A copy, to which images can be added."""
        banks = self.arbitrary.to(device), self.synthesized.to(device), self.own.to(device)
        return replace(self, arbitrary=banks[0], synthesized=banks[1], own=banks[2])
