"""Checks an import in two links: our operators against ONNX Runtime, and the finished graph against our operators."""

from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import Tensor

from stillhouse.errors import InputError, first_line
from stillhouse.graph.structure import Graph
from stillhouse.graph.tracing import differ, probe_images, run_graph
from stillhouse.models.describing import Understood
from stillhouse.models.onnx_import.interpreter import Interpreter
from stillhouse.models.onnx_import.quantised import INTEGER_PRODUCTS, stands_for_real
from stillhouse.models.sources.onnx_files import Outline, Runtime, read_model

_FLOAT32, _FLOAT16 = 1e-3, 2e-2  # Shares of a result's largest value.
_TIMES_ROUNDING = 4
_SQUASHES = ("Softmax", "LogSoftmax", "Sigmoid")


def check_against_runtime(interpreter: Interpreter, runtime: Runtime, understood: Understood) -> None:
    """Compares the output, the logits behind it, and each resized image, whose errors pooling would average away.

    Two runs of a quantised file round differently, so there we allow a few times what rounding is measured to change.
    """
    outline = runtime.outline
    watched = _watched(interpreter, outline, understood.head)
    reference = Runtime(outline, _plain_session(outline.path, watched))
    reference.outputs = watched
    batch, tolerance = reference.batch or 1, _FLOAT16 if _computes_in_halves(interpreter, runtime) else _FLOAT32
    images = (probe_images(4 if outline.is_quantised else 2, understood.shape) * 255).round() / 255
    rows: dict[str, list[list[float]]] = {name: [] for name in watched}
    for image in images.split(1):
        native = understood.convention.apply(image)
        expected = reference.run(native.expand(batch, -1, -1, -1))
        found = interpreter.run(runtime.shaped(native), watched, "saturated")
        rounded = interpreter.run(runtime.shaped(native), watched, "rounded") if outline.is_quantised else found
        for name in watched:
            wanted, ours = expected[name].reshape(batch, -1)[0], found[name].flatten()
            error = min(_gap(ours, wanted), _gap(rounded[name].flatten(), wanted))
            rows[name].append([error, _gap(rounded[name].flatten(), ours), float(wanted.abs().max())])
    for name in watched:
        errors, rounding, sizes = torch.tensor(rows[name]).T
        # A wrong operator shows on most images. A tie in a TopK, broken the other way, shows on few.
        typical = errors.median() if "TopK" in outline.operators.values() else errors.max()
        if not typical <= tolerance * sizes.max() + _TIMES_ROUNDING * rounding.max() + 1e-6:
            raise InputError(
                f"{outline.path} gives other answers once converted to PyTorch, so it cannot be a teacher: the "
                f"result of its {outline.operators[name]}, {name}, is off by {typical:.2g} in {sizes.max():.2g}"
            )


def check_rewriting(literal: Graph, finished: Graph, path: Path) -> None:
    images = probe_images(2, literal.input_shape)
    expected = torch.cat([run_graph(literal, image) for image in images.split(1)])
    try:
        found = run_graph(finished, images)
    except (RuntimeError, IndexError) as error:
        raise InputError(f"{path} cannot be made to take several images at once: {first_line(error)}") from error
    if differ(found, expected):
        raise InputError(f"{path} gives other answers once converted to PyTorch, so it cannot be a teacher")


def _gap(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().max()) if first.shape == second.shape else torch.inf


def _watched(interpreter: Interpreter, outline: Outline, head: str) -> list[str]:
    tail = set(outline.tail(head))
    values = [node.outputs[0] for node in interpreter.nodes if node.op_type in ("Resize", "Upsample")]
    values += [
        n.inputs[0] for n in interpreter.nodes if n.op_type in _SQUASHES and n.outputs[0].name in tail if n.inputs[0]
    ]
    names = [str(value.name) for value in values if interpreter.varies(value) and not stands_for_real(value)]
    return [name for name in dict.fromkeys([*names, interpreter.output]) if name in outline.operators]


def _computes_in_halves(interpreter: Interpreter, runtime: Runtime) -> bool:
    casts = (node.attributes["to"].value for node in interpreter.nodes if node.op_type == "Cast")
    return runtime.input_dtype == "float16" or onnx.TensorProto.FLOAT16 in casts


def _plain_session(path: Path, outputs: list[str]) -> onnxruntime.InferenceSession:
    """With more outputs, and without the integer kernels that overflow on x86 processors that lack VNNI."""
    model = read_model(path)
    present = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs if name not in present)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.enable_cpu_mem_arena = 4, False
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if any(node.op_type in INTEGER_PRODUCTS for node in model.graph.node):
        # The step that picks exact kernels for these is one of the extended optimisations.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.add_session_config_entry("session.x64quantprecision", "1")
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.resolve().parent))
    content = model.SerializeToString()
    del model
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
