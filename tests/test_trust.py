"""The estimate and the report."""

from html.parser import HTMLParser

import torch

import stillhouse
from conftest import HOSTILE_NAME, PREPROCESSING, TEACHERS, classifier_of, record_of
from stillhouse.assessment.estimate import estimate
from stillhouse.assessment.signals import Answers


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
    flags = [f"--student={TEACHERS}:narrow", "--steps=1", "--min-agreement=70"]
    outcome = command("distill", *teacher_flags, *flags, "--out", tmp_path)
    assert outcome.status == 3
    assert "FAILED" in "".join(outcome.out.splitlines()[-2:])
    assert "probably failed" in " ".join(Page(tmp_path / "report.html").text)
    assert (tmp_path / "student.onnx").exists()


def test_a_lost_class_is_named_and_spoils_the_verdict(trained):
    description = classifier_of(trained, labels=tuple("abcd")).description
    taught = 9 * torch.eye(4).repeat(10, 1)
    assert estimate(Answers(*[taught] * 6), description).verdict == "good"
    blind = taught * torch.tensor([1, 1, -0.01, 1])
    without_c = estimate(Answers(*[blind, taught] * 3), description)
    assert without_c.lost_classes == ["c"]
    assert without_c.verdict != "good"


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
