"""Train the demo's teacher and the small teachers of the benchmarks, on real Fashion-MNIST.

    python scripts/train_teachers.py demo           # writes into the package
    python scripts/train_teachers.py plain mixup    # writes into benchmarks/work

The data set is Debian's `dataset-fashion-mnist`, or any folder with the four original files.
"""

import argparse
import gzip
import runpy
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from stillhouse.models.architectures import CifarResNet

ROOT = Path(__file__).parent.parent
CLASSES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
MEAN, STD = 0.286, 0.353
BATCH = 128
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def read_split(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    def read(kind: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes()), np.uint8, -1, header)

    return read("images-idx3", 16).reshape(-1, 28, 28, 1), read("labels-idx1", 8).astype(np.int64)


def normalised(images: np.ndarray) -> torch.Tensor:
    return (torch.tensor(images).permute(0, 3, 1, 2) / 255 - MEAN) / STD


def train(model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int, mixup: bool) -> None:
    model.to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    steps = len(images) // BATCH
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 6e-3, total_steps=epochs * steps, pct_start=0.15)
    padded = F.pad(images, (1, 1, 1, 1), value=-MEAN / STD)
    for _ in range(epochs):
        for batch in torch.randperm(len(images))[: steps * BATCH].view(steps, BATCH):
            top, left, flip = torch.randint(3, (2,)).tolist() + torch.randint(2, (1,)).tolist()
            x, y = padded[batch, :, top : top + 28, left : left + 28], labels[batch]
            x = x.flip(3) if flip else x
            share = float(torch.distributions.Beta(0.4, 0.4).sample()) if mixup else 1.0
            with torch.autocast("cpu", torch.bfloat16):
                logits = model(share * x + (1 - share) * x.roll(1, 0))
                loss = share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y.roll(1, 0))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("teachers", nargs="+", choices=["demo", "plain", "mixup"])
    parser.add_argument("--data", type=Path, default=FASHION_MNIST)
    arguments = parser.parse_args()
    small = runpy.run_path(str(ROOT / "benchmarks/small_teachers.py"))
    for name in arguments.teachers:
        torch.manual_seed(0)
        (images, labels), (test_images, test_labels) = (read_split(arguments.data, s) for s in ("train", "t10k"))
        classes, folder = CLASSES, ROOT / "benchmarks/work"
        if name == "demo":
            model, epochs, folder = CifarResNet(20, 10, 1), 7, ROOT / "src/stillhouse/data"
        elif name == "mixup":
            model, epochs = small["stack"](), 4
        else:
            # The two classes that are hardest to tell apart.
            model, epochs, classes = small["plain_two_class"](), 10, ["T-shirt/top", "Shirt"]
            keep, test_keep = np.isin(labels, (0, 6)), np.isin(test_labels, (0, 6))
            images, labels = images[keep], labels[keep] // 6
            test_images, test_labels = test_images[test_keep], test_labels[test_keep] // 6
        train(model, normalised(images), torch.tensor(labels), epochs, mixup=name == "mixup")
        with torch.no_grad():
            answers = torch.cat([model.eval()(x).argmax(1) for x in normalised(test_images).split(250)])
        print(f"{name}: {(answers.numpy() == test_labels).mean():.2%} on {len(test_labels)} test images", flush=True)

        folder.mkdir(exist_ok=True)
        save_file(
            {key: value.contiguous() for key, value in model.state_dict().items()}, folder / f"{name}.safetensors"
        )
        kept = slice(1000 if name == "demo" else None)
        np.savez_compressed(
            folder / f"{name}-test.npz", images=test_images[kept], labels=test_labels[kept], classes=classes
        )


if __name__ == "__main__":
    main()
