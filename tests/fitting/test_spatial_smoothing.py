"""Wiener filters of coefficient maps."""

import numpy as np
import pytest

from skyaffiliate.fitting import spatial_smoothing

from ..helpers import compute_rms

SIGNAL_TO_NOISE = np.array([2.0, 1.5, 1.0], np.float32)
SHAPE = 40, 48
ONES = np.ones(SHAPE, np.float32)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def measure_coefficients(rng, truth):
    """Return the posterior means of (3, ny, nx) coefficients, from each spaxel alone."""
    ratio = SIGNAL_TO_NOISE[:, None, None]
    return ((ratio * truth + rng.normal(size=truth.shape)) * ratio / (1 + ratio**2)).astype("f4")


def smooth_shapes(coefficients):
    return spatial_smoothing.smooth_shape_maps(
        coefficients, signal_to_noise=SIGNAL_TO_NOISE, weight=ONES, noise=ONES
    )


def test_noise_correlation_is_measured_along_each_axis(rng):
    white = rng.normal(size=(3, 81, 60)).astype("f4")
    correlations = spatial_smoothing.measure_noise_correlations(white[:, 1:] + white[:, :-1])
    np.testing.assert_allclose(correlations, [[0.5, 0], [0, 0]], atol=0.04)


@pytest.mark.parametrize("pattern", ["smooth", "slices"])
def test_smoothing_lowers_the_error_of_a_map_with_a_pattern(rng, pattern):
    y, x = np.indices(SHAPE)
    if pattern == "smooth":
        truth = 2**0.5 * np.sin(y / 7 + x / 9 + rng.uniform(0, 6, (3, 1, 1)))
    else:
        truth = rng.normal(size=(3, 40))[:, y]
    measured = measure_coefficients(rng, truth)
    assert compute_rms(smooth_shapes(measured).coefficients - truth) < 0.5 * compute_rms(
        measured - truth
    )


def test_smoothing_keeps_the_error_of_a_map_without_a_pattern(rng):
    truth = rng.normal(size=(3, *SHAPE))
    measured = measure_coefficients(rng, truth)
    assert compute_rms(smooth_shapes(measured).coefficients - truth) < 1.03 * compute_rms(
        measured - truth
    )


def test_panels_are_split_at_a_seam(rng):
    maps = rng.normal(size=(6, 60, 80))
    assert spatial_smoothing.split_at_seams(maps) == [(slice(0, 60), slice(0, 80))]
    maps[..., 33:] += 5
    assert spatial_smoothing.split_at_seams(maps) == [
        (slice(0, 60), slice(0, 33)),
        (slice(0, 60), slice(33, 80)),
    ]
