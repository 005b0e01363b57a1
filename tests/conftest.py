import json
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import settings
from safetensors.torch import save_file

import teachers
from stillhouse import cli
from stillhouse.carving import carved
from stillhouse.carving.cost_model import CostModel
from stillhouse.carving.timer import Timer
from stillhouse.graph.cost import count_macs
from stillhouse.graph.hardware import choose_hardware
from stillhouse.models.loading import load_teacher
from stillhouse.run import context
from stillhouse.run.storage.folder import RunFolder
from stillhouse.runtime.sessions import open_session
from stillhouse.runtime.target import Target
from stillhouse.settings.options import TeacherOptions
from stillhouse.stand_ins.teacher import Teacher

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

ROOT = Path(__file__).parent.parent
TEACHERS = str(ROOT / "tests/teachers.py")
PREPROCESSING = {"input_shape": (3, 16, 16), "mean": 0.5, "std": 0.25}
PREPROCESSING_FLAGS = ["--input-shape", "3x16x16", "--mean", "0.5", "--std", "0.25"]
HOSTILE_NAME = "<script>alert(1)</script>"
NAMES = ("across", "down", "échecs", HOSTILE_NAME)


def as_bytes(images):
    return (images * 255).round().byte().permute(0, 2, 3, 1).contiguous().numpy()


def onnx_outputs(path, images):
    session = open_session(path)
    return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: images.contiguous().numpy()})[0])


def classifier_of(module, **options):
    return load_teacher(module, TeacherOptions(**PREPROCESSING | options))


def record_of(run):
    return json.loads((run / "run.json").read_text())


@contextmanager
def interrupted_after(checkpoints):
    """Ctrl-C once that many more checkpoints are written, with one after every step."""
    save, saved = RunFolder.save_checkpoint, []

    def save_then_stop(folder, state):
        if len(saved) == checkpoints:
            raise KeyboardInterrupt
        saved.append(save(folder, state))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(context, "CHECKPOINT_SECONDS", 0.0)
        patch.setattr(RunFolder, "save_checkpoint", save_then_stop)
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def trained():
    torch.manual_seed(0)
    module, (images, labels) = teachers.small(), teachers.patterns(2048, seed=1)
    optimizer = torch.optim.Adam(module.parameters(), 5e-3)
    for step in range(250):
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / 250)
        batch = torch.randint(len(images), (32,))
        optimizer.zero_grad()
        F.cross_entropy(module((images[batch] - 0.5) / 0.25), labels[batch]).backward()
        optimizer.step()
    optimizer.zero_grad()
    return module.eval()


@pytest.fixture(scope="session")
def files(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    save_file(trained.state_dict(), folder / "weights.safetensors")
    images, labels = teachers.patterns(400, seed=2)
    np.savez(folder / "test.npz", images=as_bytes(images), labels=labels.numpy())
    (folder / "labels.txt").write_text("\n".join(NAMES), encoding="utf-8")
    return folder


@pytest.fixture(scope="session")
def teacher_flags(files):
    return [f"{TEACHERS}:small", "--weights", str(files / "weights.safetensors"), *PREPROCESSING_FLAGS]


@pytest.fixture
def teacher(trained):
    return Teacher(classifier_of(trained), choose_hardware("cpu", "float32"))


@pytest.fixture(scope="session")
def finished(teacher_flags, files, tmp_path_factory):
    """A default run. Tests that change it work on a copy."""
    out = tmp_path_factory.mktemp("runs") / "run"
    flags = ["--labels", str(files / "labels.txt"), "--shrink", "2", "--steps", "150", "--device", "cpu"]
    assert cli.run(["distill", *teacher_flags, *flags, "--out", str(out)]) == 0
    return out


@pytest.fixture
def clockless(monkeypatch):
    """In place of timings: a student gains the square root of its fewer MACs, and 1.5 times that in int8 throughout."""

    start, write, written = Timer.__init__, Target.file, []

    def begin(timer, teacher, *rest):
        start(timer, teacher, *rest)
        timer.macs = count_macs(teacher)

    def gain(timer, graph, in_int8):
        return (timer.macs / count_macs(graph)) ** 0.5 * (1 + 0.5 * len(in_int8) / len(graph.layers()))

    def of_draft(timer, draft, enough=None):
        graph = draft.without_refit(shapes_only=True)
        return gain(timer, graph, draft.int8_layers(graph))

    def file(target, graph, int8=None):
        written[:] = graph, int8.layers if int8 else ()
        return write(target, graph, int8)

    rates = {(kind, int8): 0.5 if int8 else 1.0 for kind in ("dense", "depthwise", "linear") for int8 in (False, True)}
    monkeypatch.setattr(Target, "file", file)
    monkeypatch.setattr(Timer, "__init__", begin)
    monkeypatch.setattr(Timer, "of_draft", of_draft)
    monkeypatch.setattr(Timer, "of_file", lambda timer, _: gain(timer, *written))
    monkeypatch.setattr(carved, "measure_cost_model", lambda *_: CostModel(rates, multiple=2))


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def refused(self, cause):
        return self.status == 2 and cause in self.err.splitlines()[-1] and "Traceback" not in self.err


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = cli.run(list(map(str, arguments)))
        return Outcome(status, *capsys.readouterr())

    return run
