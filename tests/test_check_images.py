"""`--check-images`, `--target-agreement` and `preview`."""

import numpy as np
import pytest
from scipy.stats import binom

import stillhouse
import teachers
from conftest import PREPROCESSING, as_bytes, classifier_of, record_of
from stillhouse.selection.check_images import exact_figure, read_check_images
from stillhouse.stand_ins.own_images import OwnImages

pytestmark = pytest.mark.usefixtures("clockless")


@pytest.fixture
def check(tmp_path):
    # Loading these labels would fail: they are pickled.
    np.savez(tmp_path / "check.npz", images=as_bytes(teachers.patterns(120, seed=9)[0]), labels=np.array([None] * 120))
    return tmp_path / "check.npz"


def test_each_end_of_the_interval_leaves_one_chance_in_twenty():
    agreement, low, high = exact_figure(141, 150)
    assert agreement == 94
    assert binom.sf(140, 150, low / 100) == pytest.approx(0.05, abs=0.005)
    assert binom.cdf(141, 150, high / 100) == pytest.approx(0.05, abs=0.008)
    assert exact_figure(141, 150, looks=5).low < low


def test_the_verdict_is_measured_on_them_and_they_are_never_trained_on(trained, check, tmp_path):
    options = PREPROCESSING | {"shrink": 4, "steps": 30, "save_images": True, "rescale": False}
    run = stillhouse.distill(trained, check_images=check, out=tmp_path / "with", **options)
    description = classifier_of(trained).description
    distinct = read_check_images(check, description, OwnImages([], description), None).images
    scores = stillhouse.evaluate(run, distinct, teacher=trained, **PREPROCESSING)
    assert run.estimate.source == "check-images"
    assert run.estimate.images == sum(row["images"] for row in run.estimate.classes) == len(distinct) > 110
    assert run.estimate.agreement == pytest.approx(scores.agreement, abs=0.06)
    assert run.loss == pytest.approx(scores.expected_loss, abs=0.02)
    without = stillhouse.distill(trained, out=tmp_path / "without", **options)
    assert without.estimate.source == "synthesized"
    assert run.record["training"]["curve"] == without.record["training"]["curve"]


def test_an_image_that_is_trained_on_too_is_refused(teacher_flags, check, command, tmp_path):
    np.savez(tmp_path / "own.npz", images=np.load(check)["images"][-3:])
    flags = ["--check-images", check, "--images", tmp_path / "own.npz", "--out", tmp_path / "run"]
    assert command("distill", *teacher_flags, *flags).refused("3 of the --check-images are in --images")


def test_too_few_images_for_the_target_are_refused_up_front(teacher_flags, check, command, tmp_path):
    flags = ["--check-images", check, "--target-agreement=99", "--out", tmp_path / "run"]
    assert command("distill", *teacher_flags, *flags).refused("needs 321")


def test_a_lower_target_gives_a_faster_student_and_each_is_met(trained, check, tmp_path):
    options = PREPROCESSING | {"check_images": check, "steps": 5, "int8": False}
    strict, loose = (
        stillhouse.distill(trained, target_agreement=p, out=tmp_path / str(p), **options) for p in (96, 40)
    )
    assert strict.estimate.low >= 96
    assert loose.estimate.low >= 40
    assert loose.record["shrink"] > strict.record["shrink"]


def test_a_target_that_no_student_meets_has_exit_status_3(teacher_flags, command, tmp_path):
    outcome = command("distill", *teacher_flags, "--target-agreement=99.9", "--steps=2", "--out", tmp_path)
    assert outcome.status == 3
    assert "--target-agreement" in outcome.err
    assert sum(row["chosen"] for row in record_of(tmp_path)["candidates"]) == 1


def test_preview_lists_the_simple_ways_and_ever_deeper_cuts_slowest_first(teacher_flags, check, command):
    rows = command("preview", *teacher_flags, "--check-images", check, "--json").json
    assert all(row.keys() == {"speedup", "loss", "loss_high", "agreement", "low", "high", "cuts"} for row in rows)
    assert [row["speedup"] for row in rows] == sorted(row["speedup"] for row in rows)
    alone = [row["cuts"][0] for row in rows if row["cuts"][0].endswith("alone")]
    assert sorted(cut.split()[0] for cut in alone) == ["image", "int8"]
    assert max(row["agreement"] for row in rows) > 95 > rows[-1]["agreement"]
