"""The noise model against the true noise of deep spectra, whose lines vary far more."""

import numpy as np
import pytest

from skyaffiliate.sky.noise_model import (
    estimate_spectrum_noise,
    fit_noise_model,
    measure_variance,
)

from ..helpers import evaluate_gaussian

CONTINUUM, READ_NOISE = 2000.0, 5.0
LINES = 3e5 * np.geomspace(0.003, 1, 24) @ evaluate_gaussian(np.arange(1000), np.c_[20:980:40], 1.3)
VARIANCE = LINES + CONTINUUM + READ_NOISE**2


def measure_deep_spectra(spectrum_count, bad_channel_factor=1):
    rng = np.random.default_rng(0)
    sigma = np.sqrt(VARIANCE) * np.where(np.arange(1000) == 40, bad_channel_factor, 1)
    flux = rng.normal(size=(spectrum_count, 1000)) * sigma
    flux += 0.03 * rng.normal(size=(spectrum_count, 2)) @ [LINES, 2 * np.gradient(LINES)]
    return measure_variance(flux, flux, np.zeros(spectrum_count - 1, bool), 1e-9, 1)


@pytest.mark.parametrize("spectrum_count", [12, 400])
@pytest.mark.parametrize("variance_scale", [None, 1, 0.3, 3])
def test_sky_variation_is_not_noise(spectrum_count, variance_scale):
    measured = measure_deep_spectra(spectrum_count)
    assert np.max(measured.variance / VARIANCE) > 100
    noise = fit_noise_model(
        measured,
        input_variance=variance_scale and variance_scale * VARIANCE,
        line_flux=LINES,
        continuum=np.full(1000, CONTINUUM),
    )
    assert np.quantile(np.abs(noise / np.sqrt(VARIANCE) - 1), 0.95) < 0.2


def test_noisy_channel_between_lines_keeps_its_measured_noise():
    noise = fit_noise_model(
        measure_deep_spectra(400, bad_channel_factor=5),
        input_variance=VARIANCE,
        line_flux=LINES,
        continuum=np.full(1000, CONTINUUM),
    )
    assert noise[40] == pytest.approx(5 * np.sqrt(VARIANCE[40]), rel=0.15)


def test_noise_of_one_spectrum_comes_from_its_differences():
    spectrum = 100 + 3 * np.random.default_rng(0).normal(size=3000)
    assert np.median(estimate_spectrum_noise(spectrum)) == pytest.approx(3, rel=0.15)
