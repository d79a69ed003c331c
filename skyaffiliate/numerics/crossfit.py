"""Gaussian linear models, and their prediction of each sample from the others.

The model is ``y = a @ basis + noise``, with independent unit Gaussians as the prior of ``a``.
"""

from itertools import permutations

import numpy as np
from scipy import sparse


def build_guard_indices(positions: np.ndarray) -> np.ndarray:
    """Return the (samples, 3) indices of each sample's predecessor, itself and its successor.

    A neighbour whose entry in the ascending ``positions`` does not differ by 1 is replaced by -1.
    """
    index = np.arange(positions.size)
    is_adjacent = np.diff(positions) == 1
    predecessor = np.where(np.r_[False, is_adjacent], index - 1, -1)
    successor = np.where(np.r_[is_adjacent, False], index + 1, -1)
    return np.column_stack([predecessor, index, successor])


def _solve_small_systems(matrices: np.ndarray, right_sides: np.ndarray) -> np.ndarray:
    """Solve a stack of small positive-definite systems by Gauss-Jordan elimination.

    For 3 x 3 systems, elimination over the whole stack is 6 times faster than `numpy.linalg.solve`.
    """
    a = np.moveaxis(matrices, (-2, -1), (0, 1)).copy()
    b = np.moveaxis(right_sides, (-2, -1), (0, 1)).copy()
    for pivot, row in permutations(range(len(a)), 2):
        factor = a[row, pivot] / a[pivot, pivot]
        a[row, pivot:] -= factor * a[pivot, pivot:]
        b[row] -= factor * b[pivot]
    return np.moveaxis(b / np.einsum("ii...->i...", a)[:, None], (0, 1), (-2, -1))


def _build_guard_systems(
    design: np.ndarray, *, sensitivity: np.ndarray, targets: np.ndarray, guard: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return ``I - H_GG`` and the influence ``sensitivity_G @ target``, for each guard G.

    The arrays are (..., samples, terms). ``sensitivity`` is ``design`` times the posterior
    covariance, so the hat matrix is ``H = sensitivity @ design.T``.
    """
    n = len(guard)
    index = np.arange(n)[:, None]
    is_valid = guard >= 0
    guard = np.where(is_valid, guard, index)
    offsets = guard - index
    # A guard contains nearby samples only, so a few diagonals of each product suffice.
    bandwidth = int(np.ptp(guard, axis=1).max(initial=0))
    batch_shape = np.broadcast_shapes(design.shape, targets.shape)[:-2]
    hat_diagonals = np.zeros((*batch_shape, bandwidth + 1, n))
    for k in range(bandwidth + 1):
        hat_diagonals[..., k, : n - k] = np.vecdot(sensitivity[..., : n - k, :], design[..., k:, :])
    influence = np.zeros((*batch_shape, 2 * bandwidth + 1, n))
    for k in range(offsets.min(initial=0), offsets.max(initial=0) + 1):
        rows = slice(max(-k, 0), n - max(k, 0))
        columns = slice(max(k, 0), n + min(k, 0))
        influence[..., k, rows] = np.vecdot(targets[..., rows, :], sensitivity[..., columns, :])

    guard_rows = guard[:, :, None]
    guard_columns = guard[:, None, :]
    is_valid_pair = is_valid[:, :, None] & is_valid[:, None, :]
    diagonal = np.abs(guard_rows - guard_columns)
    hat = hat_diagonals[..., diagonal, np.minimum(guard_rows, guard_columns)] * is_valid_pair
    return np.eye(guard.shape[1]) - hat, influence[..., offsets, index] * is_valid


def predict_held_out(
    basis: np.ndarray, targets: np.ndarray, weights: np.ndarray, y: np.ndarray, guard: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Predict ``a @ targets[:, j]`` from all samples but ``guard[j]``, for every j.

    With the hat matrix H and the residual r of the full fit, leaving out the samples G
    changes the coefficients by ``-C @ basis_G @ inv(I - H_GG) @ r_G``, where C is their
    posterior covariance. So nothing is refitted.

    Parameters
    ----------
    basis, targets : ndarray, ([cases,] terms, samples)
    weights : ndarray, (cases, samples)
        Inverse variances; zero for a missing sample.
    y : ndarray, ([cases,] samples, columns)
        Each column is a separate data set.
    guard : ndarray of int, (samples, size)
        -1 stands for no sample.

    Returns
    -------
    prediction : ndarray, (cases, samples, columns)
    variance : ndarray, (cases, samples)
    """
    root_weights = np.sqrt(weights, dtype=float)[:, :, None]
    design = np.multiply(basis.mT, root_weights, order="C")
    targets = np.ascontiguousarray(targets.mT, float)
    y = y * root_weights
    covariance = np.linalg.inv(design.mT @ design + np.eye(design.shape[-1]))
    coefficients = covariance @ (design.mT @ y)
    residual = y - design @ coefficients

    residual_matrix, influence = _build_guard_systems(
        design, sensitivity=design @ covariance, targets=targets, guard=guard
    )
    # The gain is zero where the guard has no sample.
    gain = _solve_small_systems(residual_matrix, influence[..., None])[..., 0]
    prediction = targets @ coefficients
    prediction -= np.einsum("...si,...sic->...sc", gain, residual[:, guard])
    variance = np.vecdot(targets @ covariance, targets) + np.sum(gain * influence, axis=-1)
    return prediction, variance.clip(0)


def fit_held_out(
    design: np.ndarray, y: np.ndarray, guard: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit ``y`` once for each sample, without the samples in its row of ``guard``.

    This is `predict_held_out` for one data set, whose (samples, terms) ``design`` and ``y`` are in
    units of the noise.

    Returns
    -------
    coefficients : ndarray, (terms,)
        Of the fit to all samples.
    held_out_coefficients : ndarray, (samples, terms)
    variance : ndarray, (samples,)
        Of the product of each row of ``held_out_coefficients`` with that row of ``targets``.
    """
    covariance = np.linalg.inv(design.T @ design + np.eye(design.shape[1]))
    coefficients = covariance @ (design.T @ y)
    sensitivity = design @ covariance
    residual_matrix, influence = _build_guard_systems(
        design, sensitivity=sensitivity, targets=targets, guard=guard
    )
    guard_residuals = (y - design @ coefficients)[guard] * (guard >= 0)
    right_sides = np.stack([guard_residuals, influence], -1)
    held_out_residuals, gain = np.unstack(np.linalg.solve(residual_matrix, right_sides), axis=-1)
    variance = np.vecdot(targets @ covariance, targets) + np.vecdot(right_sides[..., 1], gain)

    sample_count = len(y)
    row_starts = np.arange(sample_count + 1) * guard.shape[1]
    residuals_by_guard = sparse.csr_array(
        (held_out_residuals.ravel(), guard.ravel() % sample_count, row_starts),
        (sample_count, sample_count),
    )
    return coefficients, coefficients - residuals_by_guard @ sensitivity, variance.clip(0)
