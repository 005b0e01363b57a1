"""What a run keeps for int8: which layers may run in it, and the ranges of the results."""

import json
from pathlib import Path

import onnx
import safetensors.torch
import torch
from pydantic import TypeAdapter

from stillhouse.errors import InputError, first_line
from stillhouse.graph.folding import fold
from stillhouse.graph.structure import Graph
from stillhouse.models.storage import file_inside
from stillhouse.run.storage.format_1 import RANGES_FILE, int8_from_ranges
from stillhouse.runtime.int8 import Int8

INT8_FILE = "int8.safetensors"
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
    is_format_1 = not (run / INT8_FILE).exists() and (run / RANGES_FILE).exists()
    path, graph = file_inside(run, RANGES_FILE if is_format_1 else INT8_FILE), fold(graph)
    try:
        if is_format_1:
            return int8_from_ranges(path.read_bytes(), graph, file)
        ranges = safetensors.torch.load(path.read_bytes())
        fixed = _names(ranges.pop(_FIXED)) if _FIXED in ranges else []  # Older runs have none.
        return Int8(_names(ranges.pop(_LAYERS)), ranges, fixed)
    except Exception as error:
        raise InputError(f"{path} is damaged: {first_line(error)}") from error


def _names(stored: torch.Tensor) -> list[str]:
    return TypeAdapter(list[str]).validate_json(stored.numpy().tobytes())
