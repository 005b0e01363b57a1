"""The command line. Commands import their work when they run, so that `--help` needs no PyTorch."""

import io
import json as json_module
import os
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter
from pydantic import ValidationError

from stillhouse.errors import DivergedError, InputError
from stillhouse.settings.options import PreviewOptions, Settings, TeacherOptions, explained
from stillhouse.settings.presets import resolve_settings

app = App(
    name="stillhouse",
    help="Make a trained image classifier smaller and faster without its training data.",
    help_format="plaintext",
    default_parameter=Parameter(negative_iterable=(), negative_none=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
Switch = Annotated[bool, Parameter(negative=())]
ModelOptions = Annotated[TeacherOptions | None, Parameter(name="*")]


def _given(options: TeacherOptions | None) -> dict[str, Any]:
    return {name: getattr(options, name) for name in options.model_fields_set} if options else {}


def _printable(lines: list[str]) -> str:
    # A class name must not steer the terminal.
    return "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in line).rstrip() for line in lines)


def _show(lines: list[str]) -> None:
    print(_printable(lines))


def _show_json(value: Any) -> None:
    print(json_module.dumps(value, indent=1, default=asdict))


@app.command
def distill(
    teacher: str,
    /,
    *,
    out: Path,
    config: Path | None = None,
    options: Annotated[Settings | None, Parameter(name="*")] = None,
) -> int:
    """Make a smaller, faster student of a teacher.

    Args:
        teacher: timm:NAME, hf:NAME, torchvision:NAME, builtin:NAME, file.py:factory, module:factory, an .onnx file
            or an earlier run.
        out: A new folder for the student and its report.
        config: A TOML file of these options. The command line wins over it.
    """
    started, settings = time.perf_counter(), resolve_settings(_given(options), config)
    from stillhouse import api, summaries
    from stillhouse.run.advice import next_step
    from stillhouse.training.ranks import is_first_process

    run = api.distill_with(teacher, None, out, settings, started)
    if is_first_process():
        # The record hides where the user keeps things, so its own command might not run from here.
        _show(summaries.of_run(run, next_step(run.estimate, teacher, settings, run.speedup, out)))
    if not run.meets_min_agreement:
        asked = "--min-agreement" if run.min_agreement == settings.min_agreement else "--target-agreement"
        print(f"stillhouse: the estimate's low end is under {asked} {run.min_agreement:g}", file=sys.stderr)
        return 3
    if run.estimate.verdict == "failed":
        print("stillhouse: the student has probably failed. Its files are written all the same", file=sys.stderr)
        return 3
    return 0


@app.command
def preview(
    teacher: str, /, *, json: Switch = False, options: Annotated[PreviewOptions | None, Parameter(name="*")] = None
) -> None:
    """Show what each speed would cost, before any training.

    Args:
        teacher: A teacher in any form.
        json: Print JSON.
    """
    from stillhouse import api, summaries

    rows = api.preview(teacher, **_given(options))
    _show_json(rows) if json else _show(summaries.of_preview(rows))


@app.command
def evaluate(
    model: str,
    data: Path,
    /,
    *,
    teacher: str | None = None,
    teacher_weights: Path | None = None,
    ignore_labels: Switch = False,
    max_loss: float | None = None,
    min_agreement: float | None = None,
    json: Switch = False,
    quiet: Switch = False,
    options: ModelOptions = None,
) -> int:
    """Score a model on images that you hold.

    Args:
        model: A run, an ONNX file, or a teacher in any form.
        data: Class folders, a folder with a CSV of labels, or an .npz. With --teacher, labels are optional.
        teacher: Also measure the loss against this model, in points, and the agreement with it.
        teacher_weights: The weights of --teacher, where --weights are those of MODEL.
        ignore_labels: Only compare with --teacher, whatever the folders are called.
        max_loss: Exit with status 3 if more points than this are lost against --teacher.
        min_agreement: Exit with status 3 if the agreement with --teacher is under this percentage.
        json: Print JSON.
        quiet: Show no progress.
    """
    from stillhouse import api, summaries

    scores = api.evaluate(
        model,
        data,
        teacher=teacher,
        teacher_weights=teacher_weights,
        ignore_labels=ignore_labels,
        max_loss=max_loss,
        min_agreement=min_agreement,
        quiet=quiet,
        **_given(options),
    )
    _show_json(scores) if json else _show(summaries.of_scores(scores))
    for failure in scores.failures:
        print(f"stillhouse: {failure}", file=sys.stderr)
    return 0 if scores.passed else 3


@app.command
def predict(
    model: str,
    /,
    *images: Path,
    top: int = 5,
    json: Switch = False,
    quiet: Switch = False,
    options: ModelOptions = None,
) -> None:
    """Classify image files.

    Args:
        model: A run, an ONNX file, or a teacher in any form.
        images: Image files, folders of them, or one .npz.
        top: How many classes to show for each.
        json: Print JSON.
        quiet: Show no progress.
    """
    from stillhouse import api, summaries

    predictions = api.predict(model, images[0] if len(images) == 1 else images, top=top, quiet=quiet, **_given(options))
    _show_json(predictions) if json else _show(summaries.of_predictions(predictions))


@app.command
def inspect(teacher: str, /, *, json: Switch = False, options: ModelOptions = None) -> None:
    """Show what was understood of a teacher: input, classes, cost, and what can be cut.

    Args:
        teacher: A teacher in any form.
        json: Print JSON.
    """
    from stillhouse import api, summaries

    found = api.inspect(teacher, **_given(options))
    _show_json(found) if json else _show(summaries.of_inspection(found))


@app.command
def export(
    run: Path,
    /,
    *,
    int8: Annotated[bool | None, Parameter(name="--int8", negative="--no-int8")] = None,
    symmetric: Switch = False,
    own_size: Switch = False,
    opset: int | None = None,
    batch: int | None = None,
    like_teacher: Switch = False,
    out: Path | None = None,
) -> None:
    """Add another ONNX file to a run.

    Args:
        run: A finished run.
        int8: In eight bits, or in float. By default, as student.onnx is.
        symmetric: Int8 as TensorRT wants it: signed, every zero point 0, every range fixed.
        own_size: Take images at the size that the student works at, with no resize inside.
        opset: The ONNX opset. The default is 18.
        batch: Fix the number of images that the file takes.
        like_teacher: Take and give what the teacher does, as a drop-in file.
        out: Where to write. By default in the run, under a name such as student.int8.onnx.
    """
    from stillhouse import api, summaries

    _show(
        summaries.of_export(
            api.export(
                run,
                int8=int8,
                symmetric=symmetric,
                own_size=own_size,
                opset=opset,
                batch=batch,
                like_teacher=like_teacher,
                out=out,
            ),
            int8,
        )
    )


@app.command
def demo(*, out: Path = Path("stillhouse-demo"), budget: str = "2m") -> None:
    """Distil the bundled Fashion-MNIST teacher, offline, and score the result.

    Args:
        out: A new folder for the student.
        budget: The time to spend.
    """
    from stillhouse import summaries
    from stillhouse.demo import run_demo

    run, scores = run_demo(out, budget)
    _show(summaries.of_run(run, scores=scores))


def run(arguments: list[str]) -> int:
    """The exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Class names and paths can hold characters that the terminal's encoding lacks.
            stream.reconfigure(errors="backslashreplace")
    try:
        return app(arguments, exit_on_error=False, print_error=False) or 0
    except CycloptsError as error:
        status, message = 2, explained(error.__cause__) if isinstance(error.__cause__, ValidationError) else str(error)
    except InputError as error:
        status, message = 2, str(error)
    except DivergedError as error:
        status, message = 1, str(error)
    except OSError as error:
        status, message = 1, f"{error}. If a run was under way, mend that and add --resume"
    except KeyboardInterrupt:
        status, message = 130, "interrupted. If a run was under way, add --resume to go on with it"
    print(_printable(f"stillhouse: {message}".split("\n")), file=sys.stderr)
    return status


def _under_torchrun(status: int) -> int:
    """It exits with 1 whatever a process exits with, and stops the others as soon as one has failed."""
    from stillhouse.training.ranks import is_first_process

    if not is_first_process():
        # The first process may still be printing the figures.
        return 0 if status == 3 else status
    print(f"stillhouse: the exit status is {status}, which torchrun turns into 1", file=sys.stderr)
    return status


def main() -> None:
    status = run(sys.argv[1:])
    sys.exit(_under_torchrun(status) if status > 1 and "TORCHELASTIC_RUN_ID" in os.environ else status)
