"""The folder of a run: one process at a time, nothing overwritten, and no file ever half written."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch
from filelock import BaseFileLock, FileLock, Timeout

from stillhouse.errors import InputError, first_line
from stillhouse.models.storage import FORMAT, file_inside

RECORD_FILE, ONNX_FILE, REPORT_FILE = "run.json", "student.onnx", "report.html"
_WORK = ".unfinished"


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def write_atomically(path: Path, content: bytes | memoryview, mode: int = 0o666) -> None:
    partial = _partial(path)
    try:
        partial.unlink(missing_ok=True)
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_record(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads(file_inside(folder, RECORD_FILE).read_bytes())
        if record["format"] > FORMAT:
            raise InputError(f"{folder} has format {record['format']}, and this release reads {FORMAT}: upgrade it")
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / RECORD_FILE} is damaged: {first_line(error)}") from error
    return record


class RunFolder:
    """A run is finished once it has its `run.json`, which is written last."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._work = path / _WORK
        self._checkpoint, self._lock = self._work / "checkpoint.pt", self._work / "lock"

    def write(self, name: str, content: bytes) -> None:
        write_atomically(self.path / name, content)

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        # Through memory: writing to a full disk, PyTorch would hide the cause.
        torch.save(state, content := io.BytesIO())
        # It holds synthesized images, which can resemble the teacher's private data.
        write_atomically(self._checkpoint, content.getbuffer(), mode=0o600)

    def is_finished(self) -> bool:
        return (self.path / RECORD_FILE).exists()

    def checkpoint_file(self) -> Path | None:
        return file_inside(self.path, f"{_WORK}/{self._checkpoint.name}") if self._checkpoint.exists() else None

    def set_checkpoint_aside(self) -> None:
        """It is then never read, replaced or removed."""
        names = (self._work / f"earlier-checkpoint-{number}.pt" for number in count(1))
        self._checkpoint.rename(next(name for name in names if not os.path.lexists(name)))

    def discard_checkpoint(self) -> None:
        self._checkpoint.unlink(missing_ok=True)

    def checkpoints_set_aside(self) -> list[Path]:
        """From the run's folder."""
        return sorted(file.relative_to(self.path) for file in self._work.glob("earlier-checkpoint-*.pt"))

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """On leaving, the work folder stays only if it holds a checkpoint that someone could still use."""
        existed = self.path.exists()
        self._check_usable(resume)
        if self.is_finished() and not self._checkpoint.exists():
            yield  # Nothing will be written, and the folder may well be read-only.
            return
        lock = self._locked()
        try:
            # Again: another process may have finished here between the first look and the lock.
            self._check_usable(resume)
            if self._checkpoint.exists() and not resume:
                raise InputError(f"{self.path} holds an unfinished run: add --resume, or choose another --out")
            yield
        finally:
            # Files go while the lock is held. Afterwards the folders may be another process's, so only empty ones go.
            spent = [self._checkpoint] if self.is_finished() else []
            for file in (*spent, _partial(self._checkpoint), self._lock):
                with suppress(OSError):
                    file.unlink()
            lock.release()
            for folder in (self._work,) if existed else (self._work, self.path):
                with suppress(OSError):
                    folder.rmdir()

    def _check_usable(self, resume: bool) -> None:
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            return
        except OSError as error:
            if self.path.is_file():
                raise InputError(f"--out {self.path} is a file, not a folder") from error
            raise InputError(f"cannot write to {self.path}: {error.strerror}") from error
        if RECORD_FILE in names and not resume:
            raise InputError(f"{self.path} already holds a finished run: choose another --out")
        if names and RECORD_FILE not in names and _WORK not in names:
            raise InputError(f"the folder {self.path} is not empty: choose another --out")
        if self._work.is_symlink():
            raise InputError(f"{self._work} is a link, not a run's own folder")

    def _locked(self) -> BaseFileLock:
        # filelock gives up a lock whose file was removed before it was won, which makes removing that file safe.
        lock = FileLock(self._lock, blocking=False)
        try:
            self._work.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock.acquire()
        except Timeout as error:
            raise InputError(f"another process is using {self.path}") from error
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}") from error
        return lock
