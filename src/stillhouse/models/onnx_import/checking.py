"""Checks an import in two links: our operators against ONNX Runtime, and the finished graph against our operators."""

from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime
import torch
from torch import Tensor

from stillhouse.errors import InputError, first_line
from stillhouse.graph.structure import Graph
from stillhouse.graph.tracing import differ, probe_images, run_graph
from stillhouse.images.photographs import photo_crops
from stillhouse.models.describing import Understood
from stillhouse.models.onnx_import.calls import Fidelity
from stillhouse.models.onnx_import.interpreter import Interpreter
from stillhouse.models.onnx_import.quantised import INTEGER_PRODUCTS, stands_for_real
from stillhouse.models.sources.onnx_files import Outline, Runtime, read_model

_FLOAT32, _FLOAT16 = 1e-3, 2e-2  # Shares of a result's largest value.
_TIMES_ROUNDING = 4
_SQUASHES = ("Softmax", "LogSoftmax", "Sigmoid")
# In steps of a quantiser. Rounding alone is off by 0.3.
_OVERSHOOTS = (torch.inf, 4, 1, 0.25)


def keep_clipping_that_matters(interpreter: Interpreter, runtime: Runtime, understood: Understood) -> None:
    """Keeps the ranges that values pass furthest, until dropping the others changes no more than rounding does.

    Most ranges are only what calibration happened to see. Kept, they would hide activations and attention from carving.
    """
    watched = _watched(interpreter, runtime.outline, understood.head)
    feeds = [runtime.shaped(native) for native in _probes(runtime.outline, understood)]

    def results(fidelity: Fidelity) -> list[Tensor]:
        runs = [interpreter.run(feed, watched, fidelity) for feed in feeds]
        return [torch.stack([run[name] for run in runs]) for name in watched]

    rounded = results("rounded")
    probabilities = _after_last_squash(interpreter, runtime.outline, understood.head)
    passed = {node: far for node, far in interpreter.overshoots.items() if far > 0 and node not in probabilities}
    interpreter.clipping = passed.keys()
    saturated = results("float")
    allowed = list(map(_gap, rounded, saturated))
    for least in _OVERSHOOTS:
        interpreter.clipping = {node for node, far in passed.items() if far > least}
        if all(gap <= most for gap, most in zip(map(_gap, results("float"), saturated), allowed, strict=True)):
            return
    interpreter.clipping = passed.keys()


def check_against_runtime(interpreter: Interpreter, runtime: Runtime, understood: Understood) -> None:
    """Compares the output, the logits behind it, and each resized image, whose errors pooling would average away.

    What is compared is what will be distilled. That does not round, so for a quantised file we allow a few times what
    rounding is measured to change.
    """
    outline = runtime.outline
    watched = _watched(interpreter, outline, understood.head)
    reference = Runtime(outline, _plain_session(outline.path, watched))
    reference.outputs = watched
    batch, tolerance = reference.batch or 1, _FLOAT16 if _computes_in_halves(interpreter, runtime) else _FLOAT32
    squashed = {node.outputs[0].name for node in _after_last_squash(interpreter, outline, understood.head)}
    rows: dict[str, list[list[float]]] = {name: [] for name in watched}
    for native in _probes(outline, understood):
        expected = reference.run(native.expand(batch, -1, -1, -1))
        saturated = rounded = found = interpreter.run(feed := runtime.shaped(native), watched)
        if outline.is_quantised:
            saturated, rounded = interpreter.run(feed, watched, "saturated"), interpreter.run(feed, watched, "rounded")
        for name in watched:
            wanted = expected[name].reshape(batch, -1)[0]
            # Probabilities are left unclipped, so that they still add up. The logits behind them are watched too.
            ours = (saturated if name in squashed else found)[name].flatten()
            rows[name].append([_gap(ours, wanted), _gap(rounded[name], saturated[name]), float(wanted.abs().max())])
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


def _probes(outline: Outline, understood: Understood) -> list[Tensor]:
    """As the file takes them. Noise reaches the ranges of early layers, and photographs those of later ones."""
    images = probe_images(4 if outline.is_quantised else 2, understood.shape)
    if outline.is_quantised:
        channels, height, width = understood.shape
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            images = torch.cat([images, photo_crops(4, height, width)[:, :channels]])
    return [understood.convention.apply(image) for image in ((images * 255).round() / 255).split(1)]


def _after_last_squash(interpreter: Interpreter, outline: Outline, head: str) -> set[ir.Node]:
    tail, found = set(outline.tail(head)), set[ir.Node]()
    for node in (node for node in interpreter.nodes if node.outputs[0].name in tail):
        if node.op_type.removeprefix("QLinear") in _SQUASHES or not found.isdisjoint(node.predecessors()):
            found.add(node)
    return found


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
