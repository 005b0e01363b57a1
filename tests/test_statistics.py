"""Which batch norms tell of the data, and what they tell of the normalisation."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stillhouse
import teachers
from conftest import classifier_of
from stillhouse import demo
from stillhouse.models.loading import load_teacher
from stillhouse.settings.options import TeacherOptions
from stillhouse.stand_ins.normalisation import check_normalisation
from stillhouse.stand_ins.statistics import output_statistics, remembered_inputs

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def norm_of(mean, variance):
    norm = nn.BatchNorm2d(len(mean))
    norm.running_mean[:], norm.running_var[:] = torch.tensor(mean), torch.tensor(variance)
    return norm


def having_seen(inputs):
    module = teachers.Small(blocks=0)
    module.stem[0].weight.data[:4] = module.stem[0].weight.data[:4].abs()  # Trained stems have filters that blur.
    module.stem[1].momentum = 1.0
    module(inputs)
    return module.eval()


def blotches():
    return F.interpolate(torch.rand(64, 1, 2, 2), 16).expand(-1, 3, -1, -1)


@pytest.mark.parametrize(
    "front",
    [
        lambda: [norm_of([110.0, 120, 130], [1.0] * 3)],
        lambda: [norm_of(MEAN, [each**2 for each in STD])],
        lambda: [nn.Conv2d(3, 3, 1), norm_of([0.0] * 3, [1.0] * 3)],
        lambda: [nn.Conv2d(3, 3, 1), norm_of([0.0] * 3, [1.0, 2, 3])],
        lambda: [nn.Conv2d(3, 3, 1), norm_of([1.0, 2, 3], [4.0] * 3)],
        lambda: [nn.Conv2d(3, 1, 1), norm_of([2.0], [1 - 1e-5]), nn.Conv2d(1, 3, 1)],
    ],
    ids=["mean of pixels", "normalises pixels", "identity", "only scales", "one variance", "one channel"],
)
def test_a_batch_norm_that_measured_nothing_is_no_statistic(front):
    body = having_seen(blotches())
    graph = classifier_of(nn.Sequential(*front(), body)).graph
    (only,) = remembered_inputs(graph)
    assert torch.equal(only.variance, body.stem[1].running_var)
    assert len(output_statistics(graph)) == 1


def test_a_forgotten_normalisation_is_refused_with_the_better_one():
    mean, std = (torch.tensor(each).view(3, 1, 1) for each in (MEAN, STD))
    module = having_seen((0.2 + 0.6 * blotches() - mean) / std)
    check_normalisation(classifier_of(module, mean=MEAN, std=STD))
    with pytest.raises(stillhouse.InputError, match=r"contrast.*best first: --mean 0\.485"):
        check_normalisation(classifier_of(module, mean=0, std=1))


def test_the_demo_teacher_passes_only_with_a_normalisation():
    check_normalisation(load_teacher(demo.TEACHER, TeacherOptions(**demo.TEACHER_OPTIONS)))
    with pytest.raises(stillhouse.InputError, match="contrast"):
        check_normalisation(load_teacher(demo.TEACHER, TeacherOptions(**demo.TEACHER_OPTIONS | {"mean": 0, "std": 1})))


@pytest.mark.parametrize("white_share", [0.05, 0.5, 0.9])
def test_black_and_white_images_pass_as_plain_pixels_and_not_as_half_of_them(white_share):
    module = having_seen((blotches() < white_share).float())
    check_normalisation(classifier_of(module, mean=0, std=1))
    with pytest.raises(stillhouse.InputError, match="normalisation"):
        check_normalisation(classifier_of(module, mean=0, std=4))
