"""Bilinear resizing to a given size, with which a student that sees a smaller image begins."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stillhouse.graph.structure import Ref
from stillhouse.runtime.spellings import layers
from stillhouse.runtime.writer import Writer

_BILINEAR = "upsample_bilinear2d.vec"


def _bilinear(w: Writer, out: Ref, input: Ref, **options: Any) -> str:
    if options["scale_factors"] or options["align_corners"]:
        return layers.SPELLINGS[_BILINEAR](w, out, input, **options)
    # Sizes would have to hold the batch's. With scales, a runtime knows every later shape when it opens the file.
    scales = [_scale(old, new) for old, new in zip(w.shape(input), w.shape(out), strict=True)]
    return w.emit(
        "Resize", w.value(input), "", w.constant(scales), mode="linear", coordinate_transformation_mode="half_pixel"
    )


def _scale(old: int, new: int) -> float:
    """Never below the ratio, since the new size is rounded down."""
    scale = np.float32(new / old)
    return float(scale if float(scale) * old >= new else np.nextafter(scale, np.float32(np.inf)))


SPELLINGS: dict[str, Callable[..., str]] = {_BILINEAR: _bilinear}
