"""`hf:NAME` and `hf:FOLDER`. A processor is more than its settings, so we measure what it really does."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from stillhouse.errors import InputError, first_line
from stillhouse.images.framing import Framing
from stillhouse.models.checkpoint import Checkpoint
from stillhouse.models.conventions import Convention
from stillhouse.models.sizing import sketch
from stillhouse.models.source import Source
from stillhouse.models.weight_sets import weights_for
from stillhouse.models.weights import classes_and_channels
from stillhouse.settings.options import TeacherOptions

try:
    import transformers
except ImportError as error:
    raise InputError("hf: teachers need the transformers package: pip install 'transformers>=5'") from error

_LOADING = {"dtype": torch.float32, "output_loading_info": True}
# The mean error of a pixel in [0, 1]. Two libraries' filters differ by a tenth of this.
_FRAMING_TOLERANCE = 0.01


def untrained(name: str, classes: int, channels: int) -> nn.Module:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if classes != config.num_labels:
        config.num_labels = classes
    return transformers.AutoModelForImageClassification.from_config(config, dtype=torch.float32)


def _fine_tuned(name: str, checkpoint: Checkpoint) -> Any:
    """Through transformers' own loader, as the names in its files are not always those in its modules."""
    classes, _ = classes_and_channels(lambda classes, channels: untrained(name, classes, channels), checkpoint)
    outline: Any = sketch(lambda: untrained(name, classes, 3))
    state = weights_for(outline, checkpoint)
    misfit = f"the weights in {checkpoint.path} do not fit this model"
    try:
        module, loading = type(outline).from_pretrained(None, config=outline.config, state_dict=state, **_LOADING)
    except RuntimeError as error:
        raise InputError(f"{misfit}: {first_line(error)}") from error
    # A base model's pooler is often saved with the classifier, which does not use it.
    if extra := [key for key in loading["unexpected_keys"] if ".pooler." not in key]:
        raise InputError(f"{misfit}: it has no place for {min(extra)}")
    return module, loading


def teacher(name: str, checkpoint: Checkpoint | None, options: TeacherOptions) -> Source:
    if checkpoint is None:
        classes = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).num_labels
        if not classes:
            raise InputError(f"hf:{name} is no classifier: it is a backbone without a head, which gives an embedding")
        sketch(lambda: untrained(name, classes, 3))
        module, loading = transformers.AutoModelForImageClassification.from_pretrained(
            name, trust_remote_code=False, **_LOADING
        )
    else:
        module, loading = _fine_tuned(name, checkpoint)
    if missing := [key for key in loading["missing_keys"] if not key.endswith("num_batches_tracked")]:
        file = checkpoint.path if checkpoint else name
        raise InputError(f"{file} is not a trained classifier of this kind: it has no {min(missing)}")
    config = module.config
    source = Source(module, input_name="pixel_values")
    # The config's names are those of the weights beside it, and of no others.
    is_own = checkpoint is None or checkpoint.path.resolve() == Path(name, "model.safetensors").resolve()
    if is_own and config.id2label[0] != "LABEL_0":
        source.classes = tuple(config.id2label[index] for index in range(config.num_labels))
    if config.problem_type == "multi_label_classification":
        source.outputs = "sigmoid"
    if config.model_type == "timm_wrapper":
        from stillhouse.models.sources.timm_models import prepared_as_configured

        # Its processor is timm's own transform, and would fill in ImageNet's figures where the config has none.
        return prepared_as_configured(source, name, getattr(config, "pretrained_cfg", None) or {}, options)
    if not Path(name).is_dir() or any(Path(name).glob("*processor_config.json")):
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        _measure_processor(processor, getattr(config, "num_channels", 3), source)
    return source


def _measure_processor(processor: Any, channels: int, source: Source) -> None:
    def process(picture: Image.Image) -> Tensor:
        return processor(picture.convert("L" if channels == 1 else "RGB"), return_tensors="pt")["pixel_values"][0]

    black, white, red = (process(Image.new("RGB", (64, 64), colour)) for colour in ("black", "white", "red"))
    # The centre, as the edges may be padding.
    centre = slice(None), black.shape[1] // 2, black.shape[2] // 2
    low, high = black[centre].double(), white[centre].double()
    source.std = tuple((1 / (high - low)).round(decimals=6).tolist())
    source.mean = tuple((-low / (high - low)).round(decimals=6).tolist())
    source.channel_order = "bgr" if int((red - black)[centre].argmax()) == 2 else "rgb"

    colours = Image.fromarray(np.random.default_rng(0).integers(0, 256, (18, 18, 3), dtype=np.uint8))
    pictures = [colours.resize(size, Image.Resampling.BICUBIC) for size in ((500, 333), (360, 470))]
    processed = [process(picture) for picture in pictures]
    if any(each.shape != black.shape for each in processed):
        return  # The size follows the photograph, so it is the user's to give.
    source.input_shape = shape = (black.shape[0], black.shape[1], black.shape[2])
    expected = Convention(source.mean, source.std, channel_order=source.channel_order).undo(torch.stack(processed))

    def error(framing: Framing) -> float:
        framed = torch.stack([framing.apply(picture, shape) for picture in pictures])
        return float((framed / 255 - expected).abs().mean())

    source.framing = min(_possible_framings(processor, shape), key=error)
    if error(source.framing) > _FRAMING_TOLERANCE:
        raise InputError(f"{type(processor).__name__} does more than resize, crop and normalise, which is unsupported")


def _possible_framings(processor: Any, shape: tuple[int, int, int]) -> list[Framing]:
    size = dict(processor.size)
    side = size.get("shortest_edge") or size.get("height") or shape[1]
    # ConvNeXt and PoolFormer enlarge by `crop_pct`, and LeViT by a fixed ratio.
    shares = getattr(processor, "crop_pct", None) or 1, 224 / 256
    enlarged = [side, *(int(side / share) for share in shares)]
    resizes: list[int | tuple[int, int]] = [*enlarged, *((each, each) for each in enlarged), shape[1:]]
    if size.get("width"):
        resizes += [(int(size["height"] / share), int(size["width"] / share)) for share in (1, *shares)]
    interpolation: Any = Image.Resampling(int(processor.resample)).name.lower()
    # transformers' own centre crop rounds down.
    framings = [Framing(resize, interpolation, round_down=True) for resize in dict.fromkeys(resizes)]
    if side < shape[1]:
        framings.append(Framing(None, interpolation, shape[1] / (side + 0.5), round_down=True))
    return framings
