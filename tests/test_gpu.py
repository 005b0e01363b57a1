"""These need a GPU. With one, the other tests that name no device run on it too."""

import subprocess
import sys

import pytest
import timm
import torch

import stillhouse
import teachers
from conftest import PREPROCESSING, interrupted_after, record_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("method", ["auto", "feedback", "balanced"])
def test_a_gpu_is_chosen_and_learns(method, trained, files, tmp_path):
    run = stillhouse.distill(trained, method=method, shrink=2, steps=100, out=tmp_path, **PREPROCESSING)
    assert run.record["hardware"]["device"].startswith("cuda")
    assert stillhouse.evaluate(run.onnx, files / "test.npz").top1 > 80


@pytest.mark.parametrize("name", ["test_vit", "test_efficientnet", "test_convnext"])
def test_every_kind_of_cut_works_on_it(name, tmp_path):
    module, images = timm.create_model(name, num_classes=5).eval(), torch.rand(20, 3, 160, 160)
    options = {"input_shape": (3, 160, 160), "mean": 0.5, "std": 0.5, "check_images": images[:10]}
    run = stillhouse.distill(module, shrink=8, int8=True, images=images[10:], steps=3, out=tmp_path, **options)
    assert run.record["shrink"] >= 8


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_callers_random_state_comes_back_unchanged(device, trained, tmp_path):
    torch.manual_seed(7)
    before, check = torch.cuda.get_rng_state(), teachers.patterns(20, seed=5)[0]
    stillhouse.distill(trained, shrink=2, steps=3, device=device, check_images=check, out=tmp_path, **PREPROCESSING)
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize("method", ["auto", "feedback"])
def test_a_run_goes_on_from_one_device_to_the_other(method, teacher_flags, files, command, tmp_path):
    job = ["distill", *teacher_flags, f"--method={method}", "--shrink=2", "--steps=12", "--batch-size=32"]
    job += ["--synthesis-batch=32", "--student-steps=4", "--resume", "--out", tmp_path]
    for device in ["cpu", "cuda"] * 10:
        with interrupted_after(3):
            outcome = command(*job, "--device", device)
        if outcome.status != 130:
            break
    assert outcome.status == 0, outcome.err
    assert record_of(tmp_path)["resumed_from_step"] > 4
    assert stillhouse.evaluate(tmp_path, files / "test.npz").top1 > 80


def test_processes_may_not_share_a_gpu(teacher_flags, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "stillhouse", "distill"]
    flags = [*teacher_flags, "--device=cuda:0", f"--out={tmp_path}"]
    done = subprocess.run([*launcher, *flags], capture_output=True, text=True, timeout=400)
    assert done.returncode != 0
    assert "a GPU of its own" in done.stderr
