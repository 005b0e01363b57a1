"""Nothing of the user's images stays in a run's folder, finished or not."""

import numpy as np
import pytest
import torch
from PIL import Image

import stillhouse
import teachers
from conftest import PREPROCESSING, interrupted_after
from stillhouse.images.bank import to_bytes
from stillhouse.run import search

PRIVATE = to_bytes(teachers.patterns(60, seed=6)[0])
OPTIONS = PREPROCESSING | {"shrink": 2, "steps": 8, "device": "cpu", "quiet": True}


def copies_in(folder):
    content = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    return sum(way.contiguous().numpy().tobytes() in content for x in PRIVATE for way in (x, x.permute(1, 2, 0)))


@pytest.mark.parametrize("method", ["auto", "balanced"])
def test_a_checkpoint_holds_none_and_resuming_reads_them_again(method, trained, tmp_path):
    options = OPTIONS | {"images": PRIVATE, "method": method, "resume": True}
    whole = stillhouse.distill(trained, out=tmp_path / "whole", **options)
    for checkpoints in (1, 4):
        with interrupted_after(checkpoints), pytest.raises(KeyboardInterrupt):
            stillhouse.distill(trained, out=tmp_path / "stopped", **options)
        assert (tmp_path / "stopped/.unfinished/checkpoint.pt").exists()
        assert copies_in(tmp_path / "stopped") == 0
    assert stillhouse.distill(trained, out=tmp_path / "stopped", **options).onnx.read_bytes() == whole.onnx.read_bytes()


def test_no_saved_image_started_from_one_of_them(trained, tmp_path):
    """So few leave the run to synthesize. Each has noise of its own, which a copy would show."""
    stillhouse.distill(trained, images=PRIVATE[:10], save_images=True, out=tmp_path, **OPTIONS)
    saved = torch.from_numpy(np.stack([Image.open(file) for file in tmp_path.glob("images/*/*.png")])).movedim(3, 1)

    def grain(images):
        rows = (images.float() - images.float().mean(1, keepdim=True)).diff(dim=3).flatten(1)
        return rows / rows.norm(dim=1, keepdim=True).clamp_min(1e-6)

    sides = PRIVATE[:10], PRIVATE[:10].flip(3)
    moved = torch.cat([side.roll((a, b), (2, 3)) for side in sides for a in range(-2, 3) for b in range(-2, 3)])
    assert (grain(saved) @ grain(moved).T).max() < 0.35


def test_a_run_that_is_refused_late_leaves_its_folder_free(trained, tmp_path, monkeypatch):
    def refuse(_):
        raise stillhouse.InputError("out of reach")

    with monkeypatch.context() as patch:
        patch.setattr(search.Search, "next_task", refuse)
        with pytest.raises(stillhouse.InputError):
            stillhouse.distill(trained, images=PRIVATE, out=tmp_path / "run", **OPTIONS)
    assert not (tmp_path / "run").exists()
