"""ONNX Runtime sessions on the CPU, with no logging and no telemetry."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

# For a program that imported ONNX Runtime before Stillhouse could set ORT_DISABLE_TELEMETRY.
onnxruntime.disable_telemetry_events()


def open_session(model: bytes | Path, threads: int = 0) -> onnxruntime.InferenceSession:
    """0 threads is as many as there are cores."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def file_logits(model: onnx.ModelProto, images: Tensor) -> Tensor:
    """`images` are bytes. One at a time, since a range that is taken at run time would span a whole batch."""
    session = open_session(model.SerializeToString(), 1)
    feeds = ({"image": image[None] / np.float32(255)} for image in images.cpu().contiguous().numpy())
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return torch.from_numpy(np.concatenate(list(pool.map(lambda feed: session.run(None, feed)[0], feeds))))
