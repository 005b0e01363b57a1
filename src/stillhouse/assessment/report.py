"""`report.html`: one offline page, made from the run's record."""

import base64
import io
import math
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image
from torch import Tensor

from stillhouse.assessment.trade_off import trade_off
from stillhouse.progress import clock

_SHEET_CLASSES, _SHEET_COLUMNS, _THUMBNAIL = 40, 8, 64
_CHART_WIDTH, _CHART_HEIGHT = 400, 120


def picture_of(image: Tensor) -> Image.Image:
    return Image.fromarray(image.permute(1, 2, 0).squeeze(2).cpu().numpy())


def _sheet(images: Tensor, labels: Tensor, names: tuple[str, ...]) -> list[tuple[str, list[str]]]:
    def address(image: Tensor) -> str:
        picture, file = picture_of(image), io.BytesIO()
        picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
        picture.save(file, "PNG")
        return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()

    chosen = labels.unique().tolist()[:_SHEET_CLASSES]
    return [(names[label], [address(image) for image in images[labels == label][-_SHEET_COLUMNS:]]) for label in chosen]


def _chart(title: str, steps: list[int], values: list[float]) -> dict[str, Any]:
    """A line on a logarithmic scale."""
    logs = [math.log(max(value, 1e-9)) for value in values]
    low, span = min(logs), max(max(logs) - min(logs), 1e-9)
    points = [
        f"{_CHART_WIDTH * s / steps[-1]:.1f},{_CHART_HEIGHT * (1 - (v - low) / span):.1f}"
        for s, v in zip(steps, logs, strict=True)
    ]
    return {"title": title, "points": " ".join(points), "first": values[0], "last": values[-1], "steps": steps[-1]}


def render_report(record: dict[str, Any], names: tuple[str, ...], bank: tuple[Tensor, Tensor] | None) -> str:
    """`bank` holds the synthesized images and their classes, if the user asked to see them."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["clock"] = clock
    curve, counts = record["training"]["curve"], record["images"]["classes"]
    steps, losses, errors = ([point[column] for point in curve] for column in range(3))
    classes = [{"name": name} | {kind: values[i] for kind, values in counts.items()} for i, name in enumerate(names)]
    curves = {"Loss": losses, "Error in the logits": errors}
    per_class = record["schedule"]["per_class"]
    return environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8")).render(
        record,
        classes=classes,
        short=[each for each in classes if each.get("distinct", per_class) < per_class],
        changes=Counter(layer["change"].partition(",")[0].partition(" to rank")[0] for layer in record["layers"]),
        charts=[_chart(title, steps, values) for title, values in curves.items() if len(steps) > 1],
        trade_off=trade_off(record),
        sheet=_sheet(*bank, names) if bank else None,
    )
