"""Paths as a run's record shows them. It gets passed around, so it must not tell where the user keeps things."""

import os
import re
from pathlib import Path
from typing import Any

from stillhouse.settings.options import Settings

_LIBRARY_PREFIX = re.compile(r"(timm:(local-dir:)?|hf:)?")


def shareable_path(path: Path) -> Path:
    """A relative path stays. An absolute one starts from the working folder or, outside it, keeps its last name."""
    if not path.is_absolute():
        return path
    path, here = Path(os.path.normpath(path)), Path.cwd()
    # From / or /home, the way down would still spell out the user's name.
    is_above_homes = here == here.parent or here in Path(os.path.expanduser("~")).parents
    return path.relative_to(here) if path.is_relative_to(here) and not is_above_homes else Path(path.name)


def shareable_spec(spec: str) -> str:
    """Of a model's name, which may hold a path: `timm:FOLDER`, `FILE.py:factory`, a run or an ONNX file."""
    prefix, rest = _split(spec)
    return prefix + str(shareable_path(Path(rest))) if Path(rest).is_absolute() else spec


def shareable_settings(settings: Settings) -> Settings:
    changes = {name: _shareable(value) for name, value in settings if holds_paths(value)}
    return settings.model_copy(update=changes | {"student": settings.student and shareable_spec(settings.student)})


def holds_paths(value: Any) -> bool:
    return isinstance(value, Path) or (isinstance(value, tuple) and any(map(holds_paths, value)))


def last_name(spec: str) -> str:
    """What every spelling of a path, or of a model's name, has in common."""
    prefix, rest = _split(spec)
    return prefix + os.path.basename(os.path.abspath(rest))


def _shareable(value: Path | tuple[Path, ...]) -> Path | tuple[Path, ...]:
    return shareable_path(value) if isinstance(value, Path) else tuple(map(shareable_path, value))


def _split(spec: str) -> tuple[str, str]:
    rest = _LIBRARY_PREFIX.sub("", spec, count=1)
    return spec.removesuffix(rest), rest
