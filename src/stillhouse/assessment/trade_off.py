"""The report's chart of speed against agreement, as positions in an SVG."""

import math
from typing import Any

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 470, 14, 214
_SPEEDS = (1, 1.5, 2, 3, 5, 7, 10, 15, 20, 30, 50, 100, 200, 500)


def trade_off(record: dict[str, Any]) -> dict[str, Any]:
    shipped = record["estimate"] | {"speedup": record["speedup"], "cuts": record["cuts"]}
    kinds = {"alternative": record["alternatives"], "candidate": record["candidates"], "shipped": [shipped]}
    rows = [row | {"kind": kind} for kind, each in kinds.items() for row in each]
    timed = [row for row in rows if row["speedup"]]
    slowest, fastest = min(1, *(r["speedup"] for r in timed)), 1.15 * max(1.5, *(r["speedup"] for r in timed))
    lowest = min(80, 10 * math.floor(min(row["low"] for row in timed) / 10))

    def x(speedup: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * math.log(speedup / slowest) / math.log(fastest / slowest), 1)

    def y(agreement: float) -> float:
        return round(_TOP + (_BOTTOM - _TOP) * (100 - agreement) / (100 - lowest), 1)

    return {
        "rows": rows[::-1],
        "points": [
            r | {"x": x(r["speedup"]), "y": y(r["agreement"]), "ends": (y(r["low"]), y(r["high"]))} for r in timed
        ],
        "speeds": [(x(speed), speed) for speed in _SPEEDS if speed <= fastest],
        "agreements": [(y(level), level) for level in range(100, lowest - 1, -5 if lowest >= 70 else -20)],
    }
