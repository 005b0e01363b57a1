"""The parts that make training on a few images quick."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import teachers
from conftest import classifier_of
from stillhouse.graph.network import Network
from stillhouse.images.bank import Bank, to_bytes
from stillhouse.stand_ins.sampler import Sampler
from stillhouse.training.lessons import KeptLessons
from stillhouse.training.optimizer import RelativeAdam

CPU = torch.device("cpu")


def test_the_teacher_answers_each_view_once_and_a_resumed_run_sees_the_same(teacher, monkeypatch):
    images, labels = teachers.patterns(12, seed=1)
    empty = Bank(1, (3, 16, 16), CPU)
    sampler, asked, answer = Sampler(empty, empty, Bank.of(to_bytes(images), labels, CPU), 1.0), [], teacher.answer
    monkeypatch.setattr(teacher, "answer", lambda *given: asked.append(given) or answer(*given))
    lessons = KeptLessons(teacher, sampler, 8, 0.25, seed=5)
    seen = [lessons.at(step, ()) for _ in range(2) for step in range(20)]
    assert len(asked) == 10
    assert torch.equal(seen[6].logits, answer(seen[6].images)[0])
    assert torch.equal(KeptLessons(teacher, sampler, 8, 0.25, seed=5).at(6, ()).images, seen[6].images)


def test_a_rare_class_is_drawn_as_often_as_a_common_one():
    labels = torch.tensor([0] * 95 + [1] * 5)
    drawn = Bank.of(torch.zeros(100, 1, 1, 1).byte(), labels, CPU).sample_evenly(2000)[1]
    assert drawn.float().mean() == pytest.approx(0.5, abs=0.04)


def test_adams_first_step_is_the_rate_times_each_filters_own_size():
    weight = nn.Parameter(torch.tensor([3.0, 0.02]).view(2, 1, 1, 1).repeat(1, 4, 1, 1))
    optimizer = RelativeAdam([weight], weight_decay=0.0)
    optimizer.param_groups[0]["lr"], weight.grad = 0.1, torch.rand_like(weight) + 0.1
    optimizer.step()
    torch.testing.assert_close(weight[:, 0].flatten(), torch.tensor([2.7, 0.018]))


@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [(3, 1, 1), (3, 2, 1), (5, 2, 2), (7, 1, 3), (5, 3, 0), ((5, 7), (1, 2), (1, 2))]
)
def test_depthwise_gradients_are_pytorchs(kernel, stride, padding):
    layers = nn.Conv2d(3, 6, 1), nn.Conv2d(6, 6, kernel, stride, padding, groups=6), nn.Flatten(), nn.LazyLinear(4)
    module, images = nn.Sequential(*layers), torch.rand(5, 3, 16, 16)
    F.mse_loss(module(images), torch.ones(5, 4)).backward()
    network = Network(classifier_of(module.eval(), mean=0, std=1).graph)
    F.mse_loss(network(images), torch.ones(5, 4)).backward()
    for name, parameter in module.named_parameters():
        torch.testing.assert_close(network.named_tensors()[name].grad, parameter.grad, atol=1e-5, rtol=1e-4)
