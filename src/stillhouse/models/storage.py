"""A classifier on disk: `model.json` and `student.safetensors`. Opening them runs no code and reads nothing else."""

import json
from dataclasses import asdict
from pathlib import Path

import onnx
import safetensors.torch
from pydantic import TypeAdapter

from stillhouse.errors import InputError, first_line
from stillhouse.graph import encoding
from stillhouse.graph.network import Network, value_shapes
from stillhouse.limits import check_input_shape
from stillhouse.models.classifier import DESCRIPTION_KEY, Classifier, Description

FORMAT = 2
MODEL_FILE, WEIGHTS_FILE = "model.json", "student.safetensors"


def save_classifier(classifier: Classifier, folder: Path) -> None:
    tensors = {name: tensor.contiguous() for name, tensor in classifier.graph.tensors.items()}
    (folder / WEIGHTS_FILE).write_bytes(safetensors.torch.save(tensors))
    record = {"format": FORMAT, **asdict(classifier.description), "graph": encoding.encode(classifier.graph)}
    (folder / MODEL_FILE).write_text(json.dumps(record, ensure_ascii=False), encoding="utf-8")


def file_inside(folder: Path, name: str) -> Path:
    path = folder / name
    if not path.is_file():
        raise InputError(f"{folder} is not a finished run: it has no {name}")
    if not path.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{path} is a link to a file outside the run")
    return path


def load_classifier(folder: Path) -> Classifier:
    model_file, weights_file = file_inside(folder, MODEL_FILE), file_inside(folder, WEIGHTS_FILE)
    try:
        record = json.loads(model_file.read_bytes())
        if record["format"] > FORMAT:
            raise InputError(f"{folder} has format {record['format']}, and this release reads {FORMAT}: upgrade it")
        graph = encoding.decode(record["graph"], safetensors.torch.load(weights_file.read_bytes()))
        description = TypeAdapter(Description).validate_python(record)
        check_input_shape(graph.input_shape)
        if value_shapes(Network(graph).to_graph())[graph.output] != (1, description.logits):
            raise ValueError("its graph does not give the logits that it describes")
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"the run in {folder} is damaged: {first_line(error)}") from error
    return Classifier(graph, description)


def described(model: onnx.ModelProto, description: Description) -> onnx.ModelProto:
    """The file describes itself, so that `evaluate` and `predict` need no options for it."""
    model.metadata_props.add(key=DESCRIPTION_KEY, value=TypeAdapter(Description).dump_json(description))
    return model
