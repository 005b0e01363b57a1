"""ONNX's Resize and Upsample.

Their modes are many, and differ by opset. Each is linear and treats the axes apart, so ONNX Runtime is asked to resize
an identity matrix, which gives the exact weights.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from stillhouse.models.onnx_import.calls import Call, Table
from stillhouse.runtime.sessions import open_session

_MODES = ("mode", "coordinate_transformation_mode", "nearest_mode", "cubic_coeff_a", "exclude_outside", "antialias")
_NATIVE = (("nearest", None), ("bilinear", False), ("bilinear", True), ("bicubic", False), ("bicubic", True))


def _resize(call: Call) -> Tensor:
    x, is_old = call[0], call.node.op_type == "Upsample" or call.opset < 11
    if call.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise call.unsupported("tf_crop_and_resize")
    if call.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise call.unsupported("keep_aspect_ratio_policy")
    sizes = call.setting("sizes", 3)
    targets = sizes or call.setting("scales", 1 if is_old else 2)
    modes = tuple((name, call.attribute(name)) for name in _MODES if call.attribute(name) is not None)
    weights = {}
    for axis, target in zip(call.attribute("axes", range(x.ndim)), targets, strict=True):
        unchanged = (x.shape[axis], x.shape[axis] * (call.batch if axis == 0 else 1)) if sizes else (1,)
        if target not in unchanged:
            weights[axis % x.ndim] = torch.tensor(_weights(x.shape[axis], target, modes, 10 if is_old else call.opset))
    if x.ndim == 4 and weights and weights.keys() <= {2, 3}:
        size = [weights[axis].shape[1] if axis in weights else x.shape[axis] for axis in (2, 3)]
        for mode, corners in _NATIVE:
            if all(_is_native(matrix, mode, corners) for matrix in weights.values()):
                return F.interpolate(x, size, mode=mode, align_corners=corners)
    for axis, matrix in weights.items():
        x = _weighted(x, axis, matrix)
    return x


@lru_cache(maxsize=16)
def _weights(size: int, target: float, modes: tuple[tuple[str, Any], ...], opset: int) -> np.ndarray:
    """Old positions × new positions. An integer `target` is a size, and a float is a scale."""
    if isinstance(target, int):
        inputs, stated = ["x", "empty", "empty", "target"], np.array([size, 1, 1, target], np.int64)
    else:
        inputs, stated = ["x", *["empty"] * (opset > 10), "target"], np.array([1, 1, 1, target], np.float32)
    inputs = ["" if name == "empty" and opset >= 13 else name for name in inputs]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    constants = [numpy_helper.from_array(stated, "target"), numpy_helper.from_array(np.zeros(0, np.float32), "empty")]
    graph = helper.make_graph([helper.make_node("Resize", inputs, ["y"], **dict(modes))], "resize", [x], [y], constants)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])
    identity = np.eye(size, dtype=np.float32)[:, None, None]
    return open_session(model.SerializeToString(), threads=1).run(None, {"x": identity})[0][:, 0, 0]


def _is_native(weights: Tensor, mode: str, corners: bool | None) -> bool:
    identity = torch.eye(len(weights))[:, None, None]
    native = F.interpolate(identity, (1, weights.shape[1]), mode=mode, align_corners=corners)[:, 0, 0]
    return torch.allclose(native, weights, atol=2e-4)


def _weighted(x: Tensor, axis: int, weights: Tensor) -> Tensor:
    """A sum of selections. A matrix product would pass for a layer, to be cut and trained."""
    places = weights.abs().argsort(dim=0, descending=True)[: int((weights != 0).sum(0).max())]
    if len(places) == 1:
        return x.index_select(axis, places[0])
    shares = weights.gather(0, places).reshape(*places.shape, *[1] * (x.ndim - 1 - axis))
    first, *others = (x.index_select(axis, place) * share for place, share in zip(places, shares, strict=True))
    return sum(others, first)


TABLE: Table = {"Resize": _resize, "Upsample": _resize}
