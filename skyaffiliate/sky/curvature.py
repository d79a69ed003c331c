"""The tilt and curvature of the sky lines along a slit that has not been rectified.

The rows are binned, the shift of each bin from the central one is measured, and a polynomial in
the row index is fitted to the shifts. The thresholds are empirical.
"""

from dataclasses import dataclass, replace

import numpy as np

from ..core.spectra import Spectra
from ..numerics import lines, robust
from ..numerics.arrays import fill_nan
from ..numerics.continuum import BlockContinuum

MAX_BIN_COUNT = 16  # oversamples the polynomial along the slit, so that outliers are identifiable
MIN_BIN_COUNT = 6  # twice the number of coefficients of a quadratic
MIN_CUBIC_BIN_COUNT = 11  # with fewer bins, the polynomial is a quadratic
MIN_ROWS_PER_BIN = 2
MAX_ROWS_PER_BIN = 9  # trades the noise of a bin's median against smearing by the tilt
MIN_VALID_FRACTION = 0.5  # of the reference bin's channels, which every other bin is compared with
MIN_LINE_SIGMA = 5  # height of the lines from which the FWHM is measured
MAX_SHIFT = 12  # channels; the search radius of the cross-correlation
MIN_CORRELATION = 0.6  # with the reference bin; below it, a bin's shift is discarded
SHIFT_TERM_COUNT = 3  # the shift of a row is a quadratic in wavelength
ITERATION_COUNT = 3  # of the reweighted fit
MAX_INLIER_RESIDUAL = 3  # median absolute residuals, which is 2 sigma
MIN_RESIDUAL_LIMIT = 0.01  # channels; keeps the weights finite for an exact fit
MIN_TERM_SIGNIFICANCE = 12  # range of a term along the slit, over its median absolute residual
MIN_SHIFT_RANGE = 0.2  # FWHM; the estimator's shape terms describe smaller shifts


@dataclass(frozen=True, eq=False)
class BinShifts:
    """The shifts of the bins that correlate with the reference bin.

    Attributes
    ----------
    rows : ndarray of int, (bins,)
        The central row of each bin.
    shifts : ndarray, (bins, SHIFT_TERM_COUNT)
        Legendre coefficients of the shift as a function of wavelength, in channels.
    line_width : float
        FWHM of the sky lines in channels.
    """

    rows: np.ndarray
    shifts: np.ndarray
    line_width: float


def _select_bins(rows: np.ndarray) -> list[np.ndarray]:
    """Split ``rows`` evenly, and return up to `MAX_ROWS_PER_BIN` central rows of each segment."""
    bins = []
    for segment in np.array_split(rows, min(MAX_BIN_COUNT, rows.size // MIN_ROWS_PER_BIN)):
        start = len(segment) // 2 - min(len(segment), MAX_ROWS_PER_BIN) // 2
        bins.append(segment[start : start + MAX_ROWS_PER_BIN])
    return bins


def _select_reference_bin(is_valid: np.ndarray) -> int:
    """Return the most central bin with enough valid channels. ``is_valid`` is (bins, channels)."""
    bin_count = len(is_valid)
    distance = np.abs(np.arange(bin_count) - bin_count / 2)
    is_incomplete = is_valid.mean(axis=1) < MIN_VALID_FRACTION
    return int(np.argmin(distance + bin_count * is_incomplete))


def _measure_bin_shifts(spectra: Spectra, rows: np.ndarray) -> BinShifts:
    """Bin ``rows``, and cross-correlate each bin's median spectrum with the reference bin's."""
    bins = _select_bins(rows)
    boundaries = np.cumsum([len(bin_rows) for bin_rows in bins[:-1]])
    flux_by_bin = np.split(spectra.flux(np.concatenate(bins)), boundaries)
    medians = np.array([robust.compute_median(flux) for flux in flux_by_bin])
    is_valid = np.isfinite(medians)

    block_width = int(np.clip(spectra.n_channels // 5, 8, 50))
    continuum = BlockContinuum(np.ones(spectra.n_channels), block_width)(medians)
    high_pass = fill_nan(medians - continuum)
    min_noise = 1e-6 * np.abs(high_pass).max() + 1e-30
    noise = np.maximum(robust.compute_rms(np.diff(high_pass).T), min_noise)[:, None]

    reference = _select_reference_bin(is_valid)
    line_width = lines.measure_line_width(high_pass[reference], MIN_LINE_SIGMA * noise[reference])
    compressed = lines.compress_dynamic_range(high_pass, np.median(noise), line_width).clip(0)

    shifts = np.empty((len(bins), SHIFT_TERM_COUNT))
    correlations = np.empty(len(bins))
    for index, spectrum in enumerate(compressed):
        valid_channels = is_valid[index] & is_valid[reference]
        shifts[index], correlations[index] = lines.measure_shift(
            compressed[reference], spectrum, valid_channels, MAX_SHIFT, SHIFT_TERM_COUNT
        )
    is_matched = correlations > MIN_CORRELATION
    central_rows = np.array([np.median(bin_rows) for bin_rows in bins]).astype(int)
    return BinShifts(central_rows[is_matched], shifts[is_matched], line_width)


def _fit_row_shifts(measured: BinShifts, row_count: int) -> np.ndarray:
    """Return the (rows, SHIFT_TERM_COUNT) shifts from the central row.

    Each term is fitted with a polynomial in the row index, by iteratively reweighted least
    squares. A term that is not significant against its residuals is set to zero.
    """
    degree = 3 if measured.rows.size >= MIN_CUBIC_BIN_COUNT else 2
    polynomials = np.polynomial.legendre.legvander(np.linspace(-1, 1, row_count), degree)
    design = polynomials[measured.rows]
    root_weights = np.ones((measured.rows.size, 1))
    for _ in range(ITERATION_COUNT):
        coefficients = np.linalg.lstsq(design * root_weights, measured.shifts * root_weights)[0]
        fitted = design @ coefficients
        residuals = np.abs(measured.shifts - fitted)
        # Outliers are identified by the first term, which is the mean shift over wavelength.
        limit = MAX_INLIER_RESIDUAL * np.median(residuals[:, 0]) + MIN_RESIDUAL_LIMIT
        root_weights = np.sqrt(robust.compute_robust_weights(np.square(residuals[:, :1] / limit)))

    is_significant = np.ptp(fitted, axis=0) > MIN_TERM_SIGNIFICANCE * np.median(residuals, axis=0)
    return (polynomials - polynomials[row_count // 2]) @ coefficients * is_significant


def correct_line_curvature(spectra: Spectra, is_sky: np.ndarray | None) -> Spectra:
    """Return ``spectra`` with one wavelength grid for each row, if the sky lines are curved.

    The input grid is assumed to be that of the central row. Cubes, frames that have a grid for
    each row, and frames without a measurable curvature are returned unchanged.
    """
    row_count = spectra.n_spectra
    grid = spectra.wavelength
    if spectra.is_cube or grid.ndim > 1 or row_count < MIN_ROWS_PER_BIN * MIN_BIN_COUNT:
        return spectra

    if is_sky is not None and is_sky.sum() >= MIN_ROWS_PER_BIN * MAX_BIN_COUNT:
        rows = np.flatnonzero(is_sky)
    else:
        rows = np.arange(row_count)
    measured = _measure_bin_shifts(spectra, rows)
    if measured.rows.size < MIN_BIN_COUNT:
        return spectra

    row_shifts = _fit_row_shifts(measured, row_count)
    if np.ptp(row_shifts[:, 0]) < MIN_SHIFT_RANGE * measured.line_width:
        return spectra
    channel_shifts = row_shifts @ lines.build_legendre_basis(grid.size, SHIFT_TERM_COUNT)
    return replace(spectra, wavelength=grid - channel_shifts * np.gradient(grid), stated=grid)
