"""Runs the `sh` and `python` examples of the manual, on small stand-ins for the files that they name."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image

import teachers
from conftest import NAMES, ROOT, TEACHERS, as_bytes
from stillhouse.settings.options import Settings, flag

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```(sh|python)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def quick(example):
    """A few steps in place of a budget, and a local model in place of the hub's."""
    example = re.sub(r"--budget \w+", "--steps 2", re.sub(r'budget="\w+"', "steps=2", example))
    return re.sub(r"timm:\S+", "timm:local --input-shape 3x32x32", example).replace("--speedup", "--shrink")


@pytest.fixture
def project(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "model", raising=False)
    (tmp_path / "model.py").write_text(Path(TEACHERS).read_text() + "\nbuild = small\n")
    (tmp_path / "classes.txt").write_text("\n".join(teachers.CLASSES))
    torch.save(trained.state_dict(), "weights.pth")
    torch.onnx.export(trained, (torch.zeros(1, 3, 16, 16),), "vendor.onnx", dynamo=False)
    timm.models._hub.save_for_hf(timm.create_model("test_resnet", num_classes=4), "local", safe_serialization=True)
    for name, image in zip(NAMES[:2], as_bytes(teachers.patterns(2, seed=0)[0]), strict=True):
        (tmp_path / "test-images" / name).mkdir(parents=True)
        Image.fromarray(image).save(tmp_path / "test-images" / name / "0.png")
        Image.fromarray(image).save("photo.jpg")
    return tmp_path


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, project, finished, command):
    if not any("--out run" in example for _, example in examples(page)):
        shutil.copytree(finished, project / "run")
    for language, example in examples(page):
        if language == "python":
            exec(quick(example), {})
            continue
        for line in quick(example).replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            outcome = command(*arguments)
            assert (program, outcome.status) == ("stillhouse", 0), outcome.err


def test_every_option_is_in_the_manual():
    documented = set(re.findall(r"--[a-z0-9-]+", (ROOT / "docs/options.md").read_text(encoding="utf-8")))
    assert {flag(name) for name in Settings.model_fields} <= documented


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
