"""More teachers in a field job's form.

Other backbones are fine-tuned on 100 of a job's images, as model-labelled by the job's own teacher. Two ImageNet models
are taken as published.
"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image

import stillhouse
from jobs import DATA, WORK
from rival import read
from stillhouse.graph.hardware import choose_hardware
from stillhouse.images.augmentation import recolour, shift

# The backbone, the field job whose images it learns, its image size, and the learning rate of all but its head.
OWN = {
    "clothes-mobilenet": ("mobilenetv2_100.ra_in1k", "clothes", 160, 5e-4),
    "clothes-vit": ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", "clothes", 160, 1e-4),
    "boards-resnet": ("resnet18.a1_in1k", "boards", 128, 1e-3),
    "solar-convnext": ("convnext_atto.d2_in1k", "solar", 160, 1e-4),
    "hands-efficientnet": ("efficientnet_lite0.ra_in1k", "hands", 128, 1e-3),
    "tiles-mobilenet": ("mobilenetv4_conv_small.e2400_r224_in1k", "tiles", 192, 5e-4),
}
IMAGENET = {"imagenet-resnet34": "resnet34.a1_in1k", "imagenet-vit": "vit_tiny_patch16_224.augreg_in21k_ft_in1k"}
BATCH, STEPS, LEARNED = 20, 120, 100


def job_of(teacher: str) -> str:
    """The field job whose images it reads."""
    return OWN[teacher][1] if teacher in OWN else teacher


def shuffled_images(job: str) -> list[Path]:
    """A job's unlabelled images. These teachers learn the first `LEARNED`, and never see the others."""
    files = sorted((DATA / "field" / job / "unlabelled").glob("*.jpg"))
    return [files[index] for index in np.random.default_rng(0).permutation(len(files))]


def model_labels(job: str, files: list[Path]) -> tuple[torch.Tensor, list[str]]:
    """As the job's own teacher gives them, and the names of its classes."""
    labeller = f"timm:{DATA}/field/{job}/teacher"
    classes = list(stillhouse.inspect(labeller).description.class_names)
    predictions = stillhouse.predict(labeller, files, quiet=True)
    return torch.tensor([classes.index(each.top[0].label) for each in predictions]), classes


def fine_tune(name: str) -> None:
    backbone, job, side, rate = OWN[name]
    torch.manual_seed(0)
    files = shuffled_images(job)[:LEARNED]
    labels, classes = model_labels(job, files)
    images, hardware = read(files, side), choose_hardware("cpu", "auto")
    sized = {"img_size": side} if backbone.startswith("vit") else {}
    model = timm.create_model(backbone, pretrained=True, num_classes=len(classes), **sized)
    model = model.to(memory_format=torch.channels_last)
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    head = list(model.get_classifier().parameters())
    torch.nn.init.zeros_(head[0])
    rest = [each for each in model.parameters() if all(each is not other for other in head)]
    optimizer = torch.optim.AdamW([{"params": rest}, {"params": head}])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [rate, 5e-3], STEPS)
    for _ in range(STEPS):
        chosen = torch.multinomial(labels.bincount()[labels] ** -0.5, BATCH)
        batch = hardware.floats((recolour(shift(images[chosen] / 255, flip=False), 0.2) - mean) / std)
        with hardware.autocast():
            loss = F.cross_entropy(model(batch).float(), labels[chosen])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    _save(model, name, side, classes, sized)


def copy_published(name: str) -> None:
    """With the sample's photographs cut to size, in a folder for each class."""
    classes = [f"class-{index:03d}" for index in range(1000)]
    for file in (DATA / "imagenet-sample").glob("*.jpg"):
        folder = WORK / "field/imagenet/test" / classes[int(file.name[:3])]
        folder.mkdir(parents=True, exist_ok=True)
        Image.open(file).convert("RGB").crop((16, 16, 240, 240)).save(folder / file.name, quality=98)
    _save(timm.create_model(IMAGENET[name], pretrained=True), name, 224, classes)


def _save(model: torch.nn.Module, name: str, side: int, classes: list[str], arguments: dict | None = None) -> None:
    model.pretrained_cfg |= {"input_size": (3, side, side), "crop_pct": 1.0, "num_classes": len(classes)}
    for key in ("test_input_size", "test_crop_pct"):
        model.pretrained_cfg.pop(key, None)
    model.to(memory_format=torch.contiguous_format)
    timm.models._hub.save_for_hf(
        model, WORK / "field" / name, {"label_names": classes}, arguments, safe_serialization=True
    )


if __name__ == "__main__":
    for each in sys.argv[1:] or OWN:
        fine_tune(each)
