"""Every setting, under one name for Python, the command line and TOML. Nothing here imports PyTorch."""

import difflib
import re
import tomllib
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from cyclopts import Parameter
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from stillhouse.errors import InputError
from stillhouse.settings.text import read_text


def _numbers(value: Any) -> Any:
    """`3x32x32`, `0.5,0.5,0.5` or one number, as a sequence."""
    value = value.tolist() if hasattr(value, "tolist") else value
    # The command line hands over a list of what was typed.
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(value, str):
        return re.split(r"\s*[x×,]\s*|\s+", value.strip("()[] "))
    return [value] if isinstance(value, int | float) else value


def _size(value: Any) -> Any:
    sides = _numbers(value)
    return sides[0] if sides is not None and len(sides) == 1 else sides


def _seconds(value: Any) -> Any:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"(\d+(?:\.\d*)?)\s*([smh]?)", value.strip())):
        raise ValueError("write a time such as 90s, 5m or 2h")
    return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600}[match[2]]


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _several(value: Any) -> Any:
    return [value] if isinstance(value, str | Path) else value or ()


def _one_word(shown: str) -> Parameter:
    return Parameter(n_tokens=1, allow_leading_hyphen=True, metavar=shown)


Size = Annotated[PositiveInt | tuple[PositiveInt, PositiveInt] | None, BeforeValidator(_size), _one_word("SIZE")]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]


class _Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class TeacherOptions(_Options):
    weights: Path | None = None
    """Trained weights: safetensors or a PyTorch checkpoint."""
    weights_key: str | None = None
    """Which set of weights, in a checkpoint that holds several."""
    head: str | None = None
    """Which output to use, of a model that has several."""
    input_shape: Annotated[tuple[int, int, int] | None, BeforeValidator(_numbers), _one_word("CxHxW")] = None
    """Channels, height and width, such as 3x32x32."""
    mean: Annotated[tuple[float, ...] | None, BeforeValidator(_numbers), _one_word("R,G,B")] = None
    """Subtracted from each channel, such as 0.485,0.456,0.406. Never guessed."""
    std: Annotated[tuple[PositiveFloat, ...] | None, BeforeValidator(_numbers), _one_word("R,G,B")] = None
    """Each channel is then divided by this. Never guessed."""
    layout: Literal["nchw", "nhwc"] | None = None
    """The order of the axes that the model takes."""
    channel_order: Literal["rgb", "bgr"] | None = None
    """The order of the colours that the model takes."""
    input_range: Annotated[Literal[1, 255] | None, BeforeValidator(_whole)] = None
    """The value of white, before mean and std apply."""
    resize: Size = None
    """What a photograph is resized to: its shorter side (256), or height and width (224x224)."""
    crop: Size = None
    """What is then cut from its centre. It is the input's size."""
    outputs: Literal["softmax", "sigmoid"] | None = None
    """One class an image, or several."""
    labels: Annotated[Path | tuple[str, ...] | None, _one_word("FILE")] = None
    """A file of class names, one a line."""
    trust: bool = False
    """Open a pickled module, TorchScript or .pt2, any of which can run code."""


class Circumstances(_Options):
    images: Annotated[tuple[Path, ...], BeforeValidator(_several)] = ()
    """Unlabelled images: a folder or an .npz. Of real ones, some are set aside to judge by. May be repeated."""
    check_images: Path | None = None
    """Unlabelled real images, each of another scene, that are never trained on. They choose and judge the student."""
    target_batch: Annotated[int, Field(ge=1, le=1024)] = 1
    """Speed is measured with so many images a call."""
    target_threads: Annotated[int, Field(ge=1, le=1024)] = 1
    """Speed is measured with so many threads."""
    runtime: Literal["onnxruntime", "openvino"] = "onnxruntime"
    """Where speed is measured, and whose answers are judged. OpenVINO is an extra."""
    seed: Annotated[int, Field(ge=0, lt=2**48)] = 0
    """Seeds every random choice."""
    device: str = "auto"
    """cpu, cuda or cuda:N. By default, a GPU where there is one."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the arithmetic while carving and training. The student is always saved in float32."""
    quiet: bool = False
    """Show no progress."""


class CutOptions(_Options):
    int8: Annotated[bool | None, Parameter(name="--int8", negative="--no-int8")] = None
    """Let layers of student.onnx run in eight bits. By default they may, except with --shrink or --student."""
    rescale: bool = True
    """Let a carved student shrink the image inside itself, where that costs less accuracy than other cuts."""


class PreviewOptions(CutOptions, Circumstances, TeacherOptions):
    """Everything that `preview` takes."""


class Job(Circumstances):
    target_loss: Annotated[float, Field(gt=0, lt=100)] | None = None
    """The fastest student that will probably lose at most so many points of top-1 accuracy. The default is 2."""
    speedup: Annotated[float, Field(gt=1)] | None = None
    """Or: it is at least this many times faster than the teacher."""
    shrink: Annotated[float, Field(gt=1)] | None = None
    """Or: it has at least this many times fewer multiply-accumulates."""
    student: str | None = None
    """Or: it has this architecture, in any form that TEACHER takes."""
    target_agreement: Annotated[float, Field(gt=0, lt=100)] | None = None
    """Or: it is the fastest whose agreement has a low end of at least this percentage. Exit status 3 if none has."""
    plan: Path | None = None
    """Or: it has the cuts and batch sizes of this earlier run."""
    method: Literal["auto", "feedback", "balanced"] = "auto"
    """Which images and losses train the student."""
    budget: Annotated[PositiveFloat | None, BeforeValidator(_seconds), _one_word("TIME")] = None
    """Wall-clock time from loading to the last training step, such as 90s, 5m or 2h. The default is 10m."""
    steps: PositiveInt | None = None
    """Or: this many training steps, which repeats bit for bit on a CPU."""
    min_agreement: Annotated[float, Field(ge=0, le=100)] | None = None
    """Exit with status 3 if the low end of the estimated agreement is under this percentage."""
    save_images: bool = False
    """Keep the synthesized images. They can resemble the teacher's training data."""
    save_start: bool = False
    """Keep the student as it was before training too, in the run's folder start."""
    resume: bool = False
    """Go on with the unfinished run in --out."""


# The recipe, part by part. The defaults are those of `auto`; `presets.py` says how the other methods differ.


class GatheringOptions(_Options):
    arbitrary: bool = True
    """Start from arbitrary images."""
    balance: bool = True
    """Spread them evenly over the teacher's classes."""
    recentre: bool = True
    """Where arbitrary images are far from the statistics, move a copy of the teacher to them. auto adds long rounds."""
    per_class: PositiveInt | None = None
    """K, the images of each class in the balanced set. By default, what fits the budget."""


class SynthesisOptions(_Options):
    synthesis: Literal["pixels", "generator", "none"] = "pixels"
    """Optimise arbitrary images directly, or noise and a generator together."""
    synthesis_share: Annotated[float, Field(gt=0, lt=1)] = 0.3
    """The share of the work that goes to synthesis."""
    synthesis_steps: PositiveInt = 10
    """Optimiser steps in each round of synthesis."""
    synthesis_batch: Annotated[int, Field(ge=2)] | None = None
    """Images made in each round. By default, what fits the memory."""
    synthesis_learning_rate: PositiveFloat = 0.02
    """Adam's learning rate for synthesis."""
    latent_size: PositiveInt = 256
    """The length of the generator's noise z."""
    generator_width: PositiveInt = 16
    """The channels of the generator's last hidden layer."""
    fresh_rounds: bool = False
    """Start the generator and the auxiliary classifier afresh each round."""
    statistics: Literal["absolute", "relative"] = "relative"
    """How the distance from the teacher's batch-norm statistics is measured."""
    student_feedback: Literal["rotation", "rotation-alone", "disagreement", "none"] = "none"
    """What the student finds hard: the joint class and rotation task, rotation alone, or matching the teacher."""
    alpha: Weight = 0.3
    """α, the weight of the student's feedback."""
    rotations: Literal[1, 2, 4] = 4
    """M, the angles of the rotation task."""
    warm_images: Annotated[int, Field(ge=0)] | None = None
    """Images synthesized without student feedback before training. By default, what fits the budget."""
    student_steps: PositiveInt | None = None
    """Training steps in each round. By default, what gives synthesis its share."""
    patience: PositiveInt | None = None
    """Stop once the loss on new images has not fallen for this many rounds."""


class CarvingOptions(CutOptions):
    share: Annotated[tuple[str, ...], BeforeValidator(_several)] = ()
    """Teacher tensors that the student keeps fixed, such as 'layer1.*'. May be repeated; 'none' shares nothing."""
    refit: bool = True
    """Refit a carved student by least squares before training."""


class LossOptions(_Options):
    distil_loss: Literal["kl", "mse", "relative", "ce"] = "kl"
    """Compares the outputs: softened KL divergence, squared error of logits, plain or relative, or cross-entropy."""
    tau: PositiveFloat = 2.0
    """τ, the temperature of the KL divergence."""
    label_weight: Weight = 0.0
    """The weight of the cross-entropy with the class that an image was made for."""
    focal_weight: Weight = 0.0
    """λ, the weight of the focal loss on the teacher's label."""
    gamma: Weight = 2.0
    """γ, the focal loss's exponent."""
    features: Literal["stages", "pooled", "last"] = "stages"
    """Match features at every stage, or those that the classifier reads, or the last map through a learned mapping."""
    beta: Weight = 100.0
    """β, the weight of the feature error."""


class TrainingOptions(_Options):
    mixing: Share = 0.5
    """The share of training images that are mixed with another, after a random flip."""
    optimizer: Literal["muon", "adam", "sgd"] = "muon"
    """Muon or Adam, with a linear decay and rates relative to the weights, or SGD with momentum and cosine decay."""
    learning_rate: PositiveFloat = 0.004
    """The peak learning rate."""
    weight_decay: Weight = 0.0
    """Weight decay."""
    batch_size: Annotated[int, Field(ge=2)] | None = None
    """Images in a training step. By default, what suits the device and the image size."""


Options = TypeVar("Options", bound=BaseModel)


class Settings(TrainingOptions, LossOptions, CarvingOptions, SynthesisOptions, GatheringOptions, Job, TeacherOptions):
    """Everything that `distill` takes."""

    def part(self, kind: type[Options]) -> Options:
        """Only the values that one part of a run uses."""
        return kind.model_construct(**{name: getattr(self, name) for name in kind.model_fields})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def validated(kind: type[Options], values: dict[str, Any]) -> Options:
    for name in values:
        if name not in kind.model_fields:
            close = difflib.get_close_matches(name, kind.model_fields, 1)
            raise InputError(f"there is no setting {name!r}" + (f": did you mean {close[0]!r}?" if close else ""))
    try:
        return kind(**values)
    except ValidationError as error:
        raise InputError(explained(error)) from error


def explained(error: ValidationError) -> str:
    fault = error.errors()[0]
    name, cause = flag(str(fault["loc"][0])), fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "missing":
        return f"{name} needs more numbers"
    return f"{name} cannot be {fault['input']!r}: {cause[0].lower()}{cause[1:]}"


def read_config(path: Path) -> dict[str, Any]:
    """Settings from a TOML file. Its paths are relative to the file."""
    try:
        values = {name.replace("-", "_"): value for name, value in tomllib.loads(read_text(path)).items()}
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    for name in ("weights", "labels", "plan", "images", "check_images"):
        if isinstance(values.get(name), str):
            values[name] = path.parent / values[name]
    if isinstance(values.get("images"), list):
        values["images"] = [path.parent / str(each) for each in values["images"]]
    return values
