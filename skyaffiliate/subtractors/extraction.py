"""The spectrum of an aperture, with errors that include the covariance between its spectra.

The variance of a sum is measured on the blank spectra around the aperture. So it includes what the
sky's errors and any earlier resampling have correlated.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import batched
from numbers import Integral
from typing import Any

import astropy.units as u
import numpy as np
from scipy import ndimage
lazy from astropy.nddata import StdDevUncertainty
lazy from specutils import Spectrum

from ..core.estimate import SkyEstimate
from ..core.spectra import Spectra
from ..core.units import parse_unit
from ..exceptions import SkySubtractionError
from ..fitting import Field
from ..numerics import robust
from ..numerics.apertures import estimate_sum_variance
from ..numerics.arrays import subsample
from ..numerics.grids import fill_gaps
from ..numerics.variance import fit_variance_components
from ..sources.apertures import parse_aperture

LINE_BIN_WIDTH = 2.5  # line widths, over which a line's flux is summed
MIN_BOX_SIZE, BOX_SIZE_RATIO = 48, 2.5  # spectra on a side, and over the aperture's size
MIN_BLANK_COUNT, MIN_BLANK_FRACTION = 30, 0.15  # in the box, for the covariance to be measured
MAX_RESAMPLING_LAG = 3  # spaxels; in a filled field, only this covariance can be told from sources
CROSS_FITTED_SELF_SUBTRACTION = 0.5  # between 0 for a small aperture and 1 for the whole field
OUTLIER_SIGMA = 4
MIN_VALID_WEIGHT = 0.5  # of the aperture, below which a channel is masked
BATCH_SIZE = 500  # spectra that are read at a time


@dataclass(frozen=True, eq=False, kw_only=True)
class CleanSpectra:
    """Spectra without sky, from which an aperture can be extracted.

    Attributes
    ----------
    spectra : Spectra
        Gives the shape, the WCS, the unit and the scale.
    wavelength : ndarray, (channels,)
    read : callable
        Returns the flux and the variance of the spectra with the given indices.
    is_blank : ndarray of bool
    line_width : float
        FWHM in channels.
    sky_count : float
        The number of spectra in the mean sky, whose noise all spectra share; infinite without one.
    self_subtraction : float
        The fraction of that mean's noise which cancels between blank spectra, since they gave it.
    """

    spectra: Spectra
    wavelength: np.ndarray
    read: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    is_blank: np.ndarray
    line_width: float
    sky_count: float
    self_subtraction: float


def estimate_self_subtraction(field: Field, estimate: SkyEstimate) -> float:
    """Return `CleanSpectra.self_subtraction`. A cross-fitted mean omits the nearest spectra."""
    if not field.is_fitted_exposure:
        return 0.0
    return 1.0 if estimate.error is None else CROSS_FITTED_SELF_SUBTRACTION


def _select_box(weights: np.ndarray, is_blank: np.ndarray) -> tuple[slice, ...]:
    """Return the surroundings of an aperture, enlarged until they hold enough blank spectra."""
    [bounds] = ndimage.find_objects((weights != 0).astype(int))
    centre = np.array([(bound.start + bound.stop) // 2 for bound in bounds])
    size = int(max(MIN_BOX_SIZE, BOX_SIZE_RATIO * max(x.stop - x.start for x in bounds)))
    while True:
        starts = (centre - size // 2).clip(0, np.subtract(weights.shape, size).clip(0))
        box = tuple(slice(start, start + size) for start in starts)
        is_enough = is_blank[box].sum() >= max(MIN_BOX_SIZE**2 / 4, is_blank[box].size / 4)
        if is_enough or size >= max(weights.shape) or not is_blank.any():
            return box
        size *= 2


@dataclass(frozen=True, eq=False)
class _BlankImages:
    """Sums over bins of channels, around an aperture.

    Attributes
    ----------
    lines, bands : ndarray, (bins, *box)
        In bins of a line's width, and in those of the output.
    is_valid : ndarray of bool, box
    variance : ndarray, (channels,)
        The mean of the spectra ``is_valid``.
    """

    lines: np.ndarray
    bands: np.ndarray
    is_valid: np.ndarray
    variance: np.ndarray


def _read_blank_images(
    data: CleanSpectra, index: np.ndarray, is_used: np.ndarray, starts: list[np.ndarray]
) -> _BlankImages:
    """Sum the spectra ``index[is_used]`` over the bins that begin at each of ``starts``."""
    lines, bands = (np.zeros((len(bins), index.size), np.float32) for bins in starts)
    is_valid = np.zeros(index.size, bool)
    variance_sum, count = np.zeros((2, data.wavelength.size))
    for batch in batched(np.flatnonzero(is_used), BATCH_SIZE, strict=False):
        columns = np.array(batch)
        flux, variance = data.read(index.flat[columns])
        is_good = np.isfinite(flux) & np.isfinite(variance)
        is_valid[columns] = is_good.mean(axis=1) > MIN_VALID_WEIGHT
        is_good &= is_valid[columns, None]
        flux, variance = np.where(is_good, flux, 0), np.where(is_good, variance, 0)
        variance_sum += variance.sum(axis=0)
        count += is_good.sum(axis=0)
        for images, bins in zip((lines, bands), starts, strict=True):
            images[:, columns] = np.add.reduceat(flux, bins, axis=1).T
    return _BlankImages(
        lines=lines.reshape(-1, *index.shape),
        bands=bands.reshape(-1, *index.shape),
        is_valid=is_valid.reshape(index.shape),
        variance=variance_sum / count.clip(1),
    )


def _clip_outliers(images: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    limit = OUTLIER_SIGMA * robust.compute_rms(images[:, is_valid].T)
    return images.T.clip(-limit, limit).T


def _remove_sources(images: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Return the differences of adjacent bins, less a constant and the white-light image."""
    values = images[:, is_valid]
    basis = np.linalg.qr(np.column_stack([np.ones(values.shape[1]), values.mean(axis=0)])).Q
    differences = (values - np.roll(values, 1, axis=0)) / np.sqrt(2)
    result = np.zeros_like(images)
    result[:, is_valid] = differences - differences @ basis @ basis.T
    return result


@dataclass(frozen=True, eq=False)
class _Covariance:
    """How an aperture's variance exceeds that of independent spectra.

    It is ``factor`` times that, plus ``line_excess`` in each channel, plus ``band_excess`` times
    the number of channels squared for a bin of the output.
    """

    factor: float = 1.0
    line_excess: np.ndarray | float = 0.0
    band_excess: float = 0.0


def _measure_covariance(
    data: CleanSpectra, weights: np.ndarray, band_starts: np.ndarray
) -> tuple[_Covariance, bool]:
    """Return the covariance around an aperture, and whether blank spectra have shown it."""
    box, channel_count = _select_box(weights, data.is_blank), data.wavelength.size
    is_blank, weights = data.is_blank[box], weights[box]
    has_blank = is_blank.sum() >= max(MIN_BLANK_COUNT, MIN_BLANK_FRACTION * is_blank.size)
    if not has_blank and not data.spectra.is_cube:
        return _Covariance(), False
    bin_width = max(round(LINE_BIN_WIDTH * data.line_width), 1)
    line_starts = np.arange(0, channel_count, bin_width)
    index = np.arange(data.is_blank.size).reshape(data.is_blank.shape)[box]
    starts = [line_starts, band_starts if band_starts.size < line_starts.size else band_starts[:1]]
    blank = _read_blank_images(data, index, is_blank | ~has_blank, starts)
    if blank.is_valid.sum() < MIN_BLANK_COUNT:
        return _Covariance(), False

    bin_variance = np.add.reduceat(blank.variance, line_starts)
    images, max_lag = blank.lines, np.inf
    if not has_blank:
        images, max_lag = _remove_sources(images, blank.is_valid), MAX_RESAMPLING_LAG
        bin_variance = (bin_variance + np.roll(bin_variance, 1)) / 2
    is_used = bin_variance > 0
    images = _clip_outliers(images[is_used], blank.is_valid)
    measured = estimate_sum_variance(images, blank.is_valid, weights, max_lag)

    # The noise correlates in proportion to the variance, and the sky's errors to its square.
    independent = np.square(weights).sum() * bin_variance[is_used]
    height = bin_variance / np.mean(bin_variance[is_used])
    components = np.array([independent, independent * height[is_used]])
    scale = max(np.median(measured / independent), 0.1) * np.array([[0.9], [0.1]])
    sample_count = blank.is_valid.sum() * np.square(weights).sum() / np.abs(weights).sum() ** 2
    fitted = fit_variance_components(measured, scale * components, max(sample_count, 1))
    factor, line_factor = fitted.sum(axis=1) / components.sum(axis=1)
    line_excess = line_factor * np.square(weights).sum() * blank.variance
    line_excess *= np.repeat(height, bin_width)[:channel_count]
    if not has_blank or band_starts.size >= line_starts.size:
        return _Covariance(factor, line_excess), has_blank

    bands = _clip_outliers(blank.bands, blank.is_valid)
    expected = fitted.sum()
    excess = estimate_sum_variance(bands, blank.is_valid, weights).sum() - expected
    band_widths = np.diff(band_starts, append=channel_count)
    return _Covariance(factor, line_excess, max(excess, 0) / np.square(band_widths).sum()), True


def _sum_aperture(data: CleanSpectra, weights: np.ndarray) -> np.ndarray:
    """Return the sum, its variance for independent spectra, and the weight of valid samples."""
    sums = np.zeros((3, data.wavelength.size))
    for batch in batched(np.flatnonzero(weights), BATCH_SIZE, strict=False):
        index = np.array(batch)
        flux, variance = data.read(index)
        batch_weights, is_valid = weights.flat[index], np.isfinite(flux)
        sums[0] += batch_weights @ np.array([fill_gaps(row) for row in flux])
        variance = np.where(is_valid, variance, np.nan)
        sums[1] += batch_weights**2 @ np.array([fill_gaps(row) for row in variance])
        sums[2] += np.abs(batch_weights) @ is_valid
    return sums


def extract_spectrum(data: CleanSpectra, aperture: Any, bin_size: int) -> Spectrum:
    """Return `~skyaffiliate.SkyResult.extract_spectrum`."""
    channel_count = data.wavelength.size
    if not (isinstance(bin_size, Integral) and 1 <= bin_size <= channel_count):
        raise SkySubtractionError(
            f"bin_size must be a whole number from 1 to {channel_count}; got {bin_size!r}."
        )
    weights = parse_aperture(aperture, data.spectra)
    flux, variance, valid_weight = _sum_aperture(data, weights)
    if not valid_weight.any():
        raise SkySubtractionError("aperture covers no spectrum that has data.")
    starts = np.arange(0, channel_count, bin_size)
    covariance, has_blank = _measure_covariance(data, weights, starts)

    # Blank spectra show the mean sky's error, except what cancels in them. They show too little by
    # twice that.
    pair_weight = weights.sum() ** 2 - np.square(weights).sum()
    if has_blank:
        pair_weight = 2 * weights.sum() * weights[~data.is_blank].sum() * data.self_subtraction
    variance = covariance.factor * variance + covariance.line_excess
    faint_index = np.flatnonzero(data.is_blank if data.is_blank.any() else weights)
    faint_variance = robust.compute_median(data.read(subsample(faint_index, MIN_BLANK_COUNT))[1])
    variance += max(pair_weight, 0) * fill_gaps(faint_variance) / data.sky_count

    widths = np.diff(starts, append=channel_count)

    def average_bins(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, starts) / widths

    error = np.sqrt(average_bins(variance) / widths + covariance.band_excess)
    is_bad = average_bins(valid_weight) < MIN_VALID_WEIGHT * valid_weight.max()
    encoding, unit = data.spectra.encoding, parse_unit(data.spectra.unit) or u.one
    order = slice(None, None, -1 if encoding.descending else 1)
    return Spectrum(
        flux=(encoding.scale * average_bins(flux))[order] * unit,
        spectral_axis=average_bins(data.wavelength)[order] * u.AA,
        uncertainty=StdDevUncertainty((encoding.scale * error)[order]),
        mask=is_bad[order],
    )
