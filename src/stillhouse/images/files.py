"""Sets of images as people have them: folders, `.npz` files, or in memory."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from stillhouse.errors import InputError, first_line
from stillhouse.images.archives import StoredImages, open_images
from stillhouse.images.arrays import as_batch, as_picture
from stillhouse.images.pixels import check_pixel_count, upright_rgb

# HEIC is listed although Pillow needs a plugin for it: such a file is then reported, not passed over as a stray.
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".heic", ".heif"} | {
    ".ppm",
    ".pgm",
}
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
_UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)

_Source = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor
Images = _Source | Iterable[_Source]
_Item = Path | Image.Image | np.ndarray


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _is_picture_name(name: str | os.PathLike[str]) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES


def find_pictures(folder: Path) -> Iterator[Path]:
    """In a fixed order, at any depth, without hidden files and strays."""
    visited = set()
    closed: list[OSError] = []
    for home, folders, names in os.walk(folder, onerror=closed.append, followlinks=True):
        visited.add(real := os.path.realpath(home))
        inner = (name for name in sorted(folders) if os.path.realpath(os.path.join(real, name)) not in visited)
        folders[:] = [name for name in inner if not is_hidden(name)]
        for name in sorted(names):
            if not is_hidden(name) and _is_picture_name(name):
                yield Path(home, name)
    # A folder that cannot be listed counts as an image that cannot be read.
    yield from (Path(error.filename, "*") for error in closed)


def read_picture(path: Path, at_least: int | None = None) -> Image.Image:
    """Upright, RGB, and on white where it was transparent. With `at_least`, a JPEG may decode smaller and faster."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as file:
            check_pixel_count(file.height, file.width)
            if at_least:
                file.draft(None, (at_least, at_least))
            return upright_rgb(file)
    except _UNREADABLE as error:
        raise InputError(f"cannot read the image {path}: {first_line(error)}") from error


@dataclass(frozen=True)
class PictureSet:
    """Each item is a file, a Pillow image, or an H × W (× C) array."""

    items: Sequence[_Item] | np.ndarray | StoredImages

    def __len__(self) -> int:
        return len(self.items)

    def name(self, index: int) -> str:
        """A file's path, or else the image's place in the set."""
        item = self.items[index] if isinstance(self.items, Sequence) else None
        return str(item if isinstance(item, Path) else index)

    def read(self, index: int, at_least: int | None = None) -> Image.Image:
        item = self.items[index]
        if isinstance(item, Path):
            return read_picture(item, at_least)
        try:
            return upright_rgb(item if isinstance(item, Image.Image) else as_picture(item))
        except _UNREADABLE as error:
            raise InputError(f"cannot read image {index}: {first_line(error)}") from error
        except (AssertionError, AttributeError) as error:
            # How Pillow fails on an image that left its `with` block unread.
            raise InputError(f"cannot read image {index}: its file was closed before it was loaded") from error


def pictures_in(folder: Path) -> list[Path]:
    if files := list(find_pictures(folder)):
        return files
    raise InputError(f"the folder {folder} holds no images")


def open_pictures(images: Images, *, in_order: bool = False, for_grey_model: bool = False) -> PictureSet:
    """A folder, an `.npz`, an image or a batch in memory, or a list of images, image files and folders.

    A caller that reads `in_order` can have a compressed `.npz` of any size.
    """
    if isinstance(images, np.ndarray | Tensor):
        return PictureSet(as_batch(images, for_grey_model))
    if not isinstance(images, str | os.PathLike):
        sources = images if isinstance(images, Iterable) else [images]
        if items := [item for source in sources for item in _items_of(source)]:
            return PictureSet(items)
        raise InputError("there are no images")
    path = Path(images)
    if path.is_dir():
        return PictureSet(pictures_in(path))
    if not path.is_file() or path.suffix.lower() != ".npz":
        raise InputError(f"{path} {'is neither a folder nor an .npz file' if path.exists() else 'does not exist'}")
    return PictureSet(open_images(path, in_order))


def split_sets(images: Images) -> tuple[list[Path], Images | None]:
    """The folders and `.npz` files among `images`, and the rest: images in memory, and single image files."""
    if isinstance(images, np.ndarray | Tensor):
        return [], images
    sets: list[Path] = []
    rest: list[_Source] = []
    for source in images if isinstance(images, Iterable) and not isinstance(images, str) else [images]:
        if isinstance(source, str | os.PathLike) and (Path(source).is_dir() or not _is_picture_name(source)):
            sets.append(Path(source))
        else:
            rest.append(source)
    return sets, rest or None


def _items_of(source: object) -> Iterable[_Item]:
    if isinstance(source, Image.Image):
        return [source]
    if isinstance(source, np.ndarray | Tensor):
        return as_batch(source, for_grey_model=False)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"an image is a path, a Pillow image, an array or a tensor, not {type(source).__name__}")
    path = Path(source)
    if not path.exists():
        raise InputError(f"{path} does not exist")
    return pictures_in(path) if path.is_dir() else [path]
