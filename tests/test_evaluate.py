"""`evaluate --teacher`: the loss in points, class by class, and as a gate."""

import json
import math

import numpy as np
import pytest
import torch
from torch import nn

import stillhouse
from onnx_kit import Function, export

# An image's brightness is the number of its row of logits. The student takes 7 of class 2's 100 images for class 0.
TRUTH = np.arange(4).repeat([100, 25, 100, 25])
IMAGES = np.arange(250, dtype=np.uint8).repeat(64).reshape(250, 8, 8, 1)
TAUGHT = math.log(7) * torch.eye(4)[TRUTH]  # 70% for the teacher's class, and 10% for each other.
ANSWERED = TAUGHT.clone()
ANSWERED[125:132] = TAUGHT[0]
PLAIN = {"input_shape": (1, 8, 8), "mean": 0, "std": 1}


def giving(logits):
    table = nn.Linear(len(logits), logits.shape[1], bias=False)
    table.weight.data = logits.T.clone()
    rows = torch.arange(len(logits)).float()
    return Function(lambda x, layer: layer((1 - (255 * x.mean((2, 3)) - rows).abs()).relu().round()), table)


def scores_of(**options):
    return stillhouse.evaluate(giving(ANSWERED), IMAGES, teacher=giving(TAUGHT), quiet=True, **PLAIN, **options)


@pytest.fixture
def evaluate(command, tmp_path):
    student, teacher = (
        export(giving(logits), tmp_path / f"{name}.onnx", torch.zeros(2, 1, 8, 8), free_batch=True)
        for name, logits in (("student", ANSWERED), ("teacher", TAUGHT))
    )
    np.savez(data := tmp_path / "set.npz", images=IMAGES, labels=TRUTH)
    return lambda *flags: command("evaluate", student, data, "--teacher", teacher, "--mean=0", "--std=1", *flags)


def test_without_labels_the_loss_is_what_the_teacher_expects():
    scores = scores_of()
    assert (scores.expected_loss, scores.loss, scores.agreement) == (1.68, None, 97.2)
    assert 0 < scores.intervals["expected_loss"].low < 1.68 < scores.intervals["expected_loss"].high < 5
    found = [(each.name, each.images, each.expected_loss, each.agreement) for each in scores.class_losses]
    assert found[:2] == [("2", 100, 4.2, 93), ("0", 100, 0, 100)]


def test_with_labels_each_class_stands_beside_the_teachers():
    scores = scores_of(targets=TRUTH)
    worst = scores.class_losses[0]
    assert (scores.loss, scores.expected_loss, len(scores.class_losses)) == (2.8, 1.68, 4)
    assert (worst.name, worst.top1, worst.teacher_top1, worst.loss) == ("2", 93, 100, 7)
    assert (worst.interval.low, worst.interval.high) == pytest.approx((1.6, 12.1), abs=0.05)
    assert scores.worst_classes[0].teacher_top1 == 100


def test_a_student_that_beats_its_teacher_has_a_negative_loss():
    scores = scores_of(targets=ANSWERED.argmax(1), max_loss=0)
    assert (scores.loss, scores.passed) == (-2.8, True)
    assert scores.intervals["loss"].high < 0


def test_with_several_labels_an_image_only_the_changed_label_suffers():
    taught = torch.tensor([[3.0, math.log(3), -3]] * 2)
    student, teacher = giving(taught * torch.tensor([[1, -1, 1], [1, 1, 1]])), giving(taught)
    options = {"teacher": teacher, "outputs": "sigmoid", "max_loss": 20, "quiet": True, **PLAIN}
    scores = stillhouse.evaluate(student, IMAGES[:2], **options)
    assert [(each.name, each.expected_loss) for each in scores.class_losses] == [("1", 25), ("0", 0)]
    labelled = stillhouse.evaluate(student, IMAGES[:2], targets=[[1, 1, 0]] * 2, **options)
    assert (labelled.loss, labelled.passed) == (0, False)


def test_the_terminal_leads_with_the_loss(evaluate):
    lines = evaluate().out.splitlines()
    assert lines[0].startswith("Loss: 2.80 points")
    assert lines[-4].split()[:5] == ["2", "(100)", "93.00", "100.00", "7.00"]
    assert evaluate("--ignore-labels").out.startswith("Expected loss: 1.68 points")


@pytest.mark.parametrize(
    ("flags", "missed"),
    [
        ("--max-loss=2.8 --min-agreement=97.2", None),
        ("--max-loss=2 --ignore-labels", None),
        ("--max-loss=2", "--max-loss 2"),
        ("--max-loss=0 --ignore-labels", "--max-loss 0"),
        ("--min-agreement=98", "--min-agreement 98"),
    ],
)
def test_a_missed_limit_is_status_3_with_the_figures(flags, missed, evaluate):
    outcome = evaluate("--json", "--quiet", *flags.split())
    figures = json.loads(outcome.out)
    assert (outcome.status, figures["passed"], figures["agreement"]) == (3 if missed else 0, not missed, 97.2)
    assert missed in outcome.err if missed else not outcome.err


@pytest.mark.parametrize("limit", [{"max_loss": 0}, {"min_agreement": 90}])
def test_a_limit_needs_a_teacher(limit):
    with pytest.raises(stillhouse.InputError, match="give --teacher"):
        stillhouse.evaluate(giving(TAUGHT), IMAGES, targets=TRUTH, **PLAIN, **limit)


@pytest.mark.parametrize("limit", [-1, 101, math.nan])
def test_a_limit_out_of_range_is_refused(limit):
    with pytest.raises(stillhouse.InputError, match="--max-loss"):
        scores_of(max_loss=limit)
