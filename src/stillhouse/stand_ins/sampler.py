"""All the images that a student trains on, and each kind's share of a batch."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stillhouse.images.bank import Bank


@dataclass(frozen=True)
class Sampler:
    """Where the arbitrary images are `far` from the teacher's data, synthesized ones take their place.

    One synthesized image is drawn as often as `worth` arbitrary ones.
    """

    arbitrary: Bank
    synthesized: Bank
    own: Bank
    own_share: float
    far: bool = False
    worth: float = 8.0

    @property
    def _plain(self) -> Bank:
        return self.synthesized if (self.far and len(self.synthesized)) or not len(self.arbitrary) else self.arbitrary

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Bytes and labels, in random order."""
        worth = self.worth * len(self.synthesized)
        synthesized_share = (1 - self.own_share) * worth / max(worth + len(self.arbitrary), 1)
        # Counted on the host, so that a GPU is never waited for.
        offset = float(torch.rand(()))
        own, own_or_synthesized = (
            min(int(count * s + offset), count) for s in (self.own_share, self.own_share + synthesized_share)
        )
        counts = (
            (self.own.sample_evenly, own),
            (self.synthesized.sample, own_or_synthesized - own),
            (self._plain.sample, count - own_or_synthesized),
        )
        images, labels = (torch.cat(parts) for parts in zip(*(draw(n) for draw, n in counts if n), strict=True))
        order = torch.randperm(count, device=images.device)
        return images[order], labels[order]

    def starts(self, classes: Tensor) -> Tensor:
        """An image for synthesis to start from, for each of `classes`: one of that class where there is any.

        It is never one of the user's, which could be recognised in the result.
        """
        bank = self._plain
        scores = (bank.labels == classes[:, None]) + torch.rand(len(classes), len(bank), device=classes.device)
        return bank.images[scores.argmax(1)]

    def to(self, device: torch.device) -> "Sampler":
        """A copy, to which images can be added."""
        banks = self.arbitrary.to(device), self.synthesized.to(device), self.own.to(device)
        return replace(self, arbitrary=banks[0], synthesized=banks[1], own=banks[2])
