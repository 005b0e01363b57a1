"""OpenVINO on the processor, at the precision that it picks for itself, and with no telemetry."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from stillhouse.runtime.engine import Engine, Session
from stillhouse.runtime.int8_writer import Int8Writer

_CONVERTER = "openvino.tools.ovc"


def import_openvino() -> ModuleType:
    """Its converter reports every import. OpenVINO does without one that cannot be imported, and so do we."""
    if "openvino" in sys.modules:
        return importlib.import_module("openvino")
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules[_CONVERTER]


@cache
def _core() -> Any:
    return import_openvino().Core()


class OpenVino(Engine):
    title, writer, int8_channels = "OpenVINO", Int8Writer, 16

    def is_installed(self) -> bool:
        return importlib.util.find_spec("openvino") is not None

    def session(self, model: onnx.ModelProto, shape: Sequence[int], threads: int) -> Session:
        network = _core().read_model(model.SerializeToString())
        # With a free batch it picks slower kernels.
        network.reshape(list(shape))
        # Pinned to a core, it would stay beside whatever else runs there.
        options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
        request = _core().compile_model(network, "CPU", options).create_infer_request()
        return lambda images: request.infer([images], share_inputs=True)[0]

    def logits(self, model: onnx.ModelProto, images: Tensor) -> Tensor:
        session = self.session(model, (1, *images.shape[1:]), torch.get_num_threads())
        answers = [session(image[None] / np.float32(255)) for image in images.cpu().contiguous().numpy()]
        return torch.from_numpy(np.concatenate(answers))
