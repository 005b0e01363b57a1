"""Make a trained image classifier smaller and faster without its training data."""

import os
from typing import TYPE_CHECKING, Any

from stillhouse.errors import DivergedError, InputError

if TYPE_CHECKING:
    from stillhouse.api import Run, distill, evaluate, export, inspect, load, predict, preview

# ONNX Runtime's official builds report to Microsoft, unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "DivergedError",
    "InputError",
    "Run",
    "distill",
    "evaluate",
    "export",
    "inspect",
    "load",
    "predict",
    "preview",
]


def __getattr__(name: str) -> Any:
    # PyTorch takes seconds to import, and `--help` must not wait for it.
    if name in __all__:
        from stillhouse import api

        return getattr(api, name)
    raise AttributeError(f"module 'stillhouse' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
