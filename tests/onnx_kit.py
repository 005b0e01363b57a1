"""Makes ONNX files, and compares what is read from them with what they came from."""

import warnings
from collections import Counter

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from stillhouse.graph.network import Network
from stillhouse.models.loading import load_teacher
from stillhouse.settings.options import TeacherOptions


class Function(nn.Module):
    """`function(x, *parts)` as a module."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)
        self.eval()

    def forward(self, x):
        return self.function(x, *self.parts)


def images(count=3, side=16, channels=3):
    """Blotches under noise: after pooling, plain noise looks the same in every image."""
    generator = torch.Generator().manual_seed(7)
    coarse = torch.rand(count, channels, 3, 3, generator=generator)
    noise = torch.rand(count, channels, side, side, generator=generator)
    return 0.75 * nn.functional.interpolate(coarse, side) + 0.25 * noise


@torch.no_grad()
def lively(module, side=16, channels=3):
    """With no part switched off by its initial zeros, and with statistics that fit the images."""
    for parameter in module.parameters():
        parameter += 0.1 * torch.randn_like(parameter) / parameter[0].numel() ** 0.5
    for part in module.modules():
        if isinstance(part, nn.BatchNorm2d | nn.BatchNorm1d):
            part.momentum = 1.0
    module.train()(images(8, side, channels))
    return module.eval()


def export(module, path, example, dynamo=False, free_batch=False, **more):
    if free_batch:
        more |= {"dynamic_shapes": ({0: "batch"},)} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (example,), path, input_names=["x"], dynamo=dynamo, verbose=False, **more)
    return path


def written(path, nodes, weights, shape=("batch", 3, 16, 16), opset=17, dtype=TensorProto.FLOAT):
    """A file from `x` to `y`. Each node is (operator, inputs, outputs) and, if it has any, attributes."""
    made = [helper.make_node(op, ins.split(","), outs.split(","), **dict(*more)) for op, ins, outs, *more in nodes]
    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    ends = [helper.make_tensor_value_info("x", dtype, shape)], [onnx.ValueInfoProto(name="y")]
    opsets = [helper.make_opsetid(domain, 1) for domain in {node.domain for node in made} - {""}]
    opsets.append(helper.make_opsetid("", opset))
    onnx.save(
        helper.make_model(helper.make_graph(made, "test", *ends, stored), opset_imports=opsets, ir_version=9), path
    )
    return path


def edited(path, change):
    model = onnx.load(path)
    change(model)
    onnx.save(model, path)
    return path


def read(spec, **options):
    return load_teacher(spec, TeacherOptions(**{"mean": 0, "std": 1} | options))


def operators(classifier):
    return Counter(node.op for node in classifier.graph.nodes)


@torch.no_grad()
def assert_logits(classifier, batch, expected, share=1e-2):
    """To within a share of how much the logits differ between images, so that a constant answer fails."""
    found = Network(classifier.graph)(batch)
    assert found.shape == expected.shape
    assert (found - expected).abs().max() < share * (expected - expected.mean(0)).abs().max()
