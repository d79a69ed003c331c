"""The Gaussian linear model against least squares and known priors."""

import numpy as np

from skyaffiliate.numerics.gaussian import (
    estimate_prior_mixing,
    estimate_prior_scales,
    solve_posterior_mean,
)

from .helpers import compute_reference_posterior, make_linear_model


def test_posterior_mean_equals_least_squares():
    rng = np.random.default_rng(0)
    basis, _, weights, y, _ = make_linear_model(rng)
    expected = [
        compute_reference_posterior(basis, data[:, 0], w)[0]
        for data, w in zip(y, weights, strict=True)
    ]
    np.testing.assert_allclose(solve_posterior_mean(basis, y[..., 0], weights), expected, atol=1e-5)


def test_prior_scales_are_recovered():
    rng = np.random.default_rng(0)
    basis, family, scales = rng.normal(size=(6, 40)), np.repeat([0, 1, 2], 2), np.r_[0.3, 1, 5]
    variance = rng.uniform(0.5, 2, 40)
    y = rng.normal(size=(2000, 6)) * scales[family] @ basis
    y += rng.normal(size=y.shape) * np.sqrt(variance)
    estimate = estimate_prior_scales(basis, y, 1 / variance, family=family, data_weight=len(y))
    np.testing.assert_allclose(estimate, scales[family], rtol=0.08)


def test_prior_scales_allow_for_noisier_data_sets():
    rng = np.random.default_rng(0)
    basis, precisions = rng.normal(size=(2, 30)), np.tile([1, 0.02], 1500)
    y = rng.normal(size=(3000, 2)) * [0.2, 2] @ basis
    y += rng.normal(size=y.shape) / np.sqrt(precisions)[:, None]
    scales = estimate_prior_scales(basis, y, np.ones(30), family=np.r_[0, 1], precisions=precisions)
    np.testing.assert_allclose(scales, [0.2, 2], rtol=0.1)


def test_prior_mixing_recovers_a_full_covariance():
    rng = np.random.default_rng(0)
    basis, truth = rng.normal(size=(3, 50)), np.array([[2, 1.5, 0], [0, 0.5, 0.3], [0, 0, 0.4]])
    y = rng.normal(size=(4000, 3)) @ truth @ basis + rng.normal(size=(4000, 50))
    mixing = estimate_prior_mixing(basis, y, np.ones(50), prior_weight=3)
    np.testing.assert_allclose(mixing.T @ mixing, truth.T @ truth, rtol=0.1, atol=0.06)
