"""What Stillhouse needs of a runtime. Each is one file, listed in `target.py`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np
import onnx
from torch import Tensor

from stillhouse.runtime.int8_writer import Int8Writer

Session = Callable[[np.ndarray], np.ndarray]


class Engine(ABC):
    title: ClassVar[str]
    writer: ClassVar[type[Int8Writer]]  # It spells int8 as this runtime's kernels like it.
    int8_channels: ClassVar[int]  # Those kernels work on so many channels at once.

    @abstractmethod
    def is_installed(self) -> bool: ...

    @abstractmethod
    def session(self, model: onnx.ModelProto, shape: Sequence[int], threads: int) -> Session:
        """From an input of that shape to the first output."""

    @abstractmethod
    def logits(self, model: onnx.ModelProto, images: Tensor) -> Tensor:
        """`images` are bytes."""
