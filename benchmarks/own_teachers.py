"""More teachers in a field job's form: other backbones, fine-tuned on a job's 200 images as model-labelled by its own
teacher, and two ImageNet models as published.
"""

import sys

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
    "solar-convnext": ("convnext_tiny.in12k_ft_in1k", "solar", 128, 5e-5),
    "hands-efficientnet": ("efficientnet_b0.ra_in1k", "hands", 160, 1e-3),
}
IMAGENET = {"imagenet-resnet34": "resnet34.a1_in1k", "imagenet-vit": "vit_tiny_patch16_224.augreg_in21k_ft_in1k"}
BATCH, STEPS = 20, 60


def fine_tune(name: str) -> None:
    backbone, job, side, rate = OWN[name]
    torch.manual_seed(0)
    files, labeller = sorted((DATA / "field" / job / "unlabelled").glob("*.jpg")), f"timm:{DATA}/field/{job}/teacher"
    classes = list(stillhouse.inspect(labeller).description.class_names)
    labels = torch.tensor(
        [classes.index(each.top[0].label) for each in stillhouse.predict(labeller, files, quiet=True)]
    )
    images, hardware = read(files, side), choose_hardware("cpu", "auto")
    model = timm.create_model(backbone, pretrained=True, num_classes=len(classes)).to(memory_format=torch.channels_last)
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    head = list(model.get_classifier().parameters())
    torch.nn.init.zeros_(head[0])
    rest = [each for each in model.parameters() if all(each is not other for other in head)]
    optimizer = torch.optim.AdamW([{"params": rest}, {"params": head}])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [rate, 5e-3], STEPS)
    for _ in range(STEPS):
        chosen = torch.randperm(len(images))[:BATCH]
        batch = hardware.floats((recolour(shift(images[chosen] / 255, flip=False), 0.2) - mean) / std)
        with hardware.autocast():
            loss = F.cross_entropy(model(batch).float(), labels[chosen], label_smoothing=0.05)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    _save(model, name, side, classes)


def copy_published(name: str) -> None:
    """With the sample's photographs cut to size, in a folder for each class."""
    classes = [f"class-{index:03d}" for index in range(1000)]
    for file in (DATA / "imagenet-sample").glob("*.jpg"):
        folder = WORK / "field/imagenet/test" / classes[int(file.name[:3])]
        folder.mkdir(parents=True, exist_ok=True)
        Image.open(file).convert("RGB").crop((16, 16, 240, 240)).save(folder / file.name, quality=98)
    _save(timm.create_model(IMAGENET[name], pretrained=True), name, 224, classes)


def _save(model: torch.nn.Module, name: str, side: int, classes: list[str]) -> None:
    model.pretrained_cfg |= {"input_size": (3, side, side), "crop_pct": 1.0, "num_classes": len(classes)}
    for key in ("test_input_size", "test_crop_pct"):
        model.pretrained_cfg.pop(key, None)
    model.to(memory_format=torch.contiguous_format)
    timm.models._hub.save_for_hf(model, WORK / "field" / name, {"label_names": classes}, safe_serialization=True)


if __name__ == "__main__":
    for each in sys.argv[1:] or OWN:
        fine_tune(each)
