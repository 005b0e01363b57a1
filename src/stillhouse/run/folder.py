"""The folder of a run: one process at a time, nothing overwritten, and no file ever half written."""

import io
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from stillhouse.errors import InputError, first_line
from stillhouse.models.storage import FORMAT, file_inside

RECORD_FILE, ONNX_FILE, REPORT_FILE = "run.json", "student.onnx", "report.html"
_WORK = ".unfinished"


def write_atomically(path: Path, content: bytes | memoryview, mode: int = 0o666) -> None:
    partial = path.with_name(f".{path.name}.partial")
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
        self._checkpoint = path / _WORK / "checkpoint.pt"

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

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """On leaving, the work folder stays only if it holds a checkpoint that `--resume` could use."""
        work, existed = self.path / _WORK, self.path.exists()
        if existed and not self.path.is_dir():
            raise InputError(f"--out {self.path} is a file, not a folder")
        if self.is_finished() and not resume:
            raise InputError(f"{self.path} already holds a finished run: choose another --out")
        if work.is_symlink():
            raise InputError(f"{work} is a link, not a run's own folder")
        try:
            if existed and not work.exists() and not self.is_finished() and any(self.path.iterdir()):
                raise InputError(f"the folder {self.path} is not empty: choose another --out")
            work.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = FileLock(work / "lock", blocking=False)
            lock.acquire()
        except Timeout as error:
            raise InputError(f"another process is using {self.path}") from error
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}") from error
        try:
            if self._checkpoint.exists() and not resume:
                raise InputError(f"{self.path} holds an unfinished run: add --resume, or choose another --out")
            yield
        finally:
            lock.release()
            if self.is_finished() or not self._checkpoint.exists():
                shutil.rmtree(work)
            if not existed:
                with suppress(OSError):
                    self.path.rmdir()
