"""All the images that a student trains on, and each kind's share of a batch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.images.bank import Bank

# One synthesized image is drawn as often as this many arbitrary ones.
_SYNTHESIZED_WORTH = 8.0


@dataclass(frozen=True)
class Sampler:
    arbitrary: Bank
    synthesized: Bank
    own: Bank
    own_share: float

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Bytes and labels, in random order."""
        worth = _SYNTHESIZED_WORTH * len(self.synthesized)
        synthesized_share = (1 - self.own_share) * worth / (worth + len(self.arbitrary))
        # Counted on the host, so that a GPU is never waited for.
        offset = float(torch.rand(()))
        own, own_or_synthesized = (
            min(int(count * s + offset), count) for s in (self.own_share, self.own_share + synthesized_share)
        )
        synthesized = own_or_synthesized - own
        counts = {self.own: own, self.synthesized: synthesized, self.arbitrary: count - own - synthesized}
        drawn = [(bank if len(bank) else self.synthesized).sample(n) for bank, n in counts.items() if n]
        images, labels = (torch.cat(parts) for parts in zip(*drawn, strict=True))
        order = torch.randperm(count, device=images.device)
        return images[order], labels[order]

    def starts(self, classes: Tensor) -> Tensor:
        """An image for synthesis to start from, for each of `classes`: one of that class where there is any."""
        count, device = len(classes), classes.device

        def of_class(bank: Bank) -> Tensor:
            scores = (bank.labels == classes[:, None]) + torch.rand(count, len(bank), device=device)
            return bank.images[scores.argmax(1)]

        if not self.own_share:
            return of_class(self.arbitrary)
        is_own = torch.rand(count, 1, 1, 1, device=device) < self.own_share
        return torch.where(is_own, of_class(self.own), of_class(self.arbitrary))

    def to(self, device: torch.device) -> "Sampler":
        """A copy, to which images can be added."""
        return Sampler(self.arbitrary.to(device), self.synthesized.to(device), self.own.to(device), self.own_share)
