"""Other ONNX files from a finished run: int8, another opset, a fixed batch, or the teacher's conventions."""

from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx.external_data_helper import _get_all_tensors, uses_external_data

from stillhouse.errors import InputError, first_line
from stillhouse.limits import MAX_EXPORT_BATCH
from stillhouse.models.storage import described, file_inside, load_classifier
from stillhouse.run.exports.like_teacher import like_teacher as _like_teacher
from stillhouse.run.storage.folder import ONNX_FILE, write_atomically
from stillhouse.run.storage.stored_int8 import read_int8
from stillhouse.runtime.onnx_file import DEFAULT_OPSET, graph_to_onnx
from stillhouse.runtime.target import Target


@dataclass(frozen=True)
class Exported:
    """The new file beside `student.onnx`. Latencies are for one image, measured together."""

    path: Path
    bytes: int
    float_bytes: int
    milliseconds: float
    float_milliseconds: float


def export_run(
    run: Path, int8: bool, opset: int | None, batch: int | None, like_teacher: bool, out: Path | None
) -> Exported:
    student = load_classifier(run)
    tags = ["int8"] * int8 + [f"opset{opset}"] * (opset is not None) + [f"batch{batch}"] * (batch is not None)
    tags += ["like-teacher"] * like_teacher
    if not tags and out is None:
        raise InputError(f"{run / ONNX_FILE} is already there: ask for --int8, --opset, --batch or --like-teacher")
    if out is not None and out.exists():
        raise InputError(f"{out} already exists: choose another --out")
    if batch is not None and not 1 <= batch <= MAX_EXPORT_BATCH:
        raise InputError(f"--batch goes from 1 to {MAX_EXPORT_BATCH}")
    if opset is not None and not 13 <= opset <= onnx.defs.onnx_opset_version():
        raise InputError(f"--opset goes from 13 to {onnx.defs.onnx_opset_version()}")
    opset, stored = opset or DEFAULT_OPSET, _stored_file(run)
    # A student that ships in int8 stays so: every figure of its run is about that.
    is_quantised = any(node.op_type.endswith("QuantizeLinear") for node in stored.graph.node)
    eight_bit = read_int8(run, student.graph, stored) if int8 or is_quantised else None
    try:
        model = described(graph_to_onnx(student.graph, opset, eight_bit), student.description)
    except (KeyError, RuntimeError) as error:
        raise InputError(f"the run in {run} is damaged: its int8 ranges do not fit its student") from error
    if like_teacher:
        model = _like_teacher(model, student.description, opset)
    try:
        plain, new = Target().latencies([stored, model])
    except Exception as error:
        raise InputError(f"ONNX Runtime cannot run this student with opset {opset}: {first_line(error)}") from error
    if batch:
        del model.graph.value_info[:]
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.shape.dim[0].dim_value = batch
    path, content = out or run / f"student.{'.'.join(tags)}.onnx", model.SerializeToString()
    try:
        write_atomically(path, content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    return Exported(path, len(content), stored.ByteSize(), 1000 * new, 1000 * plain)


def _stored_file(run: Path) -> onnx.ModelProto:
    content = file_inside(run, ONNX_FILE).read_bytes()
    try:
        model = onnx.load_from_string(content)
    except Exception as error:
        raise InputError(f"{run / ONNX_FILE} is damaged: {first_line(error)}") from error
    if model.graph.sparse_initializer or any(map(uses_external_data, _get_all_tensors(model))):
        raise InputError(f"{run / ONNX_FILE} refers to other files, which a Stillhouse student never does")
    return model
