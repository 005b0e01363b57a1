"""What makes a run the same run, so that `--resume` never goes on with another job."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from stillhouse.errors import InputError
from stillhouse.graph import encoding
from stillhouse.graph.structure import Graph
from stillhouse.images.files import PictureSet
from stillhouse.models.classifier import Classifier
from stillhouse.run.storage.paths import holds_paths, last_name
from stillhouse.settings.options import Job, Settings, TeacherOptions, flag
from stillhouse.settings.presets import DEFAULT_LOSS, differences_from_preset

# Of each input, by the name of its setting, and None where it was not given. Files count by content, so they may move.
Fingerprints = dict[str, str | None]

# These change nothing in the student, or nothing that the teacher's fingerprint does not show.
_FREE = {"resume", "quiet", "min_agreement", "save_images", "save_start", "weights", "weights_key", "labels", "trust"}
# A run may go on where its GPU is gone.
_FREE |= {"device", "precision"}
_DIFFERENCES = {
    "teacher": "another teacher, or with other weights",
    "student": "another student, or with other weights in it",
}
_SAMPLED_IMAGES = 64


def teacher_fingerprint(classifier: Classifier) -> str:
    """Of the graph, the weights and the preprocessing."""
    return graph_digest(classifier.graph, asdict(classifier.description) | {"classes": None})


def student_fingerprint(graph: Graph, with_weights: bool) -> str:
    """Weights that we drew at random are left out, as another kind of CPU rounds them differently."""
    shapes = {name: list(tensor.shape) for name, tensor in sorted(graph.tensors.items())}
    return graph_digest(graph, shapes) if with_weights else value_fingerprint([encoding.encode(graph), shapes])


def images_fingerprint(sets: Sequence[PictureSet]) -> str | None:
    """Of their number and of a sample, as a folder may hold millions."""
    if not sets:
        return None
    digest = hashlib.sha256(str([len(pictures) for pictures in sets]).encode())
    for pictures in sets:
        for index in range(0, len(pictures), len(pictures) // _SAMPLED_IMAGES + 1):
            with suppress(OSError, InputError):
                digest.update(_content(pictures, index))
    return digest.hexdigest()


def pixels_fingerprint(images: Tensor) -> str:
    return hashlib.sha256(images.contiguous().numpy().tobytes()).hexdigest()


def value_fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _content(pictures: PictureSet, index: int) -> bytes:
    item = pictures.items[index]
    if isinstance(item, Path):
        return item.read_bytes()
    return pictures.read(index).tobytes() if isinstance(item, Image.Image) else np.asarray(item).tobytes()


def graph_digest(graph: Graph, beside: Any) -> str:
    digest = hashlib.sha256(json.dumps([encoding.encode(graph), beside]).encode())
    for name in sorted(graph.tensors):
        digest.update(graph.tensors[name].contiguous().numpy().tobytes())
    return digest.hexdigest()


def check_same_job(settings: Settings, fingerprints: Fingerprints, earlier: dict[str, Any]) -> None:
    """`earlier` is a checkpoint or a record. One of an earlier release has the defaults of its day."""
    names = [name for name, _ in settings if name not in earlier.get("fingerprints", ())]
    if "target_loss" not in earlier["settings"]:
        stated = {*TeacherOptions.model_fields, *Job.model_fields, *differences_from_preset(settings)}
        names = [name for name in names if name in stated]
        if settings.target_loss == DEFAULT_LOSS:
            settings = settings.model_copy(update={"target_loss": None, "speedup": 2.0})
    _check_settings(settings, earlier["settings"], names)
    for name, fingerprint in earlier.get("fingerprints", {}).items():
        if fingerprint != fingerprints.get(name):
            raise InputError(f"cannot resume: the run began with {_DIFFERENCES.get(name, f'other {flag(name)}')}")


def _check_settings(settings: Settings, earlier: dict[str, Any], names: Iterable[str]) -> None:
    now, defaults = settings.model_dump(mode="json"), Settings().model_dump(mode="json")
    for name in (name for name in names if name not in _FREE):
        values = earlier.get(name, defaults[name]), now[name]
        is_path = name == "student" or holds_paths(getattr(settings, name))
        before, after = map(_last_names, values) if is_path else values
        if before != after:
            raise InputError(f"cannot resume: {flag(name)} was {values[0]!r} and is now {values[1]!r}")


def _last_names(paths: str | list[str] | None) -> list[str]:
    return [last_name(path) for path in ([paths] if isinstance(paths, str) else paths or [])]
