"""Correcting the strongest terms by regression on the blank spectra.

In a deep exposure a term is measured to a part in a thousand, and its template is not that good.
The residuals of all channels are therefore regressed on the fitted coefficients.

The regression uses differences between adjacent blank spectra. A source that is too faint to be
masked is smooth on that scale, so it cancels, and does not teach the terms that will clean it.
"""

import numpy as np

from ..numerics import eigen, robust
from ..numerics.arrays import gather_rows, multiply_fortran, zero_missing
from ..numerics.variance import shrink_variance_ratio
from .basis import BasisSpectra
from .eigenspectra import DENOISING_LINE_WIDTHS
from .fitter import FitResult, Fitter
from .training import TrainingSample

# A term of this signal-to-noise ratio gets half of its correction, and one of half that ratio
# none. The error of a weaker term's template is far below the noise.
HALF_CORRECTED_SNR = 3
MIN_PAIR_COUNT = 3
WINSORIZING_SIGMA = 4  # of a difference, beyond which it holds a cosmic ray
MIN_SCATTER_FRACTION = 0.7  # of the noise model; a few spectra can scatter less by chance
MIN_PRECISION = 0.01  # bounds the noise of a spectrum that hardly counts


def find_adjacent_pairs(index: np.ndarray, field_shape: tuple[int, ...]) -> np.ndarray:
    """Return (2, pairs) rows of the ascending ``index`` that are adjacent in the field."""
    rows = np.arange(index.size)
    pairs = np.array([rows[:-1], rows[1:]])
    if len(field_shape) == 1:
        return pairs
    above = np.searchsorted(index, index + field_shape[1]).clip(max=index.size - 1)
    is_horizontal = np.diff(index) == 1
    is_vertical = index[above] == index + field_shape[1]
    return np.hstack([pairs[:, is_horizontal], np.array([rows, above])[:, is_vertical]])


def _regress_differences(
    differences: np.ndarray, regressors: np.ndarray, fitter: Fitter
) -> np.ndarray:
    """Return the denoised (regressors, channels) products with the (pairs, channels) differences.

    The regressors are scaled so that each product has the noise of one spectrum. The continuum is
    shrunk apart, since its errors are not white.
    """
    overview = fitter.setup.overview
    sigma = np.fmax(robust.compute_rms(differences), MIN_SCATTER_FRACTION * overview.noise)
    zero_missing(differences)
    differences.clip(-WINSORIZING_SIGMA * sigma, WINSORIZING_SIGMA * sigma, out=differences)
    loadings = regressors.T @ differences

    continuum = fitter.selection.block_continuum
    node_loadings = continuum.averaging_matrix @ loadings.T
    node_variance = np.mean(np.square(continuum.averaging_matrix @ differences.T), axis=1)
    power = np.mean(np.square(node_loadings) / (node_variance[:, None] + 1e-30), axis=0)
    continuum_gain = 1 - 1 / shrink_variance_ratio(power, 1).clip(1)
    low_pass = (continuum.interpolation_matrix @ node_loadings).T
    high_pass = eigen.denoise_loadings(
        (loadings - low_pass) * overview.valid_channels,
        sigma * fitter.whitener.inflation,
        int(DENOISING_LINE_WIDTHS * overview.line_width),
    )
    is_sky_channel = overview.valid_channels & ~overview.is_nebular[overview.windows.window_index]
    return (high_pass + continuum_gain[:, None] * low_pass) * is_sky_channel


def correct_terms(
    sample: TrainingSample,
    fitter: Fitter,
    fit: FitResult,
    *,
    mean: np.ndarray,
    field_shape: tuple[int, ...],
) -> BasisSpectra:
    """Return the fitter's terms, plus the denoised regression of the residuals on them."""
    terms = np.vstack([fitter.flux.terms, fitter.shape.terms])
    snr = np.r_[fitter.flux.snr, fitter.shape.snr]
    rows = np.flatnonzero(sample.is_sky & ~sample.is_source)
    first, second = find_adjacent_pairs(sample.index[rows], field_shape)
    strong = np.flatnonzero(snr > HALF_CORRECTED_SNR / 2)
    if first.size < MIN_PAIR_COUNT or not strong.size:
        return BasisSpectra(fitter.flux.terms, fitter.shape.terms)

    coefficients = np.hstack([fit.flux_coefficients, fit.shape_coefficients])[rows]
    residual = gather_rows(sample.flux, rows) - mean
    residual -= multiply_fortran(coefficients, terms)
    precision = (fit.shape_weights @ fitter.shape.window_shares * fit.throughput_weights)[rows]
    pair_scale = np.sqrt(np.minimum(precision[first], precision[second]) / 2)[:, None]
    differences = (gather_rows(residual, second) - gather_rows(residual, first)) * pair_scale

    # Ridge regression, in the coordinates in which its normal matrix is the identity.
    scores = (coefficients[second] - coefficients[first]) * pair_scale * snr
    scores = scores[:, strong].astype(float)
    power, axes = np.linalg.eigh(scores.T @ scores)
    whitening = axes / np.sqrt(power.clip(0) + len(scores) * HALF_CORRECTED_SNR**2)
    regressors = scores @ whitening
    # A spectrum is in several pairs, so the noise follows from the sum of its regressors.
    sums = np.zeros((rows.size, strong.size))
    np.add.at(sums, second, regressors * pair_scale)
    np.add.at(sums, first, -regressors * pair_scale)
    noise = np.sqrt(np.sum(sums**2 / precision[:, None].clip(MIN_PRECISION), axis=0)).clip(1)
    loadings = _regress_differences(differences, (regressors / noise).astype(np.float32), fitter)
    terms[strong] += (snr[strong, None] * whitening * noise) @ loadings
    return BasisSpectra(*np.split(terms, [fitter.flux.snr.size]))
