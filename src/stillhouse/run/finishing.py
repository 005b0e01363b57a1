"""Writes the files of a finished run."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor

from stillhouse.assessment.report import picture_of, render_report
from stillhouse.models.classifier import Classifier, Description
from stillhouse.models.storage import save_classifier
from stillhouse.run.folder import ONNX_FILE, RECORD_FILE, REPORT_FILE, RunFolder
from stillhouse.run.stages import Outcome
from stillhouse.runtime.int8 import RANGES_FILE


def write_run(outcome: Outcome, record: dict[str, Any], description: Description, folder: RunFolder) -> None:
    save_classifier(Classifier(outcome.trained.student.graph, description), folder.path)
    folder.write(ONNX_FILE, outcome.assessment.file)
    folder.write(RANGES_FILE, json.dumps(outcome.assessment.ranges).encode())
    if record["settings"]["save_start"]:
        (folder.path / "start").mkdir(exist_ok=True)
        save_classifier(Classifier(outcome.start.graph, description), folder.path / "start")
    bank = outcome.trained.synthesized
    shown = (bank.images.cpu(), bank.labels.cpu()) if record["settings"]["save_images"] and len(bank) else None
    if shown:
        _save_images(*shown, folder.path / "images")
    folder.write(REPORT_FILE, render_report(record, description.class_names, shown).encode(errors="replace"))
    folder.write(RECORD_FILE, json.dumps(record, indent=1).encode())


def _save_images(images: Tensor, labels: Tensor, folder: Path) -> None:
    # Folders are named by index: a class's name may hold anything, a path included.
    for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        (home := folder / str(label)).mkdir(parents=True, exist_ok=True)
        picture_of(image).save(home / f"{index}.png")
