"""Rebuild the estimate's calibration: make students good and bad, measure them, fit, and leave each domain out.

python benchmarks/calibrate.py [TEACHER ...]    # measures these teachers again, by default all
python benchmarks/calibrate.py --fit            # only the fit, from calibration-pairs.json
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

import domains
from calibration_fit import PAIRS, fit_and_publish
from jobs import CIFAR, DATA, JOBS, WORK
from rival import read
from stillhouse.assessment.verdicts import Examiner
from stillhouse.carving.carving import Brief, Candidate, Carving, Goal
from stillhouse.errors import InputError
from stillhouse.graph.hardware import choose_hardware, keep_freed_memory
from stillhouse.models.loading import load_teacher
from stillhouse.models.logits import agreeing
from stillhouse.progress import Progress
from stillhouse.run.context import Context
from stillhouse.run.prepare import prepare
from stillhouse.run.propose import carving_on
from stillhouse.run.schedule import fitting_batch, plan_schedule
from stillhouse.run.train import train
from stillhouse.runtime.sessions import file_logits
from stillhouse.runtime.target import Target
from stillhouse.settings import options
from stillhouse.settings.presets import resolve_settings
from stillhouse.stand_ins.held_out import Judge
from stillhouse.stand_ins.own_images import OwnImages
from stillhouse.stand_ins.teacher import Teacher
from stillhouse.training.budget import Budget
from stillhouse.training.ranks import Ranks

Loaded = tuple[Any, dict[str, Any], Tensor]  # The teacher, its options, and real images.


@dataclass(frozen=True)
class Subject:
    """`work` is in forward passes. With `own`, so many of the real images are given as `--images`."""

    domain: str
    load: Callable[[], Loaded]
    work: int
    speedups: tuple[float, ...]
    steps: int = 0
    own: int = 0


def field(name: str, teacher: str = "", **stated: Any) -> Callable[[], Loaded]:
    """On its training images, so that the benchmarks' test images stay out of it."""
    files = sorted((DATA / "field" / name / "unlabelled").glob("*.jpg"))
    side = 128 if name == "hands-mobile" else 224
    return lambda: (
        teacher or f"timm:{DATA}/field/{name}/teacher",
        stated,
        read(files, side)[torch.randperm(len(files))],
    )


def archive(teacher: str, stated: dict[str, Any], file: Any) -> Callable[[], Loaded]:
    return lambda: (teacher, stated, torch.from_numpy(np.load(file)["images"][:600]).permute(0, 3, 1, 2))


def imagenet(teacher: str) -> Callable[[], Loaded]:
    return lambda: (teacher, {}, read(sorted((DATA / "imagenet-sample").glob("*.jpg"))[::3], 256)[..., 16:240, 16:240])


def made_to_order(examples: Callable[[], domains.Examples], steps: int, outputs: str) -> Callable[[], Loaded]:
    def load() -> Loaded:
        module, images = domains.trained_on(examples(), steps, outputs == "sigmoid")
        return module, {"input_shape": images.shape[1:], "mean": 0, "std": 1, "outputs": outputs}, images

    return load


_DEMO, _RESNET20 = JOBS["demo"], CIFAR | {"weights": DATA / "cifar10-resnet20.safetensors"}
_SMALL = (1.5, 2, 2.7, 3.5, 5)
SUBJECTS = {
    "resnet20": Subject(
        "CIFAR-10", archive("builtin:cifar-resnet20", _RESNET20, DATA / "cifar10-test.npz"), 60_000, _SMALL, 40
    ),
    "demo": Subject("Fashion-MNIST", archive(_DEMO.teacher, _DEMO.describe, _DEMO.test), 50_000, _SMALL, 40),
    "lines": Subject("Faint lines", made_to_order(lambda: domains.faint_lines, 200, "softmax"), 30_000, _SMALL),
    "pairs": Subject("Several labels", made_to_order(domains.pairs_of_clothes, 700, "sigmoid"), 50_000, _SMALL),
    "resnet18": Subject("ImageNet", imagenet("timm:resnet18.a1_in1k"), 8_000, (4, 6, 9)),
    "solar": Subject("Solar cells", field("solar"), 12_000, (2, 5, 9, 15)),
    "clothes": Subject("Garments", field("clothes"), 5_000, (3.5, 5, 6.5, 9)),
    "hands": Subject("Hands", field("hands"), 5_000, (2.2, 3.3, 5, 7)),
    "hands-mobile": Subject("Hands", field("hands-mobile"), 30_000, (1.2, 1.5, 1.8, 2.2), 30),
}
SUBJECTS |= {
    "demo-own": replace(SUBJECTS["demo"], own=50, work=10_000, steps=200),
    "solar-own": replace(SUBJECTS["solar"], own=50, work=2_000, speedups=(8, 20), steps=40),
    "hands-own": replace(SUBJECTS["hands"], own=50, work=2_000, speedups=(5, 9), steps=30),
    "hands-mobile-own": replace(SUBJECTS["hands-mobile"], own=50, work=4_000, speedups=(1.6, 2.2, 2.8), steps=70),
}


def _candidates(carving: Carving, speedups: tuple[float, ...]) -> Iterator[Candidate]:
    yield from carving.simple_candidates()
    for speedup in speedups:
        with suppress(InputError):
            yield from carving.candidates(speedup, 1, lambda: False)


def measure(name: str, subject: Subject) -> list[dict[str, Any]]:
    torch.manual_seed(1)
    spec, stated, images = subject.load()
    settings, hardware = resolve_settings(stated), choose_hardware("cpu", "auto")
    classifier = load_teacher(spec, settings)
    teacher, real = Teacher(classifier, hardware), images[subject.own :]
    own = OwnImages([images[: subject.own]] if subject.own else [], classifier.description)

    def context() -> Context:
        return Context(Budget(None, subject.steps, time.monotonic()), Ranks(), hardware, Progress(True), lambda _: None)

    batch, synthesis = fitting_batch(teacher), settings.part(options.SynthesisOptions)
    schedule = plan_schedule(settings, teacher, batch, batch, subject.work)
    stand_ins = prepare(teacher, own, schedule, settings.part(options.GatheringOptions), synthesis, context())
    judge = Judge(teacher, stand_ins.held_out, batch)
    examiner, pairs = Examiner(judge, stand_ins.distance, None, None), []
    brief = Brief(classifier.graph, Goal(), Target(), settings.part(options.CarvingOptions), False)
    with torch.no_grad():
        network = hardware.network(teacher.graph, ())
        truth = torch.cat([network(hardware.floats(chunk)) for chunk in real.split(batch)])
    for candidate in _candidates(carving_on(brief, stand_ins, examiner), subject.speedups):
        students = {"start": candidate.student}
        if subject.steps and len(candidate.student.cuts) > 1:
            recipe = synthesis, settings.part(options.LossOptions), settings.part(options.TrainingOptions)
            students["trained"] = train(candidate.student, stand_ins, examiner, *recipe, context()).student
        for stage, student in students.items():
            estimate = examiner.estimate(student)
            same = agreeing(file_logits(student.file(), real), truth, classifier.description)
            pair = {"domain": subject.domain, "teacher": name, "student": f"{'; '.join(student.cuts)}; {stage}"}
            pair |= {"agreement": round(100 * float(same.float().mean()), 1), "in_doubt": bool(estimate.doubts)}
            pair |= {"lost": bool(estimate.lost_classes), "signals": estimate.signals}
            pairs.append(pair)
            print(json.dumps(pair), flush=True)
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("teachers", nargs="*", metavar="TEACHER", help=", ".join(SUBJECTS))
    parser.add_argument("--fit", action="store_true")
    arguments = parser.parse_args()
    keep_freed_memory()
    for name in () if arguments.fit else arguments.teachers or SUBJECTS:
        measured = measure(name, SUBJECTS[name])
        with FileLock(WORK / "pairs.lock"):
            pairs = [pair for pair in json.loads(PAIRS.read_text()) if pair["teacher"] != name] + measured
            PAIRS.write_text("[\n" + ",\n".join(map(json.dumps, pairs)) + "\n]\n")
    if not arguments.teachers:
        fit_and_publish()


if __name__ == "__main__":
    main()
