"""Eigenspectra against the SVD and a known rank."""

import numpy as np
import pytest
from scipy import ndimage

from skyaffiliate.numerics import eigen


@pytest.mark.parametrize("shape", [(200, 60), (60, 200)])
def test_principal_axes_match_the_svd(shape):
    x = (np.random.default_rng(0).normal(size=shape) * np.linspace(1, 4, shape[1]) ** 2).astype(
        "f4"
    )
    values, axes = eigen.compute_principal_axes(x, 5, 30)
    _, s, vt = np.linalg.svd(x.astype(float), full_matrices=False)
    np.testing.assert_allclose(values, s[:30] ** 2 / (len(x) - 1), rtol=1e-4)
    np.testing.assert_allclose(np.abs(axes @ vt[:5].T), np.eye(5), atol=2e-3)


@pytest.mark.parametrize("correlated", [False, True])
@pytest.mark.parametrize("rank", [0, 6])
def test_noise_edge_finds_the_rank(correlated, rank):
    rng = np.random.default_rng(rank)
    noise = rng.normal(size=(900, 500))
    noise = ndimage.correlate1d(noise, [0.3, 1, 0.3], axis=1) if correlated else noise
    x = noise + 0.15 * rng.normal(size=(900, rank)) @ rng.normal(size=(rank, 500))
    assert eigen.count_above_noise(eigen.compute_principal_axes(x.astype("f4"), 1, 120)[0]) == rank
