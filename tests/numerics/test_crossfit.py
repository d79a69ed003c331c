"""Held-out predictions against explicit refits."""

import numpy as np
import pytest

from skyaffiliate.numerics import crossfit

from .helpers import compute_reference_posterior, make_linear_model


def test_guard_indices_stop_at_gaps():
    guard = crossfit.build_guard_indices(np.array([3, 4, 5, 9, 11, 12]))
    assert guard.tolist() == [
        [-1, 0, 1],
        [0, 1, 2],
        [1, 2, -1],
        [-1, 3, -1],
        [-1, 4, 5],
        [4, 5, -1],
    ]


def test_held_out_equals_a_refit_without_the_guarded_samples():
    rng = np.random.default_rng(0)
    basis, targets, weights, y, guard = make_linear_model(rng)
    prediction, variance = crossfit.predict_held_out(basis, targets, weights, y, guard)
    for case, j in np.ndindex(weights.shape):
        held_out_weights = weights[case] * ~np.isin(np.arange(len(guard)), guard[j])
        mean, covariance = compute_reference_posterior(basis, y[case], held_out_weights)
        np.testing.assert_allclose(prediction[case, j], targets[:, j] @ mean, atol=1e-8)
        assert variance[case, j] == pytest.approx(targets[:, j] @ covariance @ targets[:, j])


def test_prediction_is_independent_of_guarded_samples():
    rng = np.random.default_rng(0)
    basis, targets, weights, y, guard = make_linear_model(rng)
    before = crossfit.predict_held_out(basis, targets, weights, y, guard)[0]
    y[:, 3] += 1000
    change = np.abs(crossfit.predict_held_out(basis, targets, weights, y, guard)[0] - before)
    assert np.flatnonzero(change.max(axis=(0, 2)) < 1e-6).tolist() == [2, 3, 4]


@pytest.mark.parametrize("seed", range(5))
def test_held_out_coefficients_equal_a_refit(seed):
    rng = np.random.default_rng(seed)
    design, targets, y = rng.normal(size=(30, 6)), rng.normal(size=(30, 6)), rng.normal(size=30)
    guard = np.arange(30)[:, None] + np.arange(-2, 3)
    guard[(guard < 0) | (guard >= 30) | (rng.random(guard.shape) < 0.2)] = -1
    _, coefficients, variance = crossfit.fit_held_out(design, y, guard, targets)
    for i, excluded in enumerate(guard):
        included = np.setdiff1d(np.arange(30), excluded)
        covariance = np.linalg.inv(design[included].T @ design[included] + np.eye(6))
        np.testing.assert_allclose(
            coefficients[i], covariance @ design[included].T @ y[included], atol=1e-10
        )
        assert variance[i] == pytest.approx(targets[i] @ covariance @ targets[i])
