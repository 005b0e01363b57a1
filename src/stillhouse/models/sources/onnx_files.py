"""An ONNX file as it is: what it says about itself, and its outputs as ONNX Runtime computes them."""

import ast
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import onnxruntime
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from stillhouse.errors import InputError, first_line
from stillhouse.limits import check_model_size
from stillhouse.models.classifier import DESCRIPTION_KEY, Description, Native
from stillhouse.models.conventions import Convention, without_channel_axis
from stillhouse.models.heads import Lineage, ancestors, lineage
from stillhouse.models.source import Source
from stillhouse.runtime.sessions import open_session

_INPUT_DTYPES: dict[str, Any] = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(uint8)": "uint8"}
_SCORE_TYPES = ("tensor(float)", "tensor(float16)", "tensor(double)")
_PRODUCTS = ("Conv", "Gemm", "MatMul")  # Also within the names of their quantised and fused forms.
_UNCHANGED = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "QuantizeLinear", "DequantizeLinear"}
_PIXEL_FORMATS: dict[str, Literal["rgb", "bgr"]] = {"rgb8": "rgb", "bgr8": "bgr", "gray8": "rgb"}


def is_product(operator: str) -> bool:
    return any(word in operator for word in _PRODUCTS)


def read_model(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise InputError(f"the file {path} does not exist")
    check_model_size(path.stat().st_size)
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception as error:
        raise InputError(f"ONNX Runtime cannot open {path}: {first_line(error)}") from error
    check_model_size(4 * sum(prod(tensor.dims) for tensor in model.graph.initializer))
    return model


class Outline:
    """A file's wiring and metadata, without its weights."""

    def __init__(self, path: Path) -> None:
        model = read_model(path)
        self.path = path
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        self.operators = {name: node.op_type for node in model.graph.node for name in node.output}
        self.inputs_of = {
            name: [each for each in node.input if each] for node in model.graph.node for name in node.output
        }
        # The classes of each output that is a map from class to score.
        self.maps = {node.output[0]: _keys(node) for node in model.graph.node if node.op_type == "ZipMap"}
        self.is_dynamically_quantised = self._takes_ranges_from_input(model)

    def _takes_ranges_from_input(self, model: onnx.ModelProto) -> bool:
        """By an operator for that, or by a scale that is worked out from the images."""
        nodes = list(_with_inner([*model.graph.node, *(node for each in model.functions for node in each.node)]))
        fed = {each.name for each in model.graph.input} - {each.name for each in model.graph.initializer}
        scales = (node.input[1] for node in nodes if node.op_type == "QuantizeLinear" and len(node.input) > 1)
        return any(node.op_type.startswith("DynamicQuantize") for node in nodes) or any(
            not fed.isdisjoint(ancestors(scale, self.inputs_of)) for scale in scales
        )

    @property
    def is_quantised(self) -> bool:
        return self.is_dynamically_quantised or "QuantizeLinear" in self.operators.values()

    def _about_image(self, key: str) -> str:
        """The specification of these keys and values ignores their case."""
        return next((text.lower() for name, text in self.metadata.items() if name.lower() == f"image.{key}"), "")

    @property
    def channel_order(self) -> Literal["rgb", "bgr"] | None:
        return _PIXEL_FORMATS.get(self._about_image("bitmappixelformat"))

    @property
    def takes_0_to_255(self) -> bool:
        """Eight-bit pixels run that far, unless the file states another range."""
        stated = self._about_image("nominalpixelrange")
        return stated == "nominalrange_0_255" if stated else self.channel_order is not None

    def stored_description(self) -> Description | None:
        """Our own files describe themselves."""
        if not (text := self.metadata.get(DESCRIPTION_KEY)):
            return None
        try:
            stored = TypeAdapter(Description).validate_json(text)
        except ValueError as error:
            raise InputError(f"the description inside {self.path} is damaged: {first_line(error)}") from error
        # It describes its teacher's conventions too, which are not those of this file.
        plain = Convention((0.0,) * stored.input_shape[0], (1.0,) * stored.input_shape[0])
        return replace(stored, native=Native(plain))

    def tensor_of(self, output: str) -> str:
        """The tensor of scores that an output is, or is a map of."""
        return self.inputs_of[output][0] if output in self.maps else output

    def origin(self, output: str) -> str:
        """The result that an output merely reshapes, converts or passes on."""
        name = self.tensor_of(output)
        while self.operators.get(name) in _UNCHANGED:
            name = self.inputs_of[name][0]
        return name

    def lineage(self, output: str) -> Lineage:
        layers = (name for name, operator in self.operators.items() if is_product(operator))
        weights_of = {name: " ".join(map(self.origin, self.inputs_of[name][1:])) for name in layers}
        return lineage(self.origin(output), self.inputs_of, weights_of)

    def tail(self, output: str) -> Iterator[str]:
        """The results between the last layers and an output."""
        beyond = {name: inputs for name, inputs in self.inputs_of.items() if not is_product(self.operators[name])}
        return (name for name in sorted(ancestors(self.tensor_of(output), beyond)) if name in beyond)

    def classes(self, output: str) -> tuple[str, ...] | None:
        """From a map of these scores, or from `names` as Ultralytics writes it."""
        for name, keys in self.maps.items():
            if self.origin(name) == self.origin(output):
                return tuple(map(str, keys))
        names = self.literal("names")
        if isinstance(names, dict):
            names = [names.get(index, names.get(str(index))) for index in range(len(names))]
        return tuple(map(str, names)) if isinstance(names, list) and None not in names else None

    def literal(self, key: str) -> Any:
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(self.metadata.get(key, ""))
        return None


def _with_inner(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _with_inner(attribute.g.node)


def _keys(zip_map: onnx.NodeProto) -> list[str | int]:
    return [key for each in zip_map.attribute for key in (*(text.decode() for text in each.strings), *each.ints)]


class Runtime(nn.Module):
    """The file itself, run on any number of images. It returns the outputs named in `outputs`."""

    def __init__(self, outline: Outline, session: onnxruntime.InferenceSession | None = None) -> None:
        super().__init__()
        self.outline = outline
        try:
            self.session = session or open_session(outline.path)
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot open {outline.path}: {first_line(error)}") from error
        inputs = self.session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) not in (2, 3, 4) or inputs[0].type not in _INPUT_DTYPES:
            found = ", ".join(f"{each.name} {each.type} {each.shape}" for each in inputs)
            raise InputError(
                f"{outline.path} is no image classifier: it should take one batch of images, but takes {found}"
            )
        self.input_name, self.input_dtype = inputs[0].name, _INPUT_DTYPES[inputs[0].type]
        sizes = [size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape]
        self._lacks_batch_axis = len(sizes) == 3 and 3 in (sizes[0], sizes[2])  # One colour image, not three grey ones.
        self.batch, *self.sizes = [1, *sizes] if self._lacks_batch_axis else sizes
        self.outputs = [o.name for o in self.session.get_outputs() if o.type in _SCORE_TYPES or o.name in outline.maps]
        self.half_outputs = {o.name for o in self.session.get_outputs() if o.type == "tensor(float16)"}

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        if not self.outputs:
            return {}
        # Dynamic quantisation takes one range from a whole batch, so there each image is run with no other.
        is_alone = self.outline.is_dynamically_quantised
        if self.batch is None and not is_alone:
            # Many files declare a free batch, yet have the size 1 written into a reshape.
            with suppress(Exception):
                outputs = self.run(images)
                if all(output.shape[:1] == images.shape[:1] for output in outputs.values()):
                    return outputs
        batch = self.batch or 1
        parts = [self.run(part[torch.arange(batch) % len(part)]) for part in images.split(1 if is_alone else batch)]
        rows = {name: _joined([part[name] for part in parts], batch) for name in self.outputs}
        return {name: each[:: batch if is_alone else 1][: len(images)] for name, each in rows.items()}

    def run(self, images: Tensor) -> dict[str, Tensor]:
        pixels = self.shaped(images.round() if self.input_dtype == "uint8" else images).numpy()
        results = self.session.run(self.outputs, {self.input_name: np.ascontiguousarray(pixels, self.input_dtype)})
        outputs = {}
        for name, result in zip(self.outputs, results, strict=True):
            keys = self.outline.maps.get(name)
            outputs[name] = torch.as_tensor([[row[key] for key in keys] for row in result] if keys else result).float()
        return outputs

    def shaped(self, images: Tensor) -> Tensor:
        return images.squeeze(0) if self._lacks_batch_axis else without_channel_axis(images, len(self.sizes))

    def source(self, layout: str | None) -> Source:
        source, sizes = Source(self, input_name=self.input_name, input_dtype=self.input_dtype), self.sizes
        source.channel_order = self.outline.channel_order
        if len(sizes) == 3:
            channels_last = layout == "nhwc" if layout else sizes[2] in (1, 3) and sizes[0] not in (1, 3)
            source.layout = "nhwc" if channels_last else "nchw"
            sizes = [sizes[2], *sizes[:2]] if channels_last else sizes
        match [1, *sizes] if len(sizes) == 2 else sizes, self.outline.literal("imgsz"):
            case ([int(channels), int(height), int(width)], _) | ([int(channels), _, _], [int(height), int(width)]):
                source.input_shape = channels, height, width
        return source


def _joined(parts: list[Tensor], batch: int) -> Tensor:
    """A file for one image may have squeezed its batch axis away."""
    if batch == 1 and parts[0].shape[:1] != (1,):
        return torch.stack(parts)
    return torch.cat([torch.atleast_1d(part) for part in parts])
