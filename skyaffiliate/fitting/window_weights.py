"""The weight of each window of a spectrum: low where a source adds variance or has a line."""

from dataclasses import dataclass

import numpy as np

from ..numerics import robust
from ..numerics.variance import SIGNIFICANCE

# A spectrum whose score for a source variance is below half the threshold cannot reach it.
SCREENING_SIGMA = SIGNIFICANCE / 2
INITIAL_QUANTILE = 0.4  # over the windows; below the median, since source lines only add variance
WINSORIZING_SIGMA = 4  # a window counts as at most this far above the expected chi-square
SCORING_STEPS = 2
MAX_NEIGHBOUR_WEIGHT_RATIO = 30  # a strong line has wings in the windows on either side


@dataclass(frozen=True, eq=False)
class WindowStatistic:
    """The distribution of a reduced chi-square that is computed for each window.

    Attributes
    ----------
    sensitivity : ndarray, (windows,)
        Its increase for a unit of variance that is added to every channel.
    scatter : ndarray or float
        Its standard deviation in pure noise.
    limit : ndarray or float
        The value above which a window is an outlier.
    """

    sensitivity: np.ndarray
    scatter: np.ndarray | np.float32
    limit: np.ndarray | float


def _estimate_source_variance(
    chi_square: np.ndarray, has_data: np.ndarray, statistic: WindowStatistic, expected: np.ndarray
) -> np.ndarray:
    """Return the variance ``v`` that the source adds to every channel, as (spectra, 1).

    The model is ``E[chi_square] = 1 + v * sensitivity``, solved by Fisher scoring. ``v`` is shrunk
    to ``expected`` within `SIGNIFICANCE` times its error, so blank spectra keep a weight of 1.
    """
    sensitivity, scatter = statistic.sensitivity, statistic.scatter
    median_over_mean = (1 - scatter**2 / 9) ** 3  # Wilson & Hilferty (1931)
    estimates = np.where(has_data, (chi_square / median_over_mean - 1) / sensitivity, np.nan)
    variance = np.fmax(robust.compute_quantile(estimates.T, INITIAL_QUANTILE), 0)[:, None]
    blank_slopes = has_data * (sensitivity / scatter)
    for _ in range(SCORING_STEPS):
        weights = 1 / (1 + variance * sensitivity)
        # The slopes are normalised in each spectrum, so that no square leaves single precision.
        slopes = blank_slopes * weights
        unit = np.maximum(slopes.max(axis=1, keepdims=True), 1e-30)
        slopes /= unit
        information = np.maximum(np.vecdot(slopes, slopes)[:, None], 1e-30)
        excess = np.minimum(chi_square * weights, 1 + WINSORIZING_SIGMA * scatter) - weights
        estimate = np.vecdot(slopes, excess / scatter)[:, None] / information
        departure = estimate - expected * unit
        significance = information * np.square(departure.clip(-1e9, 1e9)) / SIGNIFICANCE**2
        variance = (expected + departure * (1 - 1 / significance.clip(1)) / unit).clip(0)
    return variance


@dataclass(frozen=True, eq=False)
class WeightFactors:
    """Two (spectra, windows) factors: for the ``source``'s variance, and for an ``outlier``."""

    source: np.ndarray
    outlier: np.ndarray


def compute_weight_factors(
    chi_square: np.ndarray,
    prior_weights: np.ndarray,
    statistic: WindowStatistic,
    expected: np.ndarray,
) -> WeightFactors:
    """Return the factors of the weights, from the (spectra, windows) reduced ``chi_square``.

    The first is ``1 / (1 + v * sensitivity)``, for a source that adds the variance ``v``. The
    second is the robust weight of the chi-square that remains, over the statistic's limit.
    ``expected`` is the (spectra, 1) value of ``v`` that each one's brightness implies.
    """
    chi_square = chi_square * prior_weights
    has_data = prior_weights > 0
    counts = has_data.astype(np.float32)
    slopes = statistic.sensitivity / statistic.scatter
    slopes = slopes / slopes.max(initial=0)
    excess = np.minimum(chi_square, 1 + WINSORIZING_SIGMA * statistic.scatter) - counts
    scores = excess @ (slopes / statistic.scatter)
    may_be_source = scores > SCREENING_SIGMA * np.sqrt(counts @ slopes**2)
    rows = np.flatnonzero(may_be_source | (expected[:, 0] > 0))
    source_factor = np.ones_like(chi_square)
    if rows.size:
        variance = _estimate_source_variance(
            chi_square[rows], has_data[rows], statistic, expected[rows]
        )
        source_factor[rows] = 1 / (1 + variance * statistic.sensitivity)
        chi_square *= source_factor
    chi_square /= statistic.limit
    return WeightFactors(source_factor, robust.compute_robust_weights(chi_square))


def limit_neighbour_weights(weights: np.ndarray, guard: np.ndarray) -> np.ndarray:
    """Limit each line window's weight to a multiple of its neighbours', in place; return it."""
    line_weights = weights[:, : len(guard)]
    rows = np.flatnonzero(line_weights.min(axis=1, initial=1) < 1 / MAX_NEIGHBOUR_WEIGHT_RATIO)
    if rows.size:
        row_weights = line_weights[rows]
        lowest = np.where(guard < 0, 1, row_weights[:, guard]).min(axis=2)
        line_weights[rows] = np.minimum(row_weights, MAX_NEIGHBOUR_WEIGHT_RATIO * lowest)
    return weights
