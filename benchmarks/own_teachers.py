"""Fine-tunes a field teacher from another backbone, on a field job's 200 images, model-labelled by its own."""

import sys

import timm
import torch
import torch.nn.functional as F

import stillhouse
from jobs import DATA, WORK
from rival import read
from stillhouse.graph.hardware import choose_hardware
from stillhouse.images.augmentation import recolour, shift

# The backbone, the field job whose images it learns, and its image size.
OWN = {
    "hands-efficientnet": ("efficientnet_b0.ra_in1k", "hands", 160),
}
BATCH, STEPS = 20, 60


def fine_tune(name: str) -> None:
    backbone, job, side = OWN[name]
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
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [1e-3, 5e-3], STEPS)
    for _ in range(STEPS):
        chosen = torch.randperm(len(images))[:BATCH]
        batch = hardware.floats((recolour(shift(images[chosen] / 255, flip=False), 0.2) - mean) / std)
        with hardware.autocast():
            loss = F.cross_entropy(model(batch).float(), labels[chosen], label_smoothing=0.05)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    model.pretrained_cfg |= {"input_size": (3, side, side), "crop_pct": 1.0, "num_classes": len(classes)}
    for key in ("test_input_size", "test_crop_pct"):
        model.pretrained_cfg.pop(key, None)
    model.to(memory_format=torch.contiguous_format)
    timm.models._hub.save_for_hf(model, WORK / "field" / name, {"label_names": classes}, safe_serialization=True)


if __name__ == "__main__":
    for each in sys.argv[1:] or OWN:
        fine_tune(each)
