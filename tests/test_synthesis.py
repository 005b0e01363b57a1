import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stillhouse
import teachers
from conftest import PREPROCESSING, classifier_of
from stillhouse.settings.presets import resolve_settings
from stillhouse.stand_ins.canvases import GeneratedCanvas, PixelCanvas
from stillhouse.stand_ins.generator import Generator
from stillhouse.stand_ins.statistics import channel_moments
from stillhouse.stand_ins.synthesizer import Synthesizer
from stillhouse.stand_ins.teacher_feedback import TeacherFeedback
from stillhouse.training.feedback import DisagreementFeedback, RotationFeedback
from stillhouse.training.loop import has_converged
from stillhouse.training.objective import Objective
from stillhouse.training.rotation import joint_labels, rotate

FEEDBACK = resolve_settings({"method": "feedback"})
CLASSES = torch.arange(8) % 4


@pytest.fixture
def rotation(teacher):
    # A student with batch norms of its own, in training mode, so that there are statistics to disturb.
    graph = classifier_of(teachers.shallow()).graph
    objective = Objective(teacher.hardware.network(graph, ()), graph, teacher, FEEDBACK, torch.rand(8, 3, 16, 16))
    return RotationFeedback(objective.train(), teacher, FEEDBACK.rotations)


def test_the_joint_label_is_class_times_rotations_plus_turn():
    assert joint_labels(torch.tensor([0, 2, 9]), torch.tensor([3, 1, 0]), 4).tolist() == [3, 9, 36]


def test_each_image_gets_its_own_turn():
    turned = rotate(torch.tensor([[1.0, 2], [3, 4]]).expand(4, 1, 2, 2), torch.arange(4), 4)
    assert turned.flatten(1).tolist() == [[1, 2, 3, 4], [2, 4, 1, 3], [4, 3, 2, 1], [3, 1, 4, 2]]


def test_a_turned_oblong_keeps_its_shape():
    assert rotate(torch.rand(4, 3, 8, 12), torch.arange(4), 4).shape == (4, 3, 8, 12)


def test_teacher_feedback_matches_the_formula_on_the_users_module(teacher, trained):
    module, images, gaps = copy.deepcopy(trained), torch.rand(8, 3, 16, 16), []

    def measure(norm, inputs):
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3), correction=0)
        gaps.append((mean - norm.running_mean).norm() + (variance - norm.running_var).norm())

    for norm in (each for each in module.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.register_forward_pre_hook(measure)
    expected = F.cross_entropy(module((images - 0.5) / 0.25), CLASSES) + sum(gaps)
    assert TeacherFeedback(teacher, absolute=True)(images, CLASSES)[0].item() == pytest.approx(
        expected.item(), rel=1e-4
    )


def test_channel_moments_have_the_gradients_of_mean_and_variance():
    value, weights = torch.randn(5, 3, 4, 4, requires_grad=True), torch.randn(2, 3)
    ours = (torch.stack(channel_moments(value)) * weights).sum()
    theirs = (torch.stack([value.mean((0, 2, 3)), value.var((0, 2, 3), correction=0)]) * weights).sum()
    torch.testing.assert_close(*(torch.autograd.grad(each, value)[0] for each in (ours, theirs)))


def test_following_student_feedback_makes_the_joint_task_harder(rotation):
    def joint_loss(images):
        torch.manual_seed(1)
        rotation.objective.eval()
        return rotation.joint_loss(images, CLASSES).item()

    images = torch.rand(8, 3, 16, 16, requires_grad=True)
    torch.manual_seed(1)
    (gradient,) = torch.autograd.grad(rotation(images, CLASSES, None), images)
    assert joint_loss(images - 0.02 * gradient.sign()) > joint_loss(images)


def test_student_feedback_changes_the_images(teacher, rotation):
    def images(feedback):
        torch.manual_seed(1)
        return Synthesizer(teacher, FEEDBACK, 8).optimise(PixelCanvas(torch.rand(8, 3, 16, 16)), CLASSES, feedback)

    assert not torch.equal(images(rotation), images(lambda *arguments: 0 * rotation(*arguments)))


def test_disagreement_favours_images_that_the_student_gets_wrong(rotation):
    feedback, images = DisagreementFeedback(rotation.objective), torch.rand(8, 3, 16, 16)
    own = rotation.objective.eval().student(images).detach()
    assert feedback(images, CLASSES, -own) < feedback(images, CLASSES, 1.1 * own)


@pytest.mark.parametrize(("caught_up", "target"), [(True, {"shrink": 1.1}), (False, {"student": "builtin:wrn-10-1"})])
def test_disagreement_waits_until_the_student_has_caught_up(caught_up, target, trained, tmp_path):
    def curve(alpha):
        options = {"steps": 4, "student_steps": 1, "alpha": alpha, "student_feedback": "disagreement"}
        options |= target | PREPROCESSING
        return stillhouse.distill(trained, out=tmp_path / str(alpha), **options).record["training"]["curve"]

    assert (curve(0.3) != curve(30)) is caught_up


def test_the_auxiliary_update_leaves_the_student_alone(rotation):
    student, auxiliary = (copy.deepcopy(each.state_dict()) for each in (rotation.objective, rotation.auxiliary))
    rotation.update(torch.rand(8, 3, 16, 16), CLASSES)
    torch.testing.assert_close(rotation.objective.state_dict(), student, rtol=0, atol=0)
    assert all(each.grad is None and each.requires_grad for each in rotation.objective.parameters())
    assert rotation.objective.student.training
    assert not any(torch.equal(auxiliary[name], value) for name, value in rotation.auxiliary.state_dict().items())


def test_noise_and_generator_are_optimised_together(teacher, rotation):
    canvas = GeneratedCanvas(Generator(32, 8, (3, 16, 16)), 8)
    before = {name: value.detach().clone() for name, value in canvas.named_parameters()}
    Synthesizer(teacher, FEEDBACK, 8).optimise(canvas, CLASSES, rotation)
    assert {"noise", "generator.linear.weight"} <= before.keys()
    assert not any(torch.equal(before[name], value) for name, value in canvas.named_parameters())


def test_the_images_of_the_best_step_are_kept(teacher):
    seen, canvas = [], PixelCanvas(torch.rand(8, 3, 16, 16))
    canvas.register_forward_hook(lambda _, inputs, images: seen.append(images.detach().clone()))
    kept = Synthesizer(teacher, FEEDBACK, 8).optimise(canvas, CLASSES, lambda *_: -1e4 * (len(seen) == 3))
    assert torch.equal(kept, (seen[2] * 255).round().byte())
    assert not torch.equal(kept, (seen[-1] * 255).round().byte())


@pytest.mark.parametrize(("losses", "expected"), [([5, 4, 3, 2], False), ([5, 3, 4, 2], False), ([5, 3, 4, 3], True)])
def test_convergence_is_patience_rounds_without_a_new_low(losses, expected):
    assert has_converged(losses, patience=2) is expected
