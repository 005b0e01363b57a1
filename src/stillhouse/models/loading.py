"""From a TEACHER or student SPEC, in any of its forms, to a checked classifier."""

import copy
import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stillhouse.errors import InputError, first_line
from stillhouse.graph.network import Network, value_shapes
from stillhouse.graph.structure import Graph
from stillhouse.models import onnx_teacher
from stillhouse.models.checkpoint import Checkpoint
from stillhouse.models.classifier import Classifier, Description
from stillhouse.models.conventions import Convention
from stillhouse.models.describing import redescribe, traced, understand
from stillhouse.models.sizing import built_within_limit, check_file, check_module
from stillhouse.models.source import Source
from stillhouse.models.sources import python
from stillhouse.models.storage import WEIGHTS_FILE, load_classifier
from stillhouse.models.weights import check_finite, load_into
from stillhouse.settings.options import TeacherOptions

ModelSpec = str | Path | nn.Module

# Imported on demand: each takes seconds.
_LIBRARIES = {"timm": "timm_models", "torchvision": "torchvision_models", "hf": "transformers_models"}
_FORMS = "timm:NAME, hf:NAME, torchvision:NAME, builtin:NAME, file.py:factory, module:factory, an .onnx file or a run"


def load_teacher(spec: ModelSpec, options: TeacherOptions) -> Classifier:
    checkpoint = _checkpoint(options)
    _check_stored_size(spec)
    with torch.random.fork_rng(devices=[]):
        if isinstance(spec, nn.Module):
            module = copy.deepcopy(check_module(spec.module if isinstance(spec, nn.DataParallel) else spec)).cpu()
            if checkpoint:
                load_into(module, checkpoint)
            source = Source(module)
        elif Path(spec).is_dir():
            stored = load_classifier(Path(spec))
            return Classifier(stored.graph, redescribe(stored.description, options))
        elif _is_onnx(spec):
            return onnx_teacher.load(Path(spec), options)
        else:
            source = _find(str(spec), checkpoint, options)
        check_finite(check_module(source.module).float().eval().state_dict())
        return traced(understand(source, options), source.module)


def load_scorer(spec: ModelSpec, options: TeacherOptions) -> tuple[Callable[[Tensor], Tensor], Description]:
    """Images in [0, 1] to logits. An ONNX file runs as it is, so that it is the file that gets scored."""
    if _is_onnx(spec):
        _checkpoint(options)
        _check_stored_size(spec)
        return onnx_teacher.scorer(Path(str(spec)), options)
    classifier = load_teacher(spec, options)
    return Network(classifier.graph), classifier.description


def holds_weights(spec: ModelSpec) -> bool:
    return not isinstance(spec, nn.Module) and (_is_onnx(spec) or Path(spec).is_dir())


def is_pretrained(spec: ModelSpec) -> bool:
    """Whether a student starts from trained weights: a run's, an ONNX file's, or those that its name's tag picks."""
    return holds_weights(spec) or _is_published(spec)


def _is_published(spec: ModelSpec) -> bool:
    if isinstance(spec, nn.Module):
        return False
    kind, _, name = str(spec).partition(":")
    return kind in ("timm", "torchvision") and "." in name and not Path(name.removeprefix("local-dir:")).is_dir()


def _checkpoint(options: TeacherOptions) -> Checkpoint | None:
    if options.weights is None and options.weights_key is not None:
        raise InputError("--weights-key chooses among the weights in a checkpoint: give that file with --weights")
    return Checkpoint(options.weights, options.weights_key) if options.weights else None


def _check_stored_size(spec: ModelSpec) -> None:
    if holds_weights(spec):
        path = Path(str(spec))
        check_file(path / WEIGHTS_FILE if path.is_dir() else path)


def _need_for_preprocessing(spec: ModelSpec) -> int:
    """0: one of ours, which takes none. 1: a library's, which has its own. 2: it has none."""
    if isinstance(spec, nn.Module):
        return 2
    if _is_onnx(spec) and Path(spec).is_file():
        _check_stored_size(spec)
        return 0 if onnx_teacher.describes_itself(Path(spec)) else 2
    return 0 if Path(spec).is_dir() else 1 if str(spec).partition(":")[0] in _LIBRARIES else 2


def divide_options(
    model: ModelSpec, teacher: ModelSpec, options: TeacherOptions, teacher_weights: Path | None
) -> list[TeacherOptions]:
    """The options of each.

    Preprocessing and the head go to whichever needs preprocessing more, weights to the first that takes any, and their
    key to the first that has weights.
    """
    needs = [_need_for_preprocessing(spec) for spec in (model, teacher)]
    common = TeacherOptions(labels=options.labels, outputs=options.outputs)
    framed = common.model_copy(update={"resize": options.resize, "crop": options.crop})
    weights = [None, teacher_weights or options.weights] if holds_weights(model) else [options.weights, teacher_weights]
    keys = [options.weights_key, None] if weights[0] else [None, options.weights_key]
    shares = [options if need == max(needs) else common if need else framed for need in needs]
    return [
        share.model_copy(update={"weights": file, "weights_key": key})
        for share, file, key in zip(shares, weights, keys, strict=True)
    ]


def load_student(spec: ModelSpec, teacher: Description) -> Graph:
    """An architecture that takes the teacher's input and gives as many logits."""
    _check_stored_size(spec)
    if not isinstance(spec, nn.Module) and Path(spec).is_dir():
        graph = load_classifier(Path(spec)).graph
    elif _is_published(spec):
        source = _backbone(str(spec), teacher)
        options = TeacherOptions(input_shape=teacher.input_shape, outputs=teacher.outputs)
        graph = traced(understand(source, options), source.module).graph
    else:
        convention = teacher.native.convention
        options = TeacherOptions(
            input_shape=teacher.input_shape,
            mean=convention.mean,
            std=convention.std,
            channel_order=convention.channel_order,
            input_range=convention.input_range,
            outputs=teacher.outputs,
        )
        if _is_onnx(spec):
            graph = onnx_teacher.load(Path(str(spec)), options, stated_wins=True).graph
        else:
            module = _untrained(spec, teacher.logits, teacher.input_shape[0]).float().eval()
            graph = traced(understand(Source(module), options), module).graph
    logits = value_shapes(graph)[graph.output][1]
    if (graph.input_shape, logits) != (teacher.input_shape, teacher.logits):
        raise InputError(
            f"the student takes {graph.input_shape} and gives {logits} logits, "
            f"but the teacher takes {teacher.input_shape} and gives {teacher.logits}"
        )
    return graph


def _is_onnx(spec: ModelSpec) -> bool:
    return not isinstance(spec, nn.Module) and str(spec).lower().endswith(".onnx")


@contextmanager
def _library(kind: str, name: str) -> Iterator[Any]:
    try:
        yield importlib.import_module(f"stillhouse.models.sources.{_LIBRARIES[kind]}")
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"could not load {kind}:{name} (is the name right, and the hub within reach?): {first_line(error)}"
        ) from error


def _find(spec: str, checkpoint: Checkpoint | None, options: TeacherOptions) -> Source:
    kind, _, name = spec.partition(":")
    if kind == "builtin":
        return python.builtin_teacher(name, checkpoint)
    if kind in _LIBRARIES:
        with _library(kind, name) as library:
            return library.teacher(name, checkpoint, options)
    if Path(spec).is_file() and not spec.endswith((".py", ".safetensors")):
        source = python.pickled_teacher(Path(spec), options.trust)
        if checkpoint:
            load_into(source.module, checkpoint)
        return source
    if name:
        return python.factory_teacher(spec, checkpoint)
    problem = "is not a model by itself" if Path(spec).exists() else "does not exist"
    raise InputError(f"{spec} {problem}. A model is {_FORMS}")


def _backbone(spec: str, teacher: Description) -> Source:
    kind, _, name = spec.partition(":")
    with _library(kind, name) as library:
        source: Source = library.backbone(name, teacher.logits, teacher.input_shape[1:])
    source.module.float().eval()
    assert source.mean is not None
    assert source.std is not None
    if teacher.input_shape[0] < len(source.mean):
        # Its filters were trained on colour, so a grey image reaches them as three equal channels.
        colour = Convention(source.mean, source.std)
        source.module.register_forward_pre_hook(lambda _, inputs: colour.apply(torch.cat([inputs[0]] * 3, 1)))
        source.mean, source.std = (0.0,), (1.0,)
    return source


def _untrained(spec: ModelSpec, classes: int, channels: int) -> nn.Module:
    if isinstance(spec, nn.Module):
        return copy.deepcopy(check_module(spec)).cpu()
    kind, _, name = str(spec).partition(":")
    if kind == "builtin":
        return built_within_limit(lambda: python.builtin_module(name, classes, channels))
    if kind in _LIBRARIES:
        with _library(kind, name) as library:
            return built_within_limit(lambda: library.untrained(name, classes, channels))
    if not name:
        raise InputError(f"{spec} is not a student. A student is {_FORMS}")
    return python.factory_module(str(spec))
