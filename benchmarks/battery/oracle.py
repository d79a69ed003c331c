"""The best linear estimate of the sky, given what no method can know."""

import numpy as np
from scipy import linalg

RANK = 40  # components of the true sky; the rest are far below the noise at any depth drawn
BATCH_SIZE = 500  # spectra


def estimate_oracle_sky(exposure):
    """Return the posterior mean of the sky, as (spectra, channels); None without blank spectra.

    The oracle is given the true sources, the true variance of each sample, the bad samples and
    the true covariance of the sky between channels. It measures the mean sky on the blank
    spectra, and does not use the positions of the spectra.
    """
    if exposure.filled or not exposure.blank.any():
        return None
    observed = np.where(exposure.is_good, exposure.flux - exposure.source, exposure.sky)
    mean_sky = observed[exposure.blank].mean(axis=0, dtype=float).astype("f4")
    noise = np.sqrt(exposure.variance[exposure.blank].mean(axis=0))
    deviations = (exposure.sky - exposure.sky[exposure.blank].mean(axis=0, dtype=float)) / noise
    basis = compute_covariance_factor(deviations).astype("f4") * noise

    rows, columns = np.triu_indices(len(basis))
    products = (basis[rows] * basis[columns]).T.astype(float)
    sky = np.empty_like(observed)
    for start in range(0, len(sky), BATCH_SIZE):
        batch = slice(start, start + BATCH_SIZE)
        weights = exposure.is_good[batch] / exposure.variance[batch].astype(float)
        normal = np.empty((len(weights), len(basis), len(basis)))
        normal[:, rows, columns] = normal[:, columns, rows] = weights @ products
        projections = (weights * (observed[batch] - mean_sky)) @ basis.T
        coefficients = np.linalg.solve(normal + np.eye(len(basis)), projections[..., None])
        sky[batch] = mean_sky + coefficients[..., 0] @ basis
    return sky


def compute_covariance_factor(deviations):
    """Return (components, channels) F, such that F.T @ F is the second moment of the rows."""
    rank = min(RANK, *deviations.shape)
    sketch = np.random.default_rng(0).standard_normal((rank + 10, len(deviations))) @ deviations
    axes = linalg.orth((sketch @ deviations.T @ deviations).T, rcond=0).T
    _, singular_values, rotation = np.linalg.svd(deviations @ axes.T, full_matrices=False)
    return (singular_values[:, None] * rotation @ axes)[:rank] / np.sqrt(len(deviations))
