"""Rearranges a convolution that reads few channels. The fast int8 kernels take them in fours."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from stillhouse.runtime.writer import Writer


def in_fours(w: Writer, x: str, sides: tuple[int, ...], numbers: Tensor, window: dict[str, Any]) -> tuple[str, Tensor]:
    """The input and the weights of the same convolution. `window` is changed to suit them."""
    kernel, pads = window["kernel_shape"], window["pads"][:2]
    is_halving = window["strides"] == [2, 2] and window["dilations"] == [1, 1] and not any(side % 2 for side in sides)
    if not is_halving or min(kernel) < 4:
        spare = -numbers.shape[1] % 4
        return w.emit("Pad", x, w.integers([0, 0, 0, 0, 0, spare, 0, 0])), F.pad(numbers, (0, 0, 0, 0, 0, spare))
    # Each square of four pixels becomes one, and zeros line the kernel up with the squares.
    before = [pad % 2 for pad in pads]
    after = [(size + extra) % 2 for size, extra in zip(kernel, before, strict=True)]
    numbers = F.pad(numbers, (before[1], after[1], before[0], after[0]))
    numbers = numbers.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).permute(0, 3, 5, 1, 2, 4).flatten(1, 3)
    leading = [(pad + 1) // 2 for pad in pads]
    outputs = [(sides[axis] + 2 * pads[axis] - kernel[axis]) // 2 + 1 for axis in (0, 1)]
    trailing = [outputs[a] - 1 + numbers.shape[2 + a] - sides[a] // 2 - leading[a] for a in (0, 1)]
    window |= {"kernel_shape": list(numbers.shape[2:]), "strides": [1, 1], "pads": leading + trailing}
    return w.emit("SpaceToDepth", x, blocksize=2), numbers
