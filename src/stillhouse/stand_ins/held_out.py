"""Fresh images that no student has seen or shaped. One options serves every method, as the calibration requires."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.images.bank import Bank
from stillhouse.models.classifier import top_class
from stillhouse.settings.options import SynthesisOptions
from stillhouse.stand_ins.arbitrary import fused
from stillhouse.stand_ins.sampler import Sampler
from stillhouse.stand_ins.synthesizer import Synthesizer
from stillhouse.stand_ins.teacher import Teacher


@dataclass(frozen=True)
class HeldOut:
    """As many of each, in bytes."""

    synthesized: Tensor
    arbitrary: Tensor


def held_out_images(teacher: Teacher, rounds: int, batch: int) -> HeldOut:
    shape, device = teacher.description.input_shape, teacher.hardware.device
    starts = torch.cat([fused(2 * batch, shape) for _ in range(rounds)])
    arbitrary = Bank.of(starts, top_class(teacher.logits(starts, batch)), device)
    sampler = Sampler(arbitrary, Bank(rounds * batch, shape, device), Bank(1, shape, device), 0.0)
    synthesizer = Synthesizer(teacher, SynthesisOptions(), batch)
    for _ in range(rounds):
        sampler.synthesized.add(*synthesizer.round(sampler))
    return HeldOut(sampler.synthesized.images.cpu(), starts[::2])
