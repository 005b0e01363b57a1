"""Fits the estimate's calibration to pairs of signals and truth, and tests it with each domain left out in turn."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import least_squares
from scipy.special import ndtri

from jobs import HERE, WORK
from stillhouse.carving.students import Traits
from stillhouse.models.logits import agreeing, expected_losses
from stillhouse.selection.estimate import GOOD_UP_TO
from stillhouse.selection.judge import REAL_COPIES
from stillhouse.selection.rates import CALIBRATION_FILE, OFFSET, believed, by_the_fit, centre, suggested, terms
from stillhouse.selection.signals import circumstances, on_made_up_images, on_real_images, sources_of
from stillhouse.settings.presets import DEFAULT_LOSS
from tables import write_table

MEASURED, PAIRS = WORK / "calibration", HERE / "calibration-pairs.json"
# So many real images judge, as a third of 50 would. The others give the truth.
JUDGING = 16
# Which images lead the search, and so decide what students there are.
STEERINGS = ("made-up", "real")
OF_TRAINING = ("taught", "trained")
TERMS = {
    "synthesized": ("constant", "log moved", "ruined", *OF_TRAINING, "fitted", "far"),
    "real": ("constant", "log moved", "log unsure", "fitted"),
}
# A student counts for half where `moved` is this, since the choices that matter are among good ones.
HALF_WEIGHT = 8.0
# What one changed answer adds to each rate, on average.
EVENT = {"loss": 0.7, "changed": 1.0}
_SAME_STUDENT = 0.01
Pair = dict[str, Any]


def _temperature(measured: dict[str, Any]) -> float:
    """A teacher that learned 100 images is far too sure. This makes its students' losses those against the labels."""
    real, students = measured["real"], [each["real"] for each in measured["students"]]
    right = torch.stack([(each.argmax(1) == measured["labels"]).float().mean() for each in (real, *students)])

    def miss(temperature: float) -> float:
        losses = [expected_losses(each, real / temperature, measured["description"]).mean() for each in students]
        return float(F.l1_loss(torch.stack(losses), right[0] - right[1:]))

    return min(np.geomspace(1, 10, 31).tolist(), key=miss)


def _rounded(signals: dict[str, float]) -> dict[str, float]:
    return {name: round(value, 3) for name, value in signals.items() if name != "error"}


def pairs_of(name: str, steering: str, domain: str) -> list[Pair]:
    measured, pairs = torch.load(MEASURED / f"{name}.{steering}.pt", weights_only=False), {}
    description, real = measured["description"], measured["real"]
    tempered = real / _temperature(measured) if "labels" in measured else real
    for student in measured["students"]:
        made_up = on_made_up_images(student["views"], measured["views"], measured["held_out"], description)
        made_up |= circumstances(Traits(**student["traits"]), made_up["moved"], measured["kind"] == "far")
        views = student["real_views"], measured["real_views"], sources_of(JUDGING, REAL_COPIES)
        by_real = on_real_images(*views, torch.full([JUDGING], 1 / JUDGING), description)
        pair = {
            "teacher": name,
            "steering": steering,
            "domain": domain,
            "images": len(real),
            "loss": round(100 * float(expected_losses(student["real"], tempered, description).mean()), 2),
            "changed": round(100 * float((~agreeing(student["real"], real, description)).float().mean()), 2),
            "synthesized": _rounded(made_up),
            "real": _rounded(by_real | {"fitted": made_up["fitted"]}),
        }
        # The search measures some students twice: in PyTorch, and as a file.
        pairs[pair["loss"], *(round(each, 2) for each in student["traits"].values())] = pair
    return list(pairs.values())


def update_pairs(domains: dict[str, str]) -> None:
    runs = {(name, steering) for name in domains for steering in STEERINGS}
    measured = sorted(run for run in runs if (MEASURED / "{}.{}.pt".format(*run)).exists())
    fresh = {run: pairs_of(*run, domains[run[0]]) for run in measured}
    kept = [
        pair for pair in json.loads(PAIRS.read_text()) if (pair["teacher"], pair["steering"]) in runs - fresh.keys()
    ]
    pairs = [*kept, *(pair for each in fresh.values() for pair in each)]
    PAIRS.write_text("[\n" + ",\n".join(map(json.dumps, pairs)) + "\n]\n")


def _shares(pairs: list[Pair], source: str) -> np.ndarray:
    """Each teacher counts alike, however many students it has."""
    shares = np.array([1 / (1 + pair[source]["moved"] / HALF_WEIGHT) for pair in pairs])
    counts = Counter(pair["teacher"] for pair in pairs)
    shares /= [counts[pair["teacher"]] for pair in pairs]
    return shares / shares.sum()


def _trainings(pairs: list[Pair]) -> list[tuple[int, int]]:
    """The places of students before and after a training. `moved` and the gain in it give the one from the other."""

    def key(pair: Pair) -> tuple[Any, ...]:
        return pair["teacher"], pair["steering"], pair["synthesized"]["fitted"]

    starts, found = defaultdict(list), []
    for index, pair in enumerate(pairs):
        starts[key(pair)].append((index, pair["synthesized"]))
    for index, pair in enumerate(pairs):
        signals = pair["synthesized"]
        if gained := signals["trained"] or signals["taught"] * (not signals["fitted"]):
            before = signals["moved"] * math.exp(gained)
            miss, start = min((abs(each["moved"] / before - 1), n) for n, each in starts[key(pair)])
            found += [(start, index)] * (miss < _SAME_STUDENT and start != index)
    return found


def _weights(pairs: list[Pair], source: str, rate: str) -> dict[str, float]:
    names, shares = TERMS[source], _shares(pairs, source)
    values = np.array([[terms(pair[source])[name] for name in names] for pair in pairs])
    truth = np.log(OFFSET + np.array([pair[rate] for pair in pairs]))
    weights, of_training = np.zeros(len(names)), np.isin(names, OF_TRAINING)

    def fit(free: np.ndarray, counted: Callable[[np.ndarray], np.ndarray], shares: np.ndarray) -> None:
        def misses(tried: np.ndarray) -> np.ndarray:
            weights[free] = tried
            miss = counted(centre(values @ weights) - truth)
            # Far misses count by their size and not its square, so that the fit gives a median.
            return np.sqrt(shares) * miss / (miss**2 + 0.25) ** 0.25

        weights[free] = least_squares(misses, weights[free]).x

    fit(~of_training, lambda miss: miss, shares * ~values[:, of_training].any(1))
    if of_training.any():
        # Each trained student is set against its own start. Any other would differ in more than the training.
        before, after = np.array(_trainings(pairs)).T
        fit(of_training, lambda miss: miss[after] - miss[before], _shares([pairs[n] for n in after], source))
        fit(~of_training, lambda miss: miss, shares)
    return dict(zip(names, weights.round(3).tolist(), strict=True))


def _left_out(pairs: list[Pair], source: str, rate: str, guess: Callable[..., float]) -> np.ndarray:
    """What each pair's signals suggest, by a fit that never saw its domain."""
    domains = {pair["domain"] for pair in pairs}
    fits = {each: _weights([pair for pair in pairs if pair["domain"] != each], source, rate) for each in domains}
    return np.array([guess(pair[source], fits[pair["domain"]]) for pair in pairs])


def fitted(pairs: list[Pair], source: str, rate: str) -> dict[str, Any]:
    """The spread is that on domains left out, less the noise of a truth that was measured on few images."""
    guesses, shares = _left_out(pairs, source, rate, by_the_fit), _shares(pairs, source)
    truth, images = (np.array([pair[key] for pair in pairs]) for key in (rate, "images"))
    noise = 100 * EVENT[rate] * (np.exp(guesses) - OFFSET) / images / np.exp(2 * guesses)
    # From the miss that one student in five exceeds, since that is where the default target is decided.
    miss = np.quantile(np.log(OFFSET + truth) - guesses, 0.8, weights=shares, method="inverted_cdf") / ndtri(0.8)
    variance = miss**2 - shares @ noise
    return {"weights": _weights(pairs, source, rate), "spread": round(float(np.sqrt(variance)), 3)}


def _table(pairs: list[Pair], source: str, spread: float) -> list[list[str]]:
    nothing = np.zeros(0)
    ranges = [believed(guess, spread, nothing, nothing) for guess in _left_out(pairs, source, "loss", suggested)]
    _, middle, likely, high = np.array(ranges).T
    truth, domains = np.array([pair["loss"] for pair in pairs]), np.array([pair["domain"] for pair in pairs])

    def row(title: str, among: np.ndarray) -> list[str]:
        allowed, good = among & (likely <= DEFAULT_LOSS), among & (high <= GOOD_UP_TO)
        return [
            title,
            str(among.sum()),
            f"{np.mean(truth[among] <= high[among]):.0%}",
            f"{np.sum(truth[good] > GOOD_UP_TO)} of {good.sum()}",
            str(allowed.sum()),
            f"{np.abs(middle - truth)[allowed].mean():.1f}" if allowed.any() else "",
            f"{truth[allowed].max():.1f}" if allowed.any() else "",
        ]

    heads = ["Left out", "Students", "Under the high end", "Wrongly good", "Would ship", "Mean error", "Worst loss"]
    return [heads, *(row(each, domains == each) for each in dict.fromkeys(domains)), row("Each in turn", domains != "")]


def fit_and_publish() -> None:
    pairs = json.loads(PAIRS.read_text())
    calibration = {source: {rate: fitted(pairs, source, rate) for rate in EVENT} for source in TERMS}
    CALIBRATION_FILE.write_text(json.dumps(calibration, indent=1) + "\n")
    for source, fits in calibration.items():
        write_table("estimate.md", source, _table(pairs, source, fits["loss"]["spread"]))
