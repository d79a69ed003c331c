"""The robust fit of a mean spectrum."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from skyaffiliate.fitting import airglow_scaling, lines_only
from skyaffiliate.fitting.mean_spectrum_fit import (
    MIN_FRACTIONAL_ERROR,
    Terms,
    estimate_fractional_error,
    fit_mean_spectrum,
)

from ..helpers import compute_rms, evaluate_gaussian

CHANNELS = np.arange(600)
CENTRES = np.arange(20, 590, 24)
PROFILES = evaluate_gaussian(CHANNELS, CENTRES[:, None], 1.2)
BANDS = np.array([300 * PROFILES[band::3].sum(axis=0) for band in range(3)])
TEMPLATE = BANDS.sum(axis=0)
TRUE_LINES = np.array([1.1, 0.85, 1.05]) @ BANDS
SPECTRUM = TRUE_LINES + 50 + 0.02 * CHANNELS + np.random.default_rng(0).normal(size=600)
CROSS_FIT = (Terms(0.1 * BANDS, family=np.zeros(3, int)), airglow_scaling.SETTINGS)
DIRECT_FIT = (Terms(sparse.csr_array(0.1 * BANDS)), lines_only.SETTINGS)
each_mode = pytest.mark.parametrize("mode", [CROSS_FIT, DIRECT_FIT], ids=["cross-fit", "direct"])


def fit_spectrum(spectrum, mode, is_valid=True):
    terms, settings = mode
    return fit_mean_spectrum(
        spectrum,
        template=TEMPLATE,
        build_terms=lambda sky, source: terms,
        noise=np.ones(600),
        valid=np.full(600, is_valid),
        quiet=TEMPLATE < 1,
        line_width=2.8,
        settings=settings,
    )


@each_mode
def test_band_changes_are_recovered_above_a_continuum(mode):
    fit = fit_spectrum(SPECTRUM, mode)
    assert compute_rms(fit.lines - TRUE_LINES) < 0.3
    assert fit.coefficients == pytest.approx([1, -1.5, 0.5], abs=0.05)


@pytest.mark.parametrize("amplitude", [1, 10, 1000])
def test_source_line_on_a_sky_line_is_not_fitted(amplitude):
    line = amplitude * PROFILES[10]
    change = (
        fit_spectrum(SPECTRUM + line, CROSS_FIT).lines - fit_spectrum(SPECTRUM, CROSS_FIT).lines
    )
    assert abs(change[PROFILES[10] > 0.01].sum()) < 0.03 * line.sum()


@each_mode
def test_fit_is_continuous_as_a_source_line_becomes_an_outlier(mode):
    fits = [fit_spectrum(SPECTRUM + x * PROFILES[10], mode) for x in np.arange(0, 16, 1.0)]
    assert fits[-1].robust_weights[CENTRES[10]] < 0.1
    assert np.abs(np.diff([fit.lines for fit in fits], axis=0)).max() < 0.25


def test_isolated_line_is_fitted_from_its_own_channels():
    terms = Terms(np.vstack([0.1 * BANDS, 300 * PROFILES[10]]), family=np.array([0, 0, 0, 1]))
    mode = (replace(terms, isolated_count=1), airglow_scaling.SETTINGS)
    fit = fit_spectrum(SPECTRUM + 150 * PROFILES[10], mode)
    assert fit.coefficients[-1] == pytest.approx(0.5, abs=0.02)
    assert compute_rms(fit.lines - TRUE_LINES - 150 * PROFILES[10]) < 0.3


@each_mode
def test_spectrum_without_valid_channels_has_no_fit(mode):
    assert fit_spectrum(SPECTRUM, mode, is_valid=False) is None


def test_fractional_error_is_the_scatter_beyond_the_noise():
    rng = np.random.default_rng(1)
    height = rng.uniform(50, 200, 5000)
    noise = np.full(5000, 2.0)
    squared_residual = rng.normal(0, np.hypot(noise, 0.04 * height)) ** 2
    fraction = estimate_fractional_error(squared_residual, noise, height, height > 0)
    assert fraction == pytest.approx(0.04, rel=0.05)
    fraction = estimate_fractional_error(squared_residual, noise, height, height < 0)
    assert fraction == MIN_FRACTIONAL_ERROR
