"""The curve by which the search closes in on a risk."""

import numpy as np
import pytest

from stillhouse.run.price_curve import PriceCurve


def test_beyond_its_points_it_follows_the_power():
    curve = PriceCurve([(2, 1)], 0.5)
    assert (curve.risk_at(8), curve.price_for(0.5), curve.price_for(-1)) == pytest.approx((2, 0.5, 0))


def test_an_overshoot_does_not_hide_a_student_that_passed():
    assert PriceCurve([(16, 20), (1, 0.2)], 0.6).price_for(2) == pytest.approx(4)


@pytest.mark.parametrize("seed", range(5))
def test_it_rises_and_can_be_read_both_ways_however_noisy_the_points(seed):
    curve = PriceCurve(np.random.default_rng(seed).lognormal(size=(6, 2)).tolist(), 1.0)
    prices = np.geomspace(0.01, 100, 40)
    risks = [curve.risk_at(price) for price in prices]
    assert (np.diff(risks) > 0).all()
    np.testing.assert_allclose([curve.price_for(risk) for risk in risks], prices)
