"""The partition of a spectrum into windows."""

import numpy as np
import pytest

from skyaffiliate.numerics.lines import (
    FWHM_PER_SIGMA,
)
from skyaffiliate.sky.windows import MAX_WINDOW_WIDTH, MIN_WINDOW_WIDTH, Windows

from ..helpers import RED, evaluate_gaussian
from .helpers import render_catalogue


@pytest.mark.parametrize("n", [3, 14, 101, 800])
@pytest.mark.parametrize("width", [2.0, 4.5])
def test_windows_partition_the_channels(n, width):
    windows = Windows.from_line_minima(render_catalogue(0, width)[:n], width)
    sizes = np.diff(windows.starts, append=n)
    assert windows.starts[0] == 0
    assert np.array_equal(windows.window_index, np.repeat(np.arange(len(windows)), sizes))
    assert min(round(MIN_WINDOW_WIDTH * width), n) <= sizes.min()
    assert sizes.max() <= round(MAX_WINDOW_WIDTH * width)
    x = np.random.default_rng(0).normal(size=n)
    np.testing.assert_allclose(windows.reduce_sum(x), np.bincount(windows.window_index, x))
    np.testing.assert_allclose(windows.build_sum_matrix(np.ones(n)) @ x, windows.reduce_sum(x))


def test_windows_do_not_split_lines():
    centres = np.arange(20, 380, 23) + np.random.default_rng(0).uniform(-3, 3, 16)
    line_profiles = 100 * evaluate_gaussian(np.arange(400), centres[:, None], 2.5 / FWHM_PER_SIGMA)
    windows = Windows.from_line_minima(line_profiles.sum(axis=0), 2.5)
    assert np.all(windows.reduce_sum(line_profiles).max(axis=1) > 0.99 * line_profiles.sum(axis=1))


def test_profiles_sum_to_one_over_valid_channels():
    lines, valid_channels = render_catalogue(0, 2.5), np.arange(RED.size) % 7 > 0
    lines[:100] = 0
    windows = Windows.from_line_minima(lines, 2.5)
    profiles = windows.normalize_profiles(lines, valid_channels)
    np.testing.assert_allclose(windows.reduce_sum(profiles), 1, rtol=1e-5)
    assert not profiles[~valid_channels].any()
