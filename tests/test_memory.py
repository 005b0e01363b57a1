"""Large inputs finish, or are refused, in little memory."""

import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

RUN = """
import resource, stillhouse
from torch import nn

def layer(inputs, outputs, stride):
    return nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()

pooled = nn.AdaptiveAvgPool2d(1), nn.Flatten()
teacher = nn.Sequential({layers})
stillhouse.distill(teacher, input_shape=(3, {side}, {side}), mean=0, std=1, shrink=1.2, steps=1, out={out!r})
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.parametrize(
    ("side", "layers"),
    [
        (1024, "*layer(3, 8, 4), *layer(8, 16, 2), *layer(16, 16, 2), *pooled, nn.Linear(16, 3)"),
        (16, "*layer(3, 32, 1), *layer(32, 32, 1), *pooled, nn.Linear(32, 16384), nn.ReLU(), nn.Linear(16384, 3)"),
    ],
    ids=["1,024 px", "16,384 wide"],
)
def test_a_run_stays_under_four_gigabytes(side, layers, tmp_path):
    code = RUN.format(side=side, layers=layers, out=str(tmp_path))
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < 3.5 * 2**20


def test_a_balanced_set_that_would_not_fit_is_refused(teacher_flags, command, tmp_path):
    outcome = command("distill", *teacher_flags, "--shrink=2", "--per-class=100000000", "--out", tmp_path)
    assert outcome.refused("the most for this teacher is 349525")


def test_a_teacher_that_would_not_fit_the_machine_is_refused(teacher_flags, command, monkeypatch, tmp_path):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=10**9))
    assert command("distill", *teacher_flags, "--shrink=2", "--out", tmp_path).refused("GB of memory")
