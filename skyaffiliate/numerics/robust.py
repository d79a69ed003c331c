"""Statistics along the first axis that ignore NaNs and outliers."""

import math
from typing import NamedTuple

import numpy as np

from .arrays import fill_nan, zero_missing

MAX_INITIAL_ROWS = 100  # about as many give the first scale of a winsorized rms, to 12 %
MAX_OUTLIER_RATIO = 1e15  # its square is finite in single precision
SIGMA_PER_MAD = 1.4826  # a Gaussian's standard deviation over its median absolute deviation
CHI_SQUARE_MEDIAN = 0.4549  # of the square of a unit Gaussian
WINSOR_SIGMA = 3.5  # lowers the variance of Gaussian noise by only 0.1 %
MAX_RMS_RATIO = 1.5  # over the estimate from the median; about the latter's error in seven samples
LOWER_SIGMA_QUANTILE = 0.1587  # one standard deviation below the mean of a Gaussian
INITIAL_BACKGROUND_FRACTION = 0.4  # of the samples, from which the lowest peak is first measured
BACKGROUND_CLIP_SIGMA = 3  # includes nearly all of a Gaussian peak
MODE_FRACTION = 1 / 3  # of the values; in a Gaussian they span about one standard deviation
MODE_ITERATION_COUNT = 4


class Mode(NamedTuple):
    """The ``centre`` of a peak, and its standard deviation ``scatter``."""

    centre: float
    scatter: float


def _interpolate_rank(ordered: np.ndarray, position: np.ndarray) -> np.ndarray:
    """Return the value of each sorted column at its fractional index ``position``."""
    position = np.maximum(position, 0)
    low, high = (
        np.take_along_axis(ordered, np.asarray(f(position), np.intp)[None], 0)[0]
        for f in (np.floor, np.ceil)
    )
    return low + (high - low) * (position % 1).astype(ordered.dtype)


def compute_quantile(x: np.ndarray, q: float) -> np.ndarray:
    """Return a quantile; far faster than `numpy.nanquantile`."""
    if not len(x):
        return np.full(x.shape[1:], np.nan, x.dtype)
    ordered = np.sort(x, axis=0)
    if np.isnan(ordered[-1]).any():
        return _interpolate_rank(ordered, q * (count_valid(ordered) - 1))
    position = q * (len(x) - 1)
    low, high = ordered[math.floor(position)], ordered[math.ceil(position)]
    return low + (high - low) * ordered.dtype.type(position % 1)


def compute_median(x: np.ndarray) -> np.ndarray:
    """Return the median."""
    return compute_quantile(x, 0.5)


def count_valid(x: np.ndarray) -> np.ndarray:
    """Return the number of samples that are not NaN."""
    missing = np.isnan(x)
    return len(x) - missing.sum(axis=0) if missing.any() else np.full(x.shape[1:], len(x))


def compute_mean(x: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the mean, with one weight for each row; NaN where there is no sample."""
    weights = np.ones(len(x), x.dtype) if weights is None else weights.astype(x.dtype)
    missing = np.isnan(x)
    with np.errstate(invalid="ignore", divide="ignore"):
        if not missing.any():
            return weights @ x / weights.sum()
        return weights @ fill_nan(x) / (weights @ (~missing).astype(x.dtype))


def compute_rms(x: np.ndarray) -> np.ndarray:
    """Return the standard deviation about zero, winsorized at `WINSOR_SIGMA`.

    Unlike the median deviation, this holds for counts so low that most are equal.
    """
    square = np.square(x)
    step = (len(x) // MAX_INITIAL_ROWS) | 1  # odd, so that it does not fall in step with runs
    variance = compute_median(square[::step]) / CHI_SQUARE_MEDIAN
    missing = zero_missing(square)
    counts = np.asarray(len(x) if missing is None else len(x) - missing.sum(axis=0), square.dtype)
    ones = np.ones(len(x), square.dtype)
    with np.errstate(invalid="ignore", divide="ignore"):
        if not np.all(variance > 0):
            variance = np.where(variance > 0, variance, ones @ square / counts)
        clipped = np.empty_like(square)
        for _ in range(2):
            variance = ones @ np.minimum(square, WINSOR_SIGMA**2 * variance, out=clipped) / counts
    return np.sqrt(variance)


def limit_rms(rms: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return the ``rms`` of each column of ``x``, limited so that half of it may be outliers.

    Winsorizing alone lets two outliers among seven samples raise the rms four times. The limit
    comes from the median deviation. That is too low for small counts, so the limit is at least
    the median column's rms.
    """
    squares = np.square(x[:: (len(x) // MAX_INITIAL_ROWS) | 1])
    limit = MAX_RMS_RATIO * np.sqrt(compute_median(squares) / CHI_SQUARE_MEDIAN)
    return np.minimum(rms, np.fmax(limit, compute_median(rms)))


def compute_clipped_mean(
    x: np.ndarray, sigma: float, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the mean of the samples within ``sigma`` deviations of the median."""
    centre = compute_median(x)
    x = x - centre
    np.copyto(x, np.nan, where=np.abs(x) > sigma * compute_rms(x))
    return centre + compute_mean(x, weights)


def estimate_background(
    x: np.ndarray, min_width: np.ndarray | float = 0.0, max_width: np.ndarray | float = np.inf
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and width of the lowest peak, however much lies above it.

    Sources only add flux, so the background is the Gaussian at the bottom of the
    distribution. Its width is clipped between ``min_width`` and ``max_width``.
    """
    ordered = np.sort(x, axis=0)
    inlier_count = INITIAL_BACKGROUND_FRACTION * count_valid(x)
    for _ in range(8):
        centre = _interpolate_rank(ordered, 0.5 * (inlier_count - 1))
        width = np.clip(
            centre - _interpolate_rank(ordered, LOWER_SIGMA_QUANTILE * (inlier_count - 1)),
            min_width,
            max_width,
        )
        inlier_count = (ordered <= centre + BACKGROUND_CLIP_SIGMA * width).sum(axis=0)
    return centre, width


def estimate_mode(x: np.ndarray, min_scatter: float) -> Mode:
    """Return the highest peak of the values ``x``, whatever lies above or below it.

    It starts from the shortest interval that holds `MODE_FRACTION` of them. Sources only add flux,
    so the scatter is measured on the lower side.
    """
    ordered = np.sort(x)
    count = int(MODE_FRACTION * ordered.size)
    start = np.argmin(ordered[count:] - ordered[: ordered.size - count])
    centre = float(np.median(ordered[start : start + count + 1]))
    scatter = max(float(ordered[start + count] - ordered[start]), min_scatter)
    for _ in range(MODE_ITERATION_COUNT):
        inliers = ordered[np.abs(ordered - centre) <= BACKGROUND_CLIP_SIGMA * scatter]
        lower, centre = map(float, np.quantile(inliers, [LOWER_SIGMA_QUANTILE, 0.5]))
        scatter = max(centre - lower, min_scatter)
    return Mode(centre, scatter)


def compute_robust_weights(ratio: np.ndarray) -> np.ndarray:
    """Return the weight of each sample, from its squared residual over the limit of an inlier.

    With ``ratio = (z / z0)**2``, the weight is ``1 / (1 + max(ratio - 1, 0)**2)``. It is exactly 1
    up to ``z0``, has a continuous slope, and falls as ``(z0 / z)**4``, so that the influence of an
    outlier tends to zero.
    """
    excess = np.clip(ratio - 1, 0, MAX_OUTLIER_RATIO)
    return 1 / (1 + excess * excess)
