"""An ONNX file as a teacher, or as a model to score."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stillhouse.errors import InputError
from stillhouse.graph.tracing import probe_images
from stillhouse.models.classifier import Classifier, Description
from stillhouse.models.describing import Understood, redescribe, traced, understand
from stillhouse.models.sources.onnx_files import Runtime, convert
from stillhouse.models.weights import check_finite
from stillhouse.settings.options import TeacherOptions


def describes_itself(path: Path) -> bool:
    return Runtime(path).stored_description() is not None


def scorer(path: Path, options: TeacherOptions) -> tuple[Callable[[Tensor], Tensor], Description]:
    understood = _understood(path, options)
    return understood.logits_of(understood.module), understood.description


def _understood(path: Path, options: TeacherOptions, stated_wins: bool = False) -> Understood:
    if not path.is_file():
        raise InputError(f"the file {path} does not exist")
    if options.weights:
        raise InputError("an ONNX file holds its own weights: leave out --weights")
    runtime = Runtime(path)
    if stored := runtime.stored_description():
        return Understood(runtime, stored if stated_wins else redescribe(stored, options))
    return understand(runtime.source(options.layout), options)


def load(path: Path, options: TeacherOptions, stated_wins: bool = False) -> Classifier:
    understood = _understood(path, options, stated_wins)
    runtime: Any = understood.module
    module = convert(path, runtime).eval()
    check_finite(module.state_dict())
    images = (probe_images(4, understood.description.input_shape) * 255).round() / 255
    classifier = traced(understood, module)
    with torch.no_grad():
        expected, converted = understood.scores_of(runtime)(images), understood.scores_of(module)(images)
    if (expected - converted).abs().max() > 0.02 * expected.abs().max():
        raise InputError(f"{path} gives other answers once converted to PyTorch, so it cannot be a teacher")
    return classifier
