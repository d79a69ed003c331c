"""The robust weights of the mean sky."""

import numpy as np
import pytest

from skyaffiliate.fitting.mean_sky import _apply_robust_weights
from skyaffiliate.numerics.robust import compute_robust_weights


@pytest.mark.parametrize("order", ["C", "F"])
def test_weights_equal_the_robust_weight_of_every_sample(order):
    samples = np.random.default_rng(0).standard_cauchy((30, 20)).astype("f4")
    samples[3, 4] = np.nan
    limit = np.linspace(1, 4, 20, dtype="f4")
    expected = np.nan_to_num(compute_robust_weights(np.square(samples / limit)))
    weighted = samples.copy(order=order)
    np.testing.assert_allclose(_apply_robust_weights(weighted, limit), expected, rtol=1e-5)
    np.testing.assert_allclose(weighted, expected * np.nan_to_num(samples), rtol=1e-5)


def test_influence_of_a_sample_is_continuous_and_tends_to_zero():
    influence = np.arange(0, 50, 0.01, dtype="f4")[:, None]
    _apply_robust_weights(influence, np.array([4], "f4"))
    assert np.abs(np.diff(influence, axis=0)).max() < 0.03
    assert influence[-1, 0] < 0.01
