"""The arrays of an `.npz`. Images too large for memory are read one at a time."""

import math
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from stillhouse.errors import InputError, first_line
from stillhouse.images.pixels import check_pixel_count

MOST_BYTES_IN_MEMORY = 1_000_000_000
# A zip member's own header, which ends with the lengths of the two fields that follow it.
_MEMBER_HEADER = struct.Struct("<26xHH")


@dataclass(frozen=True)
class _Header:
    member: zipfile.ZipInfo
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    length: int

    @property
    def array_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@contextmanager
def _reading(path: Path, key: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"cannot read {key!r} from {path}: {first_line(error)}") from error


def _read_header(path: Path, key: str) -> _Header | None:
    with _reading(path, key), zipfile.ZipFile(path) as archive:
        if f"{key}.npy" not in archive.namelist():
            return None
        with archive.open(member := archive.getinfo(f"{key}.npy")) as stream:
            is_first_version = np.lib.format.read_magic(stream) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            shape, fortran_order, dtype = read(stream)
            header = _Header(member, shape, fortran_order, dtype, stream.tell())
        if not dtype.hasobject and member.file_size < header.length + header.array_bytes:
            raise ValueError("it is truncated")
        return header


def read_array(path: Path, key: str) -> np.ndarray | None:
    if (header := _read_header(path, key)) is None:
        return None
    with _reading(path, key):
        if header.array_bytes > MOST_BYTES_IN_MEMORY:
            raise ValueError(
                f"it takes {header.array_bytes / 1e9:.1f} GB, and the limit in memory is "
                f"{MOST_BYTES_IN_MEMORY / 1e9:g} GB. Images of any size are read from disk if they are saved in C "
                "order with numpy.savez, not savez_compressed"
            )
        with np.load(path, allow_pickle=False) as arrays:
            return arrays[key]


class StoredImages:
    """An array of images that stays on disk."""

    def __init__(self, path: Path, header: _Header) -> None:
        self._path, self._header = path, header
        self._unpacking: IO[bytes] | None = None

    def __len__(self) -> int:
        return self._header.shape[0]

    def __getitem__(self, index: int) -> np.ndarray:
        size = self._header.array_bytes // len(self)
        start = self._header.length + range(len(self))[index] * size
        with _reading(self._path, "images"):
            return np.frombuffer(self._read(start, size), np.uint8).reshape(self._header.shape[1:])

    def _read(self, start: int, size: int) -> bytes:
        member = self._header.member
        if member.compress_type == zipfile.ZIP_STORED:
            # Not through zipfile, whose seek reads everything on the way in Python 3.11.
            with self._path.open("rb") as file:
                file.seek(member.header_offset)
                file.seek(sum(_MEMBER_HEADER.unpack(file.read(_MEMBER_HEADER.size))) + start, 1)
                return file.read(size)
        if self._unpacking is None:
            with zipfile.ZipFile(self._path) as archive:
                self._unpacking = archive.open(member)
        self._unpacking.seek(start)
        return self._unpacking.read(size)


def open_images(path: Path, in_order: bool) -> np.ndarray | StoredImages:
    """N × H × W (× 1 or 3) bytes. A large compressed array can be read only `in_order`."""
    header = _read_header(path, "images")
    if header is None or 0 in header.shape:
        raise InputError(f"{path} holds no images: it needs an array called 'images'")
    if header.dtype != np.uint8 or len(header.shape) < 3 or header.shape[3:] not in ((), (1,), (3,)):
        raise InputError(f"the images in {path} are {header.dtype} {header.shape}, not uint8 N x H x W x 3 (or 1)")
    with _reading(path, "images"):
        check_pixel_count(*header.shape[1:3])
    can_stay_on_disk = not header.fortran_order and (in_order or header.member.compress_type == zipfile.ZIP_STORED)
    if header.array_bytes > MOST_BYTES_IN_MEMORY and can_stay_on_disk:
        return StoredImages(path, header)
    images = read_array(path, "images")
    assert images is not None
    return images
