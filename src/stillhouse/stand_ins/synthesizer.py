"""Rounds of synthesis."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stillhouse.images.augmentation import shift
from stillhouse.images.bank import to_bytes
from stillhouse.settings.options import Recipe
from stillhouse.stand_ins.canvases import GeneratedCanvas, PixelCanvas
from stillhouse.stand_ins.generator import Generator
from stillhouse.stand_ins.sampler import Supply
from stillhouse.stand_ins.teacher import Teacher
from stillhouse.training.feedback import TeacherFeedback

StudentFeedback = Callable[[Tensor, Tensor, Tensor], Tensor]


class Synthesizer:
    def __init__(self, teacher: Teacher, recipe: Recipe, batch: int) -> None:
        self.teacher, self.recipe, self.batch, self.hardware = teacher, recipe, batch, teacher.hardware
        self.teacher_feedback = TeacherFeedback(teacher, recipe.statistics == "absolute")
        self.generator = self._new_generator() if recipe.synthesis == "generator" else None

    def _new_generator(self) -> Generator:
        generator = Generator(
            self.recipe.latent_size, self.recipe.generator_width, self.teacher.description.input_shape
        )
        return generator.to(self.hardware.device)

    def round(self, supply: Supply, student_feedback: StudentFeedback | None = None) -> tuple[Tensor, Tensor]:
        """New images as bytes, and the classes that they were made for."""
        classes = self._thinnest_classes(supply)
        if self.generator is None:
            canvas: nn.Module = PixelCanvas(shift(self.hardware.floats(supply.starts(classes)), flip=True))
        else:
            self.generator = self._new_generator() if self.recipe.fresh_rounds else self.generator
            canvas = GeneratedCanvas(self.generator, self.batch)
        return self.optimise(canvas, classes, student_feedback), classes

    def _thinnest_classes(self, supply: Supply) -> Tensor:
        count, device = self.teacher.description.class_count, self.hardware.device
        made, found = (bank.labels.bincount(minlength=count) for bank in (supply.synthesized, supply.arbitrary))
        order = (made + (found > 0) / 2 + torch.rand(count, device=device) / 2).argsort()
        return order.repeat(-(-self.batch // count))[: self.batch]

    def optimise(self, canvas: nn.Module, classes: Tensor, student_feedback: StudentFeedback | None = None) -> Tensor:
        """The images of the step with the lowest loss."""
        recipe = self.recipe
        optimizer = torch.optim.Adam(canvas.parameters(), recipe.synthesis_learning_rate, betas=(0.5, 0.99))
        lowest, best = torch.tensor(torch.inf, device=classes.device), torch.zeros((), device=classes.device)
        for step in range(recipe.synthesis_steps):
            with self.hardware.autocast():
                images = canvas()
                seen = self.hardware.floats(images)
                loss, taught = self.teacher_feedback(seen, classes)
                if student_feedback is not None:
                    loss = loss + recipe.alpha * student_feedback(seen, classes, taught)
            best = torch.where(loss < lowest, images.detach(), best)
            lowest = lowest.fmin(loss.detach())
            if step + 1 < recipe.synthesis_steps:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        return to_bytes(best)

    def state_dict(self) -> dict[str, Any]:
        return self.generator.state_dict() if self.generator else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.generator:
            self.generator.load_state_dict(state)
