"""Rounds of synthesis."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from stillhouse.images.augmentation import shift
from stillhouse.images.bank import to_bytes
from stillhouse.settings.options import SynthesisOptions
from stillhouse.stand_ins.canvases import GeneratedCanvas, PixelCanvas
from stillhouse.stand_ins.generator import Generator
from stillhouse.stand_ins.sampler import Sampler
from stillhouse.stand_ins.teacher import Teacher
from stillhouse.stand_ins.teacher_feedback import TeacherFeedback

StudentFeedback = Callable[[Tensor, Tensor, Tensor], Tensor]
Weights = dict[str, Tensor]


class Synthesizer:
    def __init__(
        self, teacher: Teacher, options: SynthesisOptions, batch: int, generator: Weights | None = None
    ) -> None:
        """`generator` holds the weights that earlier rounds left."""
        self.teacher, self.options, self.batch, self.hardware = teacher, options, batch, teacher.hardware
        self.teacher_feedback = TeacherFeedback(teacher, options.statistics == "absolute")
        with torch.random.fork_rng(devices=[], enabled=bool(generator)):
            self.generator = self._new_generator() if options.synthesis == "generator" else None
        if self.generator and generator:
            self.generator.load_state_dict(generator)

    def _new_generator(self) -> Generator:
        generator = Generator(
            self.options.latent_size, self.options.generator_width, self.teacher.description.input_shape
        )
        return generator.to(self.hardware.device)

    def round(self, sampler: Sampler, student_feedback: StudentFeedback | None = None) -> tuple[Tensor, Tensor]:
        """New images as bytes, and the classes that they were made for."""
        classes = self._thinnest_classes(sampler)
        if self.generator is None:
            canvas: nn.Module = PixelCanvas(shift(self.hardware.floats(sampler.starts(classes)), flip=True))
        else:
            self.generator = self._new_generator() if self.options.fresh_rounds else self.generator
            canvas = GeneratedCanvas(self.generator, self.batch)
        return self.optimise(canvas, classes, student_feedback), classes

    def _thinnest_classes(self, sampler: Sampler) -> Tensor:
        count, device = self.teacher.description.class_count, self.hardware.device
        made, found = (bank.labels.bincount(minlength=count) for bank in (sampler.synthesized, sampler.arbitrary))
        order = (made + (found > 0) / 2 + torch.rand(count, device=device) / 2).argsort()
        return order.repeat(-(-self.batch // count))[: self.batch]

    def optimise(self, canvas: nn.Module, classes: Tensor, student_feedback: StudentFeedback | None = None) -> Tensor:
        """The images of the step with the lowest loss."""
        options = self.options
        optimizer = torch.optim.Adam(canvas.parameters(), options.synthesis_learning_rate, betas=(0.5, 0.99))
        lowest, best = torch.tensor(torch.inf, device=classes.device), torch.zeros((), device=classes.device)
        for step in range(options.synthesis_steps):
            with self.hardware.autocast():
                images = canvas()
                seen = self.hardware.floats(images)
                loss, taught = self.teacher_feedback(seen, classes)
                if student_feedback is not None:
                    loss = loss + options.alpha * student_feedback(seen, classes, taught)
            best = torch.where(loss < lowest, images.detach(), best)
            lowest = lowest.fmin(loss.detach())
            if step + 1 < options.synthesis_steps:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        return to_bytes(best)

    def generator_weights(self) -> Weights:
        return dict(self.generator.state_dict()) if self.generator else {}
