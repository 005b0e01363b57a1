"""Nothing that someone sends runs code, reads elsewhere or uses the network."""

import json
import os
import shutil
import socket
import subprocess
import sys

import onnx
import pytest
import torch

from conftest import PREPROCESSING_FLAGS, TEACHERS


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
