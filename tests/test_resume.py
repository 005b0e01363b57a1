"""A run that stops goes on to the same student, and only as the same job."""

import errno
import itertools
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import time

import filelock
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import stillhouse
import teachers
from conftest import PREPROCESSING, PREPROCESSING_FLAGS, ROOT, TEACHERS, as_bytes, interrupted_after, record_of
from stillhouse import InputError
from stillhouse.run import prepare
from stillhouse.run.storage.folder import RunFolder

CHECKPOINT = ".unfinished/checkpoint.pt"
STORED = ROOT / "tests/stored"
QUICK = {"steps": 2, "device": "cpu", "quiet": True, **PREPROCESSING}


def weights(run):
    return (run / "student.safetensors").read_bytes()


@pytest.fixture
def job(teacher_flags):
    return ["distill", *teacher_flags, "--shrink=2", "--steps=12", "--device=cpu"]


@pytest.fixture
def unfinished(job, command, tmp_path):
    with interrupted_after(2):
        assert command(*job, "--out", tmp_path / "run").status == 130
    return tmp_path / "run"


@pytest.mark.parametrize("method", ["auto", "feedback"])
def test_a_run_stopped_again_and_again_gives_the_same_weights(method, job, command, tmp_path):
    job += ["--method", method, "--student-steps=4", "--warm-images=64"]
    assert command(*job, "--out", tmp_path / "alone").status == 0
    for checkpoints in itertools.chain([0, 1, 1, 1, 1, 1, 2], itertools.repeat(3, 20)):
        with interrupted_after(checkpoints):
            outcome = command(*job, "--out", tmp_path / "stopped", "--resume")
        if outcome.status != 130:
            break
    assert outcome.status == 0, outcome.err
    assert weights(tmp_path / "stopped") == weights(tmp_path / "alone")
    # Where the start ships, only the curve shows the training.
    assert record_of(tmp_path / "stopped")["training"] == record_of(tmp_path / "alone")["training"]
    assert record_of(tmp_path / "stopped")["resumed_from_step"] > 4
    assert not (tmp_path / "stopped/.unfinished").exists()


def test_a_killed_process_frees_its_folder_and_a_live_one_holds_it(finished, job, command, tmp_path):
    job = [*job, "--out", str(tmp_path)]
    job[job.index("--steps=12")] = "--steps=150"
    with subprocess.Popen([sys.executable, "-m", "stillhouse", *job, "--quiet"]) as process:
        try:
            while not (tmp_path / CHECKPOINT).exists() and process.poll() is None:
                time.sleep(0.02)
            process.send_signal(signal.SIGSTOP)
            assert command(*job, "--resume").refused("another process")
        finally:
            process.kill()
    assert command(*job, "--resume").status == 0
    assert weights(tmp_path) == weights(finished)


def test_a_run_that_finishes_just_before_the_lock_is_won_is_not_claimed(monkeypatch, tmp_path):
    acquire = filelock.FileLock.acquire

    def after_another_run(lock):
        (tmp_path / "run.json").write_text("theirs")
        return acquire(lock)

    monkeypatch.setattr(filelock.FileLock, "acquire", after_another_run)
    with pytest.raises(InputError, match="finished run"), RunFolder(tmp_path).claimed(resume=False):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


def test_a_process_that_leaves_takes_nothing_from_the_next(monkeypatch, tmp_path):
    release, next_claim = filelock.FileLock.release, RunFolder(tmp_path).claimed(resume=True)

    def then_another_enters(lock):
        monkeypatch.undo()
        release(lock)
        next_claim.__enter__()

    with RunFolder(tmp_path).claimed(resume=False):
        monkeypatch.setattr(filelock.FileLock, "release", then_another_enters)
    with pytest.raises(InputError, match="another process"), RunFolder(tmp_path).claimed(resume=True):
        pass
    next_claim.__exit__(None, None, None)


def test_a_full_disk_keeps_the_last_checkpoint(unfinished, job, command, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = (unfinished / CHECKPOINT).read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", no_space)
        outcome = command(*job, "--out", unfinished, "--resume")
    assert outcome.status == 1
    assert "No space left" in outcome.err
    assert (unfinished / CHECKPOINT).read_bytes() == before
    assert command(*job, "--out", unfinished, "--resume").status == 0
    record = record_of(unfinished)
    assert command(*job, "--out", unfinished, "--resume").status == 0
    assert record_of(unfinished) == record, "a finished run resumes to itself"


def test_resuming_names_what_differs(unfinished, job, command, tmp_path):
    assert command(*job, "--out", unfinished).refused("--resume")
    assert command(*job, "--out", unfinished, "--resume", "--seed=5").refused("--seed was 0 and is now 5")
    save_file(teachers.small().state_dict(), other := tmp_path / "other.safetensors")
    job[job.index("--weights") + 1] = other
    assert command(*job, "--out", unfinished, "--resume").refused("another teacher")
    assert stat.S_IMODE((unfinished / CHECKPOINT).stat().st_mode) == 0o600, "only its owner can read a checkpoint"


def test_resuming_refuses_another_student_or_other_images(trained, tmp_path):
    images = teachers.patterns(8, seed=0)[0]
    given = {"student": teachers.shallow(), "images": images, "out": tmp_path, "resume": True, **QUICK}

    def check_refusals():
        for student in (teachers.narrow(), teachers.shallow()):
            with pytest.raises(InputError, match="another student"):
                stillhouse.distill(trained, **given | {"student": student})
        with pytest.raises(InputError, match="other --images"):
            stillhouse.distill(trained, **given | {"images": images.flip(3)})

    with interrupted_after(1), pytest.raises(KeyboardInterrupt):
        stillhouse.distill(trained, **given)
    check_refusals()
    assert stillhouse.distill(trained, **given).record["images"]["own"]["used"] == 8
    check_refusals()


def test_paths_may_be_spelt_differently(files, command, monkeypatch, tmp_path):
    (project := tmp_path / "project").mkdir()
    for file in (TEACHERS, files / "weights.safetensors"):
        shutil.copy(file, project)
    (project / "photos").mkdir()
    Image.fromarray(as_bytes(teachers.patterns(1, seed=0)[0])[0]).save(project / "photos/a.png")
    (tmp_path / "link").symlink_to(project)
    monkeypatch.chdir(project)

    def distill(at):
        paths = [f"--weights={at}weights.safetensors", f"--student={at}teachers.py:narrow", f"--images={at}photos"]
        flags = [*PREPROCESSING_FLAGS, "--steps=2", "--device=cpu", "--resume", f"--out={at}run"]
        return command("distill", f"{at}teachers.py:small", *paths, *flags)

    with interrupted_after(1):
        assert distill("").status == 130
    assert distill(f"{tmp_path}/link/").status in (0, 3)
    assert record_of(project / "run")["resumed_from_step"] is not None
    assert distill("../project/").status in (0, 3)


@pytest.fixture
def first_teacher():
    """Of the run that Stillhouse 0.1.0 left in `stored/format-1`."""
    module = teachers.Small(width=8)
    module.load_state_dict(load_file(STORED / "format-1-teacher.safetensors"))
    return module


def test_a_run_that_the_first_release_finished_resumes_to_itself(first_teacher, tmp_path):
    run = shutil.copytree(STORED / "format-1", tmp_path / "run")
    given = {"out": run, "shrink": 2, "steps": 2, "resume": True, **PREPROCESSING}
    assert stillhouse.distill(first_teacher, **given).record == record_of(STORED / "format-1")
    with pytest.raises(InputError, match="--steps was 2"):
        stillhouse.distill(first_teacher, **given | {"steps": 3})
    with pytest.raises(InputError, match="another teacher"):
        stillhouse.distill(teachers.Small(width=8), **given)
    assert sorted(os.listdir(run)) == sorted(os.listdir(STORED / "format-1"))


def test_a_plan_of_the_first_release_gives_the_same_cuts(first_teacher, tmp_path):
    stillhouse.distill(first_teacher, plan=STORED / "format-1", out=tmp_path, **QUICK)
    shapes = [[layer["student"] for layer in record_of(run)["layers"]] for run in (tmp_path, STORED / "format-1")]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_a_checkpoint_of_an_earlier_release_is_kept_and_the_run_starts_afresh(release, job, command, tmp_path):
    (tmp_path / ".unfinished").mkdir()
    earlier = {"identity": {"settings": {}, "ranks": 1}, "ranks": [{"step": 7}]}
    with pytest.MonkeyPatch.context() as patch:
        if release == "0.2":
            # It held values of classes that are gone.
            patch.setattr(prepare, "Prepared", type("Prepared", (), {"__module__": prepare.__name__}), raising=False)
            earlier = {"format": 2, "ranks": [{"prepared": prepare.Prepared()}]}
        torch.save(earlier, tmp_path / CHECKPOINT)
    before = (tmp_path / CHECKPOINT).read_bytes()
    with interrupted_after(1):
        assert "started afresh" in command(*job, "--out", tmp_path, "--resume").err
    outcome = command(*job, "--out", tmp_path, "--resume", "--quiet")
    (kept,) = (tmp_path / ".unfinished").iterdir()
    assert kept.read_bytes() == before
    assert kept.name in outcome.out


def test_images_in_memory_join_those_on_disk_and_saved_ones_can_be_scored(tmp_path):
    pixels = as_bytes(teachers.patterns(7, seed=0)[0])
    np.savez(tmp_path / "some.npz", images=pixels[:3])
    images = [tmp_path / "some.npz", pixels[3:5], *map(Image.fromarray, pixels[5:])]
    given = {"images": images, "save_images": True, "shrink": 2, "out": tmp_path / "run", **QUICK}
    run = stillhouse.distill(teachers.Small(logits=12), **given)
    assert run.record["images"]["own"]["used"] == 7
    assert {len(name) for name in os.listdir(run.path / "images")} == {2}
    assert stillhouse.evaluate(run, run.path / "images").images == len(list(run.path.glob("images/*/*.png")))


TWO_RANKS = """
import errno, json, os, sys
from unittest.mock import patch
import torch, torch.distributed as dist
import stillhouse, teachers
from stillhouse.run import inputs, job

rank, home = int(os.environ["RANK"]), sys.argv[1]
dist.init_process_group("gloo", f"file://{home}/meeting", rank=rank, world_size=2)
torch.manual_seed(0)
teacher, told = teachers.small(), []
options = dict(input_shape=(3, 16, 16), mean=0.5, std=0.25, shrink=2, steps=2, device="cpu", quiet=True, resume=True)
faults = [
    (inputs, "load_teacher", stillhouse.InputError("no teacher")),
    (os, "fsync", OSError(errno.ENOSPC, "no space")),
    (job, "assess", stillhouse.DivergedError("diverged")),
    (job, "assess", KeyError("a bug")),
]
for owner, name, error in faults:
    with patch.object(owner, name, side_effect=error if rank == 0 else getattr(owner, name)):
        try:
            stillhouse.distill(teacher, out=f"{home}/run", **options)
        except Exception as caught:
            told.append(f"{type(caught).__name__}: {caught}")
print(json.dumps([told, stillhouse.distill(teacher, out=f"{home}/run", **options).record["resumed_from_step"]]))
dist.destroy_process_group()
"""


def test_an_error_on_the_first_rank_reaches_the_other(tmp_path):
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = os.environ | {"WORLD_SIZE": "2", "PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    arguments = [sys.executable, "-c", TWO_RANKS, tmp_path]
    ranks = [subprocess.Popen(arguments, env=environment | {"RANK": rank}, stdout=subprocess.PIPE) for rank in "01"]
    try:
        told, resumed_from = json.loads([rank.communicate(timeout=200)[0] for rank in ranks][1])
    finally:
        for rank in ranks:
            rank.kill()
    assert told == [
        "InputError: no teacher",
        "OSError: [Errno 28] no space",
        "DivergedError: diverged",
        "RuntimeError: rank 0 failed: KeyError('a bug')",
    ]
    assert resumed_from == 2
