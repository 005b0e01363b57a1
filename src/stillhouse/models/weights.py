"""Reads checkpoints as people save them, without unpickling objects, and fits them to a module."""

import argparse
import pickle
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from stillhouse.errors import InputError, first_line

State = dict[str, Tensor]

_CONTAINERS = ("state_dict", "model_state_dict", "model", "model_state", "net", "weights")
_PREFIX = re.compile(r"^(module|model|net)\.")
# Inert values that training scripts save beside the weights.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    PosixPath,
    np.dtype,
    *((np.float64(0).__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    *(type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64")),
]


def read_weights(path: Path) -> State:
    if not path.is_file():
        raise InputError(f"the weights file {path} does not exist")
    try:
        if path.suffix.lower() == ".safetensors":
            content: Any = load_file(path)
        else:
            with torch.serialization.safe_globals(_HARMLESS):
                content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is not a file of plain tensors, and opening pickled objects could run code. Save the model's "
            "state_dict() instead, or give a pickled module as the TEACHER with --trust"
        ) from error
    except Exception as error:
        raise InputError(f"{path} is truncated, or is no weights file: {first_line(error)}") from error
    while isinstance(content, Mapping) and (inner := [k for k in _CONTAINERS if isinstance(content.get(k), Mapping)]):
        content = content[inner[0]]
    entries = content.items() if isinstance(content, Mapping) else ()
    state = {str(name): value for name, value in entries if isinstance(value, Tensor)}
    if not state:
        raise InputError(f"{path} holds no named tensors, either bare or under {', '.join(_CONTAINERS)}")
    return state


def check_finite(state: Mapping[str, Tensor]) -> None:
    for name, tensor in state.items():
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.isnan().any():
            raise InputError(f"the weights are damaged: {name} holds NaN")


def without_prefixes(state: State, wanted: Mapping[str, Tensor]) -> State:
    """Wrappers add prefixes, but a model's own names may start the same way: strip as many as match best."""
    candidates = [state, {name.replace("_orig_mod.", ""): tensor for name, tensor in state.items()}]
    while any(_PREFIX.match(name) for name in candidates[-1]):
        candidates.append({_PREFIX.sub("", name): tensor for name, tensor in candidates[-1].items()})
    return max(candidates, key=lambda candidate: len(candidate.keys() & wanted.keys()))


def load_into(module: nn.Module, state: State, path: Path) -> nn.Module:
    wanted = module.state_dict()
    state = without_prefixes(state, wanted)
    # safetensors stores a tied tensor under one of its names only.
    stored = {tensor.data_ptr() for name, tensor in wanted.items() if name in state}
    missing = [n for n, t in wanted.items() if t.data_ptr() not in stored and not n.endswith("num_batches_tracked")]
    extra = [name for name in state if name not in wanted and not name.endswith("num_batches_tracked")]
    reshaped = [
        f"{name} is {tuple(state[name].shape)} where the model has {tuple(tensor.shape)}"
        for name, tensor in wanted.items()
        if name in state and state[name].shape != tensor.shape
    ]
    faults = {"missing from the file": missing, "not in the model": extra, "of another shape": reshaped}
    if any(faults.values()):
        causes = "; ".join(f"{len(names)} {fault} (first: {names[0]})" for fault, names in faults.items() if names)
        raise InputError(f"the weights in {path} do not fit this model. Tensors: {causes}")
    module.load_state_dict(state, strict=False)
    return module


def build_to_fit(build: Callable[[int, int], nn.Module], path: Path) -> tuple[nn.Module, int, int]:
    """Build with as many classes and input channels as the weights have, load them, and return all three."""
    unusual_classes = 997
    wanted = build(unusual_classes, 3).state_dict()
    state = without_prefixes(read_weights(path), wanted)
    shapes = [(tensor.shape, state[name].shape) for name, tensor in wanted.items() if name in state]
    classes = next((given[0] for own, given in shapes if own[:1] == (unusual_classes,) and given), unusual_classes)
    channels = next((given[1] for own, given in shapes if len(own) == len(given) == 4 and own[1] == 3), 3)
    return load_into(build(classes, channels), state, path), classes, channels
