"""The flux ratio and the astrometric offset of an exposure, on the sources that others share."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage
lazy from scipy import signal

from ..numerics import robust
from .grid import Box

MIN_SIGNAL_TO_NOISE = 5  # of a source in one band
NOISE_MARGIN = 1.5  # for correlated noise, and for the error of the sky
APERTURE_MARGIN = 2  # pixels around a source's mask
RING_WIDTH = 6  # pixels around that aperture, which give the background
BORDER_ERROR = 0.3  # of the flux at an aperture's border, which seeing or a shift moves across it
MIN_RELATIVE_ERROR = 0.003  # of a flux ratio
MAX_WEIGHT_SIGNAL_TO_NOISE = 30  # so that no one source, which may vary, decides the median
CLIPPING_SIGMA = 3
MIN_PEAK_SIGMA = 8  # of the smoothed sources in both images, for an offset to be measured
MIN_CORRELATION = 0.8  # of the sources in two images, at their offset
SMOOTHING_SIGMA = 1.0  # pixels


@dataclass(frozen=True, eq=False, kw_only=True)
class BandImages:
    """Broad-band images on the stack's grid.

    Attributes
    ----------
    box : (slice, slice)
    flux : ndarray, (bands, y, x)
        NaN without data.
    variance : ndarray, (bands, y, x) or (bands, 1, 1)
        What a pixel adds to that of a large aperture.
    is_source : ndarray of bool, (y, x)
    """

    box: Box
    flux: np.ndarray
    variance: np.ndarray
    is_source: np.ndarray

    def shift(self, offset: np.ndarray) -> BandImages:
        """Return the images with their sources moved back by the (y, x) ``offset`` in pixels."""
        steps = -np.rint(np.nan_to_num(offset))
        return BandImages(
            box=self.box,
            flux=ndimage.shift(self.flux, (0, *steps), order=0, cval=np.nan),
            variance=self.variance,
            is_source=ndimage.shift(self.is_source, steps, order=0),
        )


class FluxRatio(NamedTuple):
    """An exposure's source flux over the reference's, as a ``value`` and its ``error``."""

    value: float = np.nan
    error: float = np.nan


def _compute_significance(images: BandImages, has_data: np.ndarray) -> np.ndarray:
    """Return the smoothed sources of the median band, which has no cosmic rays, in sigma."""
    signal_to_noise = (images.flux / np.sqrt(images.variance)).reshape(len(images.flux), -1)
    image = np.nan_to_num(robust.compute_median(signal_to_noise)).reshape(has_data.shape)
    gain = 2 * np.sqrt(np.pi) * SMOOTHING_SIGMA * np.sqrt(len(images.flux) * 2 / np.pi)
    smooth = gain * ndimage.gaussian_filter(image * has_data, SMOOTHING_SIGMA)
    return smooth.clip(0) * images.is_source


def measure_offset(images: BandImages, reference: BandImages) -> np.ndarray:
    """Return the (y, x) pixels by which the sources lie off the reference's; NaN if unknown."""
    has_data = np.isfinite(images.flux + reference.flux).any(axis=0)
    first, second = (_compute_significance(x, has_data) for x in (images, reference))
    if min(first.max(), second.max()) < MIN_PEAK_SIGMA:
        return np.full(2, np.nan)
    correlation = np.pad(signal.fftconvolve(first, second[::-1, ::-1]), 1)
    y, x = np.unravel_index(correlation.argmax(), correlation.shape)
    if correlation[y, x] < MIN_CORRELATION * np.linalg.norm(first) * np.linalg.norm(second):
        return np.full(2, np.nan)
    before, peak, after = np.transpose(
        [correlation[y - 1 : y + 2, x], correlation[y, x - 1 : x + 2]]
    )
    vertex = (before - after) / (2 * (before - 2 * peak + after))
    return np.array([y, x]) - has_data.shape + vertex


def _combine_ratios(ratios: np.ndarray, errors: np.ndarray, weights: np.ndarray) -> FluxRatio:
    """Return the mean of the ``ratios`` that agree with their median under ``weights``."""
    median = np.quantile(ratios, 0.5, weights=weights, method="inverted_cdf")
    deviations = (ratios - median) / errors
    errors = errors * max(float(robust.compute_rms(deviations)), 1)
    precisions = (np.abs(ratios - median) <= CLIPPING_SIGMA * errors) / errors**2
    mean = float(precisions @ ratios / precisions.sum())
    return FluxRatio(mean, float(np.hypot(precisions.sum() ** -0.5, MIN_RELATIVE_ERROR * mean)))


def measure_flux_ratio(images: BandImages, reference: BandImages) -> FluxRatio:
    """Compare the flux of each source in each band, within its wings, above the ring around it."""
    has_data = np.isfinite(images.flux + reference.flux)
    is_source = images.is_source | reference.is_source
    is_inside = ndimage.binary_dilation(is_source, iterations=APERTURE_MARGIN)
    is_inside &= has_data.any(axis=0)
    is_border = is_inside & ~ndimage.binary_erosion(is_inside)
    labels, source_count = ndimage.label(is_inside)

    if not source_count:
        return FluxRatio()
    distance, nearest = ndimage.distance_transform_edt(~is_inside, return_indices=True)
    ring_labels = labels[tuple(nearest)] * (~is_inside & (distance <= RING_WIDTH))

    def sum_apertures(values: np.ndarray | float, regions: np.ndarray = labels) -> np.ndarray:
        planes = np.where(has_data, values, 0).reshape(len(has_data), -1)
        return np.array([np.bincount(regions.ravel(), x, source_count + 1)[1:] for x in planes])

    ring_area = sum_apertures(1, ring_labels)
    ring_weights = (ring_area > 0) * sum_apertures(1) / ring_area.clip(1)
    flux, reference_flux = (
        sum_apertures(x.flux) - ring_weights * sum_apertures(x.flux, ring_labels)
        for x in (images, reference)
    )
    noise, reference_noise = NOISE_MARGIN * np.sqrt(
        [
            sum_apertures(x.variance) + ring_weights**2 * sum_apertures(x.variance, ring_labels)
            for x in (images, reference)
        ]
    )
    is_used = reference_flux > MIN_SIGNAL_TO_NOISE * reference_noise
    # A source that only the reference has is a defect, unless the exposure lacks all sources.
    is_shared = np.sum(flux * is_used, axis=0) > MIN_SIGNAL_TO_NOISE * np.linalg.norm(
        noise * is_used, axis=0
    )
    is_used &= is_shared | ~is_shared.any()
    if not is_used.any():
        return FluxRatio()
    # The error at the border is common to all bands, so it must not average down.
    border_flux = sum_apertures(reference.flux * is_border)
    border_error = BORDER_ERROR * np.sqrt(is_used.sum(axis=0)) * border_flux
    relative_error = np.hypot(reference_noise, border_error)[is_used] / reference_flux[is_used]
    ratios = flux[is_used] / reference_flux[is_used]
    errors = np.hypot(noise[is_used] / reference_flux[is_used], np.median(ratios) * relative_error)
    weights = np.minimum(1 / relative_error, MAX_WEIGHT_SIGNAL_TO_NOISE) ** 2
    return _combine_ratios(ratios, errors, weights)


class ReferenceImages:
    """The coadd of the exposures whose flux ratio is known, on a (bands, y, x) ``shape``."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._total, self._weight = np.zeros((2, *shape))
        self._source_count, self._count = np.zeros((2, *shape[1:]))

    def add(self, images: BandImages, flux_ratio: float) -> None:
        """Add an exposure whose sources are ``flux_ratio`` times the reference's."""
        has_data = np.isfinite(images.flux + images.variance)
        weight = np.where(has_data, flux_ratio**2 / images.variance, 0)
        self._total[:, *images.box] += np.nan_to_num(images.flux) / flux_ratio * weight
        self._weight[:, *images.box] += weight
        self._source_count[images.box] += images.is_source
        self._count[images.box] += has_data.any(axis=0)

    def cut_box(self, box: Box) -> BandImages:
        """Return a part of the coadd. Its sources are those that half of the exposures show."""
        variance = 1 / np.where(self._weight[:, *box] > 0, self._weight[:, *box], np.nan)
        return BandImages(
            box=box,
            flux=self._total[:, *box] * variance,
            variance=variance,
            is_source=2 * self._source_count[box] >= self._count[box].clip(1),
        )
