"""Fits the estimate to measured pairs, and says how well it does on a domain that it has not seen."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import least_squares
from scipy.special import logit

from jobs import HERE
from stillhouse.assessment.estimate import CALIBRATION_FILE, Figure, predicted, verdict_for
from tables import write_table

PAIRS = HERE / "calibration-pairs.json"
COVERAGE, RIDGE = 0.9, 0.3
Pair = dict[str, Any]


def fit(pairs: list[Pair]) -> dict[str, Any]:
    """In log-odds, so that the difference between 95 and 99 counts as much as that between 50 and 84."""
    names = list(pairs[0]["signals"])
    signals = np.array([[1.0, *(pair["signals"][name] for name in names)] for pair in pairs])
    truth = logit(np.clip([pair["agreement"] / 100 for pair in pairs], 0.2, 0.995))

    def residuals(weights: np.ndarray) -> np.ndarray:
        return np.concatenate([signals @ weights - truth, RIDGE * weights[1:]])

    intercept, *weights = (
        least_squares(residuals, np.zeros(len(names) + 1), loss="soft_l1", f_scale=0.5).x.round(4).tolist()
    )
    return {"intercept": intercept, "weights": dict(zip(names, weights, strict=True))}


def holds(pair: Pair, calibration: dict[str, Any]) -> bool:
    """A few hundred images cannot tell 99.5 from 100."""
    _, low, high = predicted(pair["signals"], calibration, pair["in_doubt"])
    return low <= pair["agreement"] <= high + 0.5


def fit_and_publish() -> None:
    pairs = json.loads(PAIRS.read_text())
    domains = list(dict.fromkeys(pair["domain"] for pair in pairs))
    without = {domain: fit([pair for pair in pairs if pair["domain"] != domain]) for domain in domains}
    # Each end of the range is as far out as the errors on domains left out demand.

    def reach(holds_at: Callable[[Pair, Figure], bool]) -> float:
        for width in np.arange(0.01, 10, 0.01).round(2).tolist():
            ends = {"below": width, "above": width}
            figures = [predicted(p["signals"], without[p["domain"]] | ends, p["in_doubt"]) for p in pairs]
            if np.mean(list(map(holds_at, pairs, figures))) >= (1 + COVERAGE) / 2:
                break
        return width

    ends = {
        "below": reach(lambda pair, figure: pair["agreement"] >= figure.low),
        "above": reach(lambda pair, figure: pair["agreement"] <= figure.high + 0.5),
    }
    CALIBRATION_FILE.write_text(json.dumps(fit(pairs) | ends, indent=1) + "\n")

    rows = [
        [
            "Left out",
            "Pairs",
            "Mean error",
            "Inside the range",
            "Mean width",
            "Under 88, called good",
            "Over 97, called good",
        ]
    ]
    for domain in [*domains, "Each in turn"]:
        chosen = [pair for pair in pairs if domain == pair["domain"] or domain not in domains]
        calibrations = [without[pair["domain"]] | ends for pair in chosen]
        guess, low, high = np.array(
            [predicted(p["signals"], c, p["in_doubt"]) for p, c in zip(chosen, calibrations, strict=True)]
        ).T
        truth = np.array([pair["agreement"] for pair in chosen])
        good = np.array(list(map(verdict_for, guess, low, (pair["lost"] for pair in chosen)))) == "good"
        figures = [f"{np.abs(guess - truth).mean():.1f}", f"{np.mean(list(map(holds, chosen, calibrations))):.0%}"]
        counts = [f"{sum(good & group)} of {sum(group)}" for group in (truth < 88, truth > 97)]
        rows.append([domain, str(len(chosen)), *figures, f"{np.mean(high - low):.1f}", *counts])
    print(*rows, sep="\n")
    write_table("estimate.md", "calibration", rows)
