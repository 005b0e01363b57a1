"""The errors that are told in a line or two, without a traceback."""


class InputError(ValueError):
    """The input is at fault. The message names the cause; the command line exits with status 2."""


class DivergedError(RuntimeError):
    """Training blew up, and no student was saved."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
