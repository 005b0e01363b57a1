"""The named jobs, and the unit in which their budgets are given."""

import multiprocessing
import runpy
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from stillhouse import demo
from stillhouse.models.architectures import CifarResNet

HERE = Path(__file__).resolve().parent
WORK = HERE / "work"
DATA = WORK / "data"
# A field job's budget, and the least that it gets however quick its teacher.
PASSES, LEAST_SECONDS = 15_000, 120


@dataclass(frozen=True)
class Job:
    """`describe` says what the teacher is; `distil` is what the job asks for."""

    teacher: str
    describe: dict[str, Any]
    test: Path
    passes: int
    distil: dict[str, Any] = field(default_factory=dict)


CIFAR = {"input_shape": (3, 32, 32), "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
FASHION = {"input_shape": (1, 28, 28), "mean": 0.286, "std": 0.353}
REFERENCE = Job(
    "builtin:cifar-resnet56",
    CIFAR | {"weights": DATA / "cifar10-resnet56.safetensors"},
    DATA / "cifar10-test.npz",
    100_000,
    {"shrink": 3.1},
)
_MOBILE = DATA / "field/hands-mobile"
DEMO = Job(demo.TEACHER, demo.TEACHER_OPTIONS, demo.TEST_IMAGES, 100_000, {"shrink": 2})


def _imagenet(teacher: str, passes: int) -> Job:
    return Job(teacher, {}, WORK / "imagenet-sample.npz", passes, {"shrink": 1.5})


def _fashion(factory: str, name: str) -> Job:
    describe = FASHION | {"weights": WORK / f"{name}.safetensors"}
    return Job(f"{HERE}/small_teachers.py:{factory}", describe, WORK / f"{name}-test.npz", 600_000, {"shrink": 2})


JOBS = {
    "reference": REFERENCE,
    "speedup": replace(REFERENCE, distil={"speedup": 2}),
    "tenth": replace(REFERENCE, passes=50_000, distil={"shrink": 10}),
    "resnet20": replace(REFERENCE, distil={"student": f"{HERE}/students.py:resnet20"}),
    "small": replace(
        DEMO, test=WORK / "fashion-test.npz", passes=1_000_000, distil={"student": f"{HERE}/students.py:four_layers"}
    ),
    "onnx": replace(REFERENCE, teacher=str(WORK / "resnet56.onnx"), describe=CIFAR, distil={"shrink": 2}),
    "resnet34": _imagenet("timm:resnet34.a1_in1k", 10_000),
    "vit": _imagenet("timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k", 20_000),
    "resnet50": _imagenet("hf:microsoft/resnet-50", 2_500),
    "mobilenet": _imagenet("timm:mobilenetv3_small_100.lamb_in1k", 30_000),
    "mobile": Job(f"timm:{_MOBILE}/teacher", {}, _MOBILE / "test", PASSES, {"shrink": 1.7, "rescale": False}),
    "demo": DEMO,
    "demo-4": replace(DEMO, test=WORK / "mixup-test.npz", distil={"shrink": 4}),
    "demo-4-own": replace(DEMO, test=WORK / "mixup-test.npz", distil={"shrink": 4, "images": WORK / "fashion-50.npz"}),
    "plain": _fashion("plain_two_class", "plain"),
    "mixup": _fashion("stack", "mixup"),
}


def student_for(options: dict[str, Any]) -> dict[str, Any]:
    """For `balanced`, the form of the student that has something to share."""
    is_sharing = "student" in options and options.get("method") == "balanced"
    return options | {"student": options["student"] + "_sharing"} if is_sharing else options


def fashion_split(split: str) -> tuple[np.ndarray, np.ndarray]:
    script = runpy.run_path(str(HERE.parent / "scripts/train_teachers.py"))
    return script["read_split"](script["FASHION_MNIST"], split)


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a fresh process, so that its memory and its allocator's settings are its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def reference_module() -> torch.nn.Module:
    module = CifarResNet(56, 10, 3)
    module.load_state_dict(load_file(REFERENCE.describe["weights"]))
    return module.eval()


def prepare(job: Job) -> None:
    """Make the files that the job derives from others."""
    if job.teacher.endswith(".onnx") and not Path(job.teacher).exists():
        torch.onnx.export(reference_module(), (torch.zeros(1, 3, 32, 32),), job.teacher, external_data=False)
    if job.test.name == "imagenet-sample.npz" and not job.test.exists():
        files = sorted((DATA / "imagenet-sample").glob("*.jpg"))
        images = np.stack([Image.open(file).convert("RGB") for file in files])
        np.savez(job.test, images=images, labels=[int(file.name[:3]) for file in files])
    if (own := job.distil.get("images")) and not own.exists():
        np.savez(own, images=fashion_split("train")[0][:50])
    if job.test.name == "fashion-test.npz" and not job.test.exists():
        images, labels = fashion_split("t10k")
        np.savez_compressed(job.test, images=images, labels=labels)


def _plain_teacher(job: Job) -> torch.nn.Module:
    kind, _, name = job.teacher.rpartition(":")
    if kind == "timm":
        import timm

        return timm.create_model(f"local-dir:{name}" if Path(name).is_dir() else name, pretrained=True)
    if kind == "hf":
        import transformers

        return transformers.AutoModelForImageClassification.from_pretrained(name)
    if job.describe["input_shape"] == CIFAR["input_shape"]:
        return reference_module()
    module = CifarResNet(20, 10, 1) if kind == "builtin" else runpy.run_path(kind)[name]()
    module.load_state_dict(load_file(job.describe["weights"]))
    return module


@torch.no_grad()
def seconds_per_pass(job: Job) -> float:
    """The plain teacher's time for one image: eager, float32, channels-last, over ten seconds."""
    module = _plain_teacher(job).eval().to(memory_format=torch.channels_last)
    shape = job.describe.get("input_shape") or getattr(module, "pretrained_cfg", {}).get("input_size", (3, 224, 224))
    images = torch.randn(16 if shape[1] > 100 else 64, *shape).contiguous(memory_format=torch.channels_last)
    module(images)
    began, seen = time.monotonic(), 0
    while time.monotonic() - began < 10:
        module(images)
        seen += len(images)
    return (time.monotonic() - began) / seen
