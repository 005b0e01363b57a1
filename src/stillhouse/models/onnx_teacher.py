"""An ONNX file as a teacher, or as a model to score."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from stillhouse.errors import InputError
from stillhouse.graph.structure import Graph
from stillhouse.graph.tracing import probe_images, run_graph, trace_one_image
from stillhouse.models.classifier import Classifier, Description
from stillhouse.models.describing import Understood, check_images_are_independent, redescribe, understand
from stillhouse.models.embeddings import refuse_embedding
from stillhouse.models.endings import Reading, plain_logits, read_ending, sum_to
from stillhouse.models.heads import as_rows
from stillhouse.models.onnx_import.checking import check_against_runtime, check_rewriting, keep_clipping_that_matters
from stillhouse.models.onnx_import.finishing import finished
from stillhouse.models.onnx_import.interpreter import Interpreter
from stillhouse.models.sources.onnx_files import Outline, Runtime
from stillhouse.settings.options import TeacherOptions

# After the last layer, these leave logits as logits.
_KEEP_LOGITS = frozenset(
    """
    Add Mul Relu BatchNormalization GlobalAveragePool AveragePool ReduceMean Identity Dropout Cast Reshape Flatten
    Squeeze Unsqueeze Transpose Constant Shape Gather Concat QuantizeLinear DequantizeLinear
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class _Opened:
    """`stored` is the description that a file of our own carries."""

    runtime: Runtime
    understood: Understood
    stored: Description | None

    def fed(self, images: Tensor) -> Tensor:
        return self.runtime.shaped(self.understood.convention.apply(images))

    def interpreter(self) -> Interpreter:
        outline = self.runtime.outline
        return Interpreter(outline.path, outline.tensor_of(self.understood.head), self.runtime.batch or 1)

    def graph_for_one_image(self, interpreter: Interpreter) -> Graph:
        def scores(image: Tensor) -> Tensor:
            result = interpreter.run(self.fed(image))[interpreter.output]
            if result.numel() != self.understood.seen[0].numel():
                raise InputError(
                    f"{interpreter.path} cannot be read for one image at a time: export it with a free batch, or with "
                    "a batch of 1"
                )
            return result.reshape(1, -1)

        return trace_one_image(scores, interpreter.named_constants(), self.understood.shape)

    def unrounded(self, graph: Graph) -> Understood:
        """With the float graph's scores as those seen. Rounded probabilities need not add up, and would mislead."""
        if not self.runtime.outline.is_quantised:
            return self.understood
        images = probe_images(len(seen := self.understood.seen), self.understood.shape)
        scores = torch.cat([run_graph(graph, image) for image in images.split(1)])
        return replace(self.understood, seen=scores.reshape(seen.shape))

    def completed(self, description: Description) -> Description:
        sizes = tuple(self.fed(torch.zeros(1, *description.input_shape)).shape[1:])
        native = replace(
            description.native,
            input_shape=sizes if len(self.runtime.sizes) < 3 else None,
            output_dtype="float16" if self.understood.head in self.runtime.half_outputs else "float32",
        )
        return self.stored or replace(description, native=native)

    def logits(self, reading: Reading) -> Callable[[Tensor], Tensor]:
        scores_of = self.understood.scores_of(self.runtime)
        return lambda images: reading.logits(scores_of(images))

    def check_independence(self, reading: Reading) -> None:
        # A dynamically quantised file is only ever run on one image at a time.
        if self.runtime.batch != 1 and not self.runtime.outline.is_dynamically_quantised:
            # Near 0 and 1, the logit of a probability is mostly rounding error.
            limit = 7 if reading.outputs == "sigmoid" and reading.emits != "logits" else torch.inf
            logits_of = self.logits(reading)
            check_images_are_independent(lambda x: logits_of(x).clamp(-limit, limit), self.understood.shape)

    def refuse_embedding(self, description: Description) -> None:
        """For a file that is only scored. It is imported only where it ends in more than a layer, and if it can be."""
        outline = self.runtime.outline
        ending = {outline.operators[name] for name in outline.tail(self.understood.head)}
        if ending <= _KEEP_LOGITS - {"Relu"} or not self.understood.may_be_embedding(description):
            return
        try:
            graph = finished(self.graph_for_one_image(self.interpreter()))
        except InputError:
            return
        refuse_embedding(graph)


def describes_itself(path: Path) -> bool:
    return Outline(path).stored_description() is not None


def scorer(path: Path, options: TeacherOptions) -> tuple[Callable[[Tensor], Tensor], Description]:
    opened = _open(path, options)
    seen = as_rows(opened.understood.seen)
    if opened.stored:
        return opened.logits(plain_logits(seen.shape[1])), opened.stored
    reading = _evident_reading(opened.runtime.outline, opened.understood.head, seen)
    if reading is None:
        graph = opened.graph_for_one_image(opened.interpreter())
        reading, _ = read_ending(graph, as_rows(opened.unrounded(graph).seen))
    opened.check_independence(reading)
    description = opened.completed(opened.understood.description(reading))
    opened.refuse_embedding(description)
    return opened.logits(reading), description


def load(path: Path, options: TeacherOptions, stated_wins: bool = False) -> Classifier:
    opened = _open(path, options, stated_wins)
    understood, interpreter = opened.understood, opened.interpreter()
    if opened.runtime.outline.is_quantised:
        keep_clipping_that_matters(interpreter, opened.runtime, understood)
    graph = opened.graph_for_one_image(interpreter)
    literal = Classifier(graph, opened.stored) if opened.stored else opened.unrounded(graph).classifier(graph)
    if not opened.stored:
        opened.check_independence(Reading(literal.description.native.emits, literal.description.outputs))
    check_against_runtime(interpreter, opened.runtime, understood)
    description = opened.completed(literal.description)
    del interpreter, graph  # They hold copies of the weights.
    classifier = Classifier(finished(literal.graph), description)
    check_rewriting(literal.graph, classifier.graph, path)
    if not opened.stored:
        understood.refuse_other_models(classifier)
    return classifier


def _open(path: Path, options: TeacherOptions, stated_wins: bool = False) -> _Opened:
    outline = Outline(path)
    if options.weights or options.weights_key:
        raise InputError(f"an ONNX file holds its own weights: leave out --weights{'' if options.weights else '-key'}")
    runtime = Runtime(outline)
    if stored := outline.stored_description():
        stored = stored if stated_wins else redescribe(stored, options)
        options = TeacherOptions(input_shape=stored.input_shape, mean=(0,), std=(1,), layout="nchw")
    elif outline.takes_0_to_255:
        options = options.model_copy(update={"input_range": options.input_range or 255})
    source = runtime.source(options.layout)
    understood = understand(source, options, lambda: {name: outline.lineage(name) for name in runtime.outputs})
    runtime.outputs = [understood.head]
    source.output_name, source.classes = understood.head, outline.classes(understood.head)
    return _Opened(runtime, understood, stored)


def _evident_reading(outline: Outline, head: str, seen: Tensor) -> Reading | None:
    """What the commonest endings give, told without importing the file."""
    last = outline.operators.get(outline.origin(head))
    if last == "Sigmoid":
        return Reading("probabilities", "sigmoid")
    if last == "Softmax" and sum_to(seen, 1):
        return Reading("probabilities", "softmax")
    if last == "LogSoftmax" and sum_to(seen.exp(), 1):
        return Reading("log-probabilities", "softmax")
    if {outline.operators[name] for name in outline.tail(head)} <= _KEEP_LOGITS and not sum_to(seen, 1):
        return plain_logits(seen.shape[1])
    return None
