"""Reads checkpoints as people save them, without unpickling objects."""

import argparse
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from stillhouse.errors import InputError, first_line
from stillhouse.limits import check_model_size

_MAX_NESTING = 5


class _Skipped:
    """Stands in for a value beside the weights, so that its own class never sees the file's bytes."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


_SKIPPED_NAMES = (
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{home}.{name}" for home in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")),
    *(f"datetime.{name}" for name in ("date", "datetime", "timedelta", "timezone")),
    *(f"builtins.{name}" for name in ("dict", "float", "int", "list", "range")),
)
_HARMLESS: list[Any] = [
    argparse.Namespace,
    SimpleNamespace,
    *((_Skipped, name) for name in _SKIPPED_NAMES),
    # Training histories. PyTorch's reader fills only plain containers.
    (lambda *_: {}, "collections.defaultdict"),
    (lambda *_: [], "collections.deque"),
]


@dataclass(frozen=True)
class Checkpoint:
    """A weights file, read when first needed. `key` chooses among several sets of weights in it."""

    path: Path
    key: str | None = None

    @cached_property
    def containers(self) -> list[dict[str, Tensor]]:
        """The tensors of each dictionary in the file, under their whole paths, such as `state_dict.fc.bias`."""
        found = ({name: value for name, value in each.items() if isinstance(value, Tensor)} for each in self._entries())
        if containers := [tensors for tensors in found if tensors]:
            return containers
        raise InputError(f"{self.path} holds no named tensors: save the model's state_dict()")

    @property
    def lists(self) -> dict[str, Sequence[Tensor]]:
        """Tensors without names, by the path of their list. Some libraries save an average of the weights so."""
        values = ((name, value) for each in self._entries() for name, value in each.items())
        lists = ((name, value) for name, value in values if isinstance(value, list | tuple) and value)
        return {name: value for name, value in lists if all(isinstance(item, Tensor) for item in value)}

    def _entries(self) -> Iterator[dict[str, Any]]:
        return _dictionaries(self._content, "", _MAX_NESTING)

    @property
    def arguments(self) -> dict[str, Any]:
        """The command line of the training script, where it saved one."""
        saved = self._content.get("args")
        return dict(saved if isinstance(saved, Mapping) else getattr(saved, "__dict__", {}))

    @cached_property
    def _content(self) -> Mapping[Any, Any]:
        if not self.path.is_file():
            raise InputError(f"the weights file {self.path} does not exist")
        try:
            content = _read(self.path)
        except InputError:
            raise
        except pickle.UnpicklingError as error:
            found = re.search(r"GLOBAL (\S+)", str(error))
            raise InputError(
                f"{self.path} is not a file of plain tensors{f' (it holds a {found[1]})' if found else ''}, and "
                "opening pickled objects could run code. Save the model's state_dict() instead, or give a pickled "
                "module as the TEACHER with --trust"
            ) from error
        except Exception as error:
            if isinstance(error, MemoryError) or "allocate memory" in str(error):
                check_model_size(self.path.stat().st_size)
                raise InputError(f"there is not enough memory to open {self.path}") from error
            raise InputError(f"{self.path} is truncated, or is no weights file: {first_line(error)}") from error
        if isinstance(content, list | tuple):
            return {place: each for place, each in enumerate(content) if isinstance(each, Mapping)}
        return content if isinstance(content, Mapping) else {}


def _read(path: Path) -> Any:
    if path.suffix.lower() == ".safetensors":
        return load_file(path)
    # An optimiser's state can be most of a file. Mapped, it is never read.
    if not (mappable := _is_uncompressed_zip(path)):
        check_model_size(path.stat().st_size)
    with torch.serialization.safe_globals(_HARMLESS):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)


def _is_uncompressed_zip(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())
    except zipfile.BadZipFile:
        return False


def _dictionaries(content: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[dict[str, Any]]:
    yield {f"{prefix}{name}": value for name, value in content.items()}
    for name, value in content.items():
        if depth and isinstance(value, Mapping):
            yield from _dictionaries(value, f"{prefix}{name}.", depth - 1)
