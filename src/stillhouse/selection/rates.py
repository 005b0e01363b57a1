"""Turns signals, and the answers on any real images, into a range for a rate: of points lost, or of changed answers.

The signals give a log-normal first belief, by `calibration.json`, which `benchmarks/calibrate.py` rebuilds. Real images
then update it by Bayes' rule: a few move it little, and a few hundred overrule it.
"""

import json
import math
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, ndtr, xlog1py, xlogy

CALIBRATION_FILE = Path(__file__).with_name("calibration.json")
# Rates are fitted as log(points + OFFSET), since no test set tells a tenth of a point from none.
OFFSET = 0.5
_EDGES = np.geomspace(OFFSET, 100 + OFFSET, 1201)
_POINTS = (_EDGES[1:] + _EDGES[:-1]) / 2 - OFFSET
# What a changed answer is taken to cost at least, when judging how much a count of them shows.
_LEAST_EVENT = 0.5
# Made-up images can lie so near a border that a good student changes a third of the answers, but not six in ten.
_SURE_RUIN = 0.6**2


class Range(NamedTuple):
    """In points, at one chance in twenty, one in two, four in five and nineteen in twenty of the truth being lower."""

    low: float
    middle: float
    likely: float
    high: float


@cache
def stored_calibration() -> dict[str, Any]:
    return json.loads(CALIBRATION_FILE.read_bytes())


def terms(signals: dict[str, float]) -> dict[str, float]:
    """What the fitted weights multiply. The weight of a logarithm is a power."""
    derived = {"log moved": math.log(signals["moved"] + 1e-5), "ruined": (signals.get("changed", 0) / 100) ** 2}
    return signals | derived | {"log unsure": math.log(signals.get("unsure", 0) + 2), "constant": 1.0}


def centre(weighted: Any) -> Any:
    """From the weighted sum of the terms to the logarithm of the rate, which levels off at 100 points."""
    return np.log(OFFSET + 100 * expit(weighted - np.log(100)))


def by_the_fit(signals: dict[str, float], weights: dict[str, float]) -> float:
    values = terms(signals)
    return float(centre(sum(weight * values[name] for name, weight in weights.items())))


def suggested(signals: dict[str, float], weights: dict[str, float]) -> float:
    """The fit serves good students best. A ruined one is not believed to be far better than it looks."""
    ruined = terms(signals)["ruined"]
    return max(by_the_fit(signals, weights), math.log(OFFSET + 100 * ruined * min(ruined / _SURE_RUIN, 1)))


def believed(middle: float, spread: float, costs: np.ndarray, weights: np.ndarray) -> Range:
    """`costs` are those of real images, from 0 to 1, and their `weights` add up to 1. There may be none."""
    below = ndtr((np.log(_EDGES) - middle) / spread)
    below[0], below[-1] = 0.0, 1.0
    belief = np.log(np.diff(below) + 1e-300)
    if len(costs):
        event = max((costs**2).sum() / max(costs.sum(), 1e-9), _LEAST_EVENT)
        count, rate = 1 / (weights**2).sum() / event, float(costs @ weights)
        belief += xlogy(count * rate, _POINTS / 100) + xlog1py(count * (1 - rate), -_POINTS / 100)
    cumulative = np.exp(belief - belief.max()).cumsum()
    return Range(*_POINTS[np.searchsorted(cumulative / cumulative[-1], (0.05, 0.5, 0.8, 0.95))].tolist())
