"""Any Pillow image as eight-bit RGB."""

import numpy as np
from PIL import ExifTags, Image, ImageOps

from stillhouse.limits import MAX_PICTURE_PIXELS

_WHITE_16_BIT = 2**16 - 1
# Cameras and scanners put 10, 12 or 14 bits into 16 without saying so. Such values stay under a quarter of white.
_LEAST_SHARE_OF_WHITE = 0.25
_REMEDY = "so the value of white is unknown: save it with 8 bits a channel, as the model's training images were scaled"


def check_pixel_count(height: int, width: int) -> None:
    if height * width > MAX_PICTURE_PIXELS:
        raise ValueError(f"it has more than {MAX_PICTURE_PIXELS:,} pixels, which is the limit")


def upright_rgb(picture: Image.Image) -> Image.Image:
    """Upright, RGB, and on white where it was transparent. Raises ValueError where the pixels' range is unknown."""
    check_pixel_count(picture.height, picture.width)
    white = _stated_white(picture)
    picture.load()
    if picture.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        picture = ImageOps.exif_transpose(picture)
    if picture.mode == "F":
        raise ValueError(f"its pixels are 32-bit floating-point numbers, {_REMEDY}")
    if picture.mode.startswith("I"):
        picture = _eight_bit_grey(np.asarray(picture), white)
    elif white == _WHITE_16_BIT and np.max(np.asarray(picture.convert("RGB"))) < 256 * _LEAST_SHARE_OF_WHITE:
        # Of 16-bit colour, Pillow keeps only the high bytes.
        raise ValueError(f"it has 16 bits a channel but uses 14 at most, {_REMEDY}")
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _stated_white(picture: Image.Image) -> int | None:
    """The largest value that a file's header allows, where that is over 255. Pillow forgets it on loading."""
    if picture.format == "TIFF":
        bits = max(getattr(picture, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (1,)))
        return 2**bits - 1 if bits > 8 else None
    for decoder, _, _, arguments in getattr(picture, "tile", ()):
        if picture.format == "PNG" and ";16" in str(arguments):
            return _WHITE_16_BIT
        if picture.format == "PPM" and decoder != "raw" and picture.mode != "1":
            # Pillow stretches grey to 16 bits by the file's own maximum.
            return arguments[-1] if arguments[-1] > 255 else None
    return None


def _eight_bit_grey(values: np.ndarray, stated_white: int | None) -> Image.Image:
    lowest, highest, bits = int(values.min()), int(values.max()), 8 * values.itemsize
    if lowest < 0 or highest > _WHITE_16_BIT:
        raise ValueError(f"its pixels are signed or 32-bit numbers, from {lowest} to {highest}, {_REMEDY}")
    depth_is_stated = stated_white is not None and stated_white < _WHITE_16_BIT
    # Multiples of 257 are eight bits stretched to sixteen, however dark.
    if not depth_is_stated and highest < _WHITE_16_BIT * _LEAST_SHARE_OF_WHITE and (values % 257).any():
        raise ValueError(f"it has {bits} bits a pixel but uses only {highest.bit_length()}, {_REMEDY}")
    white = stated_white if stated_white and depth_is_stated and bits == 16 else _WHITE_16_BIT
    return Image.fromarray((values * np.float32(255 / white)).round().astype(np.uint8))
