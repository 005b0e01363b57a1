"""Time what users call, from the command line and from Python, and print a Markdown table. Use a quiet machine.

python benchmarks/timings.py
python benchmarks/timings.py --teachers small --counts 100 --repeats 1
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import stillhouse
from stillhouse import demo
from stillhouse.models.classifier import Description
from stillhouse.runtime.sessions import open_session
from stillhouse.settings.options import flag

TEACHERS: dict[str, tuple[str, dict[str, Any]]] = {
    "small": (demo.TEACHER, demo.TEACHER_OPTIONS),
    "large": ("timm:resnet18.a1_in1k", {}),
}
BARE_BATCH = 16
Row = tuple[str, float | None, float | None, str]


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def fastest(repeats: int, *works: Callable[[], object]) -> list[float]:
    """The works take turns, so that a slow spell of the machine falls on all of them."""
    rounds = [[seconds(work) for work in works] for _ in range(repeats)]
    return [min(times) for times in zip(*rounds, strict=True)]


def python(*arguments: object) -> None:
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)


command = partial(python, "-m", "stillhouse")


def flags(options: dict[str, Any]) -> list[str]:
    spelt = {name: "x".join(map(str, value)) if isinstance(value, tuple) else value for name, value in options.items()}
    return [f"{flag(name)}={value}" for name, value in spelt.items()]


def write_images(folder: Path, images: int, model: Description) -> None:
    """Smooth JPEGs, somewhat larger than the input, in folders named by class index."""
    random, side = np.random.default_rng(0), round(1.25 * max(model.input_shape))
    for index in range(images):
        home = folder / f"{index % model.class_count:06}"
        home.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(random.integers(256, size=(12, 12, 3), dtype=np.uint8))
        coarse.resize((side, side), Image.Resampling.BICUBIC).save(home / f"{index}.jpg", quality=90)


def bare_loop(onnx_file: Path, folder: Path, model: Description) -> float:
    """Top-1 by Pillow and ONNX Runtime alone, for the square images of `write_images`."""
    session, files = open_session(onnx_file), sorted(folder.glob("*/*.jpg"))
    (channels, side, _), resize = model.input_shape, model.framing.resize
    size = resize if isinstance(resize, int) else side
    resampling, margin = Image.Resampling[model.framing.interpolation.upper()], round((size - side) / 2)
    hits = 0
    for start in range(0, len(files), BARE_BATCH):
        batch, pixels = files[start : start + BARE_BATCH], []
        for file in batch:
            picture = Image.open(file).convert("L" if channels == 1 else "RGB").resize((size, size), resampling)
            pixels.append(np.atleast_3d(picture.crop((margin, margin, margin + side, margin + side))))
        (logits,) = session.run(None, {"image": np.stack(pixels).transpose(0, 3, 1, 2) / np.float32(255)})
        hits += int((logits.argmax(1) == [int(file.parent.name) for file in batch]).sum())
    return 100 * hits / len(files)


def start_up_rows(repeats: int) -> Iterator[Row]:
    bare, ours = partial(python, "-c", "import torch, onnxruntime"), partial(python, "-c", "import stillhouse.api")
    helping, importing, libraries = fastest(repeats, partial(command, "--help"), ours, bare)
    yield "`--help`", helping, None, ""
    yield "import the interface", None, importing, f"PyTorch and ONNX Runtime alone: {libraries:.2f}"


def teacher_rows(name: str, counts: list[int], repeats: int, work: Path) -> Iterator[Row]:
    teacher, options = TEACHERS[name]
    run, fresh = work / "run", (work / f"file{number}.onnx" for number in count())

    def row(title: str, from_shell: Callable[[], object], from_python: Callable[[], object]) -> Row:
        shell, inside = fastest(repeats, from_shell, from_python)
        return title, shell, inside, ""

    # This also downloads the teacher and imports its library, before any timing.
    model = stillhouse.inspect(teacher, **options).description
    yield row(
        "`inspect`",
        partial(command, "inspect", teacher, *flags(options)),
        partial(stillhouse.inspect, teacher, **options),
    )

    job = options | {"shrink": 2, "steps": 1}
    shell = seconds(partial(command, "distill", teacher, *flags(job), "--out", run))
    inside = seconds(partial(stillhouse.distill, teacher, out=work / "from-python", quiet=True, **job))
    yield "`distill --steps 1`", shell, inside, ""
    phases = [json.loads((folder / "run.json").read_bytes())["seconds"] for folder in (run, work / "from-python")]
    for phase, spent in phases[0].items():
        yield f"of which {phase}", spent, phases[1].get(phase), ""

    yield row(
        "`export --batch 1`",
        lambda: command("export", run, "--batch=1", "--out", next(fresh)),
        lambda: stillhouse.export(run, batch=1, out=next(fresh)),
    )
    for images in counts:
        write_images(folder := work / f"images{images}", images, model)
        shell, inside, bare = fastest(
            repeats,
            partial(command, "evaluate", run, folder),
            partial(stillhouse.evaluate, run, folder, quiet=True),
            partial(bare_loop, run / "student.onnx", folder, model),
        )
        yield f"`evaluate`, {images:,} images", shell, inside, f"{inside / bare:.2f} times the bare loop's {bare:.2f}"
        yield row(
            f"`predict`, {images:,} images",
            partial(command, "predict", run, folder),
            partial(stillhouse.predict, run, folder, quiet=True),
        )


def show(teacher: str, rows: Iterator[Row]) -> None:
    for title, *times, remark in rows:
        cells = [teacher, title, *("" if each is None else f"{each:.2f}" for each in times), remark]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--teachers", nargs="+", choices=TEACHERS, default=list(TEACHERS))
    parser.add_argument("--counts", nargs="+", type=int, default=[100, 5000], help="numbers of image files")
    parser.add_argument("--repeats", type=int, default=2, help="the fastest is shown; distill runs once")
    arguments = parser.parse_args()
    print("| Teacher | Call | Command line (s) | Python (s) | |\n|---|---|--:|--:|---|")
    show("", start_up_rows(arguments.repeats))
    for name in arguments.teachers:
        with tempfile.TemporaryDirectory() as work:
            show(name, teacher_rows(name, arguments.counts, arguments.repeats, Path(work)))


if __name__ == "__main__":
    main()
