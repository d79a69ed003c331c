"""Voxel sets against dense arrays."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from skyaffiliate.numerics.voxels import Voxels


@given(st.integers(0, 99), st.sampled_from([1, -1]), st.integers(1, 30), st.integers(1, 20))
def test_voxels_match_the_full_array(seed, step, n_spectra, n_channels):
    rng, order = np.random.default_rng(seed), slice(None, None, step)
    coarse, cell = rng.random((8, 5)) < 0.3, rng.integers(8, size=30)
    voxels = Voxels(sparse.csr_array(coarse), cell, np.arange(20) // 4).reorder_channels(order)
    full = coarse[cell].repeat(4, axis=1)[:, order]
    spectra, channels = rng.choice(30, n_spectra, replace=False), slice(20 - n_channels, None)
    mask = np.zeros((n_spectra, n_channels), bool)
    mask[voxels.get_indices(spectra, channels)] = True
    assert np.array_equal(mask, full[spectra, channels])
