"""The images that a student trains on, each with its class."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def to_bytes(images: Tensor) -> Tensor:
    return (images.detach().clamp(0, 1) * 255).round().to(torch.uint8)


class Bank:
    """Holds at most `capacity` images, as bytes. Once it is full, new images replace the oldest."""

    def __init__(self, capacity: int, shape: Sequence[int], device: torch.device) -> None:
        self._images = torch.empty(capacity, *shape, dtype=torch.uint8, device=device)
        self._labels = torch.empty(capacity, dtype=torch.long, device=device)
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, len(self._images))

    @property
    def images(self) -> Tensor:
        return self._images[: len(self)]

    @property
    def labels(self) -> Tensor:
        return self._labels[: len(self)]

    def add(self, images: Tensor, labels: Tensor) -> None:
        capacity = len(self._images)
        slots = (self.added + torch.arange(len(images), device=self._images.device)[-capacity:]) % capacity
        self._images[slots], self._labels[slots] = images[-capacity:], labels[-capacity:]
        self.added += len(images)

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        chosen = torch.randint(len(self), (count,), device=self._images.device)
        return self._images[chosen], self._labels[chosen]

    def sample_evenly(self, count: int) -> tuple[Tensor, Tensor]:
        """Each class as often as any other, but for one whose images are so few that they would be learned by heart."""
        chosen = torch.multinomial(1 / self.labels.bincount()[self.labels].clamp_min(3), count, replacement=True)
        return self._images[chosen], self._labels[chosen]

    @staticmethod
    def of(images: Tensor, labels: Tensor, device: torch.device) -> "Bank":
        bank = Bank(max(len(images), 1), images.shape[1:], device)
        bank.add(images.to(device), labels.to(device))
        return bank

    def to(self, device: torch.device) -> "Bank":
        """A copy."""
        bank = Bank(len(self._images), self._images.shape[1:], device)
        bank.added = self.added
        bank.images.copy_(self.images)
        bank.labels.copy_(self.labels)
        return bank

    def __getstate__(self) -> dict[str, Any]:
        """Without the empty slots, which hold whatever was in memory."""
        images, labels = self.images.to("cpu", copy=True), self.labels.to("cpu", copy=True)
        return {"images": images, "labels": labels, "added": self.added, "capacity": len(self._images)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Bank.__init__(self, state["capacity"], state["images"].shape[1:], torch.device("cpu"))
        self.added = state["added"]
        self.images.copy_(state["images"])
        self.labels.copy_(state["labels"])
