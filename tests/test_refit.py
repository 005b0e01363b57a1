"""The refit, and the examples that it gives each layer."""

import pytest
import torch
from torch import nn

import teachers
from conftest import classifier_of
from stillhouse.carving.carver import Carver
from stillhouse.carving.refit import refit
from stillhouse.carving.side_by_side import SideBySide
from stillhouse.cuts.protocol import Draft
from stillhouse.cuts.thin import Thin
from stillhouse.graph.network import Network
from stillhouse.images.bank import to_bytes


def funnel():
    """A layer with 1,024 positions, one with 16, and the classifier."""
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 96, 8, 8), nn.ReLU()
    module = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 4))
    return classifier_of(module.eval(), input_shape=(3, 32, 32)).graph


def pictures(count, seed):
    return to_bytes(nn.functional.interpolate(teachers.patterns(count, seed=seed)[0], 32))


def thinned(graph, images, layer=1, keep=48):
    carver = Carver(graph, [Thin])
    carver.price(images[:32], 16)
    return carver.draft({Thin.key: {graph.layers()[layer].name: keep}})


def test_an_early_layer_reads_a_few_images_and_a_late_one_all():
    graph, images = funnel(), pictures(200, 1)
    runs, read = SideBySide(Draft(graph, graph), images, 16), []
    for node in graph.nodes:
        if node in graph.layers():
            inputs, targets = runs.examples(node)
            read.append(len(inputs))
        runs.append(node)
    assert read == [32, 200, 200]
    torch.testing.assert_close(targets, Network(graph)(images / 255), atol=1e-5, rtol=1e-4)


def test_the_size_of_the_groups_does_not_change_the_student():
    graph, images = funnel(), pictures(96, 1)
    draft = thinned(graph, images)
    small, large = (Network(refit(draft, images, (), batch))(pictures(20, 2) / 255) for batch in (8, 32))
    torch.testing.assert_close(small, large, atol=1e-4, rtol=1e-3)


def test_more_images_give_a_better_fit_on_new_ones():
    graph, images, new = funnel(), pictures(256, 1), pictures(100, 2) / 255
    draft = thinned(graph, images)
    students = draft.without_refit(), refit(draft, images[:16], (), 16), refit(draft, images, (), 16)
    none, few, many = ((Network(each)(new) - Network(graph)(new)).square().mean() for each in students)
    assert many < few / 2 < none / 2


@pytest.mark.parametrize("loudness", [1, 1000])
def test_bfloat16_fits_a_wide_layer_about_as_well_also_beside_a_loud_channel(loudness):
    torch.manual_seed(0)
    first, wide = nn.Conv2d(3, 192, 4, 4), nn.Conv2d(192, 32, 3, padding=1)
    first.weight.data[0], first.bias.data[0] = loudness * first.weight.data[0].abs(), 0
    wide.weight.data[:, 0] /= loudness
    module = nn.Sequential(first, nn.ReLU(), wide, nn.ReLU(), nn.Flatten(), nn.Linear(32 * 64, 4))
    graph, images = classifier_of(module.eval(), input_shape=(3, 32, 32)).graph, pictures(96, 1)
    draft, new = thinned(graph, images, layer=0, keep=128), pictures(50, 2) / 255
    students = draft.without_refit(), refit(draft, images, (), 16), refit(draft, images, (), 16, bfloat16=True)
    none, exact, rounded = ((Network(each)(new) - Network(graph)(new)).square().mean() for each in students)
    assert exact != rounded < 1.5 * exact < none
