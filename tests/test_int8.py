import numpy as np
import pytest
import torch
from onnx import TensorProto, numpy_helper
from torch import nn

import teachers
from conftest import classifier_of
from runtime_kit import fused
from stillhouse.carving.safe_int8 import safe_int8
from stillhouse.graph.folding import fold
from stillhouse.graph.network import Network
from stillhouse.graph.structure import Node
from stillhouse.images.bank import to_bytes
from stillhouse.runtime.equalising import equalised
from stillhouse.runtime.int8 import Int8, real, rounded
from stillhouse.runtime.onnx_file import graph_to_onnx, outline_to_onnx
from stillhouse.runtime.ranges import record_ranges
from stillhouse.runtime.sessions import file_logits

IMAGES = to_bytes(teachers.patterns(64, seed=8)[0])


def in_int8(module):
    graph = fold(classifier_of(module.eval()).graph)
    return graph, graph_to_onnx(graph, int8=Int8([each.name for each in graph.layers()], record_ranges(graph, IMAGES)))


def error(model, graph):
    exact = Network(graph)(IMAGES / 255).detach()
    return float((file_logits(model, IMAGES) - exact).norm() / (exact - exact.mean(0)).norm())


def test_the_runtime_fuses_every_convolution_and_sum_and_the_answers_hold(trained, tmp_path):
    graph, model = in_int8(trained)
    run = fused(model, tmp_path)
    # The last sum feeds the classifier, which is in float.
    assert (run.count("QLinearConv"), run.count("QLinearAdd"), run.count("DequantizeLinear")) == (5, 1, 2)
    assert 0 < error(model, graph) < 0.05


@pytest.mark.parametrize("rectifier", [nn.ReLU, nn.ReLU6])
def test_a_layer_that_is_left_out_runs_in_float_in_the_file_and_in_its_outline(rectifier, tmp_path):
    layers = [each for channels in (3, 16, 16) for each in (nn.Conv2d(channels, 16, 3), rectifier())]
    graph = fold(classifier_of(nn.Sequential(*layers, nn.Flatten(), nn.Linear(1600, 4)).eval()).graph)
    outer = [layer.name for layer in graph.layers()[::2]]
    real_file = graph_to_onnx(graph, int8=Int8(outer, record_ranges(graph, IMAGES)))
    assert [fused(each, tmp_path).count("QLinearConv") for each in (real_file, outline_to_onnx(graph, outer))] == [2, 2]


def test_two_products_fit_sixteen_bits_as_x86_without_vnni_needs(trained):
    weights = [
        numpy_helper.to_array(t) for t in in_int8(trained)[1].graph.initializer if t.data_type == TensorProto.INT8
    ]
    assert 2**14 < 2 * 255 * max(int(np.abs(each).max()) for each in weights) < 2**15


@pytest.mark.parametrize(("kernel", "stride", "padding"), [(7, 2, 3), (4, 2, 1), (5, 2, 0), ((6, 5), 2, 2), (4, 4, 0)])
def test_a_stem_of_any_geometry_keeps_its_values(kernel, stride, padding):
    graph, model = in_int8(
        nn.Sequential(nn.Conv2d(3, 16, kernel, stride, padding), nn.Flatten(), nn.LazyLinear(4)).apply(_ready)
    )
    assert error(model, graph) < 0.05


def _ready(module):
    if isinstance(module, nn.Sequential):
        module(torch.zeros(1, 3, 16, 16))


def uneven(between):
    """One channel between two layers is a thousand times the others, and the second layer undoes that."""
    first, second = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3)
    first.weight.data[0] *= 1000
    second.weight.data[:, 0] /= 1000
    return nn.Sequential(nn.Conv2d(3, 3, 1), first, between, second, nn.ReLU(), nn.Flatten(), nn.Linear(16 * 144, 4))


def test_equalising_keeps_the_function_and_saves_uneven_channels():
    graph, model = in_int8(uneven(nn.ReLU()))
    changed, _ = equalised(graph, record_ranges(graph, IMAGES), [each.name for each in graph.layers()])
    torch.testing.assert_close(Network(changed)(IMAGES / 255), Network(graph)(IMAGES / 255), atol=1e-4, rtol=1e-4)
    blocked = in_int8(uneven(nn.LeakyReLU()))
    assert error(model, graph) < 0.15 < 0.5 < error(blocked[1], blocked[0])


class LoudShortcut(nn.Module):
    """One channel is a hundred times the others from the stem, through pooling and a sum, to the last convolution."""

    def __init__(self, finish=lambda self, stem, x: x):
        super().__init__()
        self.stem, self.branch, self.last = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 3)
        self.narrow, self.halves = nn.Conv2d(16, 1, 1), nn.Conv2d(16, 16, 1, groups=2)
        self.linear, self.finish = nn.Linear(16 * 25, 4), finish
        self.stem.weight.data[0].abs_().mul_(100)
        self.branch.weight.data[:, 0] /= 100
        self.last.weight.data[:, 0] /= 100

    def forward(self, images):
        stem = nn.functional.max_pool2d(self.stem(images).relu(), 2)
        x = self.finish(self, stem, (stem + self.branch(stem)).relu())
        return self.linear(self.last(x).relu().flatten(1))


def test_equalising_follows_a_channel_through_pooling_and_sums():
    torch.manual_seed(0)
    graph, model = in_int8(LoudShortcut())
    torch.manual_seed(0)
    blocked = in_int8(LoudShortcut(lambda self, stem, x: nn.functional.leaky_relu(x)))
    assert error(model, graph) < error(blocked[1], blocked[0]) / 4


@pytest.mark.parametrize(
    "finish",
    [
        lambda self, stem, x: x,
        lambda self, stem, x: x + x,
        lambda self, stem, x: x + 1,
        lambda self, stem, x: x + self.narrow(stem),
        lambda self, stem, x: x + self.halves(stem),
        lambda self, stem, x: x + self.branch(x),
        lambda self, stem, x: x * stem.sigmoid(),
    ],
    ids=["plain", "doubled", "constant", "one channel spread", "grouped reader", "layer used twice", "gate"],
)
def test_equalising_keeps_the_function_whatever_shares_a_shortcut(finish):
    graph = fold(classifier_of(LoudShortcut(finish).eval()).graph)
    changed, _ = equalised(graph, record_ranges(graph, IMAGES), [each.name for each in graph.layers()])
    torch.testing.assert_close(Network(changed)(IMAGES / 255), Network(graph)(IMAGES / 255), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("gate", [nn.SiLU, nn.Hardswish])
def test_equalising_passes_a_gate_into_a_depthwise_layer(gate):
    first, second = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3, groups=16)
    first.weight.data[0] *= 1000
    second.weight.data[0] /= 1000
    graph, model = in_int8(nn.Sequential(first, gate(), second, nn.Flatten(), nn.Linear(16 * 144, 4)))
    changed, _ = equalised(graph, record_ranges(graph, IMAGES), [each.name for each in graph.layers()])
    torch.testing.assert_close(Network(changed)(IMAGES / 255), Network(graph)(IMAGES / 255), atol=1e-4, rtol=1e-4)
    assert error(model, graph) < 0.1


def test_rounding_keeps_the_sum_of_each_window():
    weight = torch.randn(32, 8, 3, 3)
    numbers, steps = rounded(Node("layer", "conv2d", {"groups": 1}), weight)
    errors = (real(numbers, steps) - weight) / steps.view(-1, 1, 1, 1)
    assert errors.abs().max() < 1
    assert errors.sum((2, 3)).std() < 0.35  # Rounding each to the nearest gives 0.87.


def test_a_layer_that_eight_bits_would_ruin_stays_float():
    graph = fold(classifier_of(uneven(nn.LeakyReLU()).eval()).graph)
    int8 = safe_int8(graph, IMAGES, 16, multi_label=False)
    assert int8.layers
    assert not {graph.layers()[1].name, graph.layers()[2].name} & set(int8.layers)
    assert error(graph_to_onnx(graph, int8=int8), graph) < 0.15
