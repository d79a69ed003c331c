"""The posterior mean of many spectra at once, each with its own weights for the windows."""

from collections.abc import Callable

import numpy as np

from ..numerics.arrays import multiply_fortran, select_rows
from ..numerics.gaussian import ROUNDING_RIDGE

MIN_SNR = 0.02  # of a term in one spectrum; even thousands of pooled spectra do not show less
MIN_COUPLED_SNR = 0.4  # weaker terms stay near their prior, and hardly affect each other's fit


class WhitenedBasis:
    """Terms, rotated so that their normal matrix is diagonal when all weights are 1.

    The posterior mean of such a spectrum ``y`` is then ``design @ y / (1 + snr**2)``.

    Parameters
    ----------
    terms : ndarray, (terms, channels)
    design : ndarray, (terms, samples)
        The terms as they are measured, in units of the noise.
    sample_counts : ndarray of int, (windows,)
        The number of consecutive samples in each window.

    Attributes
    ----------
    snr : ndarray, (terms,)
        The signal-to-noise ratio of each rotated term, in descending order.
    terms, design : ndarray
        The parameters, rotated.
    axes : ndarray, (terms, samples)
        The rows of ``design`` at unit length. They are orthogonal.
    rotation : ndarray, (terms, original terms)
    dropped_variance : ndarray, (channels,)
        The prior variance of the terms below `MIN_SNR`.
    leverage : ndarray, (samples,)
        The diagonal of the hat matrix: the part of each sample's noise that the fit absorbs.
    window_shares : ndarray, (windows,)
        Each window's part of the total leverage.
    """

    def __init__(self, terms: np.ndarray, design: np.ndarray, sample_counts: np.ndarray) -> None:
        design = design.astype(float)
        power, eigenvectors = np.linalg.eigh(design @ design.T)
        kept = np.flatnonzero(power > max(MIN_SNR**2, 1e-12 * power.max(initial=0)))[::-1]
        self.snr = np.sqrt(power[kept], dtype=np.float32)
        self.rotation = eigenvectors[:, kept].T
        self.design = (self.rotation @ design).astype(np.float32)
        self.axes = self.design / self.snr[:, None]
        terms = terms.astype(np.float32, copy=False)
        self.terms = multiply_fortran(self.rotation.astype(np.float32), terms)
        kept_variance = np.square(self.terms).sum(axis=0)
        self.dropped_variance = (np.square(terms).sum(axis=0) - kept_variance).clip(0)

        window_count = sample_counts.size
        window_index = np.repeat(np.arange(window_count), sample_counts)
        self.leverage = np.square(self.design).T @ (1 / (1 + self.snr**2))
        shares = np.bincount(window_index, self.leverage, window_count)
        self.window_shares = (shares / (shares.sum() or 1)).astype(np.float32)

        # Each window's part of the normal matrix of the axes, in the rows of the coupled terms.
        self._sample_counts = sample_counts
        self._coupled_count = np.count_nonzero(self.snr > MIN_COUPLED_SNR)
        padded = np.zeros((window_count, sample_counts.max(initial=0), kept.size), np.float32)
        offsets = np.arange(window_index.size) - np.searchsorted(window_index, window_index)
        padded[window_index, offsets] = self.axes.T
        window_normals = padded[..., : self._coupled_count].mT @ padded
        self._window_normals = window_normals.reshape(window_count, self._coupled_count * kept.size)

    def build_solver(self, weights: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Return the function from (spectra, samples) data to the posterior mean of each row.

        ``weights`` are (spectra, windows) factors on the inverse variances, of at most 1. Only
        the spectra with a weight below 1 need a linear system of their own.
        """
        snr = self.snr
        coupled = slice(self._coupled_count)
        weak = slice(self._coupled_count, None)
        rows = np.flatnonzero(weights.min(axis=1, initial=1) < 1)
        if not rows.size or not snr.size:
            return lambda y: multiply_fortran(y, self.design.T) / (1 + snr**2)
        row_weights = select_rows(weights, rows)
        normals = row_weights @ self._window_normals
        normals = normals.reshape(rows.size, self._coupled_count, snr.size)
        prior_precision = np.diag(snr[coupled].astype(float) ** -2 + ROUNDING_RIDGE)
        coupled_precision = normals[..., coupled] + prior_precision
        weak_gain = snr[weak] / (1 + np.outer(row_weights @ self.window_shares, snr[weak] ** 2))

        def solve_rows(y: np.ndarray) -> np.ndarray:
            weighted = weights.T.repeat(self._sample_counts, axis=0).T
            weighted *= y
            projections = multiply_fortran(weighted, self.axes.T)
            coefficients = projections * (snr / (1 + snr**2))
            projections = projections[rows]
            amplitudes = np.linalg.solve(coupled_precision, projections[:, coupled, None])
            amplitudes = amplitudes[..., 0].astype(np.float32)
            # Each weak term is fitted alone to what the coupled terms leave.
            remainder = projections[:, weak] - np.vecmat(amplitudes, normals[..., weak])
            coefficients[rows] = np.hstack([amplitudes / snr[coupled], remainder * weak_gain])
            return coefficients

        return solve_rows
