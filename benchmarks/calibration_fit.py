"""Fits the estimate to measured pairs, and says how well it does on a domain that it has not seen."""

import json
from typing import Any

import numpy as np
from scipy.optimize import least_squares
from scipy.special import expit

from jobs import HERE
from stillhouse.assessment.estimate import CALIBRATION_FILE, predicted, verdict_for
from tables import write_table

PAIRS = HERE / "calibration-pairs.json"
COVERAGE = 0.9
Pair = dict[str, Any]


def fit(pairs: list[Pair]) -> dict[str, Any]:
    names = list(pairs[0]["signals"])
    signals = np.array([[1.0, *pair["signals"].values()] for pair in pairs])
    truth = np.array([pair["agreement"] for pair in pairs])
    solution = least_squares(
        lambda w: 100 * expit(signals @ w) - truth, np.zeros(len(names) + 1), loss="soft_l1", f_scale=3
    ).x
    intercept, *weights = solution.round(4).tolist()
    return {"intercept": intercept, "weights": dict(zip(names, weights, strict=True))}


def holds(pair: Pair, calibration: dict[str, Any]) -> bool:
    _, low, high = predicted(pair["signals"], calibration)
    return low <= pair["agreement"] <= high


def fit_and_publish() -> None:
    pairs = json.loads(PAIRS.read_text())
    domains = list(dict.fromkeys(pair["domain"] for pair in pairs))
    without = {domain: fit([pair for pair in pairs if pair["domain"] != domain]) for domain in domains}
    # The range is as wide as the errors on domains left out demand.
    spread = next(
        round(spread, 2)
        for spread in np.arange(0.01, 10, 0.01).tolist()
        if np.mean([holds(pair, without[pair["domain"]] | {"spread": spread}) for pair in pairs]) >= COVERAGE
    )
    CALIBRATION_FILE.write_text(json.dumps(fit(pairs) | {"spread": spread}, indent=1) + "\n")

    rows = [["Left out", "Pairs", "Mean error", "Inside the range", "Mean width", "Under 60% and called good"]]
    for domain in [*domains, "Each in turn"]:
        chosen = [pair for pair in pairs if domain == pair["domain"] or domain not in domains]
        guess, low, high = np.array(
            [predicted(p["signals"], without[p["domain"]] | {"spread": spread}) for p in chosen]
        ).T
        truth = np.array([pair["agreement"] for pair in chosen])
        good = np.array(list(map(verdict_for, guess, low))) == "good"
        inside, flattered = (
            np.mean((low <= truth) & (truth <= high)),
            f"{sum(good & (truth < 60))} of {sum(truth < 60)}",
        )
        rows.append(
            [
                domain,
                str(len(chosen)),
                f"{np.abs(guess - truth).mean():.1f}",
                f"{inside:.0%}",
                f"{np.mean(high - low):.1f}",
                flattered,
            ]
        )
    print(*rows, sep="\n")
    write_table("estimate.md", "calibration", rows)
