"""The principal components of the sources."""

import numpy as np

from skyaffiliate.fitting.source_components import _assign_tiles, _find_significant_amplitudes


def test_tiles_are_equal_rectangles():
    expected = np.kron(np.arange(12).reshape(3, 4), np.ones((2, 3), int))[:, :11]
    tiles = _assign_tiles(np.arange(expected.size), expected.shape)
    np.testing.assert_array_equal(np.unique(tiles, return_inverse=True)[1], expected.ravel())


def test_noise_has_no_significant_component():
    noise = np.random.default_rng(0).normal(size=(40, 300))
    assert _find_significant_amplitudes(noise, 300).shape == (40, 0)


def test_amplitudes_of_one_pattern_are_recovered_with_unit_variance():
    rng = np.random.default_rng(0)
    expected = rng.normal(size=40)
    parts = np.outer(expected, rng.normal(size=300)) + rng.normal(size=(40, 300))
    (amplitudes,) = _find_significant_amplitudes(parts, 300).T
    amplitudes *= np.sign(amplitudes @ expected)
    np.testing.assert_allclose(amplitudes, expected / np.sqrt(np.mean(expected**2)), atol=0.25)
