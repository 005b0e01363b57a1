"""What a loader found: a module, and whatever its source says about it."""

from dataclasses import dataclass
from typing import Literal

from torch import nn

from stillhouse.images.framing import Framing
from stillhouse.models.classifier import Outputs


@dataclass
class Source:
    """A field is None where the source is silent. Nothing here is a guess."""

    module: nn.Module
    input_shape: tuple[int, int, int] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    layout: Literal["nchw", "nhwc"] | None = None
    channel_order: Literal["rgb", "bgr"] | None = None
    framing: Framing | None = None
    classes: tuple[str, ...] | None = None
    outputs: Outputs | None = None
    input_name: str = "image"
    output_name: str = "logits"
    input_dtype: Literal["float32", "float16", "uint8"] = "float32"
