"""Test sets for `evaluate`: images, and where their labels come from."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import Tensor

from stillhouse.assessment.label_matching import Labels, UnrelatedLabelsError, match_array, match_names
from stillhouse.assessment.label_tables import read_table
from stillhouse.errors import InputError, first_line
from stillhouse.images.archives import read_array
from stillhouse.images.arrays import as_array
from stillhouse.images.files import Images, PictureSet, is_hidden, open_pictures, pictures_in
from stillhouse.models.classifier import Description

Targets = Sequence[int] | Sequence[str] | Sequence[Sequence[int]] | np.ndarray | Tensor


@dataclass(frozen=True)
class Dataset:
    """`note` says what looked like labels and was not used."""

    pictures: PictureSet
    labels: Labels | None
    note: str | None = None


def open_dataset(
    data: Images, targets: Targets | None, model: Description, labels_needed: bool, ignore_labels: bool = False
) -> Dataset:
    """`targets`, if given, are the labels, whatever else lies beside the images."""
    path = Path(data) if isinstance(data, str | os.PathLike) else None
    table = path if path and path.suffix.lower() == ".csv" and path.is_file() else None
    folder = table.parent if table else path if path and path.is_dir() else None
    files = pictures_in(folder) if folder else []
    is_grey = model.input_shape[0] == 1
    pictures = PictureSet(files) if folder else open_pictures(data, in_order=True, for_grey_model=is_grey)
    labels, note = None, None
    if ignore_labels:
        return Dataset(pictures, None)
    if targets is not None:
        labels = match_array(_as_labels(targets), None, len(pictures), model, "the targets")
    elif table:
        labels = _table_labels(table, files, model)
    elif folder:
        try:
            labels = _labels_in_folder(folder, files, model)
        except UnrelatedLabelsError as error:
            if labels_needed:
                raise
            # Photographs filed by date, say, still serve to measure agreement.
            note = f"Only agreement is measured, because {error}."
    elif path and (stored := read_array(path, "labels")) is not None:
        labels = match_array(stored, read_array(path, "classes"), len(pictures), model, f"the labels of {path}")
    if labels is None and labels_needed:
        if path is None:
            raise InputError("the images have no labels: give targets=, or teacher= to measure agreement")
        remedy = "add class folders or a CSV" if folder else "add an array called 'labels'"
        raise InputError(f"{path} has no labels: {remedy}, or give --teacher to measure agreement")
    return Dataset(pictures, labels, note)


def _as_labels(targets: Targets) -> np.ndarray:
    try:
        labels = as_array(targets) if isinstance(targets, Tensor) else np.asarray(targets)
        # pandas keeps text as objects.
        return np.array(labels.tolist()) if labels.dtype == object else labels
    except (ValueError, TypeError) as error:
        raise InputError(f"the targets are not one label an image: {first_line(error)}") from error


def _table_labels(table: Path, files: list[Path], model: Description) -> Labels:
    try:
        return match_names(read_table(table, files), model, str(table))
    except UnrelatedLabelsError as error:
        # Unlike a folder's name, a table's column is certainly meant as a label.
        raise InputError(str(error)) from error


def _labels_in_folder(folder: Path, files: list[Path], model: Description) -> Labels | None:
    """Class folders come first. A CSV gives the labels only where the folders are no classes."""
    tables = sorted(file for file in folder.glob("*.[cC][sS][vV]") if file.is_file() and not is_hidden(file.name))
    try:
        labels = _class_folder_labels(folder, files, model)
    except UnrelatedLabelsError:
        if not tables:
            raise
        labels = None
    except InputError as error:
        if not tables:
            raise
        raise InputError(f"{error}. If the labels are those of {tables[0]}, give that file as DATA") from error
    if not tables:
        return labels
    if labels is None:
        if len(tables) > 1:
            raise InputError(f"{folder} holds {len(tables)} CSV files: give the one with the labels as DATA")
        return _table_labels(tables[0], files, model)
    # Folders that only happen to be numbered, or as many as the classes, may be batches or splits.
    if labels.rule != "by name" and (rival := next((t for t in tables if _contradicts(t, labels, files, model)), None)):
        raise InputError(
            f"{rival} and the folders beside it give different labels: give the CSV as DATA to use it, or move it away"
        )
    unused = ", ".join(table.name for table in tables)
    return replace(labels, explanation=f"{labels.explanation}; not from {unused}")


def _contradicts(table: Path, labels: Labels, files: list[Path], model: Description) -> bool:
    with suppress(InputError):
        return not np.array_equal(_table_labels(table, files, model).classes, labels.classes)
    return False


def _class_folder_labels(folder: Path, files: list[Path], model: Description) -> Labels | None:
    depth = len(folder.parts)
    names = [file.parts[depth] for file in files if len(file.parts) > depth + 1]
    if not names:
        return None
    labels = match_names(names, model, f"the folders of {folder}", are_folders=True)
    if len(names) < len(files):
        loose = next(file for file in files if file.parent == folder)
        raise InputError(f"{loose} is in no class folder, though other images are")
    return labels
