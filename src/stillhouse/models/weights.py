"""Fits a checkpoint's weights to a module."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from stillhouse.errors import InputError
from stillhouse.models.checkpoint import Checkpoint
from stillhouse.models.sizing import built_within_limit, sketch
from stillhouse.models.weight_sets import weights_for

_AUXILIARY_HEADS = ("aux1", "aux2", "AuxLogits")


def check_finite(state: Mapping[str, Tensor]) -> None:
    for name, tensor in state.items():
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.isnan().any():
            raise InputError(f"the weights are damaged: {name} holds NaN")


def load_into(module: nn.Module, checkpoint: Checkpoint) -> nn.Module:
    wanted, state = module.state_dict(), weights_for(module, checkpoint)
    # safetensors stores a tied tensor under one of its names only.
    stored = {tensor.data_ptr() for name, tensor in wanted.items() if name in state}
    unused = _auxiliary_heads(module)
    missing = [
        name
        for name, tensor in wanted.items()
        if tensor.data_ptr() not in stored and not name.endswith("num_batches_tracked") and not name.startswith(unused)
    ]
    extra = [name for name in state if name not in wanted]
    # A fine-tune often leaves the auxiliary heads with their old classes.
    state = {name: tensor for name, tensor in state.items() if not name.startswith(unused)}
    reshaped = [
        f"{name} is {tuple(state[name].shape)} where the model has {tuple(tensor.shape)}"
        for name, tensor in wanted.items()
        if name in state and state[name].shape != tensor.shape
    ]
    faults = {"missing from the file": missing, "not in the model": extra, "of another shape": reshaped}
    if any(faults.values()):
        causes = "; ".join(f"{len(names)} {fault} (first: {names[0]})" for fault, names in faults.items() if names)
        raise InputError(f"the weights in {checkpoint.path} do not fit this model. Tensors: {causes}")
    module.load_state_dict(state, strict=False)
    return module


def _auxiliary_heads(module: nn.Module) -> tuple[str, ...]:
    """The prefixes of what GoogLeNet and Inception use in training only."""
    owners = (name for name, part in module.named_modules() if hasattr(part, "aux_logits"))
    return tuple(f"{owner}.{head}.".lstrip(".") for owner in owners for head in _AUXILIARY_HEADS)


def classes_and_channels(build: Callable[[int, int], nn.Module], checkpoint: Checkpoint) -> tuple[int, int]:
    """How many of each the weights have. `build` takes the two."""
    unusual_classes = 997
    outline = sketch(lambda: build(unusual_classes, 3))
    state = weights_for(outline, checkpoint)
    shapes = [(tensor.shape, state[name].shape) for name, tensor in outline.state_dict().items() if name in state]
    # The last, as auxiliary heads come first.
    classes = [given[0] for own, given in shapes if own[:1] == (unusual_classes,) and given] or [unusual_classes]
    channels = next((given[1] for own, given in shapes if len(own) == len(given) == 4 and own[1] == 3), 3)
    return classes[-1], channels


def build_to_fit(build: Callable[[int, int], nn.Module], checkpoint: Checkpoint) -> tuple[nn.Module, int]:
    """The module with its weights, and as many classes and input channels as they have; and those channels."""
    classes, channels = classes_and_channels(build, checkpoint)
    return load_into(built_within_limit(lambda: build(classes, channels)), checkpoint), channels
