"""Robust statistics against known distributions."""

import numpy as np
import pytest

from skyaffiliate.numerics import robust


def test_statistics_ignore_nans_and_outliers():
    x = np.random.default_rng(1).normal(5, 2, (4000, 3)).astype("f4")
    x[::7, 1], x[:40, 2] = np.nan, 1e6
    np.testing.assert_allclose(
        robust.compute_quantile(x, 0.3), np.nanquantile(x, 0.3, axis=0), rtol=1e-6
    )
    np.testing.assert_allclose(robust.compute_clipped_mean(x, 5), 5, atol=0.1)
    np.testing.assert_allclose(robust.compute_rms(x - 5), 2, rtol=0.1)
    x[1500:, 0] += np.random.default_rng(2).uniform(10, 60, 2500)
    assert robust.estimate_background(x[:, 0]) == pytest.approx((5, 2), abs=0.3)


def test_robust_weights_are_one_for_inliers_and_decay_as_the_fourth_power():
    z = np.array([0, 0.5, 1, 2**0.5, 100])
    np.testing.assert_allclose(robust.compute_robust_weights(z**2), [1, 1, 1, 0.5, 1e-8], rtol=1e-3)


def test_robust_weights_do_not_overflow_in_single_precision():
    weights = robust.compute_robust_weights(np.array([1e30, np.inf], np.float32))
    assert weights.dtype == np.float32
    assert np.all((weights > 0) & (weights < 1e-20))


@pytest.mark.parametrize("seed", range(3))
def test_mode_ignores_values_above_and_below_it(seed):
    rng = np.random.default_rng(seed)
    values = np.r_[rng.normal(100, 1, 500), rng.uniform(0, 90, 200), 103 + rng.exponential(30, 300)]
    centre, scatter = robust.estimate_mode(values, 0.1)
    assert centre == pytest.approx(100, abs=0.2)
    assert scatter == pytest.approx(1, rel=0.2)


def test_two_outliers_among_seven_leave_the_limited_rms_small():
    values = np.random.default_rng(0).normal(size=(7, 200))
    values[:2, :20] = 100
    rms = robust.compute_rms(values)
    assert np.median(robust.limit_rms(rms, values)[:20]) < 0.6 * np.median(rms[:20])
