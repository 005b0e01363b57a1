"""The field jobs, with the rival measured beside them.

python benchmarks/field.py solar clothes hands hands-mobile tiles boards --line no-options 50-images
"""

import argparse
import json
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import timm
import torch

import stillhouse
from jobs import DATA, LEAST_SECONDS, PASSES, WORK, alone
from own_teachers import IMAGENET, OWN, copy_published, fine_tune, job_of
from rival import Rival, read
from tables import LINES, estimate_of, publish, rivals_best, save_result

JOBS = ("solar", "clothes", "hands", "hands-mobile", "tiles", "boards", *OWN, *IMAGENET)
OPENVINO_SPEEDS = {"solar": 6.0, "hands": 3.0}


def teacher_folder(name: str) -> Path:
    return WORK / "field" / name if name in OWN | IMAGENET else DATA / "field" / name / "teacher"


def images_folder(name: str) -> Path:
    if name in IMAGENET:
        return WORK / "field/imagenet"
    return DATA / "field" / job_of(name)


def rival_teacher(name: str) -> Path:
    """The teacher's folder, which is made first if it is one of our own."""
    if name in OWN | IMAGENET and not teacher_folder(name).exists():
        alone(fine_tune if name in OWN else copy_published, name)
    return teacher_folder(name)


def rival_of(name: str, runtime: str = "onnxruntime") -> Rival:
    classes = json.loads((rival_teacher(name) / "config.json").read_text())["label_names"]
    files = sorted(images_folder(name).glob("test/*/*.jpg"))
    labels = [classes.index(file.parent.name) for file in files]
    return Rival(name, f"local-dir:{teacher_folder(name)}", files, labels, runtime)


@torch.no_grad()
def seconds_per_pass(name: str) -> float:
    module = timm.create_model(f"local-dir:{teacher_folder(name)}", pretrained=True).eval()
    module = module.to(memory_format=torch.channels_last)
    images = torch.randn(16, *module.pretrained_cfg["input_size"]).contiguous(memory_format=torch.channels_last)
    module(images)
    began, seen = time.monotonic(), 0
    while time.monotonic() - began < 10:
        module(images)
        seen += len(images)
    return (time.monotonic() - began) / seen


def some_images(name: str, count: int) -> Path:
    """Of the training images, which have no labels."""
    folder, files = WORK / "field" / f"{name}-{count}", sorted(images_folder(name).glob("unlabelled/*.jpg"))
    folder.mkdir(parents=True, exist_ok=True)
    for index in np.random.default_rng(0).permutation(len(files))[:count]:
        shutil.copyfile(files[index], folder / files[index].name)
    return folder


def distil(teacher: str, out: Path, options: dict[str, Any]) -> dict[str, Any]:
    return stillhouse.distill(teacher, out=out, quiet=True, save_start=True, **options).record


def measure(name: str, line: str, rival: Rival, to_beat: float, options: dict[str, Any]) -> dict[str, Any]:
    teacher, out = f"timm:{teacher_folder(name)}", WORK / "runs" / f"{name}-{line}"
    shutil.rmtree(out, ignore_errors=True)
    if multiple := LINES[line].times_the_rival:
        options = options | {"speedup": round(multiple * to_beat, 2)}
    if LINES[line].images:
        options = options | {"images": some_images(name, LINES[line].images)}
    if line == "openvino":
        options = options | {"runtime": line, "speedup": OPENVINO_SPEEDS.get(name, round(1.5 * to_beat, 2))}
    if line == "check-images":
        options = options | {"check_images": some_images(name, 150), "target_agreement": 93}
    if line == "folded-onnx":
        config = json.loads((teacher_folder(name) / "config.json").read_text())
        options = options | {key: config["pretrained_cfg"][key] for key in ("mean", "std")}
        teacher, options = str(rival.folder / rival.teacher.file), options | {"labels": config["label_names"]}
    record = alone(distil, teacher, out, options)

    files = sorted(images_folder(name).glob("test/*/*.jpg"))
    labels, truth = np.array([file.parent.name for file in files]), teachers_answers(name, files)
    ours, start = (answers(each / "student.onnx", files, rival) for each in (out, out / "start"))
    lost = [round(100 * float(np.mean(truth == labels) - np.mean(each == labels)), 2) for each in (ours, start)]
    defects = labels != "free"
    passed = [round(100 * float(np.mean(each[defects] == "free")), 1) for each in (truth, ours)]
    return {
        "defects_passed": None if defects.all() else passed,
        "asked": options.get("speedup"),
        "speedup": rival.speedups([out / "student.onnx"])[0],
        "stated_speedup": record["speedup"],
        "lost": lost[0],
        "start_lost": lost[1],
        "agreement": round(100 * float(np.mean(ours == truth)), 1),
        "start_agreement": round(100 * float(np.mean(start == truth)), 1),
        "estimate": estimate_of(record),
        "cuts": record["cuts"],
        "seconds": record["seconds"],
        "steps": record["training"]["steps"],
    }


def teachers_answers(name: str, files: list[Path]) -> np.ndarray:
    kept = WORK / "rival" / name / "answers.json"
    if not kept.exists():
        predictions = stillhouse.predict(f"timm:{teacher_folder(name)}", files, top=1, quiet=True)
        kept.write_text(json.dumps([each.top[0].label for each in predictions]))
    return np.array(json.loads(kept.read_text()))


def answers(student: Path, files: list[Path], rival: Rival) -> np.ndarray:
    """In the rival's runtime. The test images already have the teacher's size."""
    described = json.loads(student.with_name("model.json").read_text())
    logits = rival.target.logits(onnx.load(student), read(files, described["input_shape"][1]))
    return np.array(described["classes"])[logits.argmax(1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--line", nargs="*", choices=LINES, default=["no-options"])
    parser.add_argument("--passes", type=int, default=PASSES)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for name in arguments.jobs:
        for line in arguments.line:
            rival = rival_of(name, line if line == "openvino" else "onnxruntime")
            points = rival.measure()
            budget = max(round(arguments.passes * alone(seconds_per_pass, name)), LEAST_SECONDS)
            result = {"job": name, "variant": line, "passes": arguments.passes, "seed": arguments.seed}
            result |= {"budget": budget, "cores": torch.get_num_threads(), "teacher_top1": rival.teacher.top1}
            options = {"budget": budget, "seed": arguments.seed}
            result |= measure(name, line, rival, rivals_best(points)["speedup"], options)
            print(json.dumps(result), flush=True)
            save_result(result | {"rival": points})
    publish()


if __name__ == "__main__":
    main()
