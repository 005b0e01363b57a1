"""Nothing that someone sends runs code, reads elsewhere or uses the network, and a run names no private path."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch

from conftest import PREPROCESSING_FLAGS, ROOT, TEACHERS, record_of
from stillhouse.run.storage.paths import shareable_spec


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_pickled_objects_are_never_opened(teacher_flags, command, tmp_path):
    (tmp_path / "run/.unfinished").mkdir(parents=True)
    torch.save({"state_dict": Trap(tmp_path / "sprung")}, trap := tmp_path / "run/.unfinished/checkpoint.pt")
    assert command("inspect", f"{TEACHERS}:small", "--weights", trap, *PREPROCESSING_FLAGS).refused("could run code")
    assert command("inspect", trap, *PREPROCESSING_FLAGS).refused("--trust")
    assert command("distill", *teacher_flags, "--out", tmp_path / "run", "--resume").refused("damaged")
    assert not (tmp_path / "sprung").exists()
    assert trap.exists(), "a damaged checkpoint is left for its owner"


@pytest.mark.parametrize("operator", ["from_file", "os.system", "__class__", "save"])
def test_an_edited_graph_can_name_only_listed_operators(operator, run, command):
    model = json.loads((run / "model.json").read_text(encoding="utf-8"))
    model["graph"]["nodes"][0]["op"] = operator
    (run / "model.json").write_text(json.dumps(model))
    assert command("inspect", run).refused("not on the fixed list")


def test_a_run_cannot_link_outside_itself(run, command, tmp_path):
    (run / "student.safetensors").rename(tmp_path / "elsewhere")
    (run / "student.safetensors").symlink_to(tmp_path / "elsewhere")
    assert command("inspect", run).refused("outside the run")


def test_a_runs_onnx_file_cannot_pull_in_other_files(run, command):
    onnx.save(onnx.load(run / "student.onnx"), run / "student.onnx", save_as_external_data=True, size_threshold=0)
    assert command("export", run, "--int8").refused("refers to other files")


def test_a_later_format_asks_for_an_upgrade(run, command):
    model = json.loads((run / "model.json").read_text(encoding="utf-8"))
    (run / "model.json").write_text(json.dumps(model | {"format": 99}))
    assert command("inspect", run).refused("upgrade")


def test_a_run_names_no_absolute_path(teacher_flags, finished, files, command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    images = shutil.copy(files / "test.npz", tmp_path / "data")
    paths = [
        "--images",
        images,
        "--labels",
        files / "labels.txt",
        "--student",
        f"{TEACHERS}:narrow",
        "--plan",
        finished,
    ]
    assert command("distill", *teacher_flags, *paths, "--steps=2", "--out", tmp_path / "out").status in (0, 3)
    for file in (tmp_path / "out").iterdir():
        assert not [home for home in (ROOT, tmp_path.parent) if bytes(home) in file.read_bytes()], file.name
    words = set(record_of(tmp_path / "out")["command"].split())
    assert {"teachers.py:small", "--weights=weights.safetensors", "--images=data/test.npz"} <= words


@pytest.mark.parametrize(
    ("spec", "shown"),
    [
        ("timm:{}/models/a", "timm:a"),
        ("timm:local-dir:{}/a/", "timm:local-dir:a"),
        ("hf:{}/b/../a", "hf:a"),
        ("hf:microsoft/resnet-50", "hf:microsoft/resnet-50"),
        ("models/a.onnx", "models/a.onnx"),
    ],
)
def test_a_models_name_hides_the_home_folder_even_from_above(spec, shown, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "ada"))
    monkeypatch.chdir(tmp_path)
    assert shareable_spec(spec.format(Path.home())) == shown


def test_a_local_run_makes_no_connection(teacher_flags, command, monkeypatch, tmp_path):
    attempts = []
    monkeypatch.setattr(socket.socket, "connect", lambda *arguments: attempts.append(arguments))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **_: attempts.append(arguments))
    assert command("distill", *teacher_flags, "--shrink=2", "--steps=2", "--out", tmp_path).status == 0
    assert not attempts


def test_onnx_runtime_starts_no_telemetry(finished, files, tmp_path):
    # Its uploader is native code, but before it sends anything it stores an identifier in the user's home.
    environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    arguments = [sys.executable, "-m", "stillhouse", "evaluate", finished / "student.onnx", files / "test.npz"]
    subprocess.run(arguments, env=environment, check=True, capture_output=True)
    assert not list(tmp_path.rglob("Microsoft"))
