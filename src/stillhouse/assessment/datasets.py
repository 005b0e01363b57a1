"""Test sets for `evaluate`: class folders, a flat folder with a CSV of labels, an `.npz`, or unlabelled images."""

import csv
import io
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stillhouse.errors import InputError
from stillhouse.images.files import PictureSet, is_hidden, open_pictures, read_array
from stillhouse.models.classifier import Description
from stillhouse.settings.text import read_text

_LABEL_HEADINGS = {"label", "labels", "class", "class name", "category", "target"}


@dataclass(frozen=True)
class Dataset:
    """`labels` are the model's class indices: one an image or, for several an image, a row of 0s and 1s."""

    pictures: PictureSet
    labels: np.ndarray | None


def _key(name: str) -> str:
    """File systems and spreadsheets change case, accents' encoding, and the marks that a path cannot hold."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().translate(str.maketrans("_/-", "   ")).split())


def match_names(names: list[str], model: Description, where: Path) -> dict[str, int]:
    """The model's class for each name. Sort order serves only a model that has no names of its own."""
    distinct = sorted(set(names))
    exact, loose = defaultdict(set), defaultdict(set)
    for index, name in enumerate(model.classes or ()):
        exact[name].add(index)
        for synonym in (name, *name.split(",")):
            loose[_key(synonym)].add(index)
    found = {name: exact[name] or loose[_key(name)] for name in distinct}
    # Numbers are indices, unless the model's own names are numbers.
    numbered = not any(name.isdecimal() for name in model.classes or ()) and all(n.isdecimal() for n in distinct)
    if numbered and max(map(int, distinct)) < model.class_count:
        return {name: int(name) for name in distinct}
    if model.classes is None:
        if len(distinct) != model.class_count or numbered:
            raise InputError(
                f"cannot tell which of the model's {model.class_count} classes the {len(distinct)} labels in {where} "
                "mean: name the model's classes with --labels"
            )
        return {name: index for index, name in enumerate(distinct)}
    for name, indices in found.items():
        if len(indices) != 1:
            problem = "matches several" if indices else "is none"
            known = ", ".join(model.classes[:5]) + (", ..." if len(model.classes) > 5 else "")
            raise InputError(f"the label {name!r} in {where} {problem} of the model's classes ({known})")
    return {name: min(indices) for name, indices in found.items()}


def open_dataset(path: Path, model: Description, labels_needed: bool) -> Dataset:
    dataset = _open(path, model, labels_needed)
    if labels_needed and dataset.labels is None:
        raise InputError(f"{path} has no labels: add class folders or a CSV, or give --teacher to measure agreement")
    return dataset


def _open(path: Path, model: Description, labels_needed: bool) -> Dataset:
    if path.suffix.lower() == ".csv" and path.is_file():
        return _from_table(open_pictures(path.parent), path, model)
    pictures = open_pictures(path)
    if isinstance(pictures.items, np.ndarray):
        return Dataset(pictures, _array_labels(path, len(pictures), model))
    tables = sorted(file for file in path.iterdir() if file.suffix.lower() == ".csv" and not is_hidden(file.name))
    if len(tables) > 1:
        raise InputError(f"{path} holds {len(tables)} CSV files: give the one with the labels as DATA")
    if tables:
        return _from_table(pictures, tables[0], model)
    try:
        return Dataset(pictures, _folder_labels(pictures.items, path, model))
    except InputError:
        if labels_needed:
            raise
        # Photographs filed by date, say, still serve to measure agreement.
        return Dataset(pictures, None)


def _folder_labels(files: list[Path], path: Path, model: Description) -> np.ndarray | None:
    loose = [file for file in files if file.parent == path]
    if len(loose) == len(files):
        return None
    if loose:
        raise InputError(f"{loose[0]} is in no class folder, though other images are")
    names = [file.relative_to(path).parts[0] for file in files]
    classes = match_names(names, model, path)
    return np.array([classes[name] for name in names])


def _array_labels(path: Path, count: int, model: Description) -> np.ndarray | None:
    labels, names = read_array(path, "labels"), read_array(path, "classes")
    if labels is None:
        return None
    if model.multi_label and labels.shape == (count, model.logits):
        return labels.astype(bool)
    if labels.shape not in ((count,), (count, 1)) or labels.dtype.kind not in "iub":
        raise InputError(f"the labels in {path} are {labels.dtype} {labels.shape}, not one integer an image")
    labels = labels.reshape(count).astype(np.int64)
    by_name = names is not None and model.classes is not None
    known = len(names) if names is not None and by_name else model.class_count
    if labels.min() < 0 or labels.max() >= known:
        raise InputError(
            f"the labels in {path} go from {labels.min()} to {labels.max()}, but there are {known} classes"
        )
    if names is None or not by_name or tuple(names.astype(str)) == model.classes:
        return labels
    named = names.astype(str)[labels].tolist()
    classes = match_names(named, model, path)
    return np.array([classes[name] for name in named])


def _from_table(pictures: PictureSet, table: Path, model: Description) -> Dataset:
    files = defaultdict(set)
    for file in pictures.items:
        for spelling in (file.relative_to(table.parent).as_posix(), file.name, file.stem):
            files[unicodedata.normalize("NFC", spelling)].add(file)

    def named_by(cell: str) -> set[Path]:
        return files.get(unicodedata.normalize("NFC", cell.replace("\\", "/").removeprefix("./")), set())

    text = read_text(table)
    readings = [[[c.strip() for c in row] for row in csv.reader(io.StringIO(text), delimiter=d)] for d in ",;\t"]
    rows = max(readings, key=lambda rows: sum(len(row) > 1 and any(map(named_by, row)) for row in rows))
    width = max(map(len, rows), default=0)
    numbered = [(line, row + [""] * (width - len(row))) for line, row in enumerate(rows, 1) if any(row)]

    def likeness_to_files(column: int) -> tuple[bool, int]:
        """Labels and row numbers such as "3" may be files' stems too, but have no suffix, and labels repeat."""
        cells = {row[column] for _, row in numbered if named_by(row[column])}
        return any(file.stem != cell for cell in cells for file in named_by(cell)), len(cells)

    file_column = max(range(width), key=likeness_to_files, default=0)
    start = next((index for index, (_, row) in enumerate(numbered) if named_by(row[file_column])), None)
    if start is None or width < 2:
        raise InputError(f"{table} should have a column of image files from its folder, and a column of labels")
    heading, body = numbered[start - 1][1] if start else [""] * width, numbered[start:]
    if Path(heading[file_column]).suffix:
        body = numbered[start - 1 :]  # No heading, but a missing file.
    others = [c for c in range(width) if c != file_column and any(row[c] for _, row in body)]
    columns = [c for c in others if _key(heading[c]) in _LABEL_HEADINGS] or others
    if len(columns) != 1:
        raise InputError(f"cannot tell which column of {table} holds the labels: head it 'label'")

    labelled: dict[Path, str] = {}
    for line, row in body:
        matches, label = named_by(row[file_column]), row[columns[0]]
        if len(matches) != 1:
            problem = "could be several images" if matches else "is not an image in its folder"
            raise InputError(f"{table}, line {line}: {row[file_column]!r} {problem}")
        if not label or labelled.setdefault(min(matches), label) != label:
            raise InputError(f"{table}, line {line}: {row[file_column]!r} needs exactly one label")
    if unlabelled := [file for file in pictures.items if file not in labelled]:
        raise InputError(f"{table} has no label for {len(unlabelled)} image(s), first {unlabelled[0].name}")
    classes = match_names(list(labelled.values()), model, table)
    return Dataset(pictures, np.array([classes[labelled[file]] for file in pictures.items]))
