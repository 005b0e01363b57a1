"""Each setting of the two named methods does what it says, and a student with random weights gets its own recipe."""

import pytest
import torch
from torch import nn

import stillhouse
import teachers
from conftest import PREPROCESSING, TEACHERS, classifier_of
from stillhouse.graph.hardware import choose_hardware
from stillhouse.images.procedural import cut_out
from stillhouse.settings.presets import resolve_settings
from stillhouse.stand_ins.teacher import Teacher
from stillhouse.training.feedback import RotationFeedback
from stillhouse.training.objective import Objective
from stillhouse.training.scales import layer_scales

NARROW = f"{TEACHERS}:narrow"


@pytest.fixture
def record(trained, tmp_path):
    def run(**options):
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        return stillhouse.distill(trained, out=out, device="cpu", **PREPROCESSING | options).record

    return run


def objective_for(module, teacher, **options):
    graph, settings = classifier_of(module).graph, resolve_settings({"method": "feedback"} | options)
    return Objective(teacher.hardware.network(graph, ()), graph, teacher, settings, teachers.patterns(64, seed=7)[0])


def test_patience_ends_a_run_that_has_stopped_learning(record):
    options = {"method": "feedback", "student": NARROW, "steps": 30, "student_steps": 1, "synthesis_steps": 1}
    impatient, patient = (record(patience=each, learning_rate=1e-9, **options)["training"] for each in (2, 50))
    assert (patient["steps"], patient["converged"]) == (30, False)
    assert impatient["converged"]
    assert 2 < impatient["steps"] < 30


@pytest.mark.parametrize(("tau", "expected"), [(1, 0.3278), (4, 0.4848)])
def test_tau_reaches_the_loss(tau, expected, teacher):
    objective = objective_for(teachers.shallow(), teacher, tau=tau, beta=0, label_weight=0)
    objective.student.head.weight.data.zero_()
    # Two classes remain, even for the student and 2 apart for the teacher: τ² · (log 2 − H(sigmoid(2 / τ))).
    objective.student.head.bias.data = torch.tensor([0, 0, -1e3, -1e3])
    loss, _ = objective(torch.rand(2, 3, 16, 16), None, torch.tensor([[0, 2, -1e3, -1e3]] * 2), {})
    assert loss.item() == pytest.approx(expected, abs=1e-3)


def test_the_feature_mapping_starts_at_the_scale_of_training(teacher):
    module, images = teachers.narrow(), teachers.patterns(64, seed=8)[0]
    # In evaluation mode this student's features would be a thousandth of what they are in training.
    for norm in (each for each in module.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.running_var.fill_(1e3)
    objective = objective_for(module.eval(), teacher, beta=1, label_weight=0).train()
    _, features = objective.ask(images)
    loss, _ = objective(images, None, objective.student(images).detach(), features)
    assert loss < next(iter(features.values())).square().mean()


@pytest.mark.parametrize(("joint", "labels"), [(True, 16), (False, 4)])
def test_rotation_alone_ignores_the_class(joint, labels, teacher):
    feedback = RotationFeedback(objective_for(teachers.shallow(), teacher).eval(), teacher, 4, joint)
    images, losses = torch.rand(8, 3, 16, 16), set()
    for label in (0, 3):
        torch.manual_seed(1)
        losses.add(feedback.joint_loss(images, torch.full((8,), label)).item())
    assert feedback.auxiliary(torch.rand(1, feedback.width)).shape == (1, labels)
    assert len(losses) == 1 + joint


def test_random_weights_get_their_own_recipe_and_what_the_user_gave_stays(record, trained):
    blank, given = record(student=NARROW, steps=1), record(student=NARROW, steps=1, learning_rate=0.004)
    assert (blank["settings"]["synthesis"], blank["settings"]["learning_rate"]) == ("generator", 0.025)
    assert (given["settings"]["synthesis"], given["settings"]["learning_rate"]) == ("generator", 0.004)
    assert "--learning-rate=0.004" in given["command"]
    assert record(student=trained, steps=1)["settings"]["learning_rate"] == 0.004


def test_a_hopeless_start_is_tried_with_and_without_the_refit(record):
    rows = record(shrink=20, rescale=False, steps=20, method="feedback")["candidates"]
    assert {"carved", "not refitted"} <= {row["origin"] for row in rows}
    assert [row["origin"] for row in rows].count("trained") == 3


def test_cut_outs_are_objects_on_a_plain_ground():
    images = cut_out(torch.rand(200, 3, 24, 24))
    corners, centres = images[:, :, :2, :2].flatten(1), images[:, :, 10:14, 10:14].flatten(1)
    assert (corners.std(1) == 0).float().mean() > 0.8
    assert (centres.std(1) > 0).float().mean() > 0.9
    assert all((corners == ground).all(1).sum() > 15 for ground in (0, 1))


def test_a_layer_whose_whole_input_sleeps_takes_steps_in_scale_with_its_weights():
    module = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    module[0].bias.data.fill_(-100)
    module[0].bias.data[0] = 1
    scale = layer_scales(classifier_of(module.eval()).graph, torch.rand(4, 3, 16, 16))[-1]
    assert scale.unit.max() < 10 * module[2].weight.abs().max()


def test_a_student_equal_to_its_teacher_has_nothing_to_learn_in_bfloat16(trained):
    teacher = Teacher(classifier_of(trained), choose_hardware("cpu", "bfloat16"))
    network, images = teacher.hardware.network(teacher.graph, ()), teachers.patterns(16, seed=7)[0]
    assert Objective(network, teacher.graph, teacher, resolve_settings({}), images).starting_error < 1e-9
