"""Running medians against brute force and SciPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from skyaffiliate.numerics import medians


@settings(max_examples=40)
@given(st.integers(0, 99), st.integers(8, 150), st.integers(3, 120), st.booleans())
def test_weighted_median_matches_brute_force(seed, size, width, equal):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(3, size)).round(1).astype("f4")
    weights = np.ones(size) if equal else 10 ** rng.uniform(-2, 1, size)
    expected = np.empty_like(x)
    for i in range(size):
        window = slice(max(i - width // 2, 0), i - width // 2 + width)
        for row, out in zip(x, expected, strict=True):
            order = np.argsort(row[window])
            total = np.cumsum(weights[window][order])
            out[i] = row[window][order][np.searchsorted(total, total[-1] / 2)]
    np.testing.assert_array_equal(
        medians.compute_weighted_running_median(x, weights, width), expected
    )


@pytest.mark.parametrize("width", [4, 31, 300])
def test_running_median_matches_scipy(width):
    x = np.random.default_rng(0).normal(size=(4, 400)).astype("f4")
    np.testing.assert_array_equal(
        medians.compute_running_median(x, width), ndimage.median_filter(x, (1, width))
    )
