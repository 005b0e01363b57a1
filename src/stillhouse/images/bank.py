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

    @staticmethod
    def of(images: Tensor, labels: Tensor, device: torch.device) -> "Bank":
        bank = Bank(max(len(images), 1), images.shape[1:], device)
        bank.add(images.to(device), labels.to(device))
        return bank

    def state_dict(self) -> dict[str, Any]:
        images, labels = self.images.to("cpu", copy=True), self.labels.to("cpu", copy=True)
        return {"images": images, "labels": labels, "added": self.added, "capacity": len(self._images)}

    @staticmethod
    def restored(state: dict[str, Any], device: torch.device) -> "Bank":
        bank = Bank(state["capacity"], state["images"].shape[1:], device)
        bank.added = state["added"]
        bank.images.copy_(state["images"])
        bank.labels.copy_(state["labels"])
        return bank
