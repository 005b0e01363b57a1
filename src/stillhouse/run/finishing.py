"""From a trained student to the files of a finished run."""

import json
from pathlib import Path

import onnx
from torch import Tensor

from stillhouse.assessment.estimate import estimate
from stillhouse.assessment.report import picture_of, render_report
from stillhouse.assessment.signals import ask_both
from stillhouse.errors import DivergedError
from stillhouse.graph.cost import count_macs, count_parameters
from stillhouse.graph.structure import Graph
from stillhouse.models.classifier import Classifier
from stillhouse.models.storage import save_classifier
from stillhouse.run.distillation import Distillation
from stillhouse.run.folder import ONNX_FILE, RECORD_FILE, REPORT_FILE, RunFolder
from stillhouse.run.record import Cost, Origin, build_record
from stillhouse.runtime.int8 import RANGES_FILE, record_ranges
from stillhouse.runtime.latency import latencies, runner
from stillhouse.runtime.onnx_file import graph_to_onnx, student_to_onnx
from stillhouse.stand_ins.held_out import held_out_images


def finish(
    run: Distillation, graph: Graph, folder: RunFolder, origin: Origin, teacher_file: onnx.ModelProto | None
) -> None:
    """`teacher_file` saves exporting the teacher again, where planning already did."""
    teacher, description, batch = run.teacher, run.teacher.description, run.schedule.batch
    last_step = run.budget.elapsed
    run.progress.show("estimating")
    held_out = held_out_images(teacher, run.schedule.held_out_rounds, batch)
    answers = ask_both(graph, teacher, held_out, batch)
    if not answers.student.isfinite().all():
        raise DivergedError("the student's outputs are not finite, so it was not saved: try a lower --learning-rate")
    expected = estimate(answers, description)
    seconds = run.seconds | {"until_last_step": last_step, "estimating": run.budget.elapsed - last_step}

    run.progress.show("exporting")
    student = Classifier(graph, description)
    save_classifier(student, folder.path)
    student_file, teacher_file = student_to_onnx(student), teacher_file or graph_to_onnx(teacher.original)
    teacher_time, student_time = latencies([runner(teacher_file), runner(student_file)])
    costs = _cost(teacher.original, teacher_file, teacher_time), _cost(graph, student_file, student_time)
    record = build_record(run, origin, expected, *costs, folder.path)
    folder.write(ONNX_FILE, student_file.SerializeToString())
    folder.write(RANGES_FILE, json.dumps(record_ranges(student_file, held_out.synthesized)).encode())
    if run.settings.save_start:
        (folder.path / "start").mkdir(exist_ok=True)
        save_classifier(Classifier(run.start.graph, description), folder.path / "start")
    bank = run.supply.synthesized
    shown = (bank.images.cpu(), bank.labels.cpu()) if run.settings.save_images and len(bank) else None
    if shown:
        _save_images(*shown, folder.path / "images")
    record["seconds"] = {name: round(value, 2) for name, value in (seconds | {"total": run.budget.elapsed}).items()}
    folder.write(REPORT_FILE, render_report(record, description.class_names, shown).encode(errors="replace"))
    folder.write(RECORD_FILE, json.dumps(record, indent=1).encode())


def _cost(graph: Graph, file: onnx.ModelProto, seconds: float) -> Cost:
    return Cost(count_macs(graph), count_parameters(graph), file.ByteSize(), round(1000 * seconds, 4))


def _save_images(images: Tensor, labels: Tensor, folder: Path) -> None:
    # Folders are named by index: a class's name may hold anything, a path included.
    for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        (home := folder / str(label)).mkdir(parents=True, exist_ok=True)
        picture_of(image).save(home / f"{index}.png")
