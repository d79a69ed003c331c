"""Array helpers against SciPy."""

import numpy as np
import pytest
from scipy import ndimage

from skyaffiliate.numerics.arrays import dilate_mask


@pytest.mark.parametrize("radius", [1, 2, 5, 11])
def test_dilate_mask_matches_maximum_filter(radius):
    flags = np.random.default_rng(radius).random((3, 90)) < 0.03
    np.testing.assert_array_equal(
        dilate_mask(flags, radius), ndimage.maximum_filter1d(flags, 2 * radius + 1)
    )
