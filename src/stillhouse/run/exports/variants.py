"""Other ONNX files from a finished run: another precision, size, opset or batch, or the teacher's conventions."""

from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx.external_data_helper import _get_all_tensors, uses_external_data
from torch import Tensor

from stillhouse.errors import InputError, first_line
from stillhouse.limits import MAX_EXPORT_BATCH
from stillhouse.models.classifier import top_class
from stillhouse.models.storage import described, file_inside, load_classifier
from stillhouse.run.exports.like_teacher import like_teacher as _like_teacher
from stillhouse.run.exports.own_size import at_own_size, resized
from stillhouse.run.exports.samples import built_in_images
from stillhouse.run.storage.folder import ONNX_FILE, RECORD_FILE, read_record, write_atomically
from stillhouse.run.storage.stored_int8 import read_int8
from stillhouse.runtime.int8_writer import SymmetricWriter
from stillhouse.runtime.onnx_file import DEFAULT_OPSET, graph_to_onnx
from stillhouse.runtime.target import ENGINES, Target

_COMPARED = 64


@dataclass(frozen=True)
class Exported:
    """The new file beside `student.onnx`, both in `runtime`. Latencies are for one image, measured together.

    On so many built-in `images`, `agreement` percent of the top answers are the same. The logits differ by
    `difference` percent of their size.
    """

    path: Path
    bytes: int
    float_bytes: int
    milliseconds: float
    float_milliseconds: float
    runtime: str
    images: int
    agreement: float
    difference: float


def export_run(
    run: Path,
    int8: bool | None = None,
    opset: int | None = None,
    batch: int | None = None,
    like_teacher: bool = False,
    out: Path | None = None,
    *,
    symmetric: bool = False,
    own_size: bool = False,
) -> Exported:
    """Without `int8`, the precision is that of `student.onnx`."""
    student = load_classifier(run)
    tags = ["symmetric"] if symmetric else [] if int8 is None else ["int8" if int8 else "float"]
    tags += ["own-size"] * own_size + [f"opset{opset}"] * (opset is not None) + [f"batch{batch}"] * (batch is not None)
    tags += ["like-teacher"] * like_teacher
    if not tags and out is None:
        raise InputError(
            f"{run / ONNX_FILE} is already there: ask for --int8, --no-int8, --symmetric, --own-size, --opset, "
            "--batch or --like-teacher"
        )
    if symmetric and int8 is False:
        raise InputError("--symmetric is a kind of int8, so it cannot go with --no-int8")
    if own_size and like_teacher:
        raise InputError("--like-teacher takes images of the teacher's size, so it cannot go with --own-size")
    if out is not None and out.exists():
        raise InputError(f"{out} already exists: choose another --out")
    if batch is not None and not 1 <= batch <= MAX_EXPORT_BATCH:
        raise InputError(f"--batch goes from 1 to {MAX_EXPORT_BATCH}")
    if opset is not None and not 13 <= opset <= onnx.defs.onnx_opset_version():
        raise InputError(f"--opset goes from 13 to {onnx.defs.onnx_opset_version()}")
    opset, stored, runtime = opset or DEFAULT_OPSET, _stored_file(run), _runtime_of(run)
    if int8 is None:
        int8 = symmetric or any(node.op_type.endswith("QuantizeLinear") for node in stored.graph.node)
    eight_bit = read_int8(run, student.graph, stored) if int8 else None
    images = built_in_images(student.description.input_shape, _COMPARED)
    if own_size:
        student, eight_bit = at_own_size(student, eight_bit)
    try:
        model = graph_to_onnx(
            student.graph, opset, eight_bit, SymmetricWriter if symmetric else ENGINES[runtime].writer
        )
    except (LookupError, RuntimeError) as error:
        raise InputError(f"the run in {run} is damaged: its int8 ranges do not fit its student") from error
    core = described(model, student.description)
    model = _like_teacher(core, student.description, opset) if like_teacher else core
    target = Target(runtime=runtime) if ENGINES[runtime].is_installed() else Target()
    try:
        plain, new = target.latencies([stored, model])
        expected, found = target.logits(stored, images), target.logits(core, resized(images, student.graph))
    except Exception as error:
        cause = first_line(error.__cause__ or error)
        raise InputError(f"{target.engine.title} cannot run this student with opset {opset}: {cause}") from error
    if batch:
        del model.graph.value_info[:]
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.shape.dim[0].dim_value = batch
    path, content = out or run / f"student.{'.'.join(tags)}.onnx", model.SerializeToString()
    try:
        write_atomically(path, content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    sizes, milliseconds = (len(content), stored.ByteSize()), (1000 * new, 1000 * plain)
    return Exported(path, *sizes, *milliseconds, target.engine.title, len(images), *_compared(found, expected))


def _compared(found: Tensor, expected: Tensor) -> tuple[float, float]:
    agreement = (top_class(found) == top_class(expected)).float().mean()
    return 100 * float(agreement), 100 * float((found - expected).norm() / expected.norm().clamp_min(1e-20))


def _runtime_of(run: Path) -> str:
    """Older runs name none, and the folder of a run's start has no record."""
    settings = read_record(run).get("settings") if (run / RECORD_FILE).exists() else None
    named = settings.get("runtime") if isinstance(settings, dict) else None
    return next((name for name in ENGINES if name == named), Target.runtime)


def _stored_file(run: Path) -> onnx.ModelProto:
    content = file_inside(run, ONNX_FILE).read_bytes()
    try:
        model = onnx.load_from_string(content)
    except Exception as error:
        raise InputError(f"{run / ONNX_FILE} is damaged: {first_line(error)}") from error
    if model.graph.sparse_initializer or any(map(uses_external_data, _get_all_tensors(model))):
        raise InputError(f"{run / ONNX_FILE} refers to other files, which a Stillhouse student never does")
    return model
