"""What may judge a student, and how much it counts for."""

import numpy as np
import pytest
import torch

import stillhouse
import teachers
from conftest import PREPROCESSING, classifier_of
from stillhouse import demo
from stillhouse.images.bank import to_bytes
from stillhouse.models.logits import expected_losses
from stillhouse.selection.copies import scenes
from stillhouse.selection.held_out import split
from stillhouse.selection.judge import Judge
from stillhouse.stand_ins.sampler import Sampler

REAL, CLASSES = teachers.patterns(120, seed=6)
GARMENTS = torch.from_numpy(np.load(demo.TEST_IMAGES)["images"][:100]).permute(0, 3, 1, 2)
MILD = PREPROCESSING | {"shrink": 1.1, "steps": 2, "rescale": False}


def frames(images, count):
    """Of a camera that shakes a little, in light that flickers."""
    moved = [image.roll(torch.randint(-1, 2, (2,)).tolist(), (1, 2)) for image in images for _ in range(count)]
    moved = torch.stack(moved) * (1 + 0.04 * torch.randn(len(moved), 1, 1, 1))
    return (moved + 0.01 * torch.randn_like(moved)).clamp(0, 1)


def test_frames_and_mirror_images_are_one_scene_and_different_garments_are_not():
    shots = to_bytes(frames(GARMENTS[:3] / 255, 30))
    assert scenes(torch.cat([shots, GARMENTS[:3].flip(3)])).bincount().tolist() == [31] * 3
    assert len(scenes(GARMENTS).unique()) > 88


def test_copies_stay_on_one_side_of_the_split_and_every_class_judges():
    order = torch.randperm(160)
    images, source = to_bytes(frames(REAL[:40], 4))[order], order // 4
    parts = split(images, CLASSES[source])
    judging = source[parts.judges].tolist()
    assert len(judging) == len(set(judging)) >= 10
    assert set(judging).isdisjoint(source[parts.learned].tolist())
    assert set(CLASSES[judging].tolist()) == {0, 1, 2, 3}


@pytest.mark.parametrize("images", [None, REAL[:70]], ids=["made up", "real"])
def test_no_image_that_judges_is_fitted_to_or_trained_on(images, trained, tmp_path, monkeypatch):
    learned, judging, sample, start = set(), set(), Sampler.sample, Judge.__init__

    def watch_sampler(sampler, count):
        banks = sampler.own, sampler.synthesized, sampler.arbitrary
        learned.update(image.cpu().numpy().tobytes() for bank in banks for image in bank.images)
        return sample(sampler, count)

    def watch_judge(judge, *arguments):
        start(judge, *arguments)
        judging.update(image.numpy().tobytes() for image in judge.views)

    monkeypatch.setattr(Sampler, "sample", watch_sampler)
    monkeypatch.setattr(Judge, "__init__", watch_judge)
    run = stillhouse.distill(trained, shrink=2, steps=4, images=images, out=tmp_path, **PREPROCESSING)
    assert run.estimate.source == ("synthesized" if images is None else "held-out-images")
    assert len(judging) >= 32 <= len(learned)
    assert learned.isdisjoint(judging)


def test_frames_of_three_scenes_count_as_three_check_images(trained, tmp_path):
    run = stillhouse.distill(trained, check_images=frames(REAL[:3], 40), out=tmp_path, **MILD)
    assert (run.estimate.images, run.estimate.verdict) == (3, "uncertain")
    assert run.estimate.low < 50
    assert any("Of 120 check images, 3 count" in note for note in run.record["notes"])


def test_near_copies_of_check_images_are_not_trained_on(trained, tmp_path):
    run = stillhouse.distill(trained, check_images=REAL[:30], images=frames(REAL[:30], 1), out=tmp_path, **MILD)
    assert run.record["images"]["own"]["share"] == 0


def test_a_few_scenes_among_the_users_images_do_not_judge(trained, tmp_path):
    run = stillhouse.distill(trained, images=frames(REAL[:8], 6), out=tmp_path, **MILD)
    assert run.estimate.source == "synthesized"


def test_a_class_that_no_check_image_shows_is_named_and_rules_out_good(trained, tmp_path):
    options = MILD | {"labels": teachers.CLASSES}
    whole = stillhouse.distill(trained, check_images=REAL, out=tmp_path / "whole", **options)
    partial = stillhouse.distill(trained, check_images=REAL[CLASSES != 3], out=tmp_path / "partial", **options)
    assert (whole.estimate.verdict, partial.estimate.verdict) == ("good", "uncertain")
    assert "untested: rings" in partial.estimate.doubts[0]


@pytest.mark.parametrize(
    ("logits", "options", "student", "teacher", "expected"),
    [
        (3, {}, [0.0, 5, 0], np.log([0.7, 0.2, 0.1]).tolist(), 0.5),
        (1, {}, [-1.0], [np.log(0.8 / 0.2)], 0.6),
        (3, {"outputs": "sigmoid"}, [-1.0, 1, 1], np.log([0.6 / 0.4, 0.25 / 0.75, 9]).tolist(), 0.2 + 0.5),
    ],
    ids=["classes", "one logit", "several labels"],
)
def test_the_loss_in_points_has_its_worked_value(logits, options, student, teacher, expected):
    description = classifier_of(teachers.Small(logits).eval(), **options).description
    found = expected_losses(torch.tensor([student]), torch.tensor([teacher]).float(), description)
    assert found.item() == pytest.approx(expected, abs=1e-5)
