"""Percentages of a test set, and their 95% intervals."""

import math
from dataclasses import dataclass
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Interval:
    """The 95% interval of a percentage, or of a loss in points."""

    low: float
    high: float


def percent(part: float, count: float) -> float:
    return round(100 * float(part / count), 2)


def wilson(hits: float, count: int) -> Interval:
    """Also for a sum of values between 0 and 1, which vary no more than hits and misses do."""
    centre = (hits + _Z**2 / 2) / (count + _Z**2)
    reach = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4) / (count + _Z**2)
    return Interval(percent(max(0.0, centre - reach), 1), percent(centre + reach, 1))


def paired(lost: float, gained: float, count: int) -> Interval:
    """Agresti and Min's, for two models on the same images: only those that exactly one gets right tell them apart."""
    net, padded = lost - gained, count + 2
    reach = _Z * math.sqrt(lost + gained + 1 - net**2 / padded)
    return Interval(percent(max(net - reach, -padded), padded), percent(min(net + reach, padded), padded))
