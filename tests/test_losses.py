import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stillhouse.models.logits import relative_error
from stillhouse.settings.presets import resolve_settings
from stillhouse.training import losses
from stillhouse.training.objective import Objective
from stillhouse.training.optimizer import orthogonalised


def logits_for(*probabilities):
    return torch.tensor([probabilities]).log()


@pytest.mark.parametrize(("p", "gamma", "expected"), [(0.5, 2, 0.173287), (0.9, 2, 0.00105361), (0.25, 0, 1.386294)])
def test_focal_loss_has_the_worked_values(p, gamma, expected):
    assert float(losses.focal(logits_for(1 - p, p), torch.tensor([1]), gamma)) == pytest.approx(expected, rel=1e-4)


def test_softened_kl_has_the_worked_value():
    # At τ = 2, odds of 9 to 1 become 3 to 1.
    expected = 4 * (0.75 * math.log(0.75 / 0.5) + 0.25 * math.log(0.25 / 0.5))
    assert float(losses.softened_kl(logits_for(0.5, 0.5), logits_for(0.9, 0.1), 2)) == pytest.approx(expected, rel=1e-5)


def test_soft_cross_entropy_has_the_worked_value():
    expected = -(0.9 * math.log(0.2) + 0.1 * math.log(0.8))
    assert float(losses.soft_cross_entropy(logits_for(0.2, 0.8), logits_for(0.9, 0.1))) == pytest.approx(expected)


def test_relative_error_has_the_worked_value():
    assert float(relative_error(torch.tensor([3.0, 3.0]), torch.tensor([3.0, 4.0]))) == pytest.approx(1 / 25)


@given(st.floats(0.5, 5))
def test_a_common_shift_of_the_logits_counts_only_with_several_labels(shift):
    logits = torch.tensor([[1.0, -1.0, 0.5]])
    assert losses.softened_kl(logits + shift, logits, 1) < 1e-6
    assert losses.softened_kl(logits + shift, logits, 1, multi_label=True) > 0.01


def test_one_logit_is_a_yes_or_no():
    expected = 0.75 * math.log(0.75 / 0.5) + 0.25 * math.log(0.25 / 0.5)
    assert float(losses.softened_kl(torch.zeros(1, 1), logits_for(3.0), 1)) == pytest.approx(expected, rel=1e-5)


def objective_for(teacher, **options):
    student = teacher.hardware.network(teacher.graph, ())
    return Objective(student, teacher.graph, teacher, resolve_settings(options), torch.rand(16, 3, 16, 16))


def test_feedback_has_its_three_terms(teacher):
    objective, images, labels = objective_for(teacher, method="feedback"), torch.rand(6, 3, 16, 16), torch.arange(6) % 4
    logits, features = objective.ask(images)
    taught = logits + torch.randn(6, 4)
    # The mapping starts as the identity here, so an offset of 0.1 gives a squared error of 0.01.
    loss, _ = objective(images, labels, taught, {name: value + 0.1 for name, value in features.items()})
    soft_taught, soft = (taught / 20).softmax(1), (logits / 20).softmax(1)
    kl = (soft_taught * (soft_taught / soft).log()).sum(1).mean()
    expected = -logits.softmax(1)[range(6), labels].log().mean() + 400 * kl + 30 * 0.01
    assert loss.item() == pytest.approx(float(expected), rel=1e-3)
    loss.backward()
    assert objective.mappings["0"].weight.grad.any()


@pytest.mark.parametrize("kind", ["mse", "ce"])
def test_balanced_adds_the_focal_loss_to_the_chosen_one(teacher, kind):
    objective = objective_for(teacher, method="balanced", distil_loss=kind, focal_weight=3, gamma=2)
    images, taught = torch.rand(6, 3, 16, 16), torch.randn(6, 4)
    loss, logits = objective(images, taught.argmax(1), taught, {})
    p = logits.softmax(1)[range(6), taught.argmax(1)]
    distil = (
        (logits - taught).square().mean() if kind == "mse" else -(taught.softmax(1) * logits.log_softmax(1)).sum() / 6
    )
    assert loss.item() == pytest.approx((distil - 3 * ((1 - p) ** 2 * p.log()).mean()).item(), rel=1e-4)


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_muon_evens_out_singular_values(shape):
    uneven = torch.randn(1, *shape) * torch.linspace(0.1, 1, shape[0])[:, None]
    values = torch.linalg.svdvals(orthogonalised(uneven))
    assert 0.6 < values.min() < values.max() < 1.25
