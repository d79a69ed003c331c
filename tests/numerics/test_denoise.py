"""The Wiener filter against noiseless spectra."""

import numpy as np
import pytest

from skyaffiliate.numerics.denoise import apply_wiener_filter, denoise_spectra

from ..helpers import compute_rms, evaluate_gaussian


def test_wiener_filter_reduces_the_error():
    rng = np.random.default_rng(0)
    centres = rng.uniform(50, 950, (3, 6, 1))
    truth = (
        15 * rng.normal(size=(20, 3)) @ evaluate_gaussian(np.arange(1000), centres, 2.0).sum(axis=1)
    )
    noisy = truth + rng.normal(size=truth.shape)
    filtered, error = apply_wiener_filter(noisy, np.ones(1000), 4.7)
    assert compute_rms(filtered - truth) < 0.55
    assert np.vdot(filtered, truth) / np.vdot(truth, truth) == pytest.approx(1, abs=0.03)
    assert compute_rms(error) == pytest.approx(compute_rms(filtered - truth), rel=0.4)


def test_denoising_preserves_the_mean_with_variable_noise():
    rng = np.random.default_rng(0)
    error = np.where(np.arange(2000) < 1000, 1.0, 10.0)
    noisy = 50 + rng.normal(size=(10, 2000)) * error
    filtered = denoise_spectra(noisy, error, 2.5)
    assert compute_rms((filtered - 50) / error) < 0.45
    assert filtered.mean() == pytest.approx(noisy.mean(), abs=0.05)


def test_denoising_preserves_a_precise_spectrum():
    rng = np.random.default_rng(0)
    spectrum = rng.normal(size=500)
    np.testing.assert_allclose(
        denoise_spectra(spectrum, np.full(500, 1e-4), 2.5), spectrum, atol=1e-3
    )


@pytest.mark.parametrize("amplitude", [3, 10, 100])
def test_stated_error_matches_the_true_error_on_lines(amplitude):
    rng = np.random.default_rng(0)
    centres = rng.uniform(0, 1000, (60, 1))
    truth = amplitude * evaluate_gaussian(np.arange(1000), centres, 2.0).sum(axis=0)
    noisy = truth + rng.normal(size=(20, 1000))
    filtered, error = apply_wiener_filter(noisy, np.ones(1000), 4.7)
    assert compute_rms(error) == pytest.approx(compute_rms(filtered - truth), rel=0.05)
