"""What a run keeps for int8: which layers may run in it, and the ranges of the results."""

import copy
import json
from pathlib import Path

import numpy as np
import onnx
import safetensors.torch
import torch
from pydantic import TypeAdapter

from stillhouse.errors import InputError, first_line
from stillhouse.graph.folding import fold
from stillhouse.graph.network import results
from stillhouse.graph.structure import Graph
from stillhouse.graph.tracing import probe_images
from stillhouse.models.storage import file_inside
from stillhouse.runtime.int8 import HEADROOM, Int8, quantisable
from stillhouse.runtime.ranges import Ranges
from stillhouse.runtime.sessions import open_session

INT8_FILE, _FORMAT_1_FILE = "int8.safetensors", "ranges.json"
_LAYERS, _FIXED = "layers", "#fixed"


def int8_bytes(int8: Int8) -> bytes:
    # As tensors, since safetensors writes its metadata in no fixed order.
    lists = {
        key: torch.frombuffer(bytearray(json.dumps(list(names)).encode()), dtype=torch.uint8)
        for key, names in ((_LAYERS, int8.layers), (_FIXED, int8.fixed))
    }
    return safetensors.torch.save({name: rows.contiguous() for name, rows in int8.ranges.items()} | lists)


def read_int8(run: Path, graph: Graph, file: onnx.ModelProto) -> Int8:
    """`graph` and `file` are the run's student."""
    is_format_1 = not (run / INT8_FILE).exists() and (run / _FORMAT_1_FILE).exists()
    path, graph = file_inside(run, _FORMAT_1_FILE if is_format_1 else INT8_FILE), fold(graph)
    try:
        if is_format_1:
            stored = TypeAdapter(dict[str, tuple[float, float]]).validate_json(path.read_bytes())
            return Int8([layer.name for layer in quantisable(graph)], _migrated(stored, graph, file))
        ranges = safetensors.torch.load(path.read_bytes())
        fixed = _names(ranges.pop(_FIXED)) if _FIXED in ranges else []  # Older runs have none.
        return Int8(_names(ranges.pop(_LAYERS)), ranges, fixed)
    except Exception as error:
        raise InputError(f"{path} is damaged: {first_line(error)}") from error


def _names(stored: torch.Tensor) -> list[str]:
    return TypeAdapter(list[str]).validate_json(stored.numpy().tobytes())


def _migrated(stored: dict[str, tuple[float, float]], graph: Graph, file: onnx.ModelProto) -> Ranges:
    """Format 1 has one range for each result, under its name in the ONNX file. Equal values show which is which."""
    watched, image = copy.deepcopy(file), probe_images(1, graph.input_shape)
    watched.graph.output.extend(value for value in file.graph.value_info if value.name in stored)
    session = open_session(watched.SerializeToString())
    values = zip(session.get_outputs(), session.run(None, {"image": image.numpy()}), strict=True)
    named = [("image", image.numpy()), *((output.name, value) for output, value in values)]
    ranges = {}
    for name, value in results(graph, image):
        if value.ndim == 4 and value.is_floating_point():
            gaps = {n: np.abs(v - value.numpy()).max() for n, v in named if v.shape == value.shape and n in stored}
            low, high = stored[min(gaps, key=gaps.__getitem__)] if gaps else (float(value.min()), float(value.max()))
            ranges[name] = torch.tensor([[low / HEADROOM], [high / HEADROOM], [0.0]]).expand(3, value.shape[1])
    return ranges
