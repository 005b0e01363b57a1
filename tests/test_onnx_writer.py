"""Every operator that a graph may hold gives the same values in ONNX Runtime as in PyTorch."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stillhouse.graph.network import Network
from stillhouse.graph.operators import OPERATORS
from stillhouse.graph.tracing import trace
from stillhouse.runtime.onnx_file import graph_to_onnx
from stillhouse.runtime.sessions import open_session
from stillhouse.runtime.spellings import SPELLINGS

aten, SHAPE = torch.ops.aten, (4, 6, 10)
W = torch.randn(4, 2, 3, 3, generator=torch.Generator().manual_seed(0))
V, ROW = W[:, 0, 0, 0].contiguous(), torch.linspace(-1, 1, 10)


def changed_in_place(x):
    x = x + 1
    x[:, 1] = x[:, 2] * 2
    x[:, :, 1:5:2] = x[:, :, :2] * 3
    return x


CASES = {
    "activations": lambda x: [
        *(
            f(6 * x - 3)
            for f in (F.relu, F.relu6, F.hardtanh, F.leaky_relu, F.selu, F.gelu, F.silu, F.mish, F.hardswish)
        ),
        *(f(6 * x - 3) for f in (F.hardsigmoid, F.sigmoid, F.logsigmoid, F.tanh)),
        F.gelu(x - 0.5, approximate="tanh"),
        F.elu(x - 0.5, 0.7),
        aten.elu(x - 0.5, 0.7, 1.5, 2.0),
        F.celu(x - 0.5, 0.7),
        F.softplus(x - 0.5, 8, 2),
        F.threshold(x, 0.3, -1),
        F.prelu(x - 0.5, V),
    ],
    "arithmetic": lambda x: [
        *(f(x + 0.1) for f in (torch.exp, torch.expm1, torch.log, torch.log1p, torch.sqrt, torch.rsqrt, torch.erf)),
        *(f(5 * x - 3) for f in (torch.abs, torch.neg, torch.sin, torch.cos, torch.square, torch.sign)),
        *(f(5 * x + 1) for f in (torch.reciprocal, torch.floor, torch.ceil, torch.round)),
        torch.add(x, x * x, alpha=2),
        torch.sub(x, ROW, alpha=3),
        aten.rsub.Scalar(x, 2, 3),
        aten.div.Scalar(aten.mul.Scalar(aten.sub.Scalar(aten.add.Scalar(x, 1, 2), 4), 3), 7),
        x**3 / (x + 1) ** x + 2**x,
        torch.maximum(x, ROW) * torch.minimum(x, ROW),
        x.clamp(0.2, 0.6) + x.clamp(max=0.5) + x.clamp_min(0.4) + x.clamp_max(0.3) + x.clamp(ROW, ROW + 0.5),
    ],
    "comparisons": lambda x: [
        torch.where((x > 0.5).logical_and(x >= ROW), x, -x),
        x.masked_fill((x < 0.2).logical_or((x <= ROW).logical_not()), 5),
        (x.round() == 1) * x + (x.round() != 0).float() + (x > ROW).float() + (x == x.amax(1, True)).float(),
        (x >= 0.5).float() + (x <= 0.3).float() + (x < ROW).float() + (3 * x).long(),
    ],
    "reductions": lambda x: [
        x.mean((2, 3)),
        x.mean((-1, -2), keepdim=True),
        x.mean(1),
        x.sum((1, 3)) + x.amax((1, 3)) + x.amin((1, 3)),
        x.var(2) + x.var(2, correction=0),
        *(torch.linalg.vector_norm(x - 0.5, order, 3) for order in (1, 2, 3, torch.inf)),
        x.softmax(1) + x.log_softmax(2) + x.cumsum(3),
    ],
    "layers": lambda x: [
        F.conv2d(x, W, V, (1, 2), (2, 1), (2, 1), 2),
        F.conv1d(x.flatten(2), W[..., 0], None, 2, 1, 1, 2),
        F.conv_transpose2d(x, W, None, 2, 1, 1),
        F.linear(x, ROW.outer(ROW), ROW),
        F.linear(x.mean((1, 2)), ROW.outer(ROW)),
        x @ x.mT,
        F.batch_norm(x, V, V.abs(), None, V),
        F.layer_norm(x, (6, 10)) + F.layer_norm(x, (10,), ROW, ROW),
        F.group_norm(x, 2, V, V),
    ],
    "attention": lambda x: [
        F.scaled_dot_product_attention(x, 3 * x, x, scale=0.7),
        F.scaled_dot_product_attention(x, 3 * x, x, is_causal=True),
        F.scaled_dot_product_attention(x, x, x, ROW[:6].outer(ROW[:6])),
        F.scaled_dot_product_attention(x, x, x, ROW[2:8].expand(6, 6) > 0),
        F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], enable_gqa=True),
    ],
    "pooling": lambda x: [
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.max_pool2d(x[:, 0], 2),
        F.avg_pool2d(x, 3, 2, 1),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        F.avg_pool2d(x, 2, divisor_override=3),
        F.avg_pool1d(x.flatten(2), 3, 2, 1),
        F.avg_pool3d(x[:, None], (3, 1, 1), 1, (1, 0, 0)),
        *(F.adaptive_avg_pool2d(x, size) for size in (1, (3, 5), (4, 7))),
    ],
    "resizing": lambda x: [
        F.interpolate(x, (4, 7)),
        F.interpolate(x, scale_factor=1.5),
        *(F.interpolate(x, size, mode="bilinear") for size in ((4, 7), (3, 5), (5, 9), (7, 13))),
        F.interpolate(x, scale_factor=1.7, mode="bilinear"),
        F.interpolate(x, (9, 7), mode="bilinear", align_corners=True),
        F.interpolate(x, (9, 7), mode="bicubic"),
    ],
    "arranging": lambda x: [
        x.reshape(-1, 10).relu().reshape(-1, 4, 6, 10).permute(0, -1, 1, 2)[:, 1::2, :, -2],
        torch.cat([x, V.view(1, 4, 1, 1).expand(len(x), -1, 6, 1)], 3),
        x[:, :1].expand(-1, 3, -1, -1).repeat(1, 2, 1, 2),
        *(F.pad(x, (1, 2, 0, 3), mode) for mode in ("reflect", "replicate", "circular")),
        F.pad(x, (1, -2, 0, 0, 2, 1), value=0.5),
        x.flip(1, 3).roll((1, -2), (2, 3)).index_select(1, torch.tensor([3, 0])),
        x.unfold(2, 3, 2),
        F.unfold(x, 3, padding=1, stride=2),
        F.pixel_shuffle(x, 2),
        F.pixel_unshuffle(x, 2),
        x.topk(3, 2).values,
        changed_in_place(x),
    ],
}


def traced(name):
    return trace(lambda x: torch.cat([each.flatten(1) for each in CASES[name](x)], 1), nn.Module(), SHAPE)


def test_every_operator_has_a_spelling_and_a_case():
    assert SPELLINGS.keys() == OPERATORS
    # The tracer passes over the one, and PyTorch spells the other as a clamp.
    assert OPERATORS - {node.op for name in CASES for node in traced(name).nodes} <= {"type_as", "relu6"}


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize("name", CASES)
def test_the_file_gives_pytorchs_values(name, opset):
    graph, images = traced(name), torch.rand(5, *SHAPE)
    model = graph_to_onnx(graph, opset)
    onnx.checker.check_model(model)
    (found,) = open_session(model.SerializeToString()).run(None, {"image": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), Network(graph)(images), atol=1e-4, rtol=1e-4)


def test_an_old_opset_gets_the_ir_version_of_its_day():
    assert [graph_to_onnx(traced("pooling"), opset).ir_version for opset in (13, 15, 18)] == [7, 8, 8]
