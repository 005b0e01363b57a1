import errno
import os
import signal
import stat
import subprocess
import sys
import time

import pytest
from safetensors.torch import save_file

import teachers
from conftest import record_of
from stillhouse.run import distillation
from stillhouse.run.folder import RunFolder


def interrupt_after(monkeypatch, checkpoints):
    """Ctrl-C once that many more checkpoints are written, with one after every step."""
    save, saved = RunFolder.save_checkpoint, []

    def save_then_stop(folder, state):
        if len(saved) == checkpoints:
            raise KeyboardInterrupt
        saved.append(save(folder, state))

    monkeypatch.setattr(distillation, "CHECKPOINT_SECONDS", 0.0)
    monkeypatch.setattr(RunFolder, "save_checkpoint", save_then_stop)


def weights(run):
    return (run / "student.safetensors").read_bytes()


@pytest.fixture
def job(teacher_flags):
    return ["distill", *teacher_flags, "--shrink=2", "--steps=24", "--device=cpu"]


@pytest.fixture
def unfinished(job, command, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        interrupt_after(patch, 8)
        assert command(*job, "--out", tmp_path / "run").status == 130
    return tmp_path / "run"


@pytest.mark.parametrize("method", ["auto", "feedback", "balanced"])
def test_a_run_stopped_at_ten_points_gives_the_same_weights(method, job, command, monkeypatch, tmp_path):
    job += ["--method", method, "--student-steps=4", "--warm-images=64"]
    assert command(*job, "--out", tmp_path / "alone").status == 0
    for checkpoints in (0, 1, 1, 1, 1, 1, 2, 3, 5, 7):
        with monkeypatch.context() as patch:
            interrupt_after(patch, checkpoints)
            assert command(*job, "--out", tmp_path / "stopped", "--resume").status == 130
    assert command(*job, "--out", tmp_path / "stopped", "--resume").status == 0
    assert weights(tmp_path / "stopped") == weights(tmp_path / "alone")
    assert record_of(tmp_path / "stopped")["resumed_from_step"] > 10
    assert not (tmp_path / "stopped/.unfinished").exists()


def test_a_killed_process_frees_its_folder_and_a_live_one_holds_it(finished, job, command, tmp_path):
    job = [*job, "--out", str(tmp_path)]
    job[job.index("--steps=24")] = "--steps=150"
    with subprocess.Popen([sys.executable, "-m", "stillhouse", *job, "--quiet"]) as process:
        try:
            while not (tmp_path / ".unfinished/checkpoint.pt").exists() and process.poll() is None:
                time.sleep(0.02)
            process.send_signal(signal.SIGSTOP)
            assert command(*job, "--resume").refused("another process")
        finally:
            process.kill()
    assert command(*job, "--resume").status == 0
    assert weights(tmp_path) == weights(finished)


def test_a_full_disk_keeps_the_last_checkpoint(unfinished, job, command, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = (unfinished / ".unfinished/checkpoint.pt").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", no_space)
        outcome = command(*job, "--out", unfinished, "--resume")
    assert outcome.status == 1
    assert "No space left" in outcome.err
    assert (unfinished / ".unfinished/checkpoint.pt").read_bytes() == before
    assert command(*job, "--out", unfinished, "--resume").status == 0
    assert command(*job, "--out", unfinished, "--resume").status == 0, "a finished run resumes to itself"


def test_resuming_names_what_differs(unfinished, job, command, tmp_path):
    assert command(*job, "--out", unfinished).refused("--resume")
    assert command(*job, "--out", unfinished, "--resume", "--seed=5").refused("--seed was 0 and is now 5")
    save_file(teachers.small().state_dict(), other := tmp_path / "other.safetensors")
    job[job.index("--weights") + 1] = other
    assert command(*job, "--out", unfinished, "--resume").refused("another teacher")
    assert (unfinished / ".unfinished/checkpoint.pt").exists()


def test_only_the_owner_can_read_a_checkpoint(unfinished):
    assert stat.S_IMODE((unfinished / ".unfinished/checkpoint.pt").stat().st_mode) == 0o600
