"""Files of class names: one a line, with or without indices, or as JSON or a Python literal."""

import ast
import csv
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from stillhouse.errors import InputError
from stillhouse.settings.text import read_text

_INDEX = r"""["']?(?P<index>\d{1,9})(?:\.0)?["']?"""
_MARK = r" *[,;:=|\t]\s*| +- +"
_INDEX_FIRST = re.compile(rf"{_INDEX}(?:(?P<mark>{_MARK}|[.)]\s+)|\s+)(?P<name>.+)")
_INDEX_LAST = re.compile(rf"(?P<name>.*?\S)(?:(?P<mark>{_MARK})|\s+){_INDEX}")
_NAME_HEADING = re.compile(r"((class|label|display)[ _]?)?name|label|class|category", re.IGNORECASE)
_LITERAL = re.compile(r"""\{|\[\s*(["'\[{]|\d+\s*,)""")
_REMEDY = "If the numbers are part of the names, write the names as a JSON list"


class _Entry(NamedTuple):
    number: int
    name: str


def read_labels(path: Path) -> tuple[str, ...]:
    """The names, in the order of the model's outputs."""
    text = read_text(path).strip()
    names = _from_literal(_parsed(text, path), path) if _LITERAL.match(text) else _from_lines(text, path)
    if not names:
        raise InputError(f"{path} holds no class names")
    return names


def _parsed(text: str, path: Path) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        # As Python prints a list or a dictionary.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(text)
        raise InputError(f"{path} is not valid JSON: {error}") from error


def _from_literal(value: Any, path: Path) -> tuple[str, ...]:
    def name_of(entry: Any) -> str:
        # ImageNet's class index has pairs of an identifier and a name.
        if isinstance(entry, list | tuple) and entry and all(isinstance(part, str) for part in entry):
            return " ".join(entry)
        if not isinstance(entry, str | int):
            raise InputError(f"{path} should hold a list of class names, or a mapping between indices and names")
        return str(entry).strip()

    if not isinstance(value, dict):
        return tuple(map(name_of, value if isinstance(value, list) else [None]))
    for key in ("id2label", "label_names", "labels", "classes", "names"):
        if isinstance(value.get(key), list | dict):
            return _from_literal(value[key], path)
    if all(isinstance(index, int) for index in value.values()):
        return _in_order([_Entry(index, name_of(name)) for name, index in value.items()], path)
    if all(re.fullmatch(r"\d{1,9}", str(index)) for index in value):
        return _in_order([_Entry(int(index), name_of(name)) for index, name in value.items()], path)
    raise InputError(f"{path} should hold a list of class names, or a mapping between indices and names")


def _from_lines(text: str, path: Path) -> tuple[str, ...]:
    # Spreadsheets leave empty cells after a row's last, and rows of nothing else.
    lines = [line for raw in text.splitlines() if (line := raw.strip().rstrip(",;\t "))]
    if len(lines) == 1:
        return tuple(_unquoted(name) for name in re.split(r"[,;\t]", lines[0]))
    readings = [entries for pattern in (_INDEX_FIRST, _INDEX_LAST) if (entries := _indexed(lines, pattern, path))]
    if not readings:
        return tuple(map(_unquoted, lines))
    orders = {_in_order(entries, path) for entries in [each for each in readings if _counts_up(each)] or readings}
    if len(orders) > 1:
        raise InputError(f"cannot tell which column of {path} holds the indices: list only the names, in order")
    return orders.pop()


def _indexed(lines: list[str], pattern: re.Pattern[str], path: Path) -> list[_Entry]:
    """The entries, or none if the lines' numbers are no indices."""
    matches = [pattern.fullmatch(line) for line in lines]
    found = [match for match in matches if match]
    if len(found) < max(2, len(lines) / 2):
        return []
    entries = [_Entry(int(match["index"]), _unquoted(match["name"])) for match in found]
    start, lowest = matches.index(found[0]), min(entries).number
    if not all(match["mark"] for match in found):
        # After a mere space, a number may belong to the name: "30 mph", "grade 2", "1 star" and "2 stars".
        names_repeat = len({entry.name.removesuffix("s") for entry in entries}) < 0.9 * len(entries)
        if names_repeat or not (lowest == 0 or (_counts_up(entries) and len(found) == len(lines))):
            return []
    if None in matches[start:]:
        raise InputError(f"{path}: {lines[matches.index(None, start)]!r} has no index, though others do. {_REMEDY}")
    if start and pattern is _INDEX_FIRST and (mark := (found[0]["mark"] or "").strip(" ")) in (",", ";", "\t"):
        names = _name_column(lines[start - 1 :], mark, path)
        return [_Entry(entry.number, name) for entry, name in zip(entries, names, strict=True)] if names else entries
    return entries


def _name_column(lines: list[str], delimiter: str, path: Path) -> list[str] | None:
    """The names in a table that has a heading and more than two columns."""
    try:
        heading, *rows = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in lines)
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV: {error}") from error
    if len(heading) <= 2:
        return None
    columns = [place for place, title in enumerate(heading) if place and _NAME_HEADING.fullmatch(title.strip())]
    if len(columns) != 1 or not all(columns[0] < len(row) <= len(heading) for row in rows):
        raise InputError(f"{path} has {len(heading)} columns: keep only the indices and the names")
    return [row[columns[0]].strip() for row in rows]


def _counts_up(entries: list[_Entry]) -> bool:
    numbers = sorted(entry.number for entry in entries)
    return any(numbers == list(range(first, first + len(numbers))) for first in (0, 1))


def _in_order(entries: list[_Entry], path: Path) -> tuple[str, ...]:
    if not _counts_up(entries):
        numbers = {entry.number for entry in entries}
        first = 0 if 0 in numbers else 1
        missing = next(number for number in range(first, first + len(entries)) if number not in numbers)
        raise InputError(f"the indices in {path} should count from 0 or 1, each once, but lack {missing}. {_REMEDY}")
    return tuple(entry.name for entry in sorted(entries))


def _unquoted(name: str) -> str:
    name = name.strip()
    if len(name) > 2 and name[0] == name[-1] and name[0] in "\"'":
        return name[1:-1].replace(2 * name[0], name[0]).strip()
    return name
