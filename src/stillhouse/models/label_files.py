"""Files of class names."""

from pathlib import Path

from stillhouse.settings.text import read_text


def read_labels(path: Path) -> tuple[str, ...]:
    return tuple(line.strip() for line in read_text(path).splitlines() if line.strip())
