"""One run from end to end: the checks, the folder, resuming, the distillation and its files."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stillhouse.carving.carved import CarvedStudents
from stillhouse.carving.students import is_blank
from stillhouse.errors import InputError, first_line
from stillhouse.graph.hardware import choose_hardware, keep_freed_memory
from stillhouse.graph.structure import Graph
from stillhouse.images.files import Images
from stillhouse.models.loading import ModelSpec, is_pretrained, load_student
from stillhouse.progress import Progress
from stillhouse.run.assess import assess
from stillhouse.run.context import Context
from stillhouse.run.inputs import Opened, earlier_plan
from stillhouse.run.record import Provenance, build_record
from stillhouse.run.schedule import schedule_for
from stillhouse.run.stages import find_students
from stillhouse.run.storage import format_1, identity
from stillhouse.run.storage.checkpoint import CHECKPOINT_FORMAT, load_checkpoint
from stillhouse.run.storage.finishing import write_run
from stillhouse.run.storage.folder import RunFolder, read_record
from stillhouse.run.storage.paths import shareable_path, shareable_settings, shareable_spec
from stillhouse.settings.options import Settings
from stillhouse.settings.presets import from_scratch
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
            plan, batches, int8 = earlier_plan(settings) if settings.plan else (None, None, False)
            progress.show("loading")
            opened = Opened(spec, settings, in_memory, check_in_memory)
            classifier, check = opened.classifier, opened.check.with_copies if opened.check else None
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
                "images": identity.images_fingerprint(opened.own.sets),
                "check_images": None if check is None else identity.pixels_fingerprint(check),
            }
        if ranks.broadcast(folder.is_finished):
            return ranks.broadcast(lambda: _finished_record(out, settings, fingerprints, classifier.graph))
        checkpoint = ranks.broadcast(lambda: load_checkpoint(folder))
        is_outdated = checkpoint is not None and checkpoint.get("format") != CHECKPOINT_FORMAT
        saved = _saved_state(checkpoint, settings, fingerprints, ranks) if checkpoint and not is_outdated else None

        with ranks.failing_together():
            progress.show("checking the target")
            used = settings.model_copy(update={"int8": True}) if int8 and settings.int8 is None else settings
            inputs = opened.inputs(opened.goal(settings, plan), used, hardware, named, pretrained)
            if isinstance(inputs.source, CarvedStudents) and not saved:
                inputs.source.check()
            if is_outdated and ranks.leads:
                folder.set_checkpoint_aside()
                progress.note(_afresh_notes(folder)[-1])

        def save(states: list[Any]) -> None:
            job = {"settings": settings.model_dump(mode="json"), "fingerprints": fingerprints}
            folder.save_checkpoint({"format": CHECKPOINT_FORMAT, **job, "ranks": states})

        budget = Budget(settings.budget, settings.steps, started)
        context = Context(budget, ranks, hardware, progress, settings.seed, save, saved)
        try:
            if "schedule" not in context.kept:
                context.kept["schedule"] = ranks.broadcast(
                    lambda: schedule_for(settings, inputs.teacher, budget, batches)
                )
            found = find_students(inputs, context.kept["schedule"], context)
        except InputError:
            # The same command would be refused again, and a corrected one must find the folder free.
            if ranks.leads and not saved:
                folder.discard_checkpoint()
            raise
        with ranks.failing_together(), ranks.on_all_cores():
            if ranks.leads:
                last_step, assessed = budget.elapsed, assess(inputs, found, context)
                name = type(spec).__name__ if isinstance(spec, nn.Module) else shareable_spec(str(spec))
                origin = Provenance(name, teacher_fingerprint, saved["step"] if saved else None, last_step)
                shown = shareable_settings(settings)
                record = build_record(inputs, found, assessed, origin, shown, context, shareable_path(out))
                record |= {"fingerprints": fingerprints, "notes": record["notes"] + _afresh_notes(folder)}
                write_run(assessed, context.kept["made"].synthesized, record, classifier.description, folder)
        return ranks.broadcast(lambda: read_record(out))


def _finished_record(
    out: Path, settings: Settings, fingerprints: identity.Fingerprints, teacher: Graph
) -> dict[str, Any]:
    record = read_record(out)
    try:
        identity.check_same_job(settings, fingerprints, record)
        if "fingerprints" not in record:
            format_1.check_same_teacher(teacher, record, out)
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
