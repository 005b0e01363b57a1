"""A student gives ONNX Runtime's logits in OpenVINO and OpenCV, or does not open there."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pytest
import timm
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from conftest import classifier_of
from runtime_kit import fused
from stillhouse.cuts.rescale import rescaled
from stillhouse.errors import InputError
from stillhouse.graph.folding import fold
from stillhouse.graph.network import Network
from stillhouse.run.exports.samples import built_in_images
from stillhouse.runtime.fixed_ranges import fixed_if_as_good
from stillhouse.runtime.int8 import Int8, quantisable
from stillhouse.runtime.int8_writer import SymmetricWriter
from stillhouse.runtime.onnx_file import graph_to_onnx
from stillhouse.runtime.target import ENGINES, Target

SHAPE = (3, 64, 64)
IMAGES = built_in_images(SHAPE, 16)
DYNAMIC = {"DynamicQuantizeLinear", "MatMulInteger"}
# The operators of our files that TensorRT's table (docs/operators.md in onnx/onnx-tensorrt) marks as supported.
TENSORRT = set(
    """
    Add AveragePool Clip Concat Conv DequantizeLinear Div Erf Expand Flatten Gather Gemm GlobalAveragePool HardSwish
    Identity LayerNormalization MatMul MaxPool Mul QuantizeLinear Relu Reshape Resize Shape Sigmoid Softmax Sub Tile
    Transpose
    """.split()  # noqa: SIM905
)


class Gated(nn.Module):
    """A product and a sum that broadcast, straight from convolutions."""

    def __init__(self):
        super().__init__()
        self.stem, self.last = nn.Conv2d(3, 32, 3, 2), nn.Conv2d(32, 32, 1)
        self.gate, self.middle, self.shift = (nn.Conv2d(32, 32, 1) for _ in range(3))

    def forward(self, x):
        x = self.stem(x).relu()
        pooled = x.mean((2, 3), keepdim=True)
        return self.last(self.middle(x * self.gate(pooled)) + self.shift(pooled)).mean((2, 3))


def shallow(name, stages):
    """With random weights, a whole mobile network magnifies rounding until no two runtimes agree."""
    module = timm.create_model(name)
    first = module.blocks[:stages]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(first[-1][-1].conv_pwl.out_channels, 10)
    return nn.Sequential(module.conv_stem, module.bn1, *(stage[:2] for stage in first), *head)


FAMILIES = {
    "resnet": lambda: timm.create_model("resnet10t", num_classes=200, zero_init_last=False),
    "mobilenetv2": lambda: shallow("mobilenetv2_100", 3),
    "mobilenetv3": lambda: shallow("mobilenetv3_large_100", 4),
    "efficientnet": lambda: shallow("efficientnet_b0", 2),
    "convnext": lambda: timm.create_model("convnext_atto", depths=(1, 1, 1, 1), conv_mlp=False, ls_init_value=0.5),
    "gated": Gated,
    "vit": lambda: timm.create_model("vit_tiny_patch16_224", img_size=64, depth=2, num_classes=10),
}


@cache
def student(family):
    torch.manual_seed(0)
    module = FAMILIES[family]()
    torch.optim.swa_utils.update_bn([IMAGES / 64 - 2], module)
    graph = fold(classifier_of(module.eval(), input_shape=SHAPE).graph)
    graph = rescaled(graph, (32, 32) if family == "resnet" else (48, 48))
    return graph, Target().int8(graph, [layer.name for layer in quantisable(graph)], IMAGES)


def in_opencv(model):
    network, answers = cv2.dnn.readNetFromONNX(np.frombuffer(model.SerializeToString(), np.uint8)), []
    for image in (IMAGES / 255).contiguous().numpy():
        network.setInput(image[None])
        answers.append(network.forward().copy())
    return torch.from_numpy(np.concatenate(answers))


def apart(found, expected):
    """As a share of how the logits vary between images."""
    return float((found - expected).norm() / (expected - expected.mean(0)).norm())


def operators(model):
    return {node.op_type for node in model.graph.node}


@pytest.mark.parametrize("precision", ["float", "int8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_student_answers_alike_in_every_runtime(family, precision):
    """Rounding leaves them up to 0.25 apart, and a pattern that OpenCV misreads more than 1."""
    graph, int8 = student(family)
    model = Target().file(graph, int8 if precision == "int8" else None)
    expected = Target().logits(model, IMAGES)
    assert ("QuantizeLinear" in operators(model)) == (precision == "int8")
    assert not operators(model) & DYNAMIC
    assert apart(expected, Network(graph)(IMAGES / 255).detach()) < (0.4 if precision == "int8" else 1e-3)
    # OpenCV stops with an error at a float sum that broadcasts after a convolution.
    if (family, precision) != ("gated", "float"):
        assert apart(in_opencv(model), expected) < (0.4 if precision == "int8" else 1e-3)
    # OpenVINO works in bfloat16 where the processor has it.
    assert apart(Target(runtime="openvino").logits(model, IMAGES), expected) < (0.4 if precision == "int8" else 0.15)


def test_a_transformer_with_dynamic_ranges_answers_alike_too():
    graph, int8 = student("vit")
    model = Target().file(graph, replace(int8, fixed=()))
    expected = Target().logits(model, IMAGES)
    assert operators(model) >= DYNAMIC
    assert apart(in_opencv(model), expected) < 0.1
    assert apart(Target(runtime="openvino").logits(model, IMAGES), expected) < 0.1


def test_a_transformer_keeps_dynamic_ranges_where_fixed_ones_measure_worse():
    graph, int8 = student("vit")
    # An outlier that only the images of the ranges show.
    coarse = {name: 30 * rows if name.endswith("#features") else rows for name, rows in int8.ranges.items()}
    assert int8.fixed
    assert not fixed_if_as_good(graph, Int8(int8.layers, coarse), IMAGES).fixed


@pytest.mark.parametrize("family", ["resnet", "mobilenetv3", "vit"])
def test_openvinos_own_file_keeps_the_answers(family):
    (graph, int8), target = student(family), Target(runtime="openvino")
    model = target.file(graph, target.int8(graph, int8.layers, IMAGES))
    assert not operators(model) & DYNAMIC
    assert 0 < apart(target.logits(model, IMAGES), Network(graph)(IMAGES / 255).detach()) < 0.4


@pytest.mark.parametrize("family", FAMILIES)
def test_a_symmetric_file_holds_only_what_tensorrt_allows(family):
    graph, int8 = student(family)
    model = graph_to_onnx(graph, int8=replace(int8, fixed=()), writer=SymmetricWriter)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    zeros = [stored[node.input[2]] for node in model.graph.node if node.op_type.lower().endswith("quantizelinear")]
    assert operators(model) <= TENSORRT
    assert {(str(each.dtype), bool(each.any())) for each in zeros} == {("int8", False)}
    assert apart(Target().logits(model, IMAGES), Network(graph)(IMAGES / 255).detach()) < 0.4


@pytest.mark.parametrize("family", FAMILIES)
def test_an_outline_fuses_as_the_real_file_does(family, tmp_path):
    graph, int8 = student(family)
    real, outline = Target().file(graph, int8), Target().outline(graph, int8.layers)
    assert fused(real, tmp_path) == fused(outline, tmp_path)
    assert not {"Conv", "FusedConv", "Erf"} & set(fused(real, tmp_path))


def test_openvino_is_imported_without_its_telemetry():
    """The stand-in fails the import that would report, so that a fault here sends nothing either."""
    script = """
import sys

class Refusing:
    def find_spec(self, name, *_):
        if name.startswith(("openvino.tools", "openvino_telemetry")):
            sys.exit(f"{name} was imported")

sys.meta_path.insert(0, Refusing())
from stillhouse.runtime.open_vino import import_openvino
print(import_openvino().Core.__name__)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stdout == "Core\n", done.stderr


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(InputError, match=r"stillhouse\[openvino\]"):
        Target(runtime="openvino")


def test_more_threads_than_cores_are_refused():
    with pytest.raises(InputError, match="--target-threads"):
        Target(threads=os.cpu_count() + 1)


def test_a_batch_beyond_the_memory_is_refused():
    with pytest.raises(InputError, match="--target-batch"):
        Target(batch=10**8).file(student("gated")[0])


@pytest.mark.parametrize("runtime", ENGINES)
@pytest.mark.parametrize(
    ("kind", "sizes", "calls"),
    [
        (TensorProto.UINT8, [1, 8, 6, 3], [(1, 8, 6, 3)] * 2),
        (TensorProto.FLOAT16, ["n", "h", "w", 3], [(2, 8, 6, 3)]),
        (TensorProto.FLOAT, ["n", 3, "h", "w"], [(2, 3, 8, 6)]),
        (TensorProto.UINT8, [8, 6, 3], [(8, 6, 3)] * 2),
    ],
)
def test_any_teachers_file_is_timed_on_the_whole_batch(runtime, kind, sizes, calls):
    given = helper.make_tensor_value_info("pixels", kind, sizes)
    cast = helper.make_node("Cast", ["pixels"], ["out"], to=TensorProto.FLOAT)
    graph = helper.make_graph([cast], "own", [given], [helper.make_tensor_value_info("out", TensorProto.FLOAT, sizes)])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    assert [each.shape for each in Target(2, runtime=runtime).runner(model, (3, 8, 6))()] == calls
