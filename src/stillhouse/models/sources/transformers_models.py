"""`hf:NAME` and `hf:FOLDER`. A processor is more than its settings, so we measure what it really does."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from stillhouse.errors import InputError, first_line
from stillhouse.images.framing import Framing
from stillhouse.models.conventions import Convention
from stillhouse.models.source import Source
from stillhouse.models.weights import read_weights, without_prefixes

try:
    import transformers
except ImportError as error:
    raise InputError("hf: teachers need the transformers package: pip install 'transformers>=5'") from error


def untrained(name: str, classes: int, channels: int) -> nn.Module:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if classes != config.num_labels:
        config.num_labels = classes
    return transformers.AutoModelForImageClassification.from_config(config, dtype=torch.float32)


def _fine_tuned(name: str, weights: Path, options: dict[str, Any]) -> Any:
    """Through transformers' own loader, as the names in its files are not always those in its modules."""
    state = read_weights(weights)
    heads = [tensor for key, tensor in state.items() if "classifier" in key and key.endswith("weight")]
    blank: Any = untrained(name, len(heads[-1]) if heads else 2, 3)
    try:
        state = without_prefixes(state, blank.state_dict())
        return type(blank).from_pretrained(None, config=blank.config, state_dict=state, **options)
    except RuntimeError as error:
        raise InputError(f"the weights in {weights} do not fit this model: {first_line(error)}") from error


def teacher(name: str, weights: Path | None) -> Source:
    options = {"dtype": torch.float32, "output_loading_info": True}
    if weights is None:
        module, loading = transformers.AutoModelForImageClassification.from_pretrained(
            name, trust_remote_code=False, **options
        )
    else:
        module, loading = _fine_tuned(name, weights, options)
    if missing := [key for key in loading["missing_keys"] if not key.endswith("num_batches_tracked")]:
        raise InputError(f"{weights or name} is not a trained classifier of this kind: it has no {min(missing)}")
    config = module.config
    names = tuple(config.id2label[index] for index in range(config.num_labels))
    source = Source(module, classes=None if names[0] == "LABEL_0" else names, input_name="pixel_values")
    if config.problem_type == "multi_label_classification":
        source.outputs = "sigmoid"
    if not Path(name).is_dir() or any(Path(name).glob("*processor_config.json")):
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        _measure_processor(processor, getattr(config, "num_channels", 3), source)
    return source


def _measure_processor(processor: Any, channels: int, source: Source) -> None:
    def process(picture: Image.Image) -> Tensor:
        return processor(picture.convert("L" if channels == 1 else "RGB"), return_tensors="pt")["pixel_values"][0]

    black, white, red = (process(Image.new("RGB", (64, 64), colour)) for colour in ("black", "white", "red"))
    low, high = black.double().mean((1, 2)), white.double().mean((1, 2))
    source.input_shape = shape = (black.shape[0], black.shape[1], black.shape[2])
    source.std = tuple((1 / (high - low)).round(decimals=6).tolist())
    source.mean = tuple((-low / (high - low)).round(decimals=6).tolist())
    source.channel_order = "bgr" if int((red - black).mean((1, 2)).argmax()) == 2 else "rgb"

    colours = np.random.default_rng(0).integers(0, 256, (12, 18, 3), dtype=np.uint8)
    picture = Image.fromarray(colours).resize((720, 480), Image.Resampling.BICUBIC)
    expected = Convention(source.mean, source.std, channel_order=source.channel_order).undo(process(picture)[None])[0]
    size = dict(processor.size)
    side = size.get("shortest_edge") or size.get("height") or shape[1]
    enlarged = [side, int(side / (getattr(processor, "crop_pct", None) or 1)), int(side * 256 / 224)]
    resizes: list[int | tuple[int, int]] = [*enlarged, *((s, s) for s in enlarged), shape[1:]]
    resizes += [(size["height"], size["width"])] if size.get("width") else []
    interpolation: Any = Image.Resampling(int(processor.resample)).name.lower()
    errors = {
        (framing := Framing(resize, interpolation)): float(
            (framing.apply(picture, shape) / 255 - expected).abs().mean()
        )
        for resize in resizes
    }
    best = min(errors, key=errors.__getitem__)
    if errors[best] > 0.03:
        raise InputError(f"{type(processor).__name__} does more than resize, crop and normalise, which is unsupported")
    source.framing = best
