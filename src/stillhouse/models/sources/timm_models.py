"""`timm:NAME` and `timm:FOLDER`."""

import inspect
import json
from pathlib import Path
from typing import Any, Literal

import timm
from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError, field_validator
from timm.data import DEFAULT_CROP_PCT, ImageNetInfo, infer_imagenet_subset
from torch import nn

from stillhouse.errors import InputError
from stillhouse.images.framing import Framing, Interpolation
from stillhouse.limits import check_input_shape
from stillhouse.models.checkpoint import Checkpoint
from stillhouse.models.sizing import sketch
from stillhouse.models.source import Source
from stillhouse.models.weights import build_to_fit
from stillhouse.settings.options import TeacherOptions

_WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".tar", ".ckpt")


class _Preprocessing(BaseModel):
    """Under the names that timm's configs and its training script share."""

    input_size: tuple[PositiveInt, PositiveInt] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[PositiveFloat, ...] | None = None
    crop_pct: PositiveFloat = DEFAULT_CROP_PCT
    crop_mode: Literal["center", "squash", "border"] = "center"
    interpolation: Interpolation = "bicubic"

    @field_validator("input_size", mode="before")
    @classmethod
    def _sides(cls, size: Any) -> Any:
        return size[-2:] if isinstance(size, list | tuple) else (size, size)

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _several(cls, value: Any) -> Any:
        return (value,) if isinstance(value, int | float) else value

    def framing(self, height: int, width: int, mean: tuple[float, ...] | None) -> Framing:
        """As `timm.data.transforms_imagenet_eval`."""
        resized = int(height / self.crop_pct), int(width / self.crop_pct)
        if self.crop_mode == "squash":
            return Framing(resized, self.interpolation)
        if self.crop_mode == "border":
            colour = tuple(round(255 * value) for value in mean or (0,))
            return Framing(None, self.interpolation, self.crop_pct, colour * (3 // len(colour)))
        if height == width and self.crop_pct <= 1:
            return Framing(resized[0], self.interpolation)
        return Framing(None, self.interpolation, self.crop_pct)


def _timm_name(name: str) -> str:
    if Path(name).is_dir():
        return f"local-dir:{name}"
    return f"hf-hub:{name}" if "/" in name and ":" not in name else name


def _outline(name: str) -> Any:
    return sketch(lambda: timm.create_model(_timm_name(name)))


def _size_argument(outline: Any, sides: tuple[int, ...] | None) -> dict[str, Any]:
    """Only a model that is tied to one image size takes it."""
    config = outline.pretrained_cfg
    differs = sides is not None and tuple(config["input_size"][1:]) != sides
    return {"img_size": sides} if differs and config.get("fixed_input_size") else {}


def untrained(name: str, classes: int, channels: int) -> nn.Module:
    return timm.create_model(_timm_name(name), pretrained=False, num_classes=classes, in_chans=channels)


def backbone(name: str, classes: int, sides: tuple[int, ...]) -> Source:
    """Published weights under a new classifier."""
    size = _size_argument(_outline(name), sides)
    module = timm.create_model(_timm_name(name), pretrained=True, num_classes=classes, **size)
    # timm keeps the old classifier where the number of classes happens to match.
    heads = module.get_classifier()
    for layer in nn.ModuleList(heads if isinstance(heads, tuple) else [heads]).modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.reset_parameters()
    return Source(module, mean=tuple(module.pretrained_cfg["mean"]), std=tuple(module.pretrained_cfg["std"]))


def teacher(name: str, checkpoint: Checkpoint | None, options: TeacherOptions) -> Source:
    outline = _outline(name)
    own_file = _weights_file(Path(name)) if Path(name).is_dir() else None
    fine_tuned = checkpoint is not None and (own_file is None or own_file.resolve() != checkpoint.path.resolve())
    if checkpoint is None and own_file is None and Path(name).is_dir():
        raise InputError(f"the folder {name} has no weights file, or several: give one with --weights")
    if checkpoint is None and own_file and own_file.suffix != ".safetensors":
        # Of plain and averaged weights, timm would take the averaged without a word.
        checkpoint = Checkpoint(own_file)
    arguments = checkpoint.arguments if checkpoint else {}
    if str(arguments.get("model")).startswith(f"{name}."):
        # The tag that training began from has its own preprocessing.
        outline = _outline(name := arguments["model"])
    stated = _preprocessing(name, outline.pretrained_cfg, arguments, options)

    module: Any
    if checkpoint is None:
        module = timm.create_model(_timm_name(name), pretrained=True)
        channels = module.pretrained_cfg["input_size"][0]
    else:
        built_with = _model_arguments(arguments)
        if not built_with.get("dynamic_img_size"):
            built_with = _size_argument(outline, stated.input_size) | built_with
        module, channels = build_to_fit(
            lambda classes, channels: timm.create_model(
                _timm_name(name), **built_with | {"num_classes": classes, "in_chans": channels}
            ),
            checkpoint,
        )
    if module.num_classes == 0:
        raise InputError(f"timm:{name} is no classifier: it is a backbone without a head, which gives an embedding")
    source = Source(module, classes=None if fine_tuned else _class_names(name, module))
    return _prepared(source, stated, channels)


def prepared_as_configured(source: Source, name: str, config: dict[str, Any], options: TeacherOptions) -> Source:
    """For a timm model that another library has opened. `config` is its `pretrained_cfg`."""
    return _prepared(source, _preprocessing(name, config, {}, options), config.get("input_size", [3])[0])


def _prepared(source: Source, stated: _Preprocessing, channels: int) -> Source:
    source.mean, source.std = (
        values if values and len(values) in (1, channels) else None for values in (stated.mean, stated.std)
    )
    if stated.input_size:
        source.input_shape = (channels, *stated.input_size)
        source.framing = stated.framing(*stated.input_size, source.mean)
    return source


def _weights_file(folder: Path) -> Path | None:
    """The folder's own weights, where it is plain which they are."""
    for usual in ("model.safetensors", "pytorch_model.bin"):
        if (folder / usual).is_file():
            return folder / usual
    files = [file for file in folder.iterdir() if file.suffix in _WEIGHTS_SUFFIXES]
    return files[0] if len(files) == 1 else None


def _preprocessing(
    name: str, config: dict[str, Any], arguments: dict[str, Any], options: TeacherOptions
) -> _Preprocessing:
    """The user's word over the training script's, and that over the config's, as `timm.data.resolve_data_config`."""
    if Path(name).is_dir():
        # timm fills in ImageNet's figures where a folder has none.
        written = json.loads((Path(name) / "config.json").read_text(encoding="utf-8-sig"))
        config = {key: config.get(key) for key in written.get("pretrained_cfg", written)}
    trained_with = arguments | {"input_size": arguments.get("input_size") or arguments.get("img_size")}
    given = {"mean": options.mean, "std": options.std}
    layers, keys = (config, trained_with, given), _Preprocessing.model_fields
    try:
        stated = _Preprocessing.model_validate({key: each[key] for each in layers for key in keys if each.get(key)})
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(
            f"the {fault['loc'][0]} in the config of timm:{name} or in its checkpoint's args is wrong: {fault['msg']}"
        ) from error
    if options.input_shape and options.input_shape[1:] != stated.input_size:
        check_input_shape(options.input_shape)
        stated.input_size = options.input_shape[1:]
        if not arguments.get("crop_pct"):
            # The config's margin was chosen for another size.
            stated.crop_pct = 1
    return stated


def _model_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """What timm's training script passes to the architecture, without anything that says where to load from."""
    given = {"global_pool": arguments.get("gp"), "bn_eps": arguments.get("bn_eps")}
    if isinstance(arguments.get("model_kwargs"), dict):
        given |= arguments["model_kwargs"]
    loading = inspect.signature(timm.create_model).parameters
    return {key: value for key, value in given.items() if value is not None and key not in loading}


def _class_names(name: str, module: Any) -> tuple[str, ...] | None:
    if names := module.pretrained_cfg.get("label_names"):
        if isinstance(names, dict):
            by_index = {str(index): label for index, label in names.items()}
            names = [by_index.get(str(index), index) for index in range(module.num_classes)]
        return tuple(map(str, names)) if len(names) == module.num_classes else None
    # timm infers ImageNet from the number of classes alone, which holds only for the models that it publishes.
    source, _, model = _timm_name(name).rpartition(":")
    published = not source or (source != "local-dir" and model.startswith("timm/"))
    if published and (subset := infer_imagenet_subset(module)):
        return tuple(ImageNetInfo(subset).label_descriptions())
    return None
