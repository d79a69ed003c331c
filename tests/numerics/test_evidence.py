"""Marginal likelihoods, against the density of a multivariate Gaussian."""

import numpy as np
import pytest
from scipy import stats

from skyaffiliate.numerics import evidence


def test_evidence_terms_give_the_likelihood_ratio():
    rng = np.random.default_rng(0)
    basis = rng.normal(size=(3, 10))
    y = 2 * rng.normal(size=10)
    log_determinant, explained = evidence.compute_evidence_terms(basis @ basis.T, basis @ y)
    model = stats.multivariate_normal(cov=np.eye(10) + basis.T @ basis)
    expected = -2 * (model.logpdf(y) - stats.norm.logpdf(y).sum())
    assert log_determinant - explained == pytest.approx(expected)


def test_posterior_weights_are_proportional_to_the_likelihood():
    sigmas = np.array([0.5, 1, 3])
    deviance = evidence.compute_independent_deviance(np.array(1.5**2), sigmas**2)
    expected = stats.norm.pdf(1.5, scale=sigmas)
    weights = evidence.compute_posterior_weights(deviance + 1e4)
    np.testing.assert_allclose(weights, expected / expected.sum())
