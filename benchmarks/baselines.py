"""What Stillhouse is set against, on the reference job: plain distillation on the same arbitrary images."""

import time

import numpy as np
import torch
import torch.nn.functional as F
import torch_pruning

from jobs import CIFAR, REFERENCE, reference_module
from stillhouse.graph.hardware import choose_hardware, keep_freed_memory
from stillhouse.images.augmentation import shift
from stillhouse.models.architectures import BasicBlock, CifarResNet
from stillhouse.stand_ins.arbitrary import fused

POOL, BATCH, TAU, RATE, KEPT = 6000, 32, 4, 3e-3, 0.31


def normalised(images: torch.Tensor) -> torch.Tensor:
    mean, std = (torch.tensor(CIFAR[key]).view(3, 1, 1) for key in ("mean", "std"))
    return ((images - mean) / std).contiguous(memory_format=torch.channels_last)


def pruned() -> torch.nn.Module:
    """Every block's inner channels, cut by magnitude."""
    module = reference_module()
    graph = torch_pruning.DependencyGraph().build_dependency(module, torch.zeros(1, 3, 32, 32))
    magnitude = torch_pruning.importance.GroupMagnitudeImportance(p=2)
    for block in [each for each in module.modules() if isinstance(each, BasicBlock)]:
        width, prune = block.conv1.out_channels, torch_pruning.prune_conv_out_channels
        order = magnitude(graph.get_pruning_group(block.conv1, prune, list(range(width)))).argsort()
        graph.get_pruning_group(block.conv1, prune, order[: width - round(KEPT * width)].tolist()).prune()
    return module


BASELINES = {"torch-pruning": pruned, "resnet20-scratch": lambda: CifarResNet(20, 10, 3)}


def run_baseline(name: str, seconds: float, seed: int) -> float:
    """Top-1. It gets the same precision and memory settings as Stillhouse."""
    began, hardware = time.monotonic(), choose_hardware("cpu", "auto")
    keep_freed_memory()
    torch.manual_seed(seed)
    teacher, student = (each.to(memory_format=torch.channels_last) for each in (reference_module(), BASELINES[name]()))
    pool = torch.cat([fused(200, CIFAR["input_shape"]) for _ in range(POOL // 200)])
    optimizer = torch.optim.AdamW(student.train().parameters(), RATE)
    while (progress := (time.monotonic() - began) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = RATE * (1 - progress)
        images = normalised(shift(pool[torch.randint(POOL, (BATCH,))] / 255, flip=True))
        with hardware.autocast():
            with torch.no_grad():
                taught = (teacher(images).float() / TAU).softmax(1)
            loss = TAU**2 * F.kl_div((student(images).float() / TAU).log_softmax(1), taught, reduction="batchmean")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    test = np.load(REFERENCE.test)
    with torch.no_grad():
        chunks = torch.from_numpy(test["images"]).permute(0, 3, 1, 2).split(200)
        answers = torch.cat([student.eval()(normalised(chunk / 255)).argmax(1) for chunk in chunks])
    return round(100 * float((answers.numpy() == test["labels"]).mean()), 2)
