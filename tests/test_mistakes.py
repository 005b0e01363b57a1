"""Each mistake gets status 2 and its cause, before any long work, and leaves nothing behind."""

import os
import subprocess
import sys

import pytest
import timm
import torch
from safetensors.torch import save_file

import stillhouse
import teachers
from conftest import PREPROCESSING, PREPROCESSING_FLAGS, TEACHERS
from stillhouse.progress import Progress


@pytest.fixture
def refusal(command, monkeypatch, tmp_path):
    def only_checks(_, phase, *details):
        assert phase == "loading" or phase.startswith("checking"), f"the long work began: {phase}"

    monkeypatch.setattr(Progress, "show", only_checks)

    def check(cause, *arguments):
        outcome = command("distill", *arguments, "--out", tmp_path / "run")
        assert outcome.refused(cause), outcome.err
        assert not (tmp_path / "run").exists()

    return check


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--shrink 500", "the most for this teacher is"),
        ("--speedup 300", "the most for this teacher on this machine is"),
        ("--shrink 2 --speedup 2", "exclude each other"),
        ("--shrink 0.5", "--shrink"),
        ("--budget soon", "such as 90s"),
        ("--shrink 2 --budget 0.01s", "too short"),
        ("--shrnk 2", "--shrink"),
        ("--share nothing.like.it", "matches none"),
        ("--share *", "nothing to learn"),
        ("--method balanced --share none", "must share"),
        ("--student builtin:resnet", "there is no builtin:resnet"),
        ("--images nowhere", "does not exist"),
        ("--device tpu", "cannot use the device"),
        ("--config nowhere.toml", "cannot read"),
        ("--plan nowhere", "not a finished run"),
        ("--outputs tanh", "softmax"),
    ],
)
def test_bad_options(flags, cause, teacher_flags, refusal):
    refusal(cause, *teacher_flags, *flags.split())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--input-shape 3x16x16", "--mean"),
        ("--mean 0.5 --std 0.25", "--input-shape"),
        ("--input-shape 1x16x16 --mean 0.5 --std 0.25", "channels"),
        ("--input-shape 16x16x3 --mean 0.5 --std 0.25", "CxHxW"),
        ("--input-shape 3x16x16 --mean 0.5,0.5 --std 0.25", "--mean has 2 values"),
        ("--input-shape 3x16x16 --mean 124 --std 58", "--input-range"),
        ("--input-shape 3x90000x90000 --mean 0.5 --std 0.25", "2048"),
    ],
)
def test_bad_preprocessing(flags, cause, teacher_flags, refusal):
    refusal(cause, *teacher_flags[:3], *flags.split())


def test_bad_weights(trained, files, refusal, tmp_path):
    def check(cause, *weights):
        refusal(cause, f"{TEACHERS}:small", *PREPROCESSING_FLAGS, *(f"--weights={tmp_path / name}" for name in weights))

    save_file(teachers.narrow().state_dict(), tmp_path / "other.safetensors")
    save_file(trained.state_dict() | {"head.bias": torch.full((4,), torch.nan)}, tmp_path / "nan.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((files / "weights.safetensors").read_bytes()[:-99])
    torch.save(trained.state_dict(), tmp_path / "cut.pth")
    os.truncate(tmp_path / "cut.pth", 5000)
    check("--weights")
    check("does not exist", "absent.pth")
    check("do not fit", "other.safetensors")
    check("head.bias holds NaN", "nan.safetensors")
    check("truncated", "cut.safetensors")
    check("truncated", "cut.pth")


def test_a_model_that_is_no_classifier(refusal, tmp_path):
    save_file(teachers.segmenter().state_dict(), tmp_path / "w.safetensors")
    refusal("no classifier", f"{TEACHERS}:segmenter", "--weights", tmp_path / "w.safetensors", *PREPROCESSING_FLAGS)


def test_a_backbone_without_a_head(refusal, tmp_path):
    timm.models._hub.save_for_hf(
        timm.create_model("test_resnet", num_classes=0), tmp_path / "backbone", safe_serialization=True
    )
    refusal("no classifier", f"timm:{tmp_path}/backbone")


def test_too_many_classes(refusal, tmp_path):
    torch.save(teachers.Small(logits=100_001, width=2), tmp_path / "wide.pt")
    refusal("100,000 classes", tmp_path / "wide.pt", "--trust", *PREPROCESSING_FLAGS)


def test_a_folder_without_usable_images(teacher_flags, refusal, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    refusal("holds no images", *teacher_flags, "--images", photos)
    (photos / "a.jpg").write_text("not a picture")
    refusal(f"can be read. The first: cannot read the image {photos / 'a.jpg'}", *teacher_flags, "--images", photos)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"images": torch.full((2, 3, 16, 16), -2.0)}, "without the model's normalisation"),
        ({"images": [(torch.zeros(3, 16, 16), 1)]}, "not tuple"),
        ({"images": torch.zeros(2, 3, 16, 16), "method": "feedback"}, "would go unused"),
        ({"student": teachers.narrow}, "not function"),
    ],
)
def test_bad_arguments_in_python(options, cause, tmp_path):
    with pytest.raises(stillhouse.InputError, match=cause):
        stillhouse.distill(teachers.small(), out=tmp_path / "run", steps=2, **PREPROCESSING, **options)
    assert not (tmp_path / "run").exists()


def test_an_unknown_setting_suggests_the_right_name(teacher_flags, refusal, tmp_path):
    (tmp_path / "job.toml").write_text("learning_rat = 0.1")
    refusal("did you mean 'learning_rate'", *teacher_flags, "--config", tmp_path / "job.toml")


def test_a_missing_extra(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "stillhouse.models.sources.transformers_models", raising=False)
    refusal("pip install", "hf:microsoft/resnet-50")


def test_a_hub_out_of_reach(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    arguments = [sys.executable, "-m", "stillhouse", "inspect", "timm:resnet18.a1_in1k"]
    done = subprocess.run(arguments, env=offline, capture_output=True, text=True)
    assert done.returncode == 2
    assert "hub within reach" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_used_or_unwritable_folder_is_left_as_it_was(finished, teacher_flags, command, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    before = (finished / "student.onnx").read_bytes()
    assert command("distill", *teacher_flags, "--out", tmp_path).refused("not empty")
    assert command("distill", *teacher_flags, "--out", tmp_path, "--resume").refused("not empty")
    assert command("distill", *teacher_flags, "--out", finished).refused("finished run")
    assert command("distill", *teacher_flags, "--out", tmp_path / "thesis.txt/run").refused("cannot write")
    assert command("distill", *teacher_flags, "--out", tmp_path / "thesis.txt").refused("is a file")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    assert (finished / "student.onnx").read_bytes() == before


def test_help_needs_no_pytorch():
    code = "import sys; from stillhouse import cli; cli.run(['distill', '--help']); assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "--speedup" in done.stdout
