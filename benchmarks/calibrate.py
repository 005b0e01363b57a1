"""Rebuild the estimate's calibration: make students good and bad, measure them, fit, and leave each domain out.

python benchmarks/calibrate.py [TEACHER ...]    # measures these teachers again, by default all
python benchmarks/calibrate.py --fit            # only the signals and the fit

The logits of each measurement stay in `work/calibration/`, so that other signals can be tried without measuring again.
For a teacher that has none there, `calibration-pairs.json` stays as it is.
"""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

import domains
from calibration_fit import JUDGING, MEASURED, STEERINGS, fit_and_publish, update_pairs
from field import rival_teacher, teacher_folder
from jobs import JOBS, fashion_split
from own_teachers import LEARNED, OWN, job_of, model_labels, shuffled_images
from rival import read
from stillhouse.carving.students import Traits
from stillhouse.graph.hardware import choose_hardware, keep_freed_memory
from stillhouse.progress import Progress
from stillhouse.run.context import Context
from stillhouse.run.inputs import Opened
from stillhouse.run.schedule import fitting_batch, plan_schedule
from stillhouse.run.stages import find_students
from stillhouse.selection.estimate import Estimate
from stillhouse.selection.held_out import HeldOut
from stillhouse.selection.judge import Answer, Judge
from stillhouse.settings.presets import resolve_settings
from stillhouse.training.budget import Budget
from stillhouse.training.ranks import Ranks

# The losses that the search aims at in turn, and the work of a field job in forward passes.
LADDERS, WORK_OF_A_JOB = {"made-up": (2.0, 5.0, 12.0), "real": (1.0, 2.5, 7.0)}, 24_000
Loaded = tuple[Any, dict[str, Any], Tensor]  # The teacher, its options, and real images.


@dataclass(frozen=True)
class Subject:
    """The first `learned` of its real images are left out."""

    domain: str
    load: Callable[[], Loaded]
    steps: int = 300
    learned: int = 0


def field(name: str) -> Callable[[], Loaded]:
    """On its unlabelled images, so that the benchmarks' test images stay out of it."""

    def load() -> Loaded:
        side = json.loads((rival_teacher(name) / "config.json").read_text())["pretrained_cfg"]["input_size"][1]
        return f"timm:{teacher_folder(name)}", {}, read(shuffled_images(job_of(name)), side)

    return load


def demo() -> Loaded:
    job = JOBS["demo"]
    return job.teacher, job.describe, torch.tensor(fashion_split("train")[0][:500]).permute(0, 3, 1, 2)


def made_to_order(examples: Callable[[], domains.Examples], steps: int, outputs: str) -> Callable[[], Loaded]:
    def load() -> Loaded:
        module, images = domains.trained_on(examples(), steps, outputs == "sigmoid")
        return module, {"input_shape": images.shape[1:], "mean": 0, "std": 1, "outputs": outputs}, images

    return load


_DOMAINS = {"solar": "Solar cells", "clothes": "Garments", "hands": "Hands", "tiles": "Tiles", "boards": "Boards"}
_FIELD = ("solar", "clothes", "hands", "hands-mobile", "tiles", "boards", *OWN)
SUBJECTS = {name: Subject(_DOMAINS[name.split("-")[0]], field(name), 160, LEARNED * (name in OWN)) for name in _FIELD}
SUBJECTS |= {
    "demo": Subject("Fashion-MNIST", demo),
    "lines": Subject("Faint lines", made_to_order(lambda: domains.faint_lines, 200, "softmax")),
    "pairs": Subject("Several labels", made_to_order(domains.pairs_of_clothes, 700, "sigmoid")),
}


def measure(name: str, subject: Subject, steering: str) -> None:
    """Runs the product's own search, with a judge that also puts every student to the real images."""
    torch.manual_seed(1)
    spec, stated, images = subject.load()
    settings, hardware = resolve_settings(stated | {"steps": subject.steps}), choose_hardware("cpu", "auto")
    opened = Opened(spec, settings)
    inputs = opened.inputs(opened.goal(settings, ladder=LADDERS[steering]), settings, hardware)
    teacher, images = inputs.teacher, images[subject.learned :]
    batch, students, real = fitting_batch(teacher), [], images[JUDGING:]
    by_real = Judge(teacher, HeldOut("held-out-images", images[:JUDGING], JUDGING), batch)
    sets = {"real_views": by_real.views, "real": real}

    class Watched(Judge):
        def estimate(self, answer: Answer, traits: Traits, looks: float = 1) -> Estimate:
            shown = sets | {"views": self.views}
            logits = answer(torch.cat([*shown.values()])).split([*map(len, shown.values())])
            answers = dict(zip(shown, logits, strict=True))
            students.append(answers | {"traits": asdict(traits)})
            estimate = self.estimate_from(answers["views"], traits, looks)
            if steering == "real":
                return replace(estimate, loss=by_real.estimate_from(answers["real_views"], traits).loss)
            return estimate

    schedule = plan_schedule(settings, teacher, batch, batch, WORK_OF_A_JOB)
    # The images that judge are as in a real run. Fewer are made to train on.
    schedule = replace(schedule, work=schedule.work * 2 // 3, tries=2)
    context = Context(Budget(None, subject.steps, time.perf_counter()), Ranks(), hardware, Progress(quiet=True))
    found = find_students(inputs, schedule, context, judge_kind=Watched)
    measured = {"description": teacher.description, "kind": found.gathered.survey.kind.name, "students": students}
    measured |= {
        "views": found.pool.judge.truth,
        "real_views": by_real.truth,
        "real": teacher.exact_logits(real, batch),
    }
    measured["held_out"] = found.pool.judge.count
    if name in OWN:
        measured["labels"] = model_labels(job_of(name), shuffled_images(job_of(name))[LEARNED + JUDGING :])[0]
    MEASURED.mkdir(exist_ok=True)
    torch.save(measured, MEASURED / f"{name}.{steering}.pt")
    print(name, measured["kind"], len(students), {k: round(v) for k, v in context.seconds.items()}, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("teachers", nargs="*", metavar="TEACHER", help=", ".join(SUBJECTS))
    parser.add_argument("--fit", action="store_true")
    arguments = parser.parse_args()
    keep_freed_memory()
    for name in () if arguments.fit else arguments.teachers or SUBJECTS:
        for steering in STEERINGS:
            measure(name, SUBJECTS[name], steering)
    if not arguments.teachers:
        update_pairs({name: subject.domain for name, subject in SUBJECTS.items()})
        fit_and_publish()


if __name__ == "__main__":
    main()
