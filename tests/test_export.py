import io
import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

import stillhouse
import teachers
from conftest import classifier_of, onnx_outputs
from stillhouse.cuts.rescale import rescaled
from stillhouse.errors import InputError
from stillhouse.graph.folding import fold
from stillhouse.images.bank import to_bytes
from stillhouse.images.framing import Framing
from stillhouse.models.classifier import DESCRIPTION_KEY, Classifier
from stillhouse.models.storage import load_classifier, save_classifier
from stillhouse.run.exports.samples import samples_bytes
from stillhouse.run.exports.variants import export_run
from stillhouse.run.storage.stored_int8 import INT8_FILE, int8_bytes, read_int8
from stillhouse.runtime.target import Target
from stillhouse.summaries import of_export

IMAGES = teachers.patterns(200, seed=8)[0]


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_int8_answers_as_the_float_student_does(run, files, command):
    outcome = command("export", run, "--int8")
    assert "size" in outcome.out
    assert "latency" in outcome.out
    model = onnx.load(run / "student.int8.onnx")
    assert any(each.data_type == onnx.TensorProto.INT8 and len(each.dims) == 4 for each in model.graph.initializer)
    exact, rounded = (onnx_outputs(run / name, IMAGES) for name in ("student.onnx", "student.int8.onnx"))
    assert (exact.argmax(1) == rounded.argmax(1)).float().mean() > 0.97
    assert (exact - rounded).norm() < 0.1 * exact.norm()
    assert command("evaluate", run / "student.int8.onnx", files / "test.npz", "--json").json["top1"] > 90


@pytest.mark.parametrize("int8", [False, True])
def test_opset_batch_and_the_teachers_conventions_combine(int8, run):
    path = stillhouse.export(run, int8=int8, opset=20, batch=3, like_teacher=True).path
    model = onnx.load(path)
    onnx.checker.check_model(model)
    assert {entry.version for entry in model.opset_import if not entry.domain} == {20}
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 3
    expected = stillhouse.load(run)(IMAGES[:3])
    assert (
        torch.dist(onnx_outputs(path, (IMAGES[:3] - 0.5) / 0.25), expected) < (0.1 if int8 else 1e-4) * expected.norm()
    )


def test_export_overwrites_nothing_of_the_users(run, command):
    assert command("export", run, "--int8", "--out", run / "student.onnx").refused("already exists")
    assert command("export", run).refused("--int8")
    assert command("export", run, "--opset=3").refused("--opset")


def small_int8_run(trained, folder, runtime="onnxruntime"):
    """Its student works at 14 of its 16 pixels, and a photograph is resized to 24 for it."""
    teacher, target = classifier_of(trained), Target(runtime=runtime)
    graph = rescaled(fold(teacher.graph), (14, 14))
    int8 = target.int8(graph, [layer.name for layer in graph.layers()], to_bytes(IMAGES))
    save_classifier(Classifier(graph, replace(teacher.description, framing=Framing(24))), folder)
    onnx.save(target.file(graph, int8), folder / "student.onnx")
    (folder / INT8_FILE).write_bytes(int8_bytes(int8))
    (folder / "run.json").write_text(json.dumps({"format": 2, "settings": {"runtime": runtime}}))
    return folder


@pytest.fixture
def int8_run(trained, tmp_path):
    return small_int8_run(trained, tmp_path)


def test_an_int8_run_gives_its_float_student(int8_run):
    file = export_run(int8_run, int8=False)
    assert file.path.name == "student.float.onnx"
    torch.testing.assert_close(onnx_outputs(file.path, IMAGES), stillhouse.load(int8_run)(IMAGES), atol=1e-4, rtol=1e-4)
    assert 0 < file.difference < 10
    assert any(f"{file.difference:.1f}% apart" in line for line in of_export(file, False))


def test_symmetric_keeps_the_answers(int8_run):
    file = export_run(int8_run, symmetric=True)
    assert onnx.TensorProto.UINT8 not in {each.data_type for each in onnx.load(file.path).graph.initializer}
    ours, theirs = (onnx_outputs(path, IMAGES).argmax(1) for path in (file.path, int8_run / "student.onnx"))
    assert (ours == theirs).float().mean() >= 0.95


def test_own_size_leaves_the_resize_to_the_user(int8_run):
    file = export_run(int8_run, own_size=True)
    model, small = onnx.load(file.path), F.interpolate(IMAGES, 14, mode="bilinear")
    assert "Resize" not in {node.op_type for node in model.graph.node}
    expected = onnx_outputs(int8_run / "student.onnx", IMAGES)
    assert torch.dist(onnx_outputs(file.path, small), expected) < 0.01 * expected.norm()
    description = json.loads(next(each.value for each in model.metadata_props if each.key == DESCRIPTION_KEY))
    assert (description["input_shape"], description["framing"]["resize"]) == ([3, 14, 14], 21)


@pytest.mark.parametrize(("runtime", "title"), [("onnxruntime", "ONNX Runtime"), ("openvino", "OpenVINO")])
def test_an_export_is_written_for_the_runtime_of_its_run(runtime, title, trained, tmp_path):
    file = export_run(small_int8_run(trained, tmp_path, runtime), batch=2)
    assert (file.runtime, file.agreement, file.difference) == (title, 100, 0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"symmetric": True, "int8": False}, "--no-int8"), ({"own_size": True, "like_teacher": True}, "--like-teacher")],
)
def test_options_that_contradict_each_other_are_refused(options, cause, int8_run):
    with pytest.raises(InputError, match=cause):
        export_run(int8_run, **options)


def test_own_size_is_refused_where_nothing_is_resized(trained, tmp_path):
    save_classifier(teacher := classifier_of(trained), tmp_path)
    onnx.save(Target().file(teacher.graph), tmp_path / "student.onnx")
    with pytest.raises(InputError, match="--own-size changes nothing"):
        export_run(tmp_path, own_size=True)


def test_a_run_keeps_which_ranges_are_fixed(int8_run):
    student = load_classifier(int8_run).graph, onnx.load(int8_run / "student.onnx")
    (int8_run / INT8_FILE).write_bytes(int8_bytes(replace(read_int8(int8_run, *student), fixed=["linear"])))
    assert read_int8(int8_run, *student).fixed == ["linear"]


def test_samples_are_always_the_same_and_hold_the_files_answers(int8_run):
    file, description = onnx.load(int8_run / "student.onnx"), load_classifier(int8_run).description
    before, content = torch.get_rng_state(), samples_bytes(file, description)
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(1)
    assert samples_bytes(file, description) == content
    samples = {name: torch.from_numpy(array) for name, array in np.load(io.BytesIO(content)).items()}
    torch.testing.assert_close(onnx_outputs(int8_run / "student.onnx", samples["image"]), samples["logits"])
