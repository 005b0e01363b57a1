"""What a plan's price costs in points of risk, by the students that were measured."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import isotonic_regression

Point = tuple[float, float]  # A price, and the risk that it added.

_FIRST_GUESS = (1.0, 3.0)
# In logarithms: how far the curve reaches past the measured points, and its least slope between them.
_BEYOND, _LEAST_SLOPE = 30.0, 0.2


class PriceCurve:
    """It rises through the points as nearly as it can. Beyond them, the risk goes as the price to this `power`."""

    def __init__(self, points: Sequence[Point], power: float) -> None:
        prices, risks = np.log(sorted(points or [_FIRST_GUESS])).T
        risks = isotonic_regression(risks - _LEAST_SLOPE * prices).x + _LEAST_SLOPE * prices
        self._prices = np.r_[prices[0] - _BEYOND, prices, prices[-1] + _BEYOND]
        self._risks = np.r_[risks[0] - power * _BEYOND, risks, risks[-1] + power * _BEYOND]

    def risk_at(self, price: float) -> float:
        return _between(price, self._prices, self._risks)

    def price_for(self, risk: float) -> float:
        return _between(risk, self._risks, self._prices)


def _between(value: float, known: np.ndarray, wanted: np.ndarray) -> float:
    return float(np.exp(np.interp(np.log(value), known, wanted))) if value > 0 else 0.0
