"""Rebuild the estimate's calibration: make students good and bad, measure them, fit, and leave each domain out.

python benchmarks/calibrate.py           # everything; students already in benchmarks/work are used again
python benchmarks/calibrate.py --fit     # only the fit, from calibration-pairs.json
"""

import argparse
import json
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from calibration_fit import PAIRS, fit_and_publish
from jobs import CIFAR, DATA, JOBS, WORK, Job, prepare
from stillhouse.assessment.accuracy import agreeing, run_model
from stillhouse.assessment.signals import ask_both, measure_signals
from stillhouse.cuts.students import Carver, named_student
from stillhouse.graph.hardware import choose_hardware, keep_freed_memory
from stillhouse.graph.network import Network
from stillhouse.images.files import PictureSet, open_pictures
from stillhouse.models.classifier import Classifier
from stillhouse.models.loading import load_student, load_teacher
from stillhouse.models.storage import load_classifier, save_classifier
from stillhouse.progress import Progress
from stillhouse.run.distillation import Distillation
from stillhouse.settings.presets import resolve_settings
from stillhouse.stand_ins.held_out import held_out_images
from stillhouse.stand_ins.own_images import OwnImages
from stillhouse.stand_ins.teacher import Teacher
from stillhouse.training.budget import Budget
from stillhouse.training.ranks import Ranks
from stillhouse.run.schedule import fitting_batch


@dataclass(frozen=True)
class Subject:
    domain: str
    job: Job
    real_images: int
    held_out_rounds: int
    runs: list[dict[str, Any]]


def carved(steps: int, *shrinks: float, **options: Any) -> list[dict[str, Any]]:
    return [{"shrink": shrink, "steps": steps} | options for shrink in shrinks]


SCRATCH = {"student": "builtin:wrn-10-1", "steps": 300, "learning_rate": 0.02}
RESNET20 = replace(
    JOBS["reference"],
    teacher="builtin:cifar-resnet20",
    describe=CIFAR | {"weights": DATA / "cifar10-resnet20.safetensors"},
)
RESNET18 = replace(JOBS["resnet34"], teacher="timm:resnet18.a1_in1k")
LARGE = [*carved(20, 1.3, 2.2, 4), *carved(20, 1.3, rescale=False)]
SUBJECTS = {
    "resnet56": Subject("CIFAR-10", JOBS["reference"], 1000, 4, [*carved(100, 1.5, 6, 14), *carved(400, 3.1)]),
    "resnet20": Subject(
        "CIFAR-10", RESNET20, 1000, 4, [*carved(150, 1.5, 2.5, 5), *carved(100, 2, method="balanced"), SCRATCH]
    ),
    "demo": Subject("Fashion-MNIST", JOBS["demo"], 1000, 4, [*carved(150, 2, 5, 12, 30), SCRATCH]),
    "mixup": Subject(
        "Fashion-MNIST", JOBS["mixup"], 1000, 4, [*carved(300, 2, 6, 20), *carved(100, 4, method="feedback")]
    ),
    "plain": Subject("Fashion-MNIST", JOBS["plain"], 1000, 4, carved(200, 4, 30)),
    "resnet18": Subject("ImageNet", RESNET18, 250, 2, LARGE),
    "vit": Subject("ImageNet", JOBS["vit"], 250, 4, LARGE),
    "mobilenet": Subject("ImageNet", JOBS["mobilenet"], 250, 1, LARGE),
}


def make_students(teacher: Teacher, options: dict[str, Any], folder: Path) -> None:
    """Before and after training. A run is taken only this far, as exporting would double the time."""
    settings, description = resolve_settings(options), teacher.description
    if settings.student:
        start: Any = named_student(load_student(settings.student, description), teacher.original, settings)
    else:
        start = Carver(teacher.original, settings, None)
    budget, own = Budget(None, settings.steps, time.monotonic()), OwnImages((), description)
    run = Distillation(teacher, start, own, settings, budget, Ranks(), Progress(quiet=True), lambda _: None)
    trained = run.run()
    for name, graph in (("start", run.start.graph), ("trained", trained)):
        (folder / name).mkdir(parents=True, exist_ok=True)
        save_classifier(Classifier(graph, description), folder / name)


@torch.no_grad()
def measure(name: str, subject: Subject) -> list[dict[str, Any]]:
    prepare(subject.job)
    classifier = load_teacher(subject.job.teacher, resolve_settings(subject.job.describe))
    teacher, description = Teacher(classifier, choose_hardware("cpu", "auto")), classifier.description
    images = open_pictures(subject.job.test).items
    real = PictureSet(images[:: len(images) // subject.real_images])
    taught, pairs = run_model(Network(teacher.graph), description, real), []
    batch = fitting_batch(teacher)
    torch.manual_seed(1)
    with torch.enable_grad():
        held_out = held_out_images(teacher, subject.held_out_rounds, batch)
    for options in subject.runs:
        folder = WORK / "calibration" / name / " ".join(f"{key}={value}" for key, value in options.items())
        if not (folder / "trained/model.json").exists():
            with torch.enable_grad():
                make_students(teacher, options, folder)
        for stage in ("start", "trained"):
            graph, truth = load_classifier(folder / stage).graph, folder / stage / "agreement.json"
            if not truth.exists():
                agreed = agreeing(run_model(Network(graph), description, real), taught, description.multi_label)
                truth.write_text(f"{100 * agreed.float().mean():.1f}")
            measured = measure_signals(ask_both(graph, teacher, held_out, batch), description)
            signals = {key: round(value, 4) for key, value in measured.items()}
            pair = {"domain": subject.domain, "teacher": name, "student": f"{folder.name} {stage}"}
            pairs.append(pair | {"agreement": json.loads(truth.read_text()), "signals": signals})
            print(json.dumps(pairs[-1]), flush=True)
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fit", action="store_true")
    if not parser.parse_args().fit:
        keep_freed_memory()
        pairs = [pair for name, subject in SUBJECTS.items() for pair in measure(name, subject)]
        PAIRS.write_text("[\n" + ",\n".join(map(json.dumps, pairs)) + "\n]\n")
    fit_and_publish()


if __name__ == "__main__":
    main()
