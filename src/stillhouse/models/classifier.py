"""A classifier: a graph, how to prepare its images, and what its answers mean."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from stillhouse.graph.structure import Graph
from stillhouse.images.framing import Framing
from stillhouse.models.conventions import Convention

DESCRIPTION_KEY = "stillhouse"  # In the metadata of our ONNX files.

Outputs = Literal["softmax", "sigmoid"]
Emits = Literal["logits", "probabilities", "log-probabilities"]


@dataclass(frozen=True)
class Native:
    """The teacher's own input and output. The graph hides them; `export --like-teacher` brings them back."""

    convention: Convention
    emits: Emits = "logits"
    input_name: str = "image"
    output_name: str = "logits"
    input_dtype: Literal["float32", "float16", "uint8"] = "float32"
    output_dtype: Literal["float32", "float16"] | None = None  # None: float16 only if the input is.
    # Sizes after the batch axis. The input's are given only where it has no channel axis.
    output_shape: tuple[int, ...] | None = None
    input_shape: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Description:
    """Everything about a classifier but its graph."""

    input_shape: tuple[int, int, int]
    logits: int
    outputs: Outputs
    classes: tuple[str, ...] | None
    framing: Framing
    native: Native

    @property
    def class_count(self) -> int:
        return max(self.logits, 2)

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.classes or tuple(map(str, range(self.class_count)))

    @property
    def multi_label(self) -> bool:
        return self.outputs == "sigmoid" and self.logits > 1

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.multi_label else class_logits(logits).softmax(1)


@dataclass(frozen=True)
class Classifier:
    graph: Graph
    description: Description


def class_logits(logits: Tensor) -> Tensor:
    """One logit for yes or no is two classes, with the logit of "no" held at zero."""
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


def top_class(logits: Tensor) -> Tensor:
    return class_logits(logits).argmax(1)
