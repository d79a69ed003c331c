"""The solver for many spectra against the plain posterior mean."""

import numpy as np

from skyaffiliate.fitting.whitened_basis import WhitenedBasis
from skyaffiliate.numerics.gaussian import solve_posterior_mean


def make_basis(rng):
    sample_counts = rng.integers(1, 9, 8)
    terms = rng.normal(size=(5, sample_counts.sum())) * np.array([[3], [2], [1], [0.02], [0.01]])
    return WhitenedBasis(terms, terms, sample_counts), sample_counts


def test_solver_gives_the_posterior_mean_of_weighted_windows():
    rng = np.random.default_rng(0)
    basis, sample_counts = make_basis(rng)
    y = rng.normal(size=(6, sample_counts.sum())).astype("f4")
    weights = rng.uniform(0.2, 1, (6, 8)).astype("f4")
    weights[:2] = 1
    expected = solve_posterior_mean(basis.design, y, weights.repeat(sample_counts, axis=1))
    np.testing.assert_allclose(basis.build_solver(weights)(y), expected, atol=2e-3)


def test_solver_is_continuous_at_unit_weights():
    rng = np.random.default_rng(0)
    basis, sample_counts = make_basis(rng)
    y = np.tile(rng.normal(size=sample_counts.sum()).astype("f4"), (2, 1))
    weights = np.array([[1], [1 - 1e-5]], "f4").repeat(8, axis=1)
    np.testing.assert_allclose(*basis.build_solver(weights)(y), atol=1e-4)
