"""ONNX files: as a module, through onnx2pytorch, or as they are, through ONNX Runtime."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx2pytorch import ConvertModel
from pydantic import TypeAdapter
from torch import Tensor, nn

from stillhouse.errors import InputError, first_line
from stillhouse.models.classifier import DESCRIPTION_KEY, Description, Native
from stillhouse.models.conventions import Convention
from stillhouse.models.source import Source
from stillhouse.runtime.sessions import open_session

_INPUT_DTYPES: dict[str, Any] = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(uint8)": "uint8"}


class Runtime(nn.Module):
    """The file itself, run by ONNX Runtime on any number of images."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        try:
            self.session = open_session(path)
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot open {path}: {first_line(error)}") from error
        inputs = self.session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in _INPUT_DTYPES:
            found = ", ".join(f"{each.name} {each.type} {each.shape}" for each in inputs)
            raise InputError(f"{path} is no image classifier: it should take one batch of images, but takes {found}")
        self.input = inputs[0]
        self.input_dtype = _INPUT_DTYPES[self.input.type]
        model = onnx.load(path, load_external_data=False)
        self.output = _scores_among(self.session.get_outputs(), model)
        self.last_operator = _last_operator(model, self.output.name)

    def forward(self, images: Tensor) -> Tensor:
        batch = self.input.shape[0] if isinstance(self.input.shape[0], int) else len(images)
        pixels = (images.round() if self.input_dtype == "uint8" else images).numpy().astype(self.input_dtype)
        padded = np.resize(pixels, (-(-len(pixels) // batch) * batch, *pixels.shape[1:]))
        parts = np.split(padded, len(padded) // batch)
        scores = [self.session.run([self.output.name], {self.input.name: part})[0] for part in parts]
        return torch.from_numpy(np.concatenate(scores)[: len(images)]).float()

    def stored_description(self) -> Description | None:
        """Our own files describe themselves."""
        text = self.session.get_modelmeta().custom_metadata_map.get(DESCRIPTION_KEY)
        if not text:
            return None
        stored = TypeAdapter(Description).validate_json(text)
        # It describes its teacher's conventions too, which are not those of this file.
        plain = Convention((0.0,) * stored.input_shape[0], (1.0,) * stored.input_shape[0])
        return replace(stored, native=Native(plain))

    def source(self, layout: str | None) -> Source:
        source = Source(self, input_name=self.input.name, output_name=self.output.name, input_dtype=self.input_dtype)
        sizes = self.input.shape[1:]
        channels_last = layout == "nhwc" if layout else sizes[2] in (1, 3) and sizes[0] not in (1, 3)
        source.layout = "nhwc" if channels_last else "nchw"
        if all(isinstance(size, int) for size in sizes):
            source.input_shape = (sizes[2], sizes[0], sizes[1]) if channels_last else (sizes[0], sizes[1], sizes[2])
        return source


def _scores_among(outputs: list[Any], model: onnx.ModelProto) -> Any:
    """Beside the scores, a file may give the winning label, or features on the way to the scores."""

    def layers_before(name: str) -> set[str]:
        needed = {name}
        layers: set[str] = set()
        for node in reversed(model.graph.node):
            if needed.intersection(node.output):
                needed.update(node.input)
                layers.update(node.output if node.op_type in ("Conv", "Gemm", "MatMul") else ())
        return layers

    floats = [output for output in outputs if "float" in output.type] or outputs
    layers = {output.name: layers_before(output.name) for output in floats}
    return max(floats, key=lambda o: (o.name == "logits", not any(layers[o.name] < other for other in layers.values())))


def _last_operator(model: onnx.ModelProto, output: str) -> str:
    for node in reversed(model.graph.node):
        if output in node.output:
            if node.op_type not in ("Identity", "Cast", "Reshape", "Flatten", "Squeeze"):
                return node.op_type
            output = node.input[0]
    return "Identity"


def convert(path: Path, runtime: Runtime) -> nn.Module:
    # The converted module warns of its own deprecations whenever it runs.
    warnings.filterwarnings("ignore", module="onnx2pytorch")
    model = onnx.load(path)
    for node in model.graph.node:
        if node.domain not in ("", "ai.onnx") or "Quantize" in node.op_type or node.op_type.startswith("QLinear"):
            raise InputError(f"{path} uses the operator {node.op_type}, which is not supported in a teacher")
    wanted = [output for output in model.graph.output if output.name == runtime.output.name]
    del model.graph.output[:]
    model.graph.output.extend(wanted)
    if isinstance(runtime.input.shape[0], int):
        _free_batch(model, runtime.input.shape[0])
    _widen_halves(model)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = ConvertModel(model)
    except Exception as error:
        raise InputError(f"{path} cannot be converted to PyTorch: {first_line(error)}") from error
    return module.float()


def _widen_halves(model: onnx.ModelProto) -> None:
    for node in model.graph.node:
        for attribute in node.attribute:
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i == onnx.TensorProto.FLOAT16:
                attribute.i = onnx.TensorProto.FLOAT


def _free_batch(model: onnx.ModelProto, batch: int) -> None:
    """An export with a fixed batch has that size written into its reshapes and its class token."""
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    follows_input = {value.name for value in graph.input} - constants.keys()
    nodes: list[onnx.NodeProto] = []

    def constant(values: Any) -> str:
        name = f"free_batch_{len(graph.initializer)}"
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(values, np.int64), name))
        return name

    def emit(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(onnx.helper.make_node(op, inputs, [f"free_batch_{op}_{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    for node in graph.node:
        varying = [name for name in node.input if name in follows_input]
        if varying and node.op_type != "Shape":
            follows_input.update(node.output)
        if varying and node.op_type == "Reshape" and node.input[1] in constants:
            shape = onnx.numpy_helper.to_array(constants[node.input[1]]).tolist()
            if shape and shape[0] > 0 and (shape[0] == batch or -1 not in shape):
                node.input[1] = constant([0 if -1 in shape else -1, *shape[1:]])
                del node.attribute[:]
        if varying and node.op_type == "Concat" and batch == 1:
            for index, name in enumerate(node.input):
                if name not in follows_input:
                    count = emit("Gather", emit("Shape", varying[0]), constant([0]), axis=0)
                    node.input[index] = emit("Expand", name, emit("Concat", count, constant([1, 1]), axis=0))
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)
