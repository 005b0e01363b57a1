"""Writes the files of a finished run."""

import json
import re
from pathlib import Path
from typing import Any

import onnx
from torch import Tensor

from stillhouse.assessment.report import picture_of, render_report
from stillhouse.images.bank import Bank
from stillhouse.models.classifier import Classifier, Description
from stillhouse.models.storage import save_classifier
from stillhouse.run.assess import Assessment
from stillhouse.run.exports.samples import SAMPLES_FILE, samples_bytes
from stillhouse.run.storage.folder import ONNX_FILE, RECORD_FILE, REPORT_FILE, RunFolder
from stillhouse.run.storage.stored_int8 import INT8_FILE, int8_bytes


def write_run(
    assessed: Assessment, bank: Bank, record: dict[str, Any], description: Description, folder: RunFolder
) -> None:
    """`bank` has the synthesized images."""
    save_classifier(Classifier(assessed.shipped.graph, description), folder.path)
    folder.write(ONNX_FILE, assessed.file)
    folder.write(SAMPLES_FILE, samples_bytes(onnx.load_from_string(assessed.file), description))
    folder.write(INT8_FILE, int8_bytes(assessed.int8))
    if assessed.start:
        (folder.path / "start").mkdir(exist_ok=True)
        save_classifier(Classifier(assessed.start[0], description), folder.path / "start")
        folder.write(f"start/{ONNX_FILE}", assessed.start[1])
    shown = (bank.images.cpu(), bank.labels.cpu()) if record["settings"]["save_images"] and len(bank) else None
    if shown:
        _save_images(*shown, _folder_names(description), folder.path / "images")
    folder.write(REPORT_FILE, render_report(record, description.class_names, shown).encode(errors="replace"))
    folder.write(RECORD_FILE, json.dumps(record, indent=1).encode())


def _folder_names(description: Description) -> list[str]:
    """Names that `evaluate` reads back as the same classes. A class's own name may hold anything, a path included."""
    names = description.classes or ()
    if names and all(re.fullmatch(r"[0-9]{1,18}", name) for name in names):
        return list(names)  # An index would be taken for one of these.
    # Padded, so that sort order and number order agree.
    digits = len(str(description.class_count - 1))
    return [f"{index:0{digits}}" for index in range(description.class_count)]


def _save_images(images: Tensor, labels: Tensor, names: list[str], folder: Path) -> None:
    for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        (home := folder / names[label]).mkdir(parents=True, exist_ok=True)
        picture_of(image).save(home / f"{index}.png")
