"""Which of a model's outputs holds its scores."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from torch import Tensor, nn

from stillhouse.errors import InputError
from stillhouse.graph.operators import LAYERS
from stillhouse.graph.tracing import named_tensors, probe_images, record
from stillhouse.models.conventions import Convention

_ONLY = ""  # The name of a tensor that is returned by itself.


@dataclass(frozen=True)
class Lineage:
    """The results that an output needs, and the weights of the layers among them.

    `rivals` are the results that read the same features as the output's last layers, but are no part of it.
    """

    results: frozenset[str]
    layers: frozenset[str]
    rivals: frozenset[str]


def ancestors(output: str, inputs_of: Mapping[str, Sequence[str]], stops: Collection[str] = ()) -> set[str]:
    """The output and all that it needs, as far back as `stops`."""
    needed, waiting = {output}, [output]
    while waiting:
        name = waiting.pop()
        fresh = set(() if name in stops else inputs_of.get(name, ())) - needed
        needed |= fresh
        waiting += fresh
    return needed


def lineage(output: str, inputs_of: Mapping[str, Sequence[str]], weights_of: Mapping[str, str]) -> Lineage:
    """`weights_of` has the layers, each of which reads its features first."""
    needed = ancestors(output, inputs_of)
    layers = frozenset(weights_of[name] for name in needed & weights_of.keys())
    features = {inputs_of[name][0] for name in ancestors(output, inputs_of, weights_of) & weights_of.keys()}
    readers = {name for name, inputs in inputs_of.items() if features.intersection(inputs)}
    return Lineage(frozenset(needed), layers, frozenset(n for n in readers - needed if weights_of.get(n) not in layers))


def recorded_lineages(module: nn.Module, convention: Convention, shape: tuple[int, int, int]) -> dict[str, Lineage]:
    recording, output = record(lambda x: module(convention.apply(x)), named_tensors(module), probe_images(2, shape))
    inputs_of = {node.name: node.inputs for node in recording.nodes}
    layers = (node for node in recording.nodes if node.op in LAYERS and node.ref("input"))
    weights_of = {n.name: n.ref("weight") or recording.origins.get(n.args["weight"], n.name) for n in layers}
    results = {name: recording.results.get(tensor) for name, tensor in named_outputs(output).items()}
    return {name: lineage(result, inputs_of, weights_of) for name, result in results.items() if result}


def named_outputs(output: Any, name: str = _ONLY) -> dict[str, Tensor]:
    """Every tensor in whatever a model returns, under its key, field or position."""
    if isinstance(output, Tensor):
        return {name: output}
    if isinstance(output, Mapping):
        parts = dict(output)
    elif isinstance(output, list | tuple):
        parts = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    elif is_dataclass(output):
        parts = {field.name: getattr(output, field.name) for field in fields(output)}
    elif hasattr(output, "logits"):
        parts = {"logits": output.logits}
    else:
        parts = {key: part for key, part in getattr(output, "__dict__", {}).items() if isinstance(part, Tensor)}
    found: dict[str, Tensor] = {}
    for key, part in parts.items():
        found |= named_outputs(part, f"{name}.{key}" if name else str(key))
    return found


def as_rows(scores: Tensor) -> Tensor:
    return scores if scores.ndim == 2 else scores.reshape(len(scores), -1)


def choose(
    outputs: Mapping[str, Tensor], batch: int, wanted: str | None, lineages: Callable[[], dict[str, Lineage]]
) -> str:
    sizes = {name: tensor[0].numel() for name, tensor in outputs.items() if _could_be_scores(tensor, batch)}
    if not sizes:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in outputs.values() if tensor.is_floating_point())
        if shapes:
            raise InputError(f"the model is no classifier: for {batch} images it gives the shape {shapes}")
        raise InputError("the model is no classifier: it returns no tensor of scores, one for each class")
    if wanted is not None:
        if _ONLY in sizes:
            raise InputError("the model has one output: leave out --head")
        if wanted not in sizes:
            raise InputError(f"--head is {wanted}, but the outputs that hold scores are {_listed(sizes)}")
        return wanted
    if "logits" in sizes:  # Auxiliary heads beside it serve only in training.
        sizes = {name: size for name, size in sizes.items() if not name.startswith("aux")}
    if len(sizes) == 1:
        return next(iter(sizes))
    origins = {name: found for name, found in lineages().items() if name in sizes}
    if "logits" in origins and all(found.layers <= origins["logits"].layers for found in origins.values()):
        return "logits"
    # Outputs that come from the very same results are one output under several names.
    first_names = {found: name for name, found in reversed(origins.items())}
    known = [(found, sizes[name]) for found, name in first_names.items()]
    kept = {
        name for found, name in first_names.items() if not any(_gives_way(found, sizes[name], *each) for each in known)
    }
    if len(kept) != 1:
        choices = _listed({name: size for name, size in sizes.items() if name in kept} or sizes)
        raise InputError(f"the model has several heads, {choices}: choose one with --head")
    return kept.pop()


def _could_be_scores(tensor: Tensor, batch: int) -> bool:
    is_vector = tensor.shape[:1] == (batch,) and sum(size != 1 for size in tensor.shape[1:]) <= 1
    return is_vector and tensor.is_floating_point() and tensor.numel() > 0


def _gives_way(own: Lineage, size: int, other: Lineage, other_size: int) -> bool:
    """Features give way to what is made of them, logits to their probabilities, and a summary to its scores."""
    if own.layers != other.layers:
        return own.layers < other.layers and own.rivals.isdisjoint(other.results)
    return own.results < other.results if size == other_size else size < other_size and other.results < own.results


def _listed(sizes: Mapping[str, int]) -> str:
    return " and ".join(f"{name} ({size} {'score' if size == 1 else 'scores'})" for name, size in sizes.items())
