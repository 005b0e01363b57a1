"""CSV files that give each image file a label."""

import csv
import io
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from stillhouse.assessment.label_matching import loosely
from stillhouse.errors import InputError
from stillhouse.settings.text import read_text

_LABEL_HEADINGS = {"label", "labels", "class", "class name", "category", "target"}
_PREDICTION_HEADINGS = {"pred", "preds", "predicted", "prediction", "predictions"}

_Rows = list[tuple[int, list[str]]]  # Each with the line on which it starts.
_Finder = Callable[[str], set[Path]]


def read_table(table: Path, files: list[Path]) -> list[str]:
    """The label of each file."""
    named_by = _finder(files, table.parent)
    rows = _read_rows(table, named_by)
    file_column = _file_column(rows, named_by)
    start = next((index for index, (_, row) in enumerate(rows) if named_by(row[file_column])), None)
    if start is None or len(rows[0][1]) < 2:
        raise InputError(f"{table} should have a column of image files from its folder, and a column of labels")
    if start and Path(rows[start - 1][1][file_column]).suffix:
        start -= 1  # No heading, but a missing file.
    heading, body = rows[start - 1][1] if start else [""] * len(rows[0][1]), rows[start:]
    label_column = _label_column(table, heading, body, file_column)
    # An unquoted comma in a label spills its end into a column that has no heading.
    spill = slice(label_column + 1, None if any(heading) and not any(heading[label_column + 1 :]) else 0)

    labelled: dict[Path, str] = {}
    for line, row in body:
        name, label, matches = row[file_column], row[label_column], named_by(row[file_column])
        if "\n" in name + label:
            raise InputError(f"{table}, line {line}: a quotation mark is not closed")
        if len(matches) != 1:
            problem = "could be several images" if matches else "is not an image in its folder"
            raise InputError(f"{table}, line {line}: {name!r} {problem}")
        if not label or any(row[spill]) or labelled.setdefault(min(matches), label) != label:
            raise InputError(f"{table}, line {line}: {name!r} needs exactly one label")
    if unlabelled := [file for file in files if file not in labelled]:
        raise InputError(f"{table} has no label for {len(unlabelled)} image(s), first {unlabelled[0].name}")
    return [labelled[file] for file in files]


def _finder(files: list[Path], folder: Path) -> _Finder:
    """The files that a cell could mean: by their path in the folder, their name or their stem."""
    spelt, depth = defaultdict(set), len(folder.parts)
    for file in files:
        for spelling in ("/".join(file.parts[depth:]), file.name, file.stem):
            spelt[unicodedata.normalize("NFC", spelling)].add(file)
    return lambda cell: spelt.get(unicodedata.normalize("NFC", cell.replace("\\", "/").removeprefix("./")), set())


def _read_rows(table: Path, named_by: _Finder) -> _Rows:
    """The rows that are not empty, all of one width, split by whichever delimiter reveals the most files."""
    text = read_text(table)

    def split(delimiter: str) -> tuple[_Rows, str | None]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows, line = [], 1
        try:
            for row in reader:
                rows.append((line, [cell.strip() for cell in row]))
                line = reader.line_num + 1
        except csv.Error as error:
            return rows, f"{table}, line {line} is not valid CSV (is a quotation mark not closed?): {error}"
        return rows, None

    def files_named(reading: tuple[_Rows, str | None]) -> int:
        return sum(len(row) > 1 and any(map(named_by, row)) for _, row in reading[0])

    rows, problem = max(map(split, ",;\t"), key=files_named)
    if problem:
        raise InputError(problem)
    width = max((len(row) for _, row in rows), default=0)
    return [(line, row + [""] * (width - len(row))) for line, row in rows if any(row)]


def _file_column(rows: _Rows, named_by: _Finder) -> int:
    def likeness_to_files(column: int) -> tuple[bool, int]:
        """Labels and row numbers such as "3" may be files' stems too, but have no suffix, and labels repeat."""
        cells = {row[column] for _, row in rows if named_by(row[column])}
        return any(file.stem != cell for cell in cells for file in named_by(cell)), len(cells)

    return max(range(len(rows[0][1]) if rows else 0), key=likeness_to_files, default=0)


def _label_column(table: Path, heading: list[str], body: _Rows, file_column: int) -> int:
    others = [c for c in range(len(heading)) if c != file_column and any(row[c] for _, row in body)]
    columns = [c for c in others if loosely(heading[c]) in _LABEL_HEADINGS] or others
    if len(columns) != 1:
        raise InputError(f"cannot tell which column of {table} holds the labels: head it 'label'")
    if _PREDICTION_HEADINGS.intersection(loosely(title := heading[columns[0]]).split()):
        raise InputError(f"the column {title!r} of {table} looks like a model's answers: if it is not, head it 'label'")
    return columns[0]
