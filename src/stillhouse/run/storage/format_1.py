"""All that opens a run of format 1, which Stillhouse 0.1 wrote."""

import copy
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from pydantic import TypeAdapter

from stillhouse.errors import InputError
from stillhouse.graph.network import results
from stillhouse.graph.structure import Graph
from stillhouse.graph.tracing import probe_images
from stillhouse.models.storage import MODEL_FILE, file_inside
from stillhouse.run.storage.identity import graph_digest
from stillhouse.runtime.int8 import HEADROOM, Int8, quantisable
from stillhouse.runtime.ranges import Ranges
from stillhouse.runtime.sessions import open_session

RANGES_FILE = "ranges.json"


def check_same_teacher(teacher: Graph, record: dict[str, Any], folder: Path) -> None:
    """Such a run has a fingerprint of its teacher only."""
    # A description has gained fields since, so the stored one stands in. The normalisation is in the graph.
    stored = json.loads(file_inside(folder, MODEL_FILE).read_bytes())
    description = {key: value for key, value in stored.items() if key not in ("format", "graph")}
    if graph_digest(teacher, description | {"classes": None}) != record["teacher"]["fingerprint"]:
        raise InputError(
            f"cannot resume: Stillhouse 0.1 finished {folder} with another teacher, or read this one differently. "
            "That run is still whole: for a new one, choose another --out"
        )


def int8_from_ranges(content: bytes, graph: Graph, file: onnx.ModelProto) -> Int8:
    stored = TypeAdapter(dict[str, tuple[float, float]]).validate_json(content)
    return Int8([layer.name for layer in quantisable(graph)], _migrated(stored, graph, file))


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
