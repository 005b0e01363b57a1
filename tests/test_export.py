import shutil

import onnx
import pytest
import torch

import stillhouse
import teachers
from conftest import onnx_outputs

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
