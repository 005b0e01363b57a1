"""Shows the phase and the time left, on standard error."""

import time
from types import TracebackType

from rich.console import Console
from rich.status import Status
from rich.text import Text

_SECONDS_BETWEEN_LINES = 15


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes}:{seconds:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


class Progress:
    """One live line on a terminal. Elsewhere, a plain line for each phase and every so often."""

    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        spinner = "line" if self._console.options.ascii_only else "dots"
        live = self._console.is_terminal and not quiet
        self._status = Status("", console=self._console, spinner=spinner) if live else None
        self._phase, self._printed = "", 0.0

    def __enter__(self) -> "Progress":
        if self._status:
            self._status.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._status:
            self._status.stop()

    def show(self, phase: str, seconds_left: float | None = None, detail: str = "") -> None:
        left = "" if seconds_left is None else f"{clock(seconds_left)} left"
        line = ", ".join(part for part in (phase, detail, left) if part)
        if self._status:
            self._status.update(Text(line))
        elif phase != self._phase or time.monotonic() - self._printed > _SECONDS_BETWEEN_LINES:
            self._console.print(line)
            self._printed = time.monotonic()
        self._phase = phase

    def note(self, text: str) -> None:
        self._console.print(text)
