"""Variance models against simulated chi-squares."""

import numpy as np
import pytest

from skyaffiliate.numerics.variance import (
    estimate_variance_baseline,
    fit_variance_components,
    shrink_variance_ratio,
)


@pytest.mark.parametrize("degrees_of_freedom", [2, 10, 500])
def test_baseline_is_unbiased_between_peaks(degrees_of_freedom):
    truth = np.where(np.arange(3000) % 20 < 2, 400.0, 4.0)
    chi_square = np.random.default_rng(0).chisquare(degrees_of_freedom, truth.size)
    baseline = estimate_variance_baseline(
        truth * chi_square / degrees_of_freedom, degrees_of_freedom, 151
    )
    assert np.median(baseline) == pytest.approx(4, rel=0.15)


def test_components_are_recovered_despite_bad_channels():
    rng = np.random.default_rng(0)
    flux = 10 ** rng.uniform(-1, 3, 4000)
    components, scales = np.array([flux**0, flux, flux**2]), np.array([[9], [0.5], [0.004]])
    variance = (scales * components).sum(axis=0) * rng.chisquare(50, flux.size) / 50
    variance[::100] *= 1000
    fitted = fit_variance_components(variance, components * [[3], [1], [0.001]], 50)
    np.testing.assert_allclose((fitted / components)[:, :1], scales, rtol=0.15)


def test_ratio_is_shrunk_continuously():
    ratio = np.geomspace(0.01, 100, 5000)
    shrunk = shrink_variance_ratio(ratio, 50)
    assert np.all(shrunk[(ratio > 0.6) & (ratio < 1.6)] == 1)
    assert np.abs(np.diff(np.log(shrunk))).max() < 3 * np.log(ratio[1] / ratio[0])
    assert shrunk[-1] == pytest.approx(100, rel=0.05)
