"""What a user gets alone: the teacher at a smaller image size, in float or in ONNX Runtime's own int8."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import onnx
import timm
import torch
import torch.nn.functional as F
from onnxruntime.quantization import (
    CalibrationDataReader,
    QuantType,
    quant_pre_process,
    quantize_dynamic,
    quantize_static,
)
from PIL import Image

from jobs import DATA, WORK
from stillhouse.runtime.onnx_file import quietly
from stillhouse.runtime.target import Target, steady_latencies
from tables import MOST_LOST

HOPELESS = 6.0


@dataclass(frozen=True)
class Point:
    size: int
    int8: bool
    top1: float
    file: str


def read(files: list[Path], side: int) -> torch.Tensor:
    pictures = [Image.open(file).convert("RGB").resize((side, side), Image.Resampling.BICUBIC) for file in files]
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2)


class _Photographs(CalibrationDataReader):
    def __init__(self, images: torch.Tensor) -> None:
        self.feeds = iter({"image": image[None].numpy()} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


class Rival:
    def __init__(
        self, name: str, model: str, images: list[Path], labels: list[int], runtime: str = "onnxruntime"
    ) -> None:
        """`model` is a name that timm knows. Files and scores are kept, and only the timing is done again."""
        self.model, self.folder = model, WORK / "rival" / name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.target = Target(runtime=runtime)
        # The runtimes share the files, and each has its own scores.
        scores = self.folder / ("points.json" if runtime == "onnxruntime" else f"points.{runtime}.json")
        if not scores.exists():
            scores.write_text(json.dumps([asdict(point) for point in self._score(images, labels)]))
        self.points = [Point(**point) for point in json.loads(scores.read_text())]
        self.teacher = self.points[0]

    def speedups(self, files: list[Path]) -> list[float]:
        """Each in turns with the float teacher, as PyTorch exports it."""
        teacher = self.target.runner(onnx.load(self.folder / self.teacher.file))
        pairs = [steady_latencies([teacher, self.target.runner(onnx.load(file))], 1.0) for file in files]
        return [round(theirs / ours, 2) for theirs, ours in pairs]

    def measure(self) -> list[dict[str, float]]:
        speedups = [1.0, *self.speedups([self.folder / point.file for point in self.points[1:]])]
        return [
            {"size": p.size, "int8": p.int8, "speedup": speedup, "lost": round(self.teacher.top1 - p.top1, 2)}
            for p, speedup in zip(self.points, speedups, strict=True)
        ]

    def _score(self, files: list[Path], labels: list[int]) -> list[Point]:
        config = timm.create_model(self.model, pretrained=True).pretrained_cfg
        full, (mean, std) = config["input_size"][1], (torch.tensor(config[k]).view(3, 1, 1) for k in ("mean", "std"))
        test, photographs = read(files, full), read(sorted((DATA / "imagenet-sample").glob("*.jpg"))[::15][:32], full)

        def prepared(images: torch.Tensor, size: int) -> torch.Tensor:
            return ((F.interpolate(images / 255, size, mode="bilinear", antialias=True) - mean) / std).contiguous()

        def point(size: int, int8: bool, file: Path) -> Point:
            session = self.target.engine.session(onnx.load(file), (1, 3, size, size), torch.get_num_threads())
            answers = [session(prepared(x[None], size).numpy()).argmax() for x in test]
            return Point(size, int8, round(100 * float(np.mean(np.equal(answers, labels))), 2), file.name)

        points, step = [], 16 if full <= 128 else 32
        for size in range(full, step, -step):
            plain, quantised = self._files(size, prepared(photographs, size))
            eight = point(size, True, quantised)
            # In ONNX Runtime the float file is slower, so it counts only where int8 loses too much.
            if not points or self.target.runtime != "onnxruntime" or points[0].top1 - eight.top1 > MOST_LOST:
                points.append(point(size, False, plain))
            points.append(eight)
            if points[0].top1 - max(each.top1 for each in points if each.size == size) > HOPELESS:
                break
        return points

    def _files(self, size: int, photographs: torch.Tensor) -> tuple[Path, Path]:
        module = timm.create_model(self.model, pretrained=True).eval()
        is_transformer = isinstance(module, timm.models.VisionTransformer)
        if is_transformer:
            module.set_input_size((size, size))
        plain, ready, quantised = (self.folder / f"{size}{tag}.onnx" for tag in ("", ".ready", ".int8"))
        if quantised.exists():
            return plain, quantised
        with quietly():
            example = (torch.zeros(1, 3, size, size),)
            torch.onnx.export(module, example, plain, input_names=["image"], external_data=False, verbose=False)
            quant_pre_process(plain, ready, skip_symbolic_shape=True)
            if is_transformer:
                quantize_dynamic(ready, quantised, op_types_to_quantize=["MatMul"], weight_type=QuantType.QInt8)
            else:
                reader = _Photographs(photographs)
                quantize_static(ready, quantised, reader, per_channel=True, activation_type=QuantType.QUInt8)
        ready.unlink()
        return plain, quantised
