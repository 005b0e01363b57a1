"""`choose`, on candidates that are made up for it."""

import numpy as np
import pytest

from stillhouse.carving.students import Traits
from stillhouse.selection.candidates import Candidate
from stillhouse.selection.choosing import choose, promise_tests
from stillhouse.selection.estimate import Estimate, Loss
from stillhouse.selection.rates import OFFSET, believed, stored_calibration, suggested
from stillhouse.selection.signals import circumstances
from stillhouse.settings.goal import Goal

PROMISE = Goal(agreement=93, promised=True)


def candidate(speedup, loss, origin="carved", even=0.0, low=90.0, checked=None):
    estimate = Estimate(95, low, 99, "uncertain", [], {}, loss=Loss(loss / 2, loss, 2 * loss, even))
    return Candidate(origin, [], speedup, estimate, checked)


def test_a_loss_gets_the_fastest_student_that_will_probably_meet_it():
    pool = [candidate(1, 0, "uncut"), candidate(4, 1.9), candidate(9, 2.1), candidate(4, 1.2, "half-way")]
    assert choose(pool, Goal(loss=2)) == 3
    assert choose(pool, Goal(loss=3)) == 2
    assert choose(pool, Goal(loss=0.5)) == 0


def test_no_accuracy_is_risked_for_a_speed_within_the_noise_of_a_timing():
    assert choose([candidate(1.02, 1.5, "simple"), candidate(1, 0, "uncut")], Goal(loss=2)) == 1
    assert choose([candidate(1.1, 1.5, "simple"), candidate(1, 0, "uncut")], Goal(loss=2)) == 0


def test_a_rare_class_does_not_pay_for_the_speed():
    assert choose([candidate(2, 1), candidate(5, 1, even=6)], Goal(loss=2)) == 0


def test_a_speed_gets_the_least_loss_that_reaches_it_however_simple():
    pool = [candidate(1.7, 0.1), candidate(2.4, 9), candidate(2.1, 0.8, "simple")]
    assert choose(pool, Goal(speedup=2)) == 2


def test_a_speed_is_never_missed_while_a_candidate_meets_it():
    assert choose([candidate(1.99, 0), candidate(2.01, 30)], Goal(speedup=2)) == 1
    assert choose([candidate(1.5, 0), candidate(1.9, 30)], Goal(speedup=2)) == 1


def test_training_that_harms_leaves_the_start_to_ship():
    pool = [candidate(None, 3), candidate(None, 3, "half-way"), candidate(None, 7, "trained")]
    assert choose(pool, Goal(shrink=2)) == 0


def test_an_agreement_goes_by_the_low_end_and_otherwise_by_the_nearest_miss():
    pool = [candidate(2, 1, low=96), candidate(3, 1, low=93), candidate(5, 1, "trained", low=92.9)]
    assert choose(pool, Goal(agreement=93)) == 1
    assert choose(pool, Goal(agreement=99)) == 0


def test_a_trained_student_that_passes_ships_whatever_its_start_would_have_done():
    pool = [candidate(2, 1, checked=(0, 150, 150)), candidate(4, 20), candidate(4, 2, "trained", checked=(1, 146, 150))]
    assert choose(pool, PROMISE) == 2


def test_after_a_failure_the_test_is_stricter_and_after_two_it_is_over():
    def ladder(*agreeing):
        return [candidate(2 + turn, 1, checked=(turn, count, 150)) for turn, count in enumerate(agreeing)]

    assert choose(ladder(150, 140, 146), PROMISE) == 0
    assert choose(ladder(150, 140, 147), PROMISE) == 2
    assert choose(ladder(150, 140, 140, 150), PROMISE) == 0


@pytest.mark.parametrize("truths", [[92.9] * 8, [99, 97, 92.9, 92.9, 92.9, 92.9], [80, 92.9, 99, 92.9, 92.9]])
def test_the_promise_fails_once_in_twenty_at_most(truths):
    """Independent answers are the worst case: every student under the goal has a chance of its own to pass."""
    rng, wrong, runs = np.random.default_rng(0), 0, 1500
    for _ in range(runs):
        counts = rng.binomial(400, np.array(truths) / 100).tolist()
        pool = [
            candidate(2 + turn, 1, "trained" if turn % 2 else "carved", checked=(turn, count, 400))
            for turn, count in enumerate(counts)
        ]
        chosen = choose(pool, PROMISE)
        is_claimed = any(index == chosen and passed for index, _, passed in promise_tests(pool, PROMISE))
        wrong += is_claimed and truths[chosen] < 93
    assert wrong / runs <= 0.05
    assert wrong > 0 or truths[0] == 80


def test_without_real_images_the_range_is_that_of_the_calibration():
    found = believed(np.log(2 + OFFSET), 0.5, np.zeros(0), np.zeros(0))
    expected = (2 + OFFSET) * np.exp(0.5 * np.array([-1.645, 0, 0.8416, 1.645])) - OFFSET
    np.testing.assert_allclose(found, expected, rtol=0.01)


@pytest.mark.parametrize(("changed", "least"), [(15, 0.14), (30, 2.25), (60, 36), (90, 81)])
def test_changed_answers_overrule_the_fit_only_for_a_ruin(changed, least):
    hopeful_fit = {"constant": -20.0}
    assert np.exp(suggested({"moved": 1.0, "changed": changed}, hopeful_fit)) - OFFSET == pytest.approx(least, rel=0.01)


def test_many_real_images_overrule_the_calibration_and_a_few_do_not():
    def middle(count):
        return believed(np.log(1 + OFFSET), 0.5, (np.arange(count) % 10 == 0) * 1.0, np.full(count, 1 / count)).middle

    assert middle(10) < 2
    assert middle(2000) == pytest.approx(10, abs=0.5)


@pytest.mark.parametrize("rate", ["loss", "changed"])
def test_teaching_on_made_up_images_earns_some_credit_but_not_all_that_they_show(rate):
    def guess(moved, before=0.0):
        signals = {"moved": moved, "changed": 5.0} | circumstances(Traits(before=before), moved, is_far=True)
        return suggested(signals, stored_calibration()["synthesized"][rate]["weights"])

    assert guess(3.0) < guess(3.0, before=6.0) < guess(6.0)
