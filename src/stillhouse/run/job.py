"""One run from end to end: the checks, the folder, resuming, the distillation and its files."""

import hashlib
import json
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from stillhouse.cuts.students import Carving, Goal, Student, named_student
from stillhouse.errors import InputError
from stillhouse.graph import encoding
from stillhouse.graph.hardware import choose_hardware, keep_freed_memory
from stillhouse.limits import check_model_size
from stillhouse.models.classifier import Classifier
from stillhouse.models.loading import ModelSpec, holds_weights, load_student, load_teacher
from stillhouse.progress import Progress
from stillhouse.run.checkpoint import load_checkpoint
from stillhouse.run.context import Context
from stillhouse.run.finishing import write_run
from stillhouse.run.folder import RunFolder, read_record
from stillhouse.run.record import Origin, build_record
from stillhouse.run.stages import run_stages
from stillhouse.runtime.target import Target
from stillhouse.settings.options import CarvingOptions, Settings, flag
from stillhouse.stand_ins.own_images import OwnImages
from stillhouse.stand_ins.teacher import Teacher
from stillhouse.training.budget import Budget
from stillhouse.training.ranks import joined

# These change nothing in the student. The weights are compared by content, so their file may move.
_FREE_ON_RESUME = {"resume", "quiet", "min_agreement", "save_images", "save_start", "weights", "labels", "trust"}


def run_job(
    spec: ModelSpec, student: ModelSpec | None, out: Path, settings: Settings, started: float
) -> dict[str, Any]:
    """The record of the finished run."""
    keep_freed_memory()
    folder = RunFolder(out)
    with ExitStack() as stack:
        ranks = stack.enter_context(joined())
        progress = stack.enter_context(Progress(settings.quiet or not ranks.leads))
        hardware = choose_hardware(settings.device, settings.precision, ranks.local_rank)
        stack.enter_context(torch.random.fork_rng([hardware.device] if hardware.device.type == "cuda" else []))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        ranks.broadcast(lambda: stack.enter_context(folder.claimed(settings.resume)))
        plan, batches = _earlier_plan(settings) if settings.plan else (None, None)

        progress.show("loading")
        classifier = load_teacher(spec, settings)
        check_model_size(sum(tensor.nbytes for tensor in classifier.graph.tensors.values()))
        identity: dict[str, Any] = {
            "fingerprint": fingerprint(classifier),
            "settings": settings.model_dump(mode="json"),
            "ranks": ranks.count,
        }
        if ranks.broadcast(folder.is_finished):
            record = ranks.broadcast(lambda: read_record(out))
            _check_same(
                identity,
                {"fingerprint": record["teacher"]["fingerprint"], "settings": record["settings"], "ranks": ranks.count},
            )
            return record
        checkpoint = ranks.broadcast(lambda: load_checkpoint(folder))
        if checkpoint:
            _check_same(identity, checkpoint["identity"])
        saved = checkpoint["ranks"][ranks.rank] if checkpoint else None

        own = OwnImages(settings.images, classifier.description)
        torch.manual_seed(settings.seed)
        target, must_share = Target(), settings.method == "balanced"
        source: Carving | Student
        if student is not None:
            graph = load_student(student, classifier.description)
            source = named_student(graph, classifier.graph, settings.share, must_share, holds_weights(student))
        else:
            progress.show("checking the target")
            goal = Goal(settings.speedup, settings.shrink, plan)
            source = Carving(classifier.graph, goal, target, settings.part(CarvingOptions), must_share)

        def save(states: list[Any]) -> None:
            folder.save_checkpoint({"identity": identity, "ranks": states})

        teacher, budget = Teacher(classifier, hardware), Budget(settings.budget, settings.steps, started)
        torch.manual_seed(settings.seed * ranks.count + ranks.rank)
        context = Context(budget, ranks, hardware, progress, save, saved)
        if outcome := run_stages(teacher, source, own, target, settings, batches, context):
            name = str(spec) if isinstance(spec, str | Path) else type(spec).__name__
            origin = Origin(name, identity["fingerprint"], saved["step"] if saved else None)
            record = build_record(outcome, teacher, origin, settings, context, out)
            write_run(outcome, record, teacher.description, folder)
        return ranks.broadcast(lambda: read_record(out))


def fingerprint(classifier: Classifier) -> str:
    """Of the graph, the weights and the preprocessing."""
    description = asdict(classifier.description) | {"classes": None}
    digest = hashlib.sha256(json.dumps([encoding.encode(classifier.graph), description]).encode())
    for name in sorted(classifier.graph.tensors):
        digest.update(classifier.graph.tensors[name].contiguous().numpy().tobytes())
    return digest.hexdigest()


def _check_same(now: dict[str, Any], before: dict[str, Any]) -> None:
    for name, value in now["settings"].items():
        if name not in _FREE_ON_RESUME and (earlier := before["settings"].get(name)) != value:
            raise InputError(f"cannot resume: {flag(name)} was {earlier!r} and is now {value!r}")
    if now["fingerprint"] != before["fingerprint"]:
        raise InputError("cannot resume: the run began with another teacher, or with other weights")
    if now["ranks"] != before["ranks"]:
        raise InputError(f"cannot resume: the run had {before['ranks']} process(es) and now has {now['ranks']}")


def _earlier_plan(settings: Settings) -> tuple[dict[str, Any] | None, tuple[int, int]]:
    assert settings.plan is not None
    record = read_record(settings.plan)
    try:
        plan = record["plan"] and {
            "cuts": dict(record["plan"]["cuts"]),
            "multiple": max(int(record["plan"]["multiple"]), 1),
        }
        batches = int(record["schedule"]["batch"]), int(record["schedule"]["synthesis_batch"])
        other = [
            name for name in ("shrink", "speedup") if getattr(settings, name) not in (None, record["settings"][name])
        ]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"the plan in {settings.plan} is damaged") from error
    if plan is None and settings.student is None:
        raise InputError(f"{settings.plan} was not carved, so it has no cuts: give its --student as well")
    if other and record["settings"]["plan"] is None:
        raise InputError(f"--plan {settings.plan} was made for another target: leave out {flag(other[0])}")
    return plan, batches
