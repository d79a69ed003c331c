"""The weights of windows, for simulated chi-squares."""

import numpy as np
import pytest

from skyaffiliate.fitting.window_weights import (
    WindowStatistic,
    compute_weight_factors,
    limit_neighbour_weights,
)
from skyaffiliate.numerics.crossfit import build_guard_indices

STATISTIC = WindowStatistic(np.ones(150, "f4"), np.float32(2**0.5), 4.5**2)
CHI_SQUARE = np.random.default_rng(0).chisquare(1, (200, 150)).astype("f4")


def compute_factors(chi_square):
    expected = np.zeros((len(chi_square), 1), "f4")
    return compute_weight_factors(chi_square, np.ones_like(chi_square), STATISTIC, expected)


def test_blank_spectra_have_unit_weights():
    factors = compute_factors(CHI_SQUARE)
    assert np.mean(np.all(factors.source * factors.outlier == 1, axis=1)) > 0.97


def test_source_variance_lowers_all_weights_and_makes_no_outlier():
    factors = compute_factors(30 * CHI_SQUARE)
    assert np.median(factors.source) == pytest.approx(1 / 30, rel=0.2)
    assert factors.outlier.mean() > 0.999


def test_weight_falls_continuously_with_a_line():
    chi_square = np.tile(CHI_SQUARE[0], (2000, 1))
    chi_square[:, 7] = np.linspace(0, 20, 2000) ** 2
    weights = compute_factors(chi_square).outlier[:, 7]
    assert np.abs(np.diff(weights)).max() < 0.01
    assert weights[0] == 1
    assert weights[-1] < 0.01


def test_only_adjacent_windows_share_a_low_weight():
    weights = np.array([[1, 1, 1e-3, 1, 1]])
    limit_neighbour_weights(weights, build_guard_indices(np.array([0, 1, 2, 5, 6])))
    np.testing.assert_allclose(weights, [[1, 0.03, 1e-3, 1, 1]])
