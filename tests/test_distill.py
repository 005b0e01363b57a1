"""Real small runs."""

import copy
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import stillhouse
import teachers
from conftest import PREPROCESSING, ROOT, TEACHERS, as_bytes, classifier_of, onnx_outputs, record_of
from stillhouse.graph.cost import count_macs
from stillhouse.models.architectures import WideResNet
from stillhouse.models.storage import load_classifier
from stillhouse.settings.presets import resolve_settings


def test_the_default_run_leaves_a_good_smaller_student_and_nothing_else(finished, files, trained, command):
    names = {"student.onnx", "student.safetensors", "model.json", "run.json", "report.html", "int8.safetensors"}
    names.add("samples.npz")
    assert {path.name for path in finished.iterdir()} == names
    assert 2 * count_macs(load_classifier(finished).graph) <= count_macs(classifier_of(trained).graph)
    assert command("evaluate", finished / "student.onnx", files / "test.npz", "--json").json["top1"] > 90


@pytest.mark.parametrize("count", [1, 7])
def test_onnx_runtime_and_pytorch_agree(finished, count):
    images = teachers.patterns(count, seed=3)[0]
    expected = stillhouse.load(finished)(images)
    torch.testing.assert_close(onnx_outputs(finished / "student.onnx", images), expected, atol=1e-4, rtol=1e-4)


def test_the_onnx_file_names_no_path_on_this_machine(finished):
    assert str(ROOT).encode() not in (finished / "student.onnx").read_bytes()


def test_a_student_loads_in_a_fresh_process_without_the_teachers_code(finished, tmp_path):
    code = f"import stillhouse, torch; print(stillhouse.load({str(finished)!r})(torch.ones(1, 3, 16, 16)).sum().item())"
    printed = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert float(printed.stdout) == pytest.approx(stillhouse.load(finished)(torch.ones(1, 3, 16, 16)).sum().item())


@pytest.mark.parametrize("method", ["auto", "feedback", "balanced"])
def test_each_method_teaches_a_student_from_scratch(method, trained, files, tmp_path):
    # Only the stem has the teacher's names, so all that this student knows it has learned here.
    student = teachers.shallow()
    student.blocks, student.head = nn.Sequential(student.blocks), nn.Sequential(student.head)
    run = stillhouse.distill(
        trained, student=student, method=method, steps=400, learning_rate=0.03, out=tmp_path, **PREPROCESSING
    )
    assert stillhouse.evaluate(run.path, files / "test.npz").top1 > 60


def test_balanced_shares_the_stem_and_draws_k_a_class(teacher_flags, trained, command, tmp_path):
    flags = ["--method", "balanced", "--per-class", 9, "--shrink", 2, "--steps", 30]
    assert command("distill", *teacher_flags, *flags, "--out", tmp_path).status == 0
    student, record = load_file(tmp_path / "student.safetensors"), record_of(tmp_path)
    assert {"stem.0.weight", "stem.1.running_mean"} <= set(record["shared"])
    assert all(name.startswith("stem") for name in record["shared"])
    assert all(torch.equal(student[name], trained.state_dict()[name]) for name in record["shared"])
    assert record["images"]["classes"]["balanced"] == [9] * 4
    assert record["images"]["synthesized"] == 0


def test_a_named_student_starts_from_matching_tensors_and_keeps_only_shared_ones(
    teacher_flags, trained, command, tmp_path
):
    flags = ["--student", f"{TEACHERS}:shallow", "--share", "stem", "--steps", 5]
    assert command("distill", *teacher_flags, *flags, "--out", tmp_path).status in (0, 3)
    student, original = load_file(tmp_path / "student.safetensors"), trained.state_dict()
    assert all(torch.equal(student[name], original[name]) for name in ("stem.0.weight", "stem.1.running_var"))
    for name in ("blocks.0.conv1.weight", "head.weight"):
        assert 0 < (student[name] - original[name]).norm() < 0.1 * original[name].norm()


def test_a_run_as_the_student_keeps_what_it_learned(finished, teacher_flags, command, tmp_path):
    assert command("distill", *teacher_flags, "--student", finished, "--steps=1", "--out", tmp_path).status == 0
    images = teachers.patterns(16, seed=3)[0]
    torch.testing.assert_close(stillhouse.load(tmp_path)(images), stillhouse.load(finished)(images), atol=0.1, rtol=0)


def test_a_carved_student_keeps_the_real_datas_statistics(tmp_path):
    module = WideResNet(10, 1, 4, 3).eval()
    stillhouse.distill(module, shrink=1.5, steps=3, out=tmp_path, **PREPROCESSING)
    assert torch.equal(load_file(tmp_path / "student.safetensors")["bn1.running_var"], module.bn1.running_var)


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_stored_run_still_opens_and_exports_in_int8(name, tmp_path):
    stored, images = ROOT / "tests/stored" / name, teachers.patterns(64, seed=3)[0]
    exact = stillhouse.load(stored)(images)
    torch.testing.assert_close(exact, onnx_outputs(stored / "student.onnx", images), atol=1e-4, rtol=1e-4)
    assert load_classifier(stored).description.classes == teachers.CLASSES
    assert stillhouse.Run(stored, record_of(stored)).estimate.low == record_of(stored)["estimate"]["low"]
    rounded = onnx_outputs(stillhouse.export(stored, int8=True, out=tmp_path / "int8.onnx").path, images)
    assert 1e-3 < (rounded - exact).norm() / exact.norm() < 0.1


def test_training_mends_a_deep_cut_and_one_that_harms_is_thrown_away(trained, files, tmp_path):
    options = PREPROCESSING | {"shrink": 10, "steps": 100, "save_start": True}
    images = teachers.patterns(100, seed=4)[0]
    mended = stillhouse.distill(trained, out=tmp_path / "mended", images=images, refit=False, **options)
    before, after = (
        stillhouse.evaluate(each, files / "test.npz", teacher=trained, **PREPROCESSING).agreement
        for each in (mended.path / "start", mended)
    )
    assert after > before + 3
    options |= {"shrink": 1.5, "steps": 20, "learning_rate": 4}
    spoilt = stillhouse.distill(trained, out=tmp_path / "spoilt", **options)
    assert spoilt.record["training"]["errors"][1] > spoilt.record["training"]["errors"][0]
    assert spoilt.onnx.read_bytes() == (spoilt.path / "start/student.onnx").read_bytes()


def test_a_student_that_brings_weights_keeps_its_statistics(trained, tmp_path, monkeypatch):
    # Five steps may not beat the start, and it is the trained student that is looked at.
    monkeypatch.setattr("stillhouse.selection.pool.choose", lambda candidates, _: len(candidates) - 1)
    options = PREPROCESSING | {"steps": 5, "method": "balanced", "share": "stem"}
    first = stillhouse.distill(trained, student=teachers.shallow(), out=tmp_path / "first", **options)
    second = stillhouse.distill(trained, student=first, out=tmp_path / "second", **options)
    before, after = (load_file(run.path / "student.safetensors") for run in (first, second))
    assert not torch.equal(before["blocks.0.bn1.running_mean"], trained.blocks[0].bn1.running_mean)
    assert not torch.equal(before["blocks.0.bn1.weight"], after["blocks.0.bn1.weight"])
    assert torch.equal(before["blocks.0.bn1.running_mean"], after["blocks.0.bn1.running_mean"])


def test_the_callers_teacher_and_random_state_come_back_unchanged(trained, tmp_path):
    module = copy.deepcopy(trained).train()
    before, random_state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        stillhouse.distill(module, shrink=2, steps=3, out=tmp_path, **PREPROCESSING)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert all(each.training and not each._forward_hooks for each in module.modules())
    assert all(each.requires_grad and each.grad is None for each in module.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_reports_command_and_the_plan_repeat_the_run_bit_for_bit(finished, files, command, monkeypatch, tmp_path):
    # The command names files from the working folder or, outside it, by their last names.
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "project"))
    words = [word for word in shlex.split(record_of(finished)["command"])[3:] if not word.startswith("--out")]
    assert command("distill", f"{TEACHERS}:small", *words, "--plan", finished, "--out", tmp_path / "run").status == 0
    assert (tmp_path / "run/student.safetensors").read_bytes() == (finished / "student.safetensors").read_bytes()


def test_a_time_budget_trains_and_an_earlier_run_is_a_teacher(finished, command, tmp_path):
    outcome = command("distill", finished, "--shrink", 6, "--budget", "10s", "--method", "balanced", "--out", tmp_path)
    assert outcome.status == 0, outcome.err
    assert "training" in outcome.err
    assert "left" in outcome.err
    assert load_classifier(tmp_path).description.classes == load_classifier(finished).description.classes


@pytest.mark.parametrize(
    ("logits", "shape", "options"),
    [
        (1, (1, 12, 20), {"method": "feedback"}),
        (5, (3, 16, 16), {"outputs": "sigmoid", "method": "balanced"}),
        (1200, (3, 16, 16), {}),
    ],
    ids=["one logit, grey, oblong", "several labels", "1,200 classes"],
)
def test_other_shapes_of_classifier(logits, shape, options, tmp_path):
    module, images = teachers.Small(logits, shape[0]).eval(), torch.rand(8, *shape)
    run = stillhouse.distill(module, input_shape=shape, mean=0, std=1, shrink=1.5, steps=20, out=tmp_path, **options)
    answers, expected = onnx_outputs(run.onnx, images), module(images)
    assert answers.shape == expected.shape
    assert (answers - expected).norm() < 0.3 * expected.norm()


def test_labels_beside_own_images_never_reach_the_run(teacher_flags, command, tmp_path):
    # Loading these labels would fail: they are pickled.
    np.savez(tmp_path / "own.npz", images=as_bytes(teachers.patterns(50, seed=4)[0]), labels=np.array([None] * 50))
    flags = ["--images", tmp_path / "own.npz", "--shrink", 2, "--steps", 20]
    assert command("distill", *teacher_flags, *flags, "--out", tmp_path / "run").status == 0
    own = record_of(tmp_path / "run")["images"]["own"]
    assert own["used"] == 50
    assert own["share"] > 0.3


def test_a_diverged_run_ships_its_start_or_without_one_nothing(teacher_flags, files, command, tmp_path):
    flags = [*teacher_flags, "--steps", 30, "--learning-rate", 1e4]
    assert "Training diverged" in command("distill", *flags, "--shrink", 2, "--out", tmp_path / "carved").out
    assert stillhouse.evaluate(tmp_path / "carved", files / "test.npz").top1 > 85
    outcome = command("distill", *flags, f"--student={TEACHERS}:narrow", "--out", tmp_path / "named")
    assert outcome.status == 1
    assert "diverged" in outcome.err
    assert not list(tmp_path.glob("named/student.*"))


def test_the_authors_settings_load_and_run(teacher_flags, command, tmp_path):
    config = ROOT / "configs/feedback-authors.toml"
    authors = resolve_settings({}, config)
    assert (authors.alpha, authors.beta, authors.tau, authors.student_steps) == (10, 30, 20, 2000)
    flags = ["--steps=6", "--student-steps=2", "--warm-images=16", "--synthesis-steps=2", "--synthesis-batch=8"]
    outcome = command(
        "distill", *teacher_flags, "--config", config, *flags, f"--student={TEACHERS}:narrow", "--out", tmp_path
    )
    assert outcome.status in (0, 3), outcome.err  # So few steps may well leave it failed.
    assert record_of(tmp_path)["images"]["synthesized"] == 16 + 2 * 8


def test_two_processes_share_one_run(teacher_flags, files, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "stillhouse", "distill"]
    flags = ["--shrink=2", "--steps=60", "--device=cpu", f"--out={tmp_path}"]
    done = subprocess.run([*launcher, *teacher_flags, *flags], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Report:") == 1
    assert record_of(tmp_path)["hardware"]["ranks"] == 2
    assert stillhouse.evaluate(tmp_path, files / "test.npz").top1 > 85


def test_the_demo_scores_teacher_and_student(command, tmp_path):
    outcome = command("demo", "--budget", "25s", "--out", tmp_path)
    assert outcome.status == 0, outcome.err
    teacher, student = next(line for line in outcome.out.splitlines() if line.startswith("accuracy")).split()[-2:]
    assert float(teacher) >= 92
    assert float(student) >= 80
