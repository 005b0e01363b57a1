"""The estimate and the report."""

import copy
import json
from html.parser import HTMLParser

import pytest
import torch

import stillhouse
import teachers
from conftest import HOSTILE_NAME, PREPROCESSING, TEACHERS, classifier_of, record_of
from stillhouse.selection.classes import by_class, lost
from stillhouse.selection.estimate import verdict_for


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.addresses = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.addresses += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data.strip())


def test_a_good_students_range_holds_its_true_agreement(finished, trained, files):
    expected = record_of(finished)["estimate"]
    truth = stillhouse.evaluate(finished, files / "test.npz", teacher=trained, **PREPROCESSING).agreement
    assert expected["low"] < expected["agreement"] < expected["high"]
    assert expected["low"] <= truth
    assert expected["verdict"] != "failed"


def test_a_failed_student_is_called_that_and_stops_a_pipeline(teacher_flags, command, tmp_path):
    flags = [f"--student={TEACHERS}:narrow", "--steps=1"]
    outcome = command("distill", *teacher_flags, *flags, "--out", tmp_path)
    assert outcome.status == 3
    assert "FAILED" in "".join(outcome.out.splitlines()[-6:])
    assert "probably failed" in " ".join(Page(tmp_path / "report.html").text)
    assert (tmp_path / "student.onnx").exists()


def test_good_needs_a_high_end_of_five_points_and_no_gap():
    cases = (95, 5, False), (95, 5.1, False), (99, 1, True), (80, 1, False), (59, 40, False)
    assert [verdict_for(*case) for case in cases] == ["good", "uncertain", "uncertain", "uncertain", "failed"]


def test_a_lost_class_is_named_with_what_it_turns_into(trained):
    description = classifier_of(trained, labels=tuple("abcd")).description
    taught = 9 * torch.eye(4).repeat(10, 1)
    rows = by_class(taught * torch.tensor([1, 1, -1, 1]) + torch.tensor([0, 0, 0, 1]), taught, description)
    assert lost(rows) == ["c"]
    assert [(row["agreeing"], row["becomes"]) for row in rows] == [(10, None), (10, None), (0, "d"), (10, None)]


def test_a_student_that_shrinks_away_the_detail_is_not_called_good(trained, finished, files, tmp_path):
    plan = record_of(finished) | {"plan": {"cuts": {"size": [8, 8]}, "multiple": 2}}
    (tmp_path / "run.json").write_text(json.dumps(plan))
    run = stillhouse.distill(trained, plan=tmp_path, steps=150, out=tmp_path / "run", **PREPROCESSING)
    assert stillhouse.evaluate(run, files / "test.npz", teacher=trained, **PREPROCESSING).agreement < 88
    assert run.estimate.verdict != "good"
    assert run.estimate.agreement < record_of(finished)["estimate"]["agreement"] - 5


def test_a_student_that_is_the_teacher_can_meet_98(trained, tmp_path):
    options = PREPROCESSING | {"learning_rate": 1e-6, "min_agreement": 98, "steps": 20}
    assert stillhouse.distill(trained, shrink=1.01, out=tmp_path, **options).meets_min_agreement


def test_a_teacher_with_one_answer_for_everything_never_gets_good(trained, tmp_path):
    module = copy.deepcopy(trained)
    module.head.bias.data[0] += 1000
    estimate = stillhouse.distill(module, shrink=1.01, steps=2, out=tmp_path, **PREPROCESSING).estimate
    assert estimate.verdict == "uncertain"
    assert "one answer" in estimate.doubts[0]


@pytest.mark.usefixtures("clockless")
def test_images_of_one_sure_class_do_not_let_the_default_cut_the_others_away(trained, files, tmp_path):
    module = copy.deepcopy(trained)
    module.head.bias.data[0] += 20
    module.head.weight.data *= 10
    images, classes = teachers.patterns(200, seed=6)
    run = stillhouse.distill(module, check_images=images[classes == 0], steps=10, out=tmp_path, **PREPROCESSING)
    assert stillhouse.evaluate(run, files / "test.npz", teacher=module, **PREPROCESSING).agreement > 96


def test_the_report_shows_names_as_text_and_no_images_unasked(finished):
    page = Page(finished / "report.html")
    assert HOSTILE_NAME in page.text
    assert not {"script", "img"} & set(page.tags)
    assert not page.addresses


def test_save_images_adds_the_sheet_and_the_bank(teacher_flags, files, command, tmp_path):
    command(
        "distill",
        *teacher_flags,
        "--labels",
        files / "labels.txt",
        "--shrink=2",
        "--steps=2",
        "--save-images",
        "--out",
        tmp_path,
    )
    page = Page(tmp_path / "report.html")
    assert "img" in page.tags
    assert "script" not in page.tags
    assert all(address.startswith("data:") for address in page.addresses)
    assert len(list(tmp_path.glob("images/*/*.png"))) == record_of(tmp_path)["images"]["synthesized"]
