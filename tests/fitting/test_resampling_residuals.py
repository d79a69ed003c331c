"""The variance of the errors that resampling leaves."""

import numpy as np

from skyaffiliate.fitting.resampling_residuals import _estimate_mode_variances

SCALES = np.outer([1, 0.5, 0.2], np.linspace(20, 60, 10))
UNIT_SCORES = np.random.default_rng(0).normal(size=(40, *SCALES.shape))


def estimate_variances(amplitude):
    return _estimate_mode_variances(UNIT_SCORES * np.hypot(1, amplitude * SCALES), SCALES)


def test_noise_gives_zero_variance():
    assert not estimate_variances(0).any()


def test_amplitude_is_recovered():
    np.testing.assert_allclose(np.sqrt(estimate_variances(0.05)), 0.05 * SCALES, rtol=0.35)


def test_variance_is_continuous_through_the_detection_limit():
    variances = np.array([estimate_variances(x) for x in np.linspace(0.005, 0.03, 500)])
    gains = variances / (1 + variances)
    assert not gains[0].any()
    assert gains[-1].max() > 0.5
    assert np.abs(np.diff(gains, axis=0)).max() < 0.02
