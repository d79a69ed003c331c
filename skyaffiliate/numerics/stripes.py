"""Straight stripes in images, at any angle, as the slices of an image slicer leave them.

A slice is a row of pixels, one wide, between two seams. Each pixel's stripe is predicted from the
pixels of its slice that lie beyond a guard, so a compact source cannot become part of it.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy import fft, ndimage

from . import robust

MIN_IMAGE_SIZE = 12  # pixels on a side; fewer slices do not measure the stripes' variance
MIN_SLICE_LENGTH = 20  # pixels; a shorter slice has too few beyond the guard
GUARD_LENGTH = 6  # pixels on either side along a slice: the radius of a compact source
MAX_GUARD_FRACTION = 0.2  # of a slice's length on either side, so that most of it remains
SLICES_PER_GROUP = 12  # neighbouring slices, which may share an error as large as their own
DETECTION_SIGMA = 6.0  # for a direction or a seam; high, because hundreds are tested

HIGH_PASS_SCALE = 3  # Gaussian sigma in pixels; stripes are narrower, and most sources wider
HIGH_PASS_CLIP_SIGMA = 4  # keeps compact sources out of the power spectrum
STRIPE_CLIP_SIGMA = 5  # keeps them out of the slices' sums
EXPONENTIAL_MEDIAN = 0.69  # median over mean of the power of one Fourier mode
AXIS_PREFERENCE = 0.8  # fraction of the best score at which an image axis is chosen instead
AXIS_TOLERANCE = 1e-9  # rounding error of sin * cos at a multiple of 90 degrees
SEAM_ENERGY_RATIO = 1.2  # mean squared jump over its median, which columns reach without a seam

MIN_FIT_COVERAGE = 0.25  # valid fraction of a slice whose fit enters the stripes' variance
MIN_POSITION_VARIANCE = 0.03  # of its valid pixels, for the same; a full slice has 1/3
VARIANCE_MARGIN_SIGMA = 3  # by which that variance is reduced, so that noise gives none
MIN_SLOPE_VARIANCE = 1e-3  # over the variance of the levels; keeps the prior precision finite
COVERAGE_RAMP = 0.25, 0.5  # valid fractions of a slice between which its stripe is faded in
MAX_POWER_RATIO = 3  # over the expected power of stripes; any more is diffuse light


def convolve_normalized(
    image: np.ndarray, valid: np.ndarray, sigma: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Gaussian-weighted mean of the ``valid`` pixels around each, and their weight."""
    total, weight = (
        ndimage.gaussian_filter(values, sigma, mode="constant", truncate=3, output=np.float32)
        for values in (np.where(valid, image, 0), valid.astype(np.float32))
    )
    return total / np.maximum(weight, 1e-6), weight


def filter_high_pass(image: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Return an image without its smooth part and its outliers; zero where it is not ``valid``."""
    smooth, _ = convolve_normalized(image, valid, HIGH_PASS_SCALE)
    high_pass = np.where(valid, image - smooth, 0)
    limit = HIGH_PASS_CLIP_SIGMA * robust.compute_rms(high_pass[valid])
    return high_pass.clip(-limit, limit)


def _find_stripe_angle(high_pass: np.ndarray) -> float | None:
    """Return the angle from the y axis across which the image is striped, or None.

    Stripes put their power on one ray through the origin of the Fourier plane. The score of a ray
    is its mean power over that of all rays at the same radius.
    """
    size = fft.next_fast_len(max(high_pass.shape))
    power = np.square(np.abs(fft.rfft2(high_pass.astype(np.float32), (2 * size, 2 * size))))
    angle_count = 4 * size
    angles = np.arange(angle_count) * np.pi / angle_count
    radii = np.arange(size // 6, size, 2)  # the high-pass filter has removed the lower frequencies
    coordinates = np.array([np.cos(angles), np.sin(angles)])[..., None] * radii
    coordinates[0] += size
    rays = ndimage.map_coordinates(fft.fftshift(power, 0), coordinates, order=1)
    scores = np.mean(rays / (np.median(rays, axis=0) / EXPONENTIAL_MEDIAN + 1e-30), axis=1)

    best = int(np.argmax(scores))
    independent_mode_count = radii.size * min(high_pass.shape) / size
    if (scores[best] - 1) * np.sqrt(independent_mode_count) < DETECTION_SIGMA:
        return None
    right_angle = angle_count // 2
    nearest_axis = round(best / right_angle) * right_angle % angle_count
    is_on_axis = scores[nearest_axis] > AXIS_PREFERENCE * scores[best]
    return float(angles[nearest_axis if is_on_axis else best])


def _find_seams(total: np.ndarray, count: np.ndarray) -> list[int]:
    """Return the ends of the slices: the first and last column, and those at which all rows jump.

    ``total`` is the sum of ``count`` pixels in each cell. A jump is the difference between the
    means of `GUARD_LENGTH` columns on either side.
    """
    column_count = total.shape[1]
    edges = [0, column_count]
    if column_count < 2 * MIN_SLICE_LENGTH:
        return edges
    after = np.s_[..., GUARD_LENGTH:]
    before = np.s_[..., :-GUARD_LENGTH]
    cumulative = np.pad([total, count], ((0, 0), (0, 0), (1, 0))).cumsum(axis=2)
    sums, counts = cumulative[after] - cumulative[before]
    means = sums / counts.clip(1)
    count_product = counts[after] * counts[before]
    count_sum = (counts[after] + counts[before]).clip(1)
    squared_jumps = np.square(means[after] - means[before]) * count_product / count_sum
    row_counts = np.count_nonzero(count_product, axis=0).clip(1)
    energy = squared_jumps.sum(axis=0) / row_counts
    significance = (energy / (np.median(energy) or 1) - SEAM_ENERGY_RATIO) * np.sqrt(row_counts / 2)
    seam_count = np.count_nonzero(significance > DETECTION_SIGMA)
    for seam in np.argsort(-significance)[:seam_count] + GUARD_LENGTH:
        if min(abs(seam - edge) for edge in edges) >= MIN_SLICE_LENGTH:
            edges.append(int(seam))
    return sorted(edges)


def _estimate_noise_variance(total: np.ndarray, count: np.ndarray) -> float:
    """Return the variance of a pixel, raised by its covariance with its neighbours in a slice."""
    semivariances = []
    for lag in 1, 2:
        is_pixel_pair = (count[:, lag:] == 1) & (count[:, :-lag] == 1)
        differences = (total[:, lag:] - total[:, :-lag])[is_pixel_pair]
        semivariances.append(robust.compute_rms(differences) ** 2 / 2)
    adjacent, variance = semivariances
    covariance = max(variance - adjacent, 0)
    return float(np.nan_to_num(variance + 2 * covariance))


def _estimate_stripe_variances(
    moments: np.ndarray, noise_variance: float, oversampling: int
) -> np.ndarray:
    """Return the variance of the slices' levels and slopes, from fits to adjacent slices.

    ``moments`` is defined in `_predict_section`. The variance is half the mean squared difference
    between adjacent fits, which smooth light hardly affects, minus their noise.
    """
    s0, s1, s2, y0, y1 = moments.sum(axis=2)
    determinant = s0 * s2 - s1**2
    is_fitted = s0 > MIN_FIT_COVERAGE * moments.shape[2] / oversampling
    is_fitted &= determinant > MIN_POSITION_VARIANCE * s0**2
    is_pair = is_fitted[oversampling:] & is_fitted[:-oversampling]
    if is_pair.sum() < MIN_IMAGE_SIZE // 2:
        return np.zeros(2)
    fits = np.array([s2 * y0 - s1 * y1, s0 * y1 - s1 * y0])
    fits /= np.where(is_fitted, determinant, np.inf)
    unit_variances = np.array([s2, s0])[:, is_fitted] / determinant[is_fitted]
    fit_variances = noise_variance * np.mean(unit_variances, axis=1)
    differences = (fits[:, oversampling:] - fits[:, :-oversampling])[:, is_pair]
    margin = 1 + VARIANCE_MARGIN_SIGMA / np.sqrt(is_pair.sum())
    return (robust.compute_rms(differences.T) ** 2 / 2 - fit_variances * margin).clip(0)


def _suppress_diffuse_light(stripes: np.ndarray, variance: float, oversampling: int) -> np.ndarray:
    """Attenuate the smooth modes across the slices that stripes of this ``variance`` cannot reach.

    The gain is ``min(max_power / power, 1)`` for periods of at least `SLICES_PER_GROUP` slices.
    """
    modes = fft.dct(stripes, axis=0, norm="ortho")
    frequency = np.arange(len(modes)) * oversampling / (2 * len(modes))  # cycles per slice
    group_power = 2 * SLICES_PER_GROUP / (1 + np.square(2 * SLICES_PER_GROUP * frequency))
    max_power = MAX_POWER_RATIO * oversampling * variance * (1 + group_power)
    gain = np.minimum(max_power / (np.mean(modes**2, axis=1) + 1e-30), 1)
    gain = np.where(frequency > 1 / SLICES_PER_GROUP, 1, gain)
    gain[0] = 0
    return fft.idct(modes * gain[:, None], axis=0, norm="ortho")


def _predict_section(
    total: np.ndarray,
    count: np.ndarray,
    *,
    capacity: np.ndarray,
    noise_variance: float,
    oversampling: int,
) -> tuple[np.ndarray, float]:
    """Return the stripes of the cells between two seams, and the variance of the slices' levels.

    Each slice is ``level + slope * t``, with ``t`` from -1 to 1 and Gaussian priors. With the
    moments ``s_k = sum(count * t**k)`` and ``y_k = sum(total * t**k)`` beyond a cell's guard, and
    the priors' precision added to ``s0`` and ``s2``, the prediction is

        ((s2 - s1 * t) * y0 + (s0 * t - s1) * y1) / (s0 * s2 - s1**2).

    ``total`` is the (slices, length) sum of ``count`` valid pixels, out of ``capacity``.
    """
    length = total.shape[1]
    t = np.linspace(-1, 1, length)
    total = total - total.sum() / max(count.sum(), 1) * count
    moments = np.array([count, count * t, count * t * t, total, total * t])
    level_variance, slope_variance = _estimate_stripe_variances(
        moments, noise_variance, oversampling
    )
    if not level_variance:
        return np.zeros(total.shape), 0.0

    guard_width = 2 * min(GUARD_LENGTH, int(MAX_GUARD_FRACTION * length)) + 1
    slice_moments = moments.sum(axis=2, keepdims=True)
    ndimage.uniform_filter1d(moments, guard_width, output=moments, mode="constant")
    moments *= -guard_width
    moments += slice_moments
    s0, s1, s2, y0, y1 = moments
    s0 = s0 + noise_variance / (2 * level_variance)  # a group of slices shares as much again
    s2 = s2 + noise_variance / (slope_variance + MIN_SLOPE_VARIANCE * level_variance)
    stripes = ((s2 - s1 * t) * y0 + (s0 * t - s1) * y1) / (s0 * s2 - s1**2)

    # A few valid pixels beside a large source measure its light, and not the slice's level.
    coverage = count.sum(axis=1) / capacity.sum(axis=1).clip(1)
    stripes *= np.interp(coverage, COVERAGE_RAMP, [0, 1])[:, None]
    stripes = _suppress_diffuse_light(stripes, level_variance + slope_variance, oversampling)
    return stripes, float(level_variance)


@dataclass(frozen=True, eq=False)
class StripePrediction:
    """The stripes in every pixel of an ``image``, and the rms of one slice's level."""

    image: np.ndarray
    slice_rms: float


@dataclass(frozen=True, eq=False)
class Slices:
    """The geometry of the slices of an image, as a rotated grid of cells.

    Attributes
    ----------
    cell_index : ndarray of int
        Each pixel's flat index in the grid.
    shape : tuple of int
        The shape of the grid, whose rows run along the slices.
    oversampling : int
        The number of rows of the grid in one pixel.
    seams : list of int
        The columns at which slices begin, and the end of the last.
    """

    cell_index: np.ndarray
    shape: tuple[int, int]
    oversampling: int
    seams: list[int]

    @classmethod
    def find(cls, image: np.ndarray, valid: np.ndarray) -> Slices | None:
        """Return the slices that the ``valid`` pixels show, or None."""
        if min(image.shape) < MIN_IMAGE_SIZE or valid.sum() < MIN_IMAGE_SIZE**2 // 2:
            return None
        high_pass = filter_high_pass(image, valid)
        angle = _find_stripe_angle(high_pass)
        if angle is None:
            return None
        y, x = np.indices(image.shape)
        sine = np.sin(angle)
        cosine = np.cos(angle)
        oversampling = 1 if abs(sine * cosine) < AXIS_TOLERANCE else 2
        across = oversampling * (y * cosine + x * sine)
        along = x * cosine - y * sine
        row = np.rint(across - across.min()).astype(int)
        column = np.rint(along - along.min()).astype(int)
        shape = int(row.max()) + 1, int(column.max()) + 1
        grid = cls(row * shape[1] + column, shape, oversampling, seams=[])
        return replace(grid, seams=_find_seams(grid._sum_cells(high_pass), grid._sum_cells(valid)))

    def compute_labels(self) -> np.ndarray:
        """Return the index of each pixel's slice."""
        row, column = np.divmod(self.cell_index, self.shape[1])
        return row + self.shape[0] * np.searchsorted(self.seams[1:], column, "right")

    def _sum_cells(self, image: np.ndarray) -> np.ndarray:
        """Return the sum of the pixels of ``image`` in each cell of the grid."""
        sums = np.bincount(self.cell_index.ravel(), image.ravel(), np.prod(self.shape))
        return sums.reshape(self.shape)

    def predict_stripes(self, image: np.ndarray, valid: np.ndarray) -> StripePrediction:
        """Return the stripes that the ``valid`` pixels of ``image`` predict in every pixel."""
        image = np.where(valid, image - np.median(image[valid]), 0)
        limit = STRIPE_CLIP_SIGMA * robust.compute_rms(image[valid])
        total = self._sum_cells(image.clip(-limit, limit))
        count = self._sum_cells(valid)
        capacity = self._sum_cells(np.ones(valid.shape))
        noise_variance = _estimate_noise_variance(total, count) + 1e-12 * float(limit) ** 2
        stripes = np.empty(self.shape)
        level_variances = []
        for start, stop in pairwise(self.seams):
            stripes[:, start:stop], level_variance = _predict_section(
                total[:, start:stop],
                count[:, start:stop],
                capacity=capacity[:, start:stop],
                noise_variance=noise_variance,
                oversampling=self.oversampling,
            )
            level_variances.append(level_variance)
        return StripePrediction(
            image=stripes.ravel()[self.cell_index], slice_rms=float(np.mean(level_variances)) ** 0.5
        )
