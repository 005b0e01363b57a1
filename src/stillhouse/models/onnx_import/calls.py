"""What an operator's implementation is given."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal

import onnx_ir as ir
import torch
from torch import Tensor

from stillhouse.errors import InputError

# How a quantised activation is run: as in the float graph, kept within its range, or also rounded as in the file.
Fidelity = Literal["float", "saturated", "rounded"]


@dataclass(frozen=True)
class Call:
    """One node with its inputs. `varying` are the values that depend on the pixels, and `batch` is the file's own.

    A quantiser that rounds notes in `overshoots` how far values have passed its range.
    """

    node: ir.Node
    inputs: list[Any]
    opset: int
    varying: Collection[ir.Value]
    batch: int
    fidelity: Fidelity
    overshoots: dict[ir.Node, float]

    def __getitem__(self, index: int) -> Any:
        """None for an optional input that is left out."""
        return self.inputs[index] if index < len(self.inputs) else None

    def varies(self, index: int) -> bool:
        return index < len(self.inputs) and self.node.inputs[index] in self.varying

    def attribute(self, name: str, default: Any = None) -> Any:
        found = self.node.attributes.get(name)
        if found is None:
            return default
        return list(found.value) if isinstance(found.value, list | tuple) else found.value

    def setting(self, name: str, index: int, default: Any = None) -> Any:
        """A number or list that is an attribute in old opsets, and an input in new ones."""
        if self[index] is None:
            return self.attribute(name, default)
        if self.varies(index):
            raise self.unsupported(f"{name} computed from the image")
        return self[index].tolist()

    def number(self, name: str, index: int, default: Any = None) -> Any:
        value = self.setting(name, index, default)
        return value[0] if isinstance(value, list) else value

    def unsupported(self, what: str) -> InputError:
        return InputError(f"the ONNX operator {self.node.op_type} is not supported with {what}")


Table = dict[str, Callable[[Call], Any]]


def torch_dtype(dtype: ir.DataType) -> torch.dtype:
    """Every float is float32. Narrow integers keep their type, which gives the range of what they quantise."""
    narrow = {"UINT8": torch.uint8, "INT8": torch.int8, "UINT16": torch.uint16, "INT16": torch.int16}
    narrow |= {"UINT4": torch.uint8, "INT4": torch.int8, "BOOL": torch.bool}
    return narrow.get(dtype.name, torch.float32 if dtype.is_floating_point() else torch.int64)


def as_tensor(stored: ir.TensorProtocol) -> Tensor:
    dtype = torch_dtype(stored.dtype)
    return torch.from_numpy(stored.numpy().astype(str(dtype).removeprefix("torch.")))
