"""Gaussian-process smoothing of coefficients along a slit, or along a spectrograph's fibres.

In units of its prior, the coefficient of one term in row ``i`` is

    a_i = sum_m c_m u_m(i) + e_i,    var(c_m) = (1 - f) * P_m,    var(e_i) = f.

The ``u_m`` are smooth modes, ``P`` is a power spectrum that sums to 1, and ``f`` is the fraction of
the variance that is independent between rows. ``f`` and the cutoff of ``P`` are averaged over a
grid, weighted by their marginal likelihood.
"""

from dataclasses import dataclass

import numpy as np

from ..numerics import evidence
from ..numerics.arrays import subsample
from ..numerics.trends import build_power_spectra, build_row_modes
from .tiling import Tiling

MIN_ROW_COUNT = 12  # fewer rows do not constrain the hyperparameters
MAX_TRAINING_ROW_COUNT = 600  # bounds the cost of the marginal likelihood
INDEPENDENT_FRACTIONS = np.array([0.003, 0.02, 0.07, 0.2, 0.45, 0.75, 1.0])  # grid of f
SHARED_PRIOR_WEIGHT = 3  # the mean likelihood of all terms counts as this many terms
MAX_SHARED_DEVIANCE = 6  # keeps one well-measured term from dictating the others' prior
MIN_MODE_POWER = 1e-9  # keeps the prior precision finite at f = 1


@dataclass(frozen=True, eq=False)
class SmoothedCoefficients:
    """Arrays of (terms, rows), in units of the terms' priors.

    Attributes
    ----------
    coefficients : ndarray
        The posterior mean of the smooth part plus the independent part.
    smooth_part : ndarray
        The posterior mean of the smooth part.
    row_variance : ndarray
        The variance of a row's coefficient about ``smooth_part``.
    """

    coefficients: np.ndarray
    smooth_part: np.ndarray
    row_variance: np.ndarray


def _compute_deviances(
    modes: np.ndarray, projections: np.ndarray, precision: np.ndarray
) -> np.ndarray:
    """Return -2 log(marginal likelihood) for each (term, independent fraction, cutoff).

    ``projections`` holds the (terms, rows) measurements times their ``precision``. Integrating
    out the independent part multiplies both by ``1 / (1 + f * precision)``.
    """
    row_count, mode_count = modes.shape
    power_spectra = build_power_spectra(mode_count)
    mode_products = (modes[:, :, None] * modes[:, None, :]).reshape(row_count, -1)
    deviances = []
    for fraction in INDEPENDENT_FRACTIONS:
        damping = 1 / (1 + fraction * precision)
        prior_scales = np.sqrt((1 - fraction) * power_spectra)
        normal = ((precision * damping) @ mode_products).reshape(-1, 1, mode_count, mode_count)
        log_determinant, explained = evidence.compute_evidence_terms(
            normal * prior_scales[:, :, None] * prior_scales[:, None, :],
            ((projections * damping) @ modes)[:, None] * prior_scales,
        )
        independent = np.sum(-np.log(damping) - fraction * projections**2 * damping, axis=1)
        deviances.append(independent[:, None] + log_determinant - explained)
    return np.stack(deviances, axis=1)


def _estimate_priors(
    modes: np.ndarray, projections: np.ndarray, precision: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (terms, 1) variance of the independent part, and that of (terms, modes)."""
    deviances = _compute_deviances(modes, projections, precision)
    deviances -= deviances.min(axis=(1, 2), keepdims=True)
    # The mean over terms acts as a hyperprior, which decides for the weakly measured terms.
    hyperprior = SHARED_PRIOR_WEIGHT * np.minimum(deviances, MAX_SHARED_DEVIANCE).mean(axis=0)
    probability = evidence.compute_posterior_weights(deviances + hyperprior, axis=(1, 2))
    independent_variance = (probability.sum(axis=2) @ INDEPENDENT_FRACTIONS)[:, None]
    mode_power = np.einsum(
        "tfc,f,cm->tm", probability, 1 - INDEPENDENT_FRACTIONS, build_power_spectra(modes.shape[1])
    )
    return independent_variance, mode_power


def smooth_along_rows(
    coefficients: np.ndarray,
    signal_to_noise: np.ndarray,
    weight: np.ndarray,
    is_training: np.ndarray,
    tiling: Tiling,
) -> SmoothedCoefficients:
    """Return the posterior of the coefficients under the model of this module.

    Parameters
    ----------
    coefficients : ndarray, (terms, rows)
        The posterior means from each row alone, with a unit prior.
    signal_to_noise : ndarray, (terms,)
        Of each term in one row, at a ``weight`` of 1.
    weight : ndarray, (rows,)
        Relative inverse variances.
    is_training : ndarray of bool, (rows,)
        The rows to which the smooth part is fitted.
    tiling : Tiling
        The weights of the training rows in the smooth part of each row.
    """
    modes = build_row_modes(weight.size)
    precision = np.outer(signal_to_noise**2, weight).astype(float)
    projections = coefficients * (1 + precision)
    sample = subsample(np.flatnonzero(is_training), MAX_TRAINING_ROW_COUNT)
    independent_variance, mode_power = _estimate_priors(
        modes[sample], projections[:, sample], precision[:, sample]
    )

    damping = is_training / (1 + independent_variance * precision)
    prior_precision = np.eye(modes.shape[1]) / (mode_power[:, None] + MIN_MODE_POWER)
    tile_rows = [np.flatnonzero(tiling.tile_index == tile) for tile in range(len(tiling.weights))]
    normals = np.array(
        [(modes[rows].T * (precision * damping)[:, None, rows]) @ modes[rows] for rows in tile_rows]
    )
    sums = np.array([(projections * damping)[:, rows] @ modes[rows] for rows in tile_rows])
    covariances = np.linalg.inv(np.tensordot(tiling.weights, normals, 1) + prior_precision)
    amplitudes = np.matvec(covariances, np.tensordot(tiling.weights, sums, 1))
    smooth, row_variance = np.empty((2, *precision.shape))
    for tile, rows in enumerate(tile_rows):
        smooth[:, rows] = amplitudes[tile] @ modes[rows].T
        row_variance[:, rows] = np.vecdot(modes[rows] @ covariances[tile], modes[rows])
    row_variance += independent_variance

    # Where a row is left out of its smooth part, the error of that is independent of its data.
    is_included = is_training & (tiling.weights.diagonal() == 1)[tiling.tile_index]
    variance = np.where(is_included, independent_variance, row_variance)
    independent = variance * (projections - precision * smooth) / (1 + variance * precision)
    return SmoothedCoefficients(
        coefficients=smooth + independent, smooth_part=smooth, row_variance=row_variance
    )
