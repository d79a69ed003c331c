"""The marginal likelihood of a Gaussian model on a grid of hyperparameters.

A *deviance* is -2 log(likelihood), up to a constant that all grid points share. Averaging over the
grid, unlike choosing its best point, is continuous in the data.
"""

import numpy as np


def compute_independent_deviance(power: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return ``power / variance + log(variance)`` for samples whose square is ``power``."""
    return power / variance + np.log(variance)


def compute_evidence_terms(
    normal: np.ndarray, projection: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return ``log(det(I + N))`` and the explained chi-square ``p @ inv(I + N) @ p``.

    ``N`` and ``p`` are the (..., terms, terms) normal matrices and the (..., terms) projections of
    `~skyaffiliate.numerics.gaussian`. The first result minus the second is the deviance of that
    model relative to noise alone.
    """
    # One Cholesky factor of the bordered matrix gives both; the corner only keeps it positive.
    precision = normal + np.eye(normal.shape[-1])
    corner = 1 + 2 * np.vecdot(projection, projection)[..., None, None]
    bordered = np.block([[precision, projection[..., None]], [projection[..., None, :], corner]])
    lower = np.linalg.cholesky(bordered)
    log_determinant = 2 * np.log(np.linalg.diagonal(lower)[..., :-1]).sum(axis=-1)
    return log_determinant, np.square(lower[..., -1, :-1]).sum(axis=-1)


def compute_posterior_weights(deviance: np.ndarray, axis: int | tuple[int, ...] = 0) -> np.ndarray:
    """Return ``exp(-deviance / 2)``, normalised to a sum of 1 over the grid along ``axis``."""
    likelihood = np.exp(-0.5 * (deviance - deviance.min(axis=axis, keepdims=True)))
    return likelihood / likelihood.sum(axis=axis, keepdims=True)
