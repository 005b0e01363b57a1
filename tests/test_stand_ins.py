"""Re-centring, long rounds of synthesis, and the check of the normalisation."""

import copy

import pytest
import torch
from torch import nn

import stillhouse
import teachers
from conftest import PREPROCESSING, classifier_of
from stillhouse.graph.network import Network
from stillhouse.stand_ins.arbitrary import fused
from stillhouse.stand_ins.inversion import invert
from stillhouse.stand_ins.normalisation import check_normalisation
from stillhouse.stand_ins.recentring import recentring_for
from stillhouse.stand_ins.relevance import distance

REAL = teachers.patterns(256, seed=6)[0]


def with_statistics_of(module, inputs):
    module = copy.deepcopy(module).train()
    for norm in (each for each in module.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.momentum = 1.0
    module(inputs)
    return module.eval()


def test_the_recentred_teacher_is_the_teacher_with_the_stand_ins_statistics(teacher, trained):
    images = fused(128, (3, 16, 16))
    recentring = recentring_for(teacher.graph, teacher.statistics, images)
    moved, expected = recentring.applied(teacher.graph), with_statistics_of(trained, (images / 255 - 0.5) / 0.25)
    torch.testing.assert_close(Network(moved)(REAL), expected((REAL - 0.5) / 0.25), atol=0.02, rtol=0.01)
    assert distance(teacher.with_graph(moved), images, 128) < 0.01 < 0.2 < distance(teacher, images, 128)
    back = Network(recentring.inverse().applied(moved))(REAL)
    torch.testing.assert_close(back, Network(teacher.graph)(REAL), atol=1e-3, rtol=1e-3)


def test_a_channel_that_the_stand_ins_leave_still_is_magnified_five_times_at_most(teacher):
    recentring = recentring_for(teacher.graph, teacher.statistics, torch.full((4, 3, 16, 16), 128, dtype=torch.uint8))
    assert max(float(scale.max()) for scale, _ in recentring.affines.values()) == 5


def test_a_long_round_reaches_its_classes_and_comes_near_the_statistics(teacher):
    classes = torch.arange(16) % 4
    images = invert(teacher, classes, 70)
    assert (teacher.logits(images, 16).argmax(1) == classes).float().mean() > 0.9
    assert distance(teacher, images, 16) < 0.4 * distance(teacher, fused(16, (3, 16, 16)), 16)


def test_a_scaling_that_no_images_could_have_had_is_refused_with_one_that_fits(trained, tmp_path):
    module = with_statistics_of(trained, 255 * REAL)
    with pytest.raises(stillhouse.InputError, match=r"first batch norm.*--input-range 255 --mean 0 --std 1"):
        stillhouse.distill(module, out=tmp_path / "run", **PREPROCESSING)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("level", [0.03, 0.5, 0.97])
def test_a_dull_domain_passes_with_its_own_normalisation_and_not_with_one_out_of_reach(level, trained):
    module = with_statistics_of(trained, (level + 0.02 * (REAL - 0.5) - 0.5) / 0.25)
    check_normalisation(classifier_of(module))
    with pytest.raises(stillhouse.InputError, match="normalisation"):
        check_normalisation(classifier_of(module, mean=0, std=1000))


@pytest.mark.parametrize("method", ["feedback", "balanced"])
def test_a_named_method_recentres_a_teacher_of_one_narrow_kind_unless_told_not_to(method, trained, tmp_path):
    narrow = with_statistics_of(trained, (REAL - 0.5) / 2)
    options = PREPROCESSING | {"method": method, "shrink": 1.5, "steps": 2}
    usual = stillhouse.distill(narrow, out=tmp_path / "usual", **options).record
    published = stillhouse.distill(narrow, recentre=False, out=tmp_path / "published", **options).record
    assert (usual["images"]["recentred"], published["images"]["recentred"]) == (True, False)
    assert (usual["images"]["synthesized"] == 0) == (method == "balanced")
