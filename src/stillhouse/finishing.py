"""From a trained student to the files of a finished run."""

import json
import platform
import shlex
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor

from stillhouse.assessment.estimate import estimate
from stillhouse.assessment.latency import latencies, runner
from stillhouse.assessment.layers import layer_changes
from stillhouse.assessment.report import picture_of, render_report
from stillhouse.carving.students import Start
from stillhouse.distillation import Distillation
from stillhouse.errors import DivergedError
from stillhouse.graph.cost import count_macs, count_parameters
from stillhouse.graph.network import Network
from stillhouse.graph.structure import Graph
from stillhouse.methods import differences_from_preset
from stillhouse.models.classifier import Classifier
from stillhouse.models.storage import FORMAT, save_classifier
from stillhouse.run_folder import ONNX_FILE, RECORD_FILE, REPORT_FILE, RunFolder
from stillhouse.settings import Settings, flag
from stillhouse.shipping.int8 import RANGES_FILE, record_ranges
from stillhouse.shipping.onnx_file import graph_to_onnx, student_to_onnx
from stillhouse.synthesis.held_out import held_out_images

_MOST_CURVE_POINTS = 400


def held_out_logits(run: Distillation, student: Graph) -> tuple[Tensor, Tensor, Tensor]:
    """Fresh images, and the student's and the teacher's logits for them in full precision."""
    images = held_out_images(run.teacher, run.schedule.held_out_rounds, run.schedule.batch)
    hardware = run.teacher.hardware

    @torch.no_grad()
    def logits(graph: Graph) -> Tensor:
        network = Network(graph).to(hardware.device)
        return torch.cat([network(hardware.floats(chunk)) for chunk in images.split(run.schedule.batch)]).cpu()

    return images, logits(student), logits(run.teacher.graph)


def finish(
    run: Distillation, graph: Graph, folder: RunFolder, origin: dict[str, Any], teacher_file: onnx.ModelProto | None
) -> None:
    """`origin` has the teacher's `name` and `fingerprint`, and `resumed_from_step`."""
    assert isinstance(run.student, Start)
    assert run.trainer is not None
    settings, description, history = run.settings, run.teacher.description, run.trainer.history
    seconds = run.seconds | {"until_last_step": round(run.budget.elapsed, 2)}
    run.progress.show("estimating")
    images, student_logits, teacher_logits = held_out_logits(run, graph)
    if not student_logits.isfinite().all():
        raise DivergedError("the student's outputs are not finite, so it was not saved: try a lower --learning-rate")
    expected = estimate(student_logits, teacher_logits, description)
    seconds["estimating"] = round(run.budget.elapsed - seconds["until_last_step"], 2)

    run.progress.show("exporting")
    student = Classifier(graph, description)
    student_file, teacher_file = student_to_onnx(student), teacher_file or graph_to_onnx(run.teacher.original)
    teacher_seconds, student_seconds = latencies([runner(teacher_file), runner(student_file)])
    teacher_cost, student_cost = (
        _cost(run.teacher.original, teacher_file, teacher_seconds),
        _cost(graph, student_file, student_seconds),
    )
    bank = run.supply.synthesized
    counts = asdict(run.counts) if run.counts else {}
    record = {
        "format": FORMAT,
        "estimate": asdict(expected),
        "speedup": round(teacher_seconds / student_seconds, 3),
        "shrink": round(teacher_cost["macs"] / student_cost["macs"], 3),
        "teacher": {"name": origin["name"], "fingerprint": origin["fingerprint"], **teacher_cost},
        "student": student_cost,
        "notes": _notes(run),
        "command": repeat_command(origin["name"], settings, folder.path),
        "settings": settings.model_dump(mode="json"),
        "schedule": asdict(run.schedule),
        "resumed_from_step": origin["resumed_from_step"],
        "seconds": seconds,
        "versions": {name: version(name) for name in ("stillhouse", "torch", "onnx", "onnxruntime")}
        | {"python": platform.python_version()},
        "hardware": {
            "device": str(run.device),
            "bfloat16": run.teacher.hardware.bfloat16,
            "threads": torch.get_num_threads(),
            "ranks": run.ranks.count,
        },
        "plan": asdict(run.student.plan) if run.student.plan else None,
        "shared": run.student.shared,
        "layers": [asdict(row) for row in layer_changes(run.teacher.original, run.student)],
        "images": {
            "arbitrary": len(run.supply.arbitrary),
            "synthesized": bank.added,
            "held_out": len(images),
            "own": {
                "found": run.own.found,
                "used": run.own.used,
                "unreadable": run.own.unreadable,
                "share": round(run.supply.own_share, 3),
            },
            "classes": counts | {"synthesized": bank.labels.bincount(minlength=description.class_count).tolist()},
        },
        "training": {"steps": history.step, "converged": history.converged, "curve": _thinned(history.curve)},
    }
    save_classifier(student, folder.path)
    if settings.save_start:
        (folder.path / "start").mkdir(exist_ok=True)
        save_classifier(Classifier(run.student.graph, description), folder.path / "start")
    folder.write(ONNX_FILE, student_file.SerializeToString())
    folder.write(RANGES_FILE, json.dumps(record_ranges(student_file, images)).encode())
    shown = (bank.images.cpu(), bank.labels.cpu()) if settings.save_images and len(bank) else None
    if shown:
        _save_images(*shown, folder.path / "images")
    seconds["total"] = round(run.budget.elapsed, 2)
    folder.write(REPORT_FILE, render_report(record, description.class_names, shown).encode(errors="replace"))
    folder.write(RECORD_FILE, json.dumps(record, indent=1).encode())


def _cost(graph: Graph, file: onnx.ModelProto, seconds: float) -> dict[str, Any]:
    sizes = {"macs": count_macs(graph), "parameters": count_parameters(graph), "bytes": file.ByteSize()}
    return sizes | {"milliseconds": round(1000 * seconds, 4)}


def _thinned(curve: list[Any]) -> list[Any]:
    return curve[: -1 : len(curve) // _MOST_CURVE_POINTS + 1] + curve[-1:]


def _notes(run: Distillation) -> list[str]:
    notes = []
    if not run.teacher.remembered:
        notes.append("The teacher stores no batch-norm statistics, so synthesis had only its class targets to go by.")
    if run.teacher.description.multi_label:
        notes.append(
            "The estimate was calibrated on teachers with one class an image; with several labels it is a rough guide."
        )
    if run.counts and run.settings.balance:
        short = sum(count < run.schedule.per_class for count in run.counts.distinct)
        if short:
            empty = run.counts.distinct.count(0)
            notes.append(
                f"{short} class(es) had fewer than {run.schedule.per_class} arbitrary images, {empty} of them none."
            )
    if run.own.unreadable:
        notes.append(f"{run.own.unreadable} unreadable image(s) in --images were skipped.")
    return notes


def _save_images(images: Tensor, labels: Tensor, folder: Path) -> None:
    # Folders are named by index: a class's name may hold anything, a path included.
    for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        (home := folder / str(label)).mkdir(parents=True, exist_ok=True)
        picture_of(image).save(home / f"{index}.png")


def repeat_command(teacher: str, settings: Settings, out: Path) -> str:
    words = ["stillhouse", "distill", teacher, f"--out={out}-again"]
    for name, value in differences_from_preset(settings).items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif name in ("share", "images"):
            words += [f"{flag(name)}={each}" for each in value]
        elif name == "labels" and isinstance(value, tuple):
            continue  # Names change nothing in the student, and the command line takes only a file of them.
        elif isinstance(value, tuple):
            words.append(f"{flag(name)}={(',' if name in ('mean', 'std') else 'x').join(map(str, value))}")
        else:
            words.append(f"{flag(name)}={value}")
    return shlex.join(words)
