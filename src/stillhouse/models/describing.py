"""Joins what a source says with what the user says, and with what the model shows when it runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from stillhouse.errors import InputError, first_line
from stillhouse.graph.structure import Graph
from stillhouse.graph.tracing import differ, probe_images, run_graph, trace
from stillhouse.images.framing import Framing
from stillhouse.limits import MAX_CLASSES, check_input_shape
from stillhouse.models import heads
from stillhouse.models.classifier import Classifier, Description, Native
from stillhouse.models.conventions import Convention
from stillhouse.models.embeddings import refuse_embedding
from stillhouse.models.endings import Reading, read_ending
from stillhouse.models.label_files import read_labels
from stillhouse.models.regressors import refuse_regressor
from stillhouse.models.source import Source
from stillhouse.settings.options import TeacherOptions

_PROBES = 3


@dataclass(frozen=True)
class Understood:
    """How to feed a model, and which of its outputs to read. `seen` is that output for a few images."""

    source: Source
    options: TeacherOptions
    shape: tuple[int, int, int]
    convention: Convention
    head: str
    seen: Tensor

    def scores_of(self, module: nn.Module) -> Callable[[Tensor], Tensor]:
        return lambda images: heads.as_rows(heads.named_outputs(module(self.convention.apply(images)))[self.head])

    def description(self, reading: Reading) -> Description:
        source, options, logits = self.source, self.options, self.seen[0].numel()
        if reading.outputs and options.outputs not in (None, reading.outputs):
            raise InputError(f"--outputs is {options.outputs}, but this model's outputs are {reading.outputs}")
        framing = source.framing or Framing()
        if source.input_shape not in (None, self.shape):
            framing = replace(framing, resize=None)
        ends = source.input_name, source.output_name, source.input_dtype
        native = Native(self.convention, reading.emits, *ends, output_shape=tuple(self.seen.shape[1:]))
        kind = reading.outputs or options.outputs or source.outputs or "softmax"
        names = source.classes if source.classes and len(source.classes) == max(logits, 2) else None
        return _with_names_and_framing(Description(self.shape, logits, kind, names, framing, native), options)

    def classifier(self, graph: Graph) -> Classifier:
        """From the graph of `scores_of`."""
        if not graph.layers():
            raise InputError("the model is no classifier that can be distilled: it has no convolution or linear layer")
        reading, graph = read_ending(graph, heads.as_rows(self.seen))
        return Classifier(graph, self.description(reading))

    def may_be_embedding(self, description: Description) -> bool:
        is_vouched_for = self.options.outputs or self.source.outputs or description.classes
        return description.logits > 1 and description.native.emits == "logits" and not is_vouched_for

    def refuse_other_models(self, classifier: Classifier) -> None:
        """Embeddings and regressors, unless the user or the model's own config says that its numbers are logits."""
        if self.may_be_embedding(classifier.description):
            refuse_embedding(classifier.graph)
        is_one_number = classifier.description.logits == 1 and classifier.description.native.emits == "logits"
        if is_one_number and not (self.options.outputs or self.source.outputs):
            refuse_regressor(classifier.graph)


def understand(
    source: Source, options: TeacherOptions, lineages: Callable[[], dict[str, heads.Lineage]] | None = None
) -> Understood:
    """`lineages` is for a module whose operators cannot be recorded."""
    shape = options.input_shape or source.input_shape
    if shape is None:
        raise InputError("the model does not say what size of image it takes: give --input-shape, such as 3x224x224")
    check_input_shape(shape)
    convention = _convention(source, options, shape[0])
    try:
        with torch.no_grad():
            outputs = heads.named_outputs(source.module(convention.apply(probe_images(_PROBES, shape))))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"the model fails on images of shape {'x'.join(map(str, shape))} (are the channels, the size and "
            f"--layout right?): {first_line(error)}"
        ) from error
    lineages = lineages or partial(heads.recorded_lineages, source.module, convention, shape)
    head = heads.choose(outputs, _PROBES, options.head, lineages)
    if (count := outputs[head][0].numel()) > MAX_CLASSES:
        raise InputError(f"the model has {count:,} outputs, and the limit is {MAX_CLASSES:,} classes")
    if not outputs[head].isfinite().all():
        raise InputError("the model's outputs are not finite: check its weights and normalisation")
    return Understood(source, options, shape, convention, head, outputs[head])


def traced(understood: Understood, module: nn.Module) -> Classifier:
    graph = trace(understood.scores_of(module), module, understood.shape)
    # Frozen models keep their weights as buffers or constants.
    layers = (node for node in graph.nodes if node.op in ("conv2d", "linear", "layer_norm"))
    weights = {name for node in layers for name in node.inputs} & graph.tensors.keys()
    classifier = understood.classifier(replace(graph, learned=graph.learned | weights))
    check_images_are_independent(partial(run_graph, classifier.graph), understood.shape)
    understood.refuse_other_models(classifier)
    return classifier


def check_images_are_independent(logits_of: Callable[[Tensor], Tensor], shape: tuple[int, int, int]) -> None:
    images = probe_images(2, shape)
    together = logits_of(images)
    try:
        alone = torch.cat([logits_of(image[None]) for image in images])
    except (RuntimeError, IndexError, ValueError):
        alone = None
    if alone is None or differ(alone, together):
        raise InputError(
            "the model's answer for an image depends on the rest of the batch, so no student can copy it: does it "
            "have a batch norm without stored statistics, or a mean or softmax over the batch axis?"
        )


def redescribe(stored: Description, options: TeacherOptions) -> Description:
    """Our own files carry their normalisation inside, so only names and framing are the user's to change."""
    for name in ("weights", "weights_key", "mean", "std", "layout", "channel_order", "input_range"):
        if getattr(options, name) is not None:
            flag = name.replace("_", "-")
            raise InputError(f"a Stillhouse student carries its own weights and preprocessing: leave out --{flag}")
    if options.head is not None:
        raise InputError("a Stillhouse student has one output: leave out --head")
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
