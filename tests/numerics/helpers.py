"""A small linear model, and a reference solution."""

import numpy as np

from skyaffiliate.numerics import crossfit


def compute_reference_posterior(basis, y, weights):
    """Return the mean and covariance of the coefficients, by least squares with a unit prior."""
    design = np.vstack([(basis * np.sqrt(weights)).T, np.eye(len(basis))])
    solver = np.linalg.pinv(design)
    return solver[:, : weights.size] * np.sqrt(weights) @ y, solver @ solver.T


def make_linear_model(rng):
    """Return a basis, targets, weights with some zeros, data, and guards."""
    positions = np.r_[0:6, 8, 10:17]
    basis, targets = 3 * rng.normal(size=(2, 4, positions.size))
    weights = rng.uniform(0.2, 3, (3, positions.size))
    weights[1, [2, 9]] = 0
    y = rng.normal(size=(3, positions.size, 2))
    return basis, targets, weights, y, crossfit.build_guard_indices(positions)
