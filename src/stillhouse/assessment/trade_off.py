"""The report's chart of speed against the expected loss, as positions in an SVG."""

import math
from typing import Any

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 470, 14, 214
_SPEEDS = (1, 1.5, 2, 3, 5, 7, 10, 15, 20, 30, 50, 100, 200, 500)


def trade_off(record: dict[str, Any]) -> dict[str, Any]:
    rows = [row | {"kind": "alternative"} for row in record["alternatives"] if not row["chosen"]]
    rows += [row | {"kind": "shipped" if row["chosen"] else "candidate"} for row in record["candidates"]]
    rows.sort(key=lambda row: row["chosen"])
    timed = [row for row in rows if row["speedup"]]
    slowest, fastest = min(1, *(r["speedup"] for r in timed)), 1.15 * max(1.5, *(r["speedup"] for r in timed))
    step = next(step for step in (1, 2, 5, 10, 20) if 5 * step >= max(row["loss"] for row in timed))

    def x(speedup: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * math.log(speedup / slowest) / math.log(fastest / slowest), 1)

    def y(loss: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * min(loss / (5 * step), 1), 1)

    return {
        "rows": rows[::-1],
        "points": [row | {"x": x(row["speedup"]), "y": y(row["loss"]), "high": y(row["loss_high"])} for row in timed],
        "speeds": [(x(speed), speed) for speed in _SPEEDS if speed <= fastest],
        "losses": [(y(level), level) for level in range(0, 5 * step + 1, step)],
    }
