"""Finds a module's weights among everything else in a checkpoint.

A container and a wrapper are alike here: each puts a prefix before the module's own names.
"""

import re
from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor, nn

from stillhouse.errors import InputError
from stillhouse.models.checkpoint import Checkpoint

State = dict[str, Tensor]
# For each prefix: the module's name for a tensor, and the file's.
_Sets = dict[str, dict[str, str]]

# These may wrap any part of a model, so they turn up in the middle of names.
_INNER_WRAPPERS = re.compile(r"(?<=\.)(_orig_mod|module|_checkpoint_wrapped_module)\.")
_TRAINING_ONLY = re.compile(r"loss|criteri|metric|conf(usion|mat)|accuracy|(^|[._])(acc|cm)[._]|(^|\.)aux", re.I)
_COUNTERS = ("num_batches_tracked", "total_ops", "total_params")
_UNPREFIXED = "top"


def weights_for(module: nn.Module, checkpoint: Checkpoint) -> State:
    """Under the module's names. Tensors that may be parts of another architecture stay in, for the caller to refuse."""
    tensors = {name: tensor for container in checkpoint.containers for name, tensor in container.items()}
    tensors |= _listed_parameters(module, checkpoint)
    own = module.state_dict().keys()
    sets = _rivals(_sets(tensors, own), tensors, module)
    if not sets:
        raise InputError(
            f"the weights in {checkpoint.path} do not fit this model. It has no tensor with a name like "
            f"{next(iter(tensors))}, and the file none like {next(iter(own), 'its own')}"
        )
    prefix = _choose(sets, tensors, checkpoint)
    state = {name: tensors[stored] for name, stored in sets[prefix].items()}
    buffers = dict(module.named_buffers())
    if buffers.keys().isdisjoint(state):
        # An average of the parameters alone is used with the trained model's own statistics.
        owners = [names for names in sets.values() if not buffers.keys().isdisjoint(names)]
        if len(owners) == 1:
            state |= {name: tensors[stored] for name, stored in owners[0].items() if name in buffers}

    claimed = {stored for names in sets.values() for stored in names.values()}
    rivals = tuple(other for other in sets if not prefix.startswith(other))
    homes = (each for each in checkpoint.containers if not each.keys().isdisjoint(sets[prefix].values()))
    leftovers = [name for home in homes for name in home if name not in claimed and not name.startswith(rivals)]
    parts = {name.partition(".")[0] for name in own}
    for stored in leftovers:
        name = stored.removeprefix(prefix)
        if name.endswith(_COUNTERS) or name in buffers:
            continue
        is_layer = _is_layer(stored, tensors) and not _TRAINING_ONLY.search(name)
        if stored.startswith(prefix):
            if is_layer or name.partition(".")[0] in parts:
                state[name] = tensors[stored]
        elif (is_layer or _is_normalisation(name)) and checkpoint.key is None:
            raise InputError(
                f"{checkpoint.path} holds this model under {_name(prefix)}, and also {stored}, which may be part of "
                f"the classifier. Give the whole model as TEACHER, or leave the rest out: --weights-key {_name(prefix)}"
            )
    return state


def _listed_parameters(module: nn.Module, checkpoint: Checkpoint) -> State:
    """Names the tensors of each list that runs like the module's parameters. The number of classes may yet differ."""
    parameters = dict(module.named_parameters())
    axes = [tensor.ndim for tensor in parameters.values()]
    return {
        f"{path}.{name}": tensor
        for path, tensors in checkpoint.lists.items()
        if [tensor.ndim for tensor in tensors] == axes
        for name, tensor in zip(parameters, tensors, strict=True)
    }


def _sets(stored_names: Collection[str], own: Collection[str]) -> _Sets:
    unwrapped = {_INNER_WRAPPERS.sub("", f".{name}")[1:]: name for name in own}
    sets: _Sets = defaultdict(dict)
    for stored in stored_names:
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", stored))):
            rest = stored[start:]
            if name := rest if rest in own else unwrapped.get(_INNER_WRAPPERS.sub("", rest)):
                sets[stored[:start]][name] = stored
    return sets


def _rivals(sets: _Sets, tensors: State, module: nn.Module) -> _Sets:
    """The set that fits best, and others nearly as good. Only parameters count, as an average may lack buffers."""
    shapes = {name: tensor.shape for name, tensor in module.named_parameters()}
    fits = {
        prefix: sum(tensors[stored].shape == shapes.get(name) for name, stored in names.items())
        for prefix, names in sets.items()
    }
    best = max(fits.values(), default=0)
    rivals: _Sets = {}
    claimed: set[str] = set()
    for prefix in sorted(sets, key=lambda prefix: (-fits[prefix], -len(sets[prefix]))):
        if not rivals or (fits[prefix] > best / 2 and claimed.isdisjoint(sets[prefix].values())):
            rivals[prefix] = sets[prefix]
            claimed.update(sets[prefix].values())
    return rivals


def _choose(sets: _Sets, tensors: State, checkpoint: Checkpoint) -> str:
    choices = ", ".join(map(_name, sets))
    if checkpoint.key is not None:
        if len(named := _named(checkpoint.key.strip("."), list(sets))) == 1:
            return named[0]
        raise InputError(
            f"--weights-key {checkpoint.key} does not name one set of this model's weights in {checkpoint.path}. "
            f"The choices are: {choices}"
        )
    (prefix, first), *others = sets.items()
    pairs = ((stored, first.get(name)) for _, names in others for name, stored in names.items())
    if all(twin is not None and torch.equal(tensors[stored], tensors[twin]) for stored, twin in pairs):
        return prefix
    raise InputError(
        f"{checkpoint.path} holds {len(sets)} sets of weights, and any could be the one you use. "
        f"Choose with --weights-key: {choices}"
    )


def _named(key: str, prefixes: list[str]) -> list[str]:
    """A key is a whole prefix, or what is left of it past the part that all share, or any part of it."""
    first = prefixes[0]
    starts = (dot.end() for dot in re.finditer(r"\.", first))
    start = max((each for each in starts if all(prefix.startswith(first[:each]) for prefix in prefixes)), default=0)
    return (
        [prefix for prefix in prefixes if _name(prefix) == key]
        or [prefix for prefix in prefixes if _name(prefix[start:]) == key]
        or [prefix for prefix in prefixes if f".{key}." in f".{prefix}"]
    )


def _name(prefix: str) -> str:
    return prefix.removesuffix(".") or _UNPREFIXED


def _is_normalisation(name: str) -> bool:
    """A wrapper's own, which the model's library knows nothing of."""
    return name.rpartition(".")[2] in ("mean", "std") and not _TRAINING_ONLY.search(name)


def _is_layer(name: str, tensors: State) -> bool:
    """A loss or a metric keeps counts and a number for each class. A layer has a matrix, a bias or statistics."""
    return (tensors[name].is_floating_point() and tensors[name].ndim > 1) or name.endswith((".bias", ".running_mean"))
