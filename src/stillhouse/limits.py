"""Limits on input, well above what users bring. Past them, a refusal is kinder than a machine out of memory."""

from pathlib import Path

import psutil

from stillhouse.errors import InputError

MIN_INPUT_SIDE, MAX_INPUT_SIDE = 8, 2048
MAX_CLASSES = 100_000
MAX_MODEL_BYTES = 2_000_000_000
MAX_EXPORT_BATCH = 65_536
MAX_PICTURE_PIXELS = 150_000_000


def check_input_shape(shape: tuple[int, int, int]) -> None:
    channels, *sides = shape
    if channels not in (1, 3):
        raise InputError(f"the input has {channels} channels, not 1 (grey) or 3 (colour): the order is CxHxW")
    if not all(MIN_INPUT_SIDE <= side <= MAX_INPUT_SIDE for side in sides):
        raise InputError(f"the input is {sides[0]}x{sides[1]}: sides go from {MIN_INPUT_SIDE} to {MAX_INPUT_SIDE}")


def check_memory(working: int) -> None:
    """`working` bytes, beside the libraries themselves, must fit the machine and any container."""
    container = Path("/sys/fs/cgroup/memory.max")
    cap = container.read_text().strip() if container.exists() else ""
    needed, most = working + 10**9, min(psutil.virtual_memory().total, int(cap) if cap.isdecimal() else 2**63)
    if needed > most:
        raise InputError(
            f"this teacher needs about {needed / 1e9:.1f} GB of memory, and there are only {most / 1e9:.1f}"
        )


def check_model_size(size: int) -> None:
    if size > MAX_MODEL_BYTES:
        raise model_too_large(f"{size / 1e9:.1f}")


def model_too_large(gigabytes: str) -> InputError:
    return InputError(f"the model has {gigabytes} GB of weights, and the limit is 2 GB, as for one ONNX file")
