"""The variance of a weighted sum of correlated pixels."""

import numpy as np
import pytest
from scipy import ndimage, signal

from skyaffiliate.numerics.apertures import estimate_sum_variance


@pytest.mark.parametrize("shape", [(23, 20), (20, 23), (41,)])
def test_variance_of_a_sum_of_smoothed_noise(shape):
    rng = np.random.default_rng(0)
    kernel = rng.uniform(size=(3,) * len(shape))
    images = ndimage.convolve(rng.standard_normal((4000, *shape)), kernel[None], mode="wrap")
    is_valid, weights = rng.uniform(size=shape) > 0.3, np.zeros(shape)
    weights[(slice(4, 10),) * len(shape)] = rng.uniform(size=(6,) * len(shape))
    actual = estimate_sum_variance(images * is_valid, is_valid, weights).mean()
    assert actual == pytest.approx(np.sum(signal.correlate(weights, kernel) ** 2), rel=0.04)


def test_one_pixel_has_the_mean_square_of_the_valid_ones():
    images, weights = np.random.default_rng(0).standard_normal((2, 6, 7)), np.zeros((6, 7))
    weights[2, 3] = 2
    actual = estimate_sum_variance(images, np.ones((6, 7), bool), weights)
    np.testing.assert_allclose(actual, 4 * np.mean(images**2, axis=(1, 2)))
