"""Joins what a source says with what the user says, and finds out what the model's outputs are."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stillhouse.errors import InputError, first_line
from stillhouse.graph.network import value_shapes
from stillhouse.graph.structure import Graph, Node, Ref
from stillhouse.graph.tracing import probe_images, trace
from stillhouse.images.framing import Framing
from stillhouse.limits import MAX_CLASSES, check_input_shape
from stillhouse.models.classifier import Classifier, Description, Emits, Native, Outputs
from stillhouse.models.conventions import Convention
from stillhouse.models.label_files import read_labels
from stillhouse.models.source import Source
from stillhouse.settings.options import TeacherOptions

_TINY = 1e-30
_SQUASHES = {"softmax.int", "log_softmax.int", "sigmoid", "log_sigmoid"}


@dataclass(frozen=True)
class Understood:
    module: nn.Module
    description: Description
    place: int = 0

    def scores_of(self, module: nn.Module) -> Callable[[Tensor], Tensor]:
        return lambda images: _scores(module(self.description.native.convention.apply(images)), len(images), self.place)

    def logits_of(self, module: nn.Module) -> Callable[[Tensor], Tensor]:
        def logits(images: Tensor) -> Tensor:
            scores = self.scores_of(module)(images)
            if self.description.native.emits != "probabilities":
                return scores
            return scores.logit(1e-7) if self.description.outputs == "sigmoid" else scores.clamp_min(_TINY).log()

        return logits

    def with_logits(self, graph: Graph) -> Classifier:
        """The graph of `scores_of`, ending in logits: without its last softmax or sigmoid, or else with a logarithm."""
        if self.description.native.emits == "logits":
            return Classifier(graph, self.description)
        nodes, tail = graph.by_name(), graph.nodes[-1]
        while tail.op in ("reshape", "log", "exp") and tail["self"] in nodes:
            tail = nodes[tail["self"]]
        if tail.op in _SQUASHES:
            ending = [Node("logits", "reshape", {"self": tail.args["self"], "shape": [-1, self.description.logits]})]
            if value_shapes(graph)[tail.name] == (1, self.description.logits):
                return Classifier(graph.ending_at(tail["self"]), self.description)
        elif self.description.native.emits == "probabilities":
            floored = Node("floored", "clamp_min", {"self": Ref(graph.output), "min": _TINY})
            ending = [floored, Node("logits", "log", {"self": Ref("floored")})]
        else:
            ending = []
        return Classifier(graph.edited(graph.nodes + ending), self.description)


def understand(source: Source, options: TeacherOptions) -> Understood:
    shape = options.input_shape or source.input_shape
    if shape is None:
        raise InputError("the model does not say what size of image it takes: give --input-shape, such as 3x224x224")
    check_input_shape(shape)
    convention = _convention(source, options, shape[0])
    try:
        with torch.no_grad():
            output = source.module(convention.apply(probe_images(8, shape)))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"the model fails on images of shape {'x'.join(map(str, shape))} (are the channels, the size and "
            f"--layout right?): {first_line(error)}"
        ) from error
    place = _place_of_scores(source.module, convention, shape, len(_candidates(output, 8)))
    scores = _scores(output, 8, place)
    if scores.shape[1] > MAX_CLASSES:
        raise InputError(f"the model has {scores.shape[1]:,} outputs, and the limit is {MAX_CLASSES:,} classes")
    emits, outputs = _meaning(scores, lambda: _ends_in_sigmoid(source.module, convention, shape, place))
    if outputs and options.outputs not in (None, outputs):
        raise InputError(f"--outputs is {options.outputs}, but this model's outputs are {outputs}")
    framing = source.framing or Framing()
    if source.input_shape not in (None, shape):
        framing = replace(framing, resize=None)
    native = Native(convention, emits, source.input_name, source.output_name, source.input_dtype)
    kind = outputs or options.outputs or source.outputs or "softmax"
    names = source.classes if source.classes and len(source.classes) == max(scores.shape[1], 2) else None
    description = Description(shape, scores.shape[1], kind, names, framing, native)
    return Understood(source.module, _with_names_and_framing(description, options), place)


def redescribe(stored: Description, options: TeacherOptions) -> Description:
    """Our own files carry their normalisation inside, so only names and framing are the user's to change."""
    for name in ("weights", "mean", "std", "layout", "channel_order", "input_range"):
        if getattr(options, name) is not None:
            flag = name.replace("_", "-")
            raise InputError(f"a Stillhouse student carries its own weights and preprocessing: leave out --{flag}")
    if options.input_shape not in (None, stored.input_shape):
        raise InputError(f"this student takes {'x'.join(map(str, stored.input_shape))}: leave out --input-shape")
    return _with_names_and_framing(replace(stored, outputs=options.outputs or stored.outputs), options)


def _convention(source: Source, options: TeacherOptions, channels: int) -> Convention:
    mean, std = options.mean or source.mean, options.std or source.std
    if mean is None or std is None:
        raise InputError(
            "the model does not say how its images are normalised, and a guess could ruin the student: give --mean "
            "and --std as in its training (--mean 0 --std 1 if it takes plain pixels)"
        )
    for flag, values in (("--mean", mean), ("--std", std)):
        if len(values) not in (1, channels):
            raise InputError(f"{flag} has {len(values)} values, but the images have {channels} channel(s)")
    input_range = options.input_range or (255 if source.input_dtype == "uint8" else 1)
    if (input_range == 255 and 0 < max(mean) < 1) or (input_range == 1 and max(mean) > 2):
        raise InputError(f"--mean and --std are on the scale of --input-range, which is {input_range}: {mean} is not")
    return Convention(
        mean * (channels // len(mean)),
        std * (channels // len(std)),
        options.layout or source.layout or "nchw",
        options.channel_order or source.channel_order or "rgb",
        input_range,
    )


def _candidates(output: Any, batch: int) -> list[Any]:
    if isinstance(output, Mapping):
        output = output["logits"] if "logits" in output else list(output.values())
    output = getattr(output, "logits", output)
    if not isinstance(output, list | tuple):
        return [output]
    floats = [each for each in output if isinstance(each, Tensor) and each.is_floating_point()]
    return [each for each in floats if each.ndim and each.numel() == batch * max(each.shape[1:], default=1)]


def _place_of_scores(module: nn.Module, convention: Convention, shape: tuple[int, int, int], count: int) -> int:
    """Of several outputs, the first that is not features on the way to another."""
    if count < 2:
        return 0

    def layers_before(place: int) -> set[str]:
        graph = trace(lambda images: _scores(module(convention.apply(images)), len(images), place), module, shape)
        return {layer["weight"].partition("#")[0] for layer in graph.layers()}

    layers = [layers_before(place) for place in range(count)]
    return next(place for place, own in enumerate(layers) if not any(own < other for other in layers))


def _scores(output: Any, batch: int, place: int) -> Tensor:
    """The images × classes tensor in whatever a model returns."""
    candidates = _candidates(output, batch)
    output = candidates[place] if candidates else None
    if not isinstance(output, Tensor) or not output.is_floating_point():
        raise InputError("the model is no classifier: it returns no tensor of scores, one for each class")
    if output.shape[:1] != (batch,) or sum(size > 1 for size in output.shape[1:]) > 1:
        raise InputError(f"the model is no classifier: for {batch} images it gives the shape {tuple(output.shape)}")
    return output if output.ndim == 2 else output.reshape(batch, -1)


def _meaning(scores: Tensor, ends_in_sigmoid: Callable[[], bool]) -> tuple[Emits, Outputs | None]:
    """What the scores are, and whether they show that the classes exclude each other."""
    several = scores.shape[1] > 1
    ones = torch.ones(len(scores))
    if scores.min() >= 0 and scores.max() <= 1 and ends_in_sigmoid():
        return "probabilities", "sigmoid"
    if several and scores.min() >= 0 and torch.allclose(scores.sum(1), ones, atol=5e-3):
        return "probabilities", "softmax"
    if several and torch.allclose(scores.exp().sum(1), ones, atol=1e-3):
        return "log-probabilities", "softmax"
    return "logits", None if several else "sigmoid"


def _ends_in_sigmoid(module: nn.Module, convention: Convention, shape: tuple[int, int, int], place: int) -> bool:
    """Logits too can lie between 0 and 1, so look at the last operator."""
    if (last_operator := getattr(module, "last_operator", None)) is not None:
        return last_operator == "Sigmoid"
    graph = trace(lambda images: _scores(module(convention.apply(images)), len(images), place), module, shape)
    return next(node.op for node in reversed(graph.nodes) if node.op != "reshape") == "sigmoid"


def _with_names_and_framing(description: Description, options: TeacherOptions) -> Description:
    _, height, width = description.input_shape
    if options.crop not in (None, (height, width)) and not options.crop == height == width:
        raise InputError(f"--crop is the size of the input, which is {height}x{width} for this model")
    if options.resize is not None:
        exact = isinstance(options.resize, tuple)
        least = options.resize if isinstance(options.resize, tuple) else (options.resize, options.resize)
        if (least[0] < height or least[1] < width) if exact else least[0] < min(height, width):
            raise InputError(f"--resize is smaller than the input, which is {height}x{width}")
        description = replace(description, framing=replace(description.framing, resize=options.resize))
    if options.labels is None:
        return description
    names = read_labels(options.labels) if isinstance(options.labels, Path) else options.labels
    if description.logits == len(names) == 1:
        names = (f"not {names[0]}", names[0])
    if len(names) != description.class_count:
        raise InputError(f"--labels has {len(names)} names, but the model has {description.class_count} classes")
    return replace(description, classes=names)


def traced(understood: Understood, module: nn.Module) -> Classifier:
    description = understood.description
    graph = trace(understood.scores_of(module), module, description.input_shape)
    if not graph.layers():
        raise InputError("the model is no classifier that can be distilled: it has no convolution or linear layer")
    # Converted and frozen models keep their weights as buffers or constants.
    layers = (node for node in graph.nodes if node.op in ("conv2d", "linear", "layer_norm"))
    weights = {name for node in layers for name in node.inputs} & graph.tensors.keys()
    return understood.with_logits(replace(graph, learned=graph.learned | weights))
