"""Whole runs for a loss or a speed, and the options around them."""

import json
import shlex
import shutil
import time

import numpy as np
import pytest
import torch

import stillhouse
import teachers
from conftest import PREPROCESSING, ROOT, record_of
from stillhouse.carving.timer import Timer
from stillhouse.cuts.quantise import Quantise
from stillhouse.run.storage.identity import check_same_job
from stillhouse.settings.presets import resolve_settings

REAL = teachers.patterns(90, seed=6)[0]


def lost(run, trained, files):
    return stillhouse.evaluate(run, files / "test.npz", teacher=trained, **PREPROCESSING).loss


@pytest.mark.usefixtures("clockless")
def test_with_no_target_a_run_loses_little_and_more_to_spare_buys_speed(trained, files, tmp_path):
    options = PREPROCESSING | {"images": REAL, "steps": 40}
    usual = stillhouse.distill(trained, out=tmp_path / "usual", **options)
    bold = stillhouse.distill(trained, target_loss=25, out=tmp_path / "bold", **options)
    assert usual.record["settings"]["target_loss"] == 2
    assert usual.loss <= usual.estimate.loss.likely <= 2
    assert lost(usual, trained, files) <= 2
    assert 1.2 < usual.record["shrink"] < bold.record["shrink"]
    assert "points lost" in repr(usual)


@pytest.mark.usefixtures("clockless")
def test_where_nothing_can_be_vouched_for_the_teacher_ships_and_the_run_says_so(teacher_flags, command, tmp_path):
    outcome = command("distill", *teacher_flags, "--target-loss=0.01", "--steps=1", "--out", tmp_path)
    assert outcome.status == 0
    assert outcome.out.startswith("The student is ")
    assert "No cut could be vouched for" in outcome.out
    assert "50 unlabelled real" in outcome.out
    assert record_of(tmp_path)["shrink"] == 1


@pytest.mark.usefixtures("clockless")
def test_int8_alone_ships_where_it_is_enough_and_nothing_is_trained(trained, tmp_path):
    record = stillhouse.distill(trained, speedup=1.4, budget="10m", images=REAL, out=tmp_path, **PREPROCESSING).record
    assert (record["cuts"], record["training"]["steps"]) == (["int8 in every layer"], 0)
    assert [row["origin"] for row in record["candidates"]] == ["simple"]
    assert record["candidates"][0]["speedup"] == pytest.approx(record["speedup"], abs=0.01)


@pytest.mark.usefixtures("clockless")
def test_a_real_file_that_is_slower_than_its_outline_does_not_ship(trained, tmp_path, monkeypatch):
    of_file = Timer.of_file
    monkeypatch.setattr(Timer, "of_file", lambda timer, file: 0.8 * of_file(timer, file))
    run = stillhouse.distill(trained, speedup=1.5, int8=False, steps=1, out=tmp_path, **PREPROCESSING)
    assert 0.8 * run.record["shrink"] ** 0.5 >= 1.5


@pytest.mark.usefixtures("clockless")
def test_one_slow_file_does_not_force_deep_cuts_on_all_later_ones(trained, tmp_path, monkeypatch):
    of_file, slowed = Timer.of_file, iter([1.0, 0.7])  # A smaller image alone, and then the first carved student.
    monkeypatch.setattr(Timer, "of_file", lambda timer, file: next(slowed, 1.0) * of_file(timer, file))
    run = stillhouse.distill(trained, speedup=2, int8=False, steps=1, out=tmp_path, **PREPROCESSING)
    speeds = [row["speedup"] for row in run.record["candidates"]]
    assert speeds[0] < 2 <= speeds[2] < 2.4 < speeds[1]


@pytest.mark.usefixtures("clockless")
def test_int8_that_was_measured_to_be_harmless_is_used_whatever_its_price(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(Quantise, "price", lambda cut, _: {name: {8: 1e3} for name in cut.layers})
    run = stillhouse.distill(trained, images=REAL, steps=1, out=tmp_path, **PREPROCESSING)
    assert "int8 in every layer" in run.record["cuts"]
    assert run.record["shrink"] > 1.1


@pytest.mark.usefixtures("clockless")
def test_the_float_twin_ships_where_int8_is_the_slower(trained, tmp_path, monkeypatch):
    of_file, first = Timer.of_file, iter([1.0])  # Int8 alone gives no warning.

    def slow_in_int8(timer, file):
        is_int8 = any(n.op_type == "QuantizeLinear" for n in file.graph.node)
        return of_file(timer, file) * next(first, 0.5 if is_int8 else 1.6)

    monkeypatch.setattr(Timer, "of_file", slow_in_int8)
    run = stillhouse.distill(trained, speedup=3, rescale=False, steps=1, out=tmp_path, **PREPROCESSING)
    assert any(row["cuts"][0].startswith("int8") for row in run.record["candidates"])
    assert not any(cut.startswith("int8") for cut in run.record["cuts"])


def test_a_run_for_a_speed_ends_on_the_real_timer_and_a_coarse_clock(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: time.perf_counter() // 2**-6 * 2**-6)
    options = {"input_shape": (3, 48, 48), "mean": 0.5, "std": 0.25, "speedup": 1.2, "budget": "15s"}
    run = stillhouse.distill(teachers.Small(width=48).eval(), out=tmp_path, **options)
    assert [row["chosen"] for row in run.record["candidates"]].count(True) == 1
    assert all(row["speedup"] for row in run.record["candidates"])
    assert stillhouse.load(run)(torch.rand(2, 3, 48, 48)).shape == (2, 4)


def test_an_int8_teacher_is_timed_as_the_file_that_it_is(finished, tmp_path, monkeypatch):
    file = stillhouse.export(finished, int8=True, out=tmp_path / "int8.onnx").path
    monkeypatch.setattr(Timer, "_ratio", lambda *_: 2.0)
    run = stillhouse.distill(file, shrink=1.1, steps=1, out=tmp_path / "run")
    assert run.record["teacher"]["bytes"] == file.stat().st_size
    assert any("over that file" in note for note in run.record["notes"])


def test_a_smaller_image_is_taught_before_the_carving_and_wins_accuracy_back(trained, files, tmp_path):
    first = stillhouse.distill(trained, shrink=1.3, rescale=False, steps=1, out=tmp_path / "first", **PREPROCESSING)
    first.record["plan"]["cuts"]["size"] = [10, 10]
    (first.path / "run.json").write_text(json.dumps(first.record))
    options = PREPROCESSING | {"plan": first, "images": REAL, "steps": 150}
    run = stillhouse.distill(trained, save_start=True, out=tmp_path / "run", **options)
    assert [row["origin"] for row in run.record["candidates"]] == ["carved", "taught", "half-way", "trained"]
    assert lost(run, trained, files) < lost(run.path / "start", trained, files) - 5
    with pytest.raises(stillhouse.InputError, match="--no-rescale"):
        stillhouse.distill(trained, rescale=False, out=tmp_path / "refused", **options)


def test_a_plan_keeps_the_int8_that_was_added_to_a_shrink(trained, tmp_path):
    first = stillhouse.distill(trained, shrink=2, int8=True, steps=1, out=tmp_path / "first", **PREPROCESSING)
    second = stillhouse.distill(trained, plan=first, steps=1, out=tmp_path / "second", **PREPROCESSING)
    assert first.record["plan"]["cuts"]["int8"]
    assert second.record["cuts"] == first.record["cuts"]


def test_the_next_command_runs_as_it_is_printed(teacher_flags, files, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = command("distill", *teacher_flags, "--shrink=1.5", "--steps=1", "--out=run").out.splitlines()[-1]
    words = shlex.split(printed[printed.index("stillhouse ") :].replace("IMAGES", str(files / "test.npz")))
    assert words[1] == "evaluate"
    assert command(*words[1:], "--json").json["agreement"] > 80
    assert str(files) not in (tmp_path / "run/run.json").read_text()


@pytest.mark.usefixtures("clockless")
def test_preview_takes_images_in_memory(trained):
    rows = stillhouse.preview(trained, images=np.asarray(REAL), **PREPROCESSING)
    assert rows[0].loss < rows[-1].loss


def test_a_run_that_took_the_old_default_resumes_to_itself_and_keeps_its_verdict(tmp_path):
    stored = shutil.copytree(ROOT / "tests/stored/format-2", tmp_path / "run")
    record = record_of(stored)
    assert stillhouse.Run(stored, record).estimate.verdict == record["estimate"]["verdict"]
    assert stillhouse.Run(stored, record).loss is None
    old = resolve_settings({"speedup": 2}).model_dump(mode="json")
    earlier = {"settings": {name: value for name, value in old.items() if name != "target_loss"}, "fingerprints": {}}
    check_same_job(resolve_settings({}), {}, earlier)
    with pytest.raises(stillhouse.InputError, match="--target-loss"):
        check_same_job(resolve_settings({"target_loss": 3}), {}, earlier)
