"""ONNX Runtime sessions on the CPU, with no logging and no telemetry."""

from pathlib import Path

import onnxruntime

# For a program that imported ONNX Runtime before Stillhouse could set ORT_DISABLE_TELEMETRY.
onnxruntime.disable_telemetry_events()


def open_session(model: bytes | Path, threads: int = 0) -> onnxruntime.InferenceSession:
    """0 threads is as many as there are cores."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
