"""Line measurements against Gaussians of known parameters."""

import numpy as np
import pytest

from skyaffiliate.numerics.lines import (
    FWHM_PER_SIGMA,
    apply_matched_filter,
    compute_derivatives,
    find_peaks,
    measure_line_width,
    measure_shift,
)

from ..helpers import compute_rms, evaluate_gaussian

CHANNELS = np.arange(400)
CENTRES = np.array([40, 110, 190, 260, 350])


def render_lines(width, shift=0.0):
    return evaluate_gaussian(CHANNELS - shift, CENTRES[:, None], width / FWHM_PER_SIGMA).sum(axis=0)


@pytest.mark.parametrize("width", [3.0, 8.0])
def test_peaks_and_width_are_recovered(width):
    np.testing.assert_array_equal(find_peaks(render_lines(width), 0.5, 3), CENTRES)
    assert measure_line_width(render_lines(width), 0.5) == pytest.approx(width, rel=0.03)


def test_derivatives_match_hermite_functions():
    x = (CHANNELS - 200.3) / (6 / FWHM_PER_SIGMA)
    profile = np.exp(-(x**2) / 2)
    expected = np.array([-x, x**2 - 1]) * profile
    np.testing.assert_allclose(compute_derivatives(profile, 6)[:2], expected, atol=0.01)


def test_shift_and_its_slope_are_recovered():
    shifted = render_lines(5, 3.4 + 0.5 * np.linspace(-1, 1, CHANNELS.size))
    shift, correlation = measure_shift(render_lines(5), shifted, np.ones(400, bool), 8, 2)
    np.testing.assert_allclose(shift, [3.4, 0.5], atol=0.02)
    assert correlation > 0.999


def test_matched_filter_preserves_unit_variance():
    noise = np.random.default_rng(0).normal(size=(20, 1000))
    assert compute_rms(apply_matched_filter(noise, 4)) == pytest.approx(1, abs=0.03)
