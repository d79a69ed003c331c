"""The eigenspectra that the known terms leave, in simulated residuals."""

import numpy as np
import pytest

from skyaffiliate.fitting.eigenspectra import find_eigenspectra
from skyaffiliate.numerics import eigen

from .helpers import train_on_fibres


@pytest.mark.parametrize("is_known", [False, True])
def test_a_pattern_is_found_unless_a_term_has_it(is_known):
    _, field, result = train_on_fibres()
    fitter, overview, random = result.fitter, field.overview, np.random.default_rng(0)
    pattern = fitter.whitener.whiten_terms(np.gradient(overview.lines)[None])
    pattern *= 20 / np.linalg.norm(pattern)
    shapes = random.normal(size=(300, pattern.size)) + random.normal(size=(300, 1)) * pattern
    components = find_eigenspectra(
        shapes.astype("f4"),
        np.ones(300),
        is_known * pattern,
        setup=fitter.setup,
        whitener=fitter.whitener,
        count_rule=eigen.count_above_noise,
        max_count=10,
    ).significant
    measured = fitter.whitener.whiten_terms(components)
    power = np.sum(np.square(measured @ pattern[0])) / np.sum(pattern**2) ** 2
    assert power == pytest.approx(0 if is_known else 1, abs=0.25)
    window_sums = overview.windows.reduce_sum(components) / overview.noise.max()
    assert np.abs(window_sums).max(initial=0) < 1e-4
