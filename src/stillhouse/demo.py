"""The demo: distil the bundled Fashion-MNIST teacher, and only then score both models on the bundled test images."""

from pathlib import Path
from typing import Any

from stillhouse import api
from stillhouse.assessment.accuracy import Scores

_DATA = Path(__file__).parent / "data"
TEACHER, TEST_IMAGES = "builtin:cifar-resnet20", _DATA / "demo-test.npz"
TEACHER_OPTIONS: dict[str, Any] = {
    "weights": _DATA / "demo.safetensors",
    "input_shape": (1, 28, 28),
    "mean": 0.286,
    "std": 0.353,
    "labels": _DATA / "demo-labels.txt",
}


def run_demo(out: Path, budget: str) -> tuple[api.Run, Scores]:
    run = api.distill(TEACHER, out=out, shrink=2, budget=budget, **TEACHER_OPTIONS)
    return run, api.evaluate(run.onnx, TEST_IMAGES, teacher=TEACHER, **TEACHER_OPTIONS)
