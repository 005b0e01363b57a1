"""Which of the model's classes a test set's labels mean."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from stillhouse.errors import InputError
from stillhouse.models.classifier import Description

_MOST_SHOWN = 5
Rule = Literal["by name", "as class indices", "in sort order"]


class UnrelatedLabelsError(InputError):
    """Not one of the labels is a class of the model's, so they may be no labels at all."""


@dataclass(frozen=True)
class Labels:
    """`classes` are the model's class indices: one an image or, for several an image, a row of 0s and 1s."""

    classes: np.ndarray
    rule: Rule
    explanation: str


def loosely(name: str) -> str:
    """File systems and spreadsheets change case, accents' encoding, numbers, and the marks that a path cannot hold."""
    if (number := _number(name)) is not None:
        return str(number)
    return " ".join(unicodedata.normalize("NFC", name).casefold().translate(str.maketrans("_/-", "   ")).split())


def _number(name: str) -> int | None:
    match = re.fullmatch(r"(\d{1,18})(\.0+)?", name)
    return int(match[1]) if match else None


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_SHOWN]) + (", ..." if len(names) > _MOST_SHOWN else "")


def match_names(names: Sequence[str], model: Description, where: str, are_folders: bool = False) -> Labels:
    """`names` has a label for each image. Sort order serves only a model that has no names of its own."""
    distinct = sorted(set(names))
    numbers = {name: number for name in distinct if (number := _number(name)) is not None}
    # Numbers are indices, unless the model's own names are numbers.
    if any(_number(name) is not None for name in model.classes or ()):
        numbers = {}
    indices = {name: number for name, number in numbers.items() if number < model.class_count}
    rule: Rule
    if len(indices) == len(distinct):
        rule, classes = "as class indices", indices
    elif indices and (len(numbers) == len(distinct) or (not model.classes and len(distinct) != model.class_count)):
        stray = next(name for name in distinct if name not in indices)
        raise InputError(
            f"the label {stray!r} in {where} is no class index from 0 to {model.class_count - 1}: correct it, or list "
            "the labels in the order of the model's outputs with --labels"
        )
    elif model.classes:
        rule, classes = "by name", _by_name(distinct, model.classes, where, some_are_indices=bool(indices))
    elif len(distinct) == model.class_count and len(numbers) < len(distinct):
        rule, classes = "in sort order", {name: index for index, name in enumerate(distinct)}
    else:
        raise UnrelatedLabelsError(
            f"cannot tell which of the model's {model.class_count} classes the {len(distinct)} labels in {where} "
            f"({_some(distinct)}) mean: name the model's classes with --labels"
        )
    if rule == "in sort order" or (rule == "as class indices" and are_folders):
        _check_one_order(distinct, where)
    shown = _some([f"{name} = {classes[name]}" for name in sorted(distinct, key=classes.__getitem__)])
    return Labels(np.array([classes[name] for name in names]), rule, f"{where}, matched {rule} ({shown})")


def _check_one_order(distinct: list[str], where: str) -> None:
    """Training code sorts 10 before 2, and people do not."""

    def by_number(name: str) -> list[str | int]:
        return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d{1,18})", name))]

    for as_text, as_number in zip(distinct, sorted(distinct, key=by_number), strict=True):
        if as_text != as_number:
            raise InputError(
                f"the order of the labels in {where} is ambiguous: {as_text!r} comes before {as_number!r} in sort "
                "order, and after it by number. List them in the order of the model's outputs with --labels, or, "
                "for number order, pad the numbers with zeros"
            )


def _spellings(name: str) -> Iterator[str]:
    """Of "n01440764 tench, Tinca tinca": the whole, the WordNet identifier and each synonym."""
    yield name
    if match := re.fullmatch(r"(n\d{8})\W+(.+)", name):
        yield from match.groups()
        name = match[2]
    yield from name.split(",")


def _by_name(distinct: list[str], classes: tuple[str, ...], where: str, some_are_indices: bool) -> dict[str, int]:
    exact, loose = defaultdict(set), defaultdict(set)
    for index, name in enumerate(classes):
        exact[name].add(index)
        for spelling in _spellings(name):
            loose[loosely(spelling)].add(index)
    found = {name: exact[name] or loose[loosely(name)] for name in distinct}
    for name in sorted(distinct, key=str.isdecimal):
        if len(found[name]) != 1:
            problem = "matches several" if found[name] else "is none"
            error = InputError if some_are_indices or any(found.values()) else UnrelatedLabelsError
            raise error(f"the label {name!r} in {where} {problem} of the model's classes ({_some(classes)})")
    return {name: min(indices) for name, indices in found.items()}


def match_array(labels: np.ndarray, names: np.ndarray | None, count: int, model: Description, where: str) -> Labels:
    """Names or indices, one an image, or rows of 0s and 1s. `names`, if any, say what the indices or columns mean."""
    if names is not None and names.ndim != 1:
        raise InputError(f"the classes that go with {where} have the shape {names.shape}, not one name a class")
    named = _texts(names) if names is not None and model.classes else None
    named = None if named is None or tuple(named) == model.classes else named
    if model.multi_label and labels.shape == (count, model.logits):
        return _match_rows(labels, named, model, where)
    if labels.shape not in ((count,), (count, 1)) or labels.dtype.kind not in "iubUS":
        raise InputError(f"{where} are {labels.dtype} {labels.shape}, not an integer or a name for {count} images")
    if labels.dtype.kind in "US":
        return match_names(_texts(labels.reshape(count)), model, where)
    labels, known = labels.reshape(count).astype(np.int64), model.class_count if named is None else len(named)
    if labels.min() < 0 or labels.max() >= known:
        raise InputError(f"{where} go from {labels.min()} to {labels.max()}, but there are {known} classes")
    if named is None:
        return Labels(labels, "as class indices", f"{where}, matched as class indices")
    return match_names([named[label] for label in labels], model, where)


def _texts(names: np.ndarray) -> list[str]:
    return [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in names.tolist()]


def _match_rows(rows: np.ndarray, names: list[str] | None, model: Description, where: str) -> Labels:
    if rows.dtype.kind not in "iubf" or not ((rows == 0) | (rows == 1)).all():
        raise InputError(f"{where} have a column for each class, so each value should be 0 or 1")
    if names is None:
        return Labels(rows.astype(bool), "as class indices", f"{where}, with a column for each class index")
    columns = match_names(names, model, where)
    if sorted(columns.classes) != list(range(model.logits)):
        raise InputError(f"the classes that go with {where} should name each of the model's classes once")
    return Labels(rows.astype(bool)[:, columns.classes.argsort()], columns.rule, columns.explanation)
