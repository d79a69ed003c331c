"""Continuum filters against a known continuum."""

import numpy as np

from skyaffiliate.numerics import continuum


def test_block_continuum_ignores_lines_and_gaps():
    truth = np.linspace(10, 14, 900, dtype="f4")
    x = truth + 500 * np.exp(-0.5 * ((np.arange(900) - 450) / 3) ** 2).astype("f4")
    x[200:270] = np.nan
    estimate = continuum.BlockContinuum(np.ones(900), 30)(x)
    assert np.abs(estimate - truth)[15:-15].max() < 0.3
