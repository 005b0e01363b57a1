"""Image files and `.npz` sets, as people have them."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from stillhouse.errors import InputError, first_line
from stillhouse.limits import MAX_PICTURE_PIXELS

# HEIC is listed although Pillow needs a plugin for it: such a file is then reported, not passed over as a stray.
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".heic", ".heif"} | {
    ".ppm",
    ".pgm",
}
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def find_pictures(folder: Path) -> Iterator[Path]:
    """In a fixed order, at any depth, without hidden files and strays."""
    visited = set()
    closed: list[OSError] = []
    for home, folders, names in os.walk(folder, onerror=closed.append, followlinks=True):
        visited.add(real := os.path.realpath(home))
        inner = (name for name in sorted(folders) if os.path.realpath(os.path.join(real, name)) not in visited)
        folders[:] = [name for name in inner if not is_hidden(name)]
        for name in sorted(names):
            if not is_hidden(name) and os.path.splitext(name)[1].lower() in SUFFIXES:
                yield Path(home, name)
    # A folder that cannot be listed counts as an image that cannot be read.
    yield from (Path(error.filename, "*") for error in closed)


def read_picture(path: Path, at_least: int | None = None) -> Image.Image:
    """Upright, RGB, and on white where it was transparent. With `at_least`, a JPEG may decode smaller and faster."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(path, formats=_FORMATS) as file:
                if file.width * file.height > MAX_PICTURE_PIXELS:
                    raise ValueError(f"it has more than {MAX_PICTURE_PIXELS:,} pixels, which is the limit")
                if at_least:
                    file.draft(None, (at_least, at_least))
                picture = ImageOps.exif_transpose(file)
        if picture.mode.startswith("I"):
            picture = Image.fromarray((np.asarray(picture) / 257).round().clip(0, 255).astype(np.uint8))
        if picture.mode == "F":
            raise ValueError("its pixels are floating-point numbers, whose range is unknown")
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {first_line(error)}") from error


@dataclass(frozen=True)
class PictureSet:
    """Files, or an N × H × W (× 3) array of bytes."""

    items: list[Path] | np.ndarray

    def __len__(self) -> int:
        return len(self.items)

    def read(self, index: int, at_least: int | None = None) -> Image.Image:
        item = self.items[index]
        return read_picture(item, at_least) if isinstance(item, Path) else Image.fromarray(item).convert("RGB")


def read_array(path: Path, key: str) -> np.ndarray | None:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return arrays.get(key)
    except Exception as error:
        raise InputError(f"cannot read {key!r} from {path}: {first_line(error)}") from error


def open_pictures(path: Path) -> PictureSet:
    """The images of a folder or an `.npz`, without any labels."""
    if path.is_dir():
        if files := list(find_pictures(path)):
            return PictureSet(files)
        raise InputError(f"the folder {path} holds no images")
    if not path.is_file() or path.suffix.lower() != ".npz":
        raise InputError(f"{path} {'is neither a folder nor an .npz file' if path.exists() else 'does not exist'}")
    images = read_array(path, "images")
    if images is None or images.size == 0:
        raise InputError(f"{path} holds no images: it needs an array called 'images'")
    if images.dtype != np.uint8 or images.ndim < 3 or images.shape[3:] not in ((), (1,), (3,)):
        raise InputError(f"the images in {path} are {images.dtype} {images.shape}, not uint8 N x H x W x 3 (or 1)")
    return PictureSet(images[..., 0] if images.shape[3:] == (1,) else images)
