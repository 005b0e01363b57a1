"""A student's ONNX file, wrapped to take and give exactly what its teacher does."""

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.models.classifier import Description
from stillhouse.models.conventions import without_channel_axis
from stillhouse.runtime.onnx_file import function_to_onnx


def like_teacher(core: onnx.ModelProto, description: Description, opset: int) -> onnx.ModelProto:
    """`core` has one input, of images in [0, 1], and one output, of logits."""
    native = description.native
    before = onnx.compose.add_prefix(_before(description, opset), "before/")
    after = onnx.compose.add_prefix(_after(description, opset), "after/")
    student = onnx.compose.add_prefix(core, "student/")
    parts = before, student, after
    names = {
        "before/in": native.input_name,
        student.graph.input[0].name: "before/out",
        "after/in": student.graph.output[0].name,
        "after/out": native.output_name,
    }
    nodes = [node for part in parts for node in part.graph.node]
    for node in nodes:
        node.input[:], node.output[:] = ([names.get(name, name) for name in side] for side in (node.input, node.output))
    before.graph.input[0].name, after.graph.output[0].name = native.input_name, native.output_name
    weights = [tensor for part in parts for tensor in part.graph.initializer]
    graph = onnx.helper.make_graph(nodes, core.graph.name, before.graph.input, after.graph.output, weights)
    # The metadata stay behind: our own description would promise images in [0, 1].
    return onnx.helper.make_model(
        graph, ir_version=core.ir_version, opset_imports=core.opset_import, functions=student.functions
    )


def _before(description: Description, opset: int) -> onnx.ModelProto:
    native = description.native
    example = native.convention.apply(torch.zeros(2, *description.input_shape))
    sizes = example.shape[1:]
    if native.input_shape:
        example = without_channel_axis(example, len(native.input_shape))

    def images(given: Tensor) -> Tensor:
        return native.convention.undo(given.float().reshape(-1, *sizes))

    return function_to_onnx(images, example.to(getattr(torch, native.input_dtype)).contiguous(), ("in", "out"), opset)


def _after(description: Description, opset: int) -> onnx.ModelProto:
    native, is_sigmoid = description.native, description.outputs == "sigmoid"
    dtype = native.output_dtype or ("float16" if native.input_dtype == "float16" else "float32")

    def answer(scores: Tensor) -> Tensor:
        if native.emits == "log-probabilities":
            scores = -F.softplus(-scores) if is_sigmoid else scores.log_softmax(1)
        elif native.emits == "probabilities":
            scores = scores.sigmoid() if is_sigmoid else scores.softmax(1)
        if native.output_shape is not None:
            scores = scores.reshape(scores.shape[0], *native.output_shape)
        return scores.to(getattr(torch, dtype)).clone()

    return function_to_onnx(answer, torch.zeros(2, description.logits), ("in", "out"), opset)
