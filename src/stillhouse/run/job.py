"""One run from end to end: the checks, the folder, resuming, the distillation and its files."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stillhouse.assessment.check_images import read_check_images
from stillhouse.carving.carving import Brief, Goal
from stillhouse.carving.students import Student, is_blank, named_student
from stillhouse.errors import InputError, first_line
from stillhouse.graph.hardware import choose_hardware, keep_freed_memory
from stillhouse.graph.structure import Graph
from stillhouse.images.files import Images
from stillhouse.limits import check_model_size
from stillhouse.models.loading import ModelSpec, is_pretrained, load_student, load_teacher
from stillhouse.progress import Progress
from stillhouse.run.context import Context
from stillhouse.run.record import Origin, build_record
from stillhouse.run.stages import run_stages
from stillhouse.run.storage import identity
from stillhouse.run.storage.checkpoint import CHECKPOINT_FORMAT, load_checkpoint
from stillhouse.run.storage.finishing import write_run
from stillhouse.run.storage.folder import RunFolder, read_record
from stillhouse.run.storage.paths import shareable_path, shareable_settings, shareable_spec
from stillhouse.runtime.target import Target
from stillhouse.settings.options import CarvingOptions, Settings, flag
from stillhouse.settings.presets import from_scratch
from stillhouse.stand_ins.normalisation import check_normalisation
from stillhouse.stand_ins.own_images import OwnImages
from stillhouse.stand_ins.teacher import Teacher
from stillhouse.training.budget import Budget
from stillhouse.training.ranks import Ranks, joined


def run_job(
    spec: ModelSpec,
    student: ModelSpec | None,
    out: Path,
    settings: Settings,
    started: float,
    in_memory: Images | None = None,
    check_in_memory: Images | None = None,
) -> dict[str, Any]:
    """The record of the finished run."""
    keep_freed_memory()
    folder = RunFolder(out)
    with ExitStack() as stack:
        ranks = stack.enter_context(joined())
        progress = stack.enter_context(Progress(settings.quiet or not ranks.leads))
        with ranks.failing_together():
            hardware = choose_hardware(settings.device, settings.precision, ranks.local_rank)
        stack.enter_context(hardware.borrowed())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        ranks.broadcast(lambda: stack.enter_context(folder.claimed(settings.resume)))

        with ranks.failing_together():
            plan, batches = _earlier_plan(settings) if settings.plan else (None, None)
            progress.show("loading")
            classifier = load_teacher(spec, settings)
            check_model_size(sum(tensor.nbytes for tensor in classifier.graph.tensors.values()))
            own = OwnImages([*settings.images, *([] if in_memory is None else [in_memory])], classifier.description)
            to_check, check = settings.check_images if check_in_memory is None else check_in_memory, None
            if to_check is not None:
                check = read_check_images(to_check, classifier.description, own, settings.target_agreement)
            hardware.seed(settings.seed)
            named = None if student is None else load_student(student, classifier.description)
            pretrained = student is not None and is_pretrained(student)
            brings_weights = pretrained or isinstance(student, nn.Module)
            if named is not None and not pretrained and is_blank(named):
                settings = from_scratch(settings)
            teacher_fingerprint = identity.teacher_fingerprint(classifier)
            fingerprints: identity.Fingerprints = {
                "teacher": teacher_fingerprint,
                "student": identity.student_fingerprint(named, brings_weights) if named else None,
                "plan": identity.value_fingerprint([plan, batches]) if settings.plan else None,
                "images": identity.images_fingerprint(own.sets),
                "check_images": None if check is None else identity.pixels_fingerprint(check),
            }
        if ranks.broadcast(folder.is_finished):
            return ranks.broadcast(lambda: _finished_record(out, settings, fingerprints, classifier.graph))
        checkpoint = ranks.broadcast(lambda: load_checkpoint(folder))
        is_outdated = checkpoint is not None and checkpoint.get("format") != CHECKPOINT_FORMAT
        saved = _saved_state(checkpoint, settings, fingerprints, ranks) if checkpoint and not is_outdated else None

        target, must_share = Target(settings.target_batch, settings.target_threads), settings.method == "balanced"
        source: Brief | Student
        with ranks.failing_together():
            check_normalisation(classifier)
            if named is not None:
                source = named_student(named, classifier.graph, settings.share, must_share, pretrained)
            else:
                progress.show("checking the target")
                goal = Goal(settings.speedup, settings.shrink, plan)
                source = Brief(classifier.graph, goal, target, settings.part(CarvingOptions), must_share)
                if not saved:
                    source.check()
            if is_outdated and ranks.leads:
                folder.set_checkpoint_aside()
                progress.note(_afresh_notes(folder)[-1])

        def save(states: list[Any]) -> None:
            job = {"settings": settings.model_dump(mode="json"), "fingerprints": fingerprints}
            folder.save_checkpoint({"format": CHECKPOINT_FORMAT, **job, "ranks": states})

        teacher, budget = Teacher(classifier, hardware), Budget(settings.budget, settings.steps, started)
        hardware.seed(settings.seed * ranks.count + ranks.rank)
        context = Context(budget, ranks, hardware, progress, save, saved)
        outcome = run_stages(teacher, source, own, check, target, settings, batches, context)
        with ranks.failing_together():
            if outcome:
                name = type(spec).__name__ if isinstance(spec, nn.Module) else shareable_spec(str(spec))
                origin = Origin(name, teacher_fingerprint, saved["step"] if saved else None)
                shown = shareable_settings(settings)
                record = build_record(outcome, teacher, origin, shown, context, shareable_path(out))
                record |= {"fingerprints": fingerprints, "notes": record["notes"] + _afresh_notes(folder)}
                write_run(outcome, record, teacher.description, folder)
        return ranks.broadcast(lambda: read_record(out))


def _finished_record(
    out: Path, settings: Settings, fingerprints: identity.Fingerprints, teacher: Graph
) -> dict[str, Any]:
    record = read_record(out)
    try:
        if "fingerprints" in record:
            identity.check_same_job(settings, fingerprints, record)
        else:
            identity.check_same_as_first_release(settings, teacher, record, out)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"the run in {out} is damaged: {first_line(error)}") from error
    return record


def _saved_state(
    checkpoint: dict[str, Any], settings: Settings, fingerprints: identity.Fingerprints, ranks: Ranks
) -> dict[str, Any]:
    identity.check_same_job(settings, fingerprints, checkpoint)
    if (count := len(checkpoint["ranks"])) != ranks.count:
        raise InputError(f"cannot resume: the run had {count} process(es) and now has {ranks.count}")
    return checkpoint["ranks"][ranks.rank]


def _afresh_notes(folder: RunFolder) -> list[str]:
    return [
        f"This release cannot go on from another's checkpoint, so the run started afresh. That one is kept as {file}."
        for file in folder.checkpoints_set_aside()
    ]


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
    if plan and settings.int8 is False:
        plan["cuts"].pop("int8", None)
    if other and record["settings"]["plan"] is None:
        raise InputError(f"--plan {settings.plan} was made for another target: leave out {flag(other[0])}")
    return plan, batches
