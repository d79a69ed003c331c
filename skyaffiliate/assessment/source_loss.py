"""Source light in what was removed: a deviation from the typical sky that lies on a source."""

import numpy as np
from scipy import ndimage

from ..numerics import robust
from ..numerics.arrays import gather_rows
from .line_maps import LineMaps
from .metrics import Finding, Measurement
from .subtraction import Sample, Subtraction

DETECTION_SIGMA = 8  # for a source to be tested
TOLERATED_LOSS = 0.03  # of a source's flux
MIN_REMAINING_FRACTION = 0.1  # of some light, for it to count as a source's
FLAT_FIELD_ERROR = 0.01  # of the sky's continuum
NEBULA_SCATTER_RATIO = 3  # of a removed line's scatter, over the most that the sky has
MAX_WEIGHT_RATIO = 6  # a line counts as at most this many times the detection threshold
MIN_SKY_ERROR = 0.25  # of the noise; about what a fit of the sky absorbs of it
MAX_SCALE_CHANNEL_COUNT = 300  # on which a spectrum's deviations are compared with the others'
# The error of a sum over n spectra grows as this power of n, since neighbours share part of it.
ERROR_EXPONENT = 0.75
REWEIGHTING_COUNT, INLIER_SIGMA = 3, 2
MAX_SLOPE_RATIO = 1.2  # of the level's slope in the throughput, over proportionality
SCATTER_QUANTILE, SCATTER_QUANTILE_SIGMA = 0.9, 1.645  # includes a gradient over part of the field


def _select_worst_loss(
    loss: np.ndarray, flux: np.ndarray, error: np.ndarray
) -> tuple[int, Measurement]:
    """Return the index and the fraction of the ``loss`` that is most significantly too large."""
    candidates = np.flatnonzero(flux > 0)
    excess = (np.abs(loss) - TOLERATED_LOSS * flux)[candidates] / error[candidates]
    index = int(candidates[excess.argmax()])
    return index, Measurement(float(loss[index] / flux[index]), float(error[index] / flux[index]))


def _estimate_line_error(
    subtraction: Subtraction, sample: Sample, maps: LineMaps
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scatter of ``maps.removed`` without any source, and which channels hold a nebula.

    That is a removed emission line which varies far more than the sky can.
    """
    deviations = np.abs(gather_rows(maps.removed, sample.random_rows))
    scatter = robust.SIGMA_PER_MAD * robust.compute_median(deviations)
    is_emission = subtraction.dilate_lines(maps.typical - scatter) > 1
    is_nebula = is_emission & (maps.typical > 2 * maps.airglow)
    is_nebula &= scatter > NEBULA_SCATTER_RATIO * maps.sky_scatter
    scatter = np.where(is_emission, np.minimum(scatter, maps.sky_scatter), scatter)
    error = np.hypot(scatter, MIN_SKY_ERROR).astype(np.float32)[:, None]
    # Some spectra differ more than others in all sky lines.
    channels = subtraction.overview.select_strongest_channels(MAX_SCALE_CHANNEL_COUNT)
    scale = np.fmax(robust.compute_rms(maps.removed.T[channels] / error[channels]), 1)
    return (error * scale).T, is_nebula


def measure_line_loss(subtraction: Subtraction, sample: Sample, maps: LineMaps) -> Finding:
    """Return the fraction of a source's line that was removed, where that is most significant."""
    error, is_nebula = _estimate_line_error(subtraction, sample, maps)
    typical_clean = robust.compute_median(gather_rows(maps.clean, sample.random_rows))
    # What all spectra have of a line, before and after, is the source's only in a nebula.
    removed = maps.removed + maps.typical * is_nebula
    total = maps.clean - typical_clean * ~is_nebula + removed
    threshold = DETECTION_SIGMA * np.hypot(maps.noise_ratio[:, None], error)
    # A line that was removed entirely is a source's only if the sky cannot vary by as much.
    has_remainder = total - removed > MIN_REMAINING_FRACTION * total
    is_detected = (total > threshold) & maps.is_valid
    is_detected &= has_remainder | (total > DETECTION_SIGMA * maps.sky_scatter)
    if not is_detected.any():
        return Finding()
    # A bright core must not hide the loss of a source's fainter parts.
    weights = is_detected / np.maximum(total / (MAX_WEIGHT_RATIO * threshold), 1)
    line_window = np.ones(2 * round(subtraction.overview.line_width) + 1)

    def sum_detected(values: np.ndarray, factor: np.ndarray | float = 1.0) -> np.ndarray:
        sums = np.sum(weights * values, axis=0, dtype=float)
        return ndimage.convolve1d(factor * sums, line_window)

    counts = is_detected.sum(axis=0)
    channel, loss = _select_worst_loss(
        sum_detected(removed).clip(0),
        sum_detected(total) * (counts > 0),
        sum_detected(error, counts.clip(1) ** (ERROR_EXPONENT - 1)),
    )
    row = np.argmax(np.where(is_detected[:, channel], removed[:, channel], -np.inf))
    spectrum = subtraction.describe_spectrum(sample.index[row])
    return Finding(loss, f"at {subtraction.describe_channel(channel)} in {spectrum}")


def _fit_sky_level(
    level: np.ndarray, throughput: np.ndarray, rows: np.ndarray, min_error: float
) -> tuple[np.ndarray, float]:
    """Fit ``level[rows]`` with a line in ``throughput``; return all residuals, and their rms.

    The level may be independent of the throughput, proportional to it, or anything between.
    """
    weights = np.ones(rows.size)
    for _ in range(REWEIGHTING_COUNT):
        mean_level = np.average(level[rows], weights=weights)
        offset = throughput - np.average(throughput[rows], weights=weights)
        slope = (
            (weights * offset[rows])
            @ (level[rows] - mean_level)
            / (weights @ offset[rows] ** 2 + 1e-9)
        )
        max_slope = MAX_SLOPE_RATIO * max(np.median(level), 0)
        residual = level - mean_level - np.clip(slope, 0, max_slope) * offset
        scatter = np.quantile(np.abs(residual[rows]), SCATTER_QUANTILE) / SCATTER_QUANTILE_SIGMA
        scatter = float(np.hypot(scatter, min_error))
        ratio = np.square(residual[rows] / (INLIER_SIGMA * scatter))
        weights = robust.compute_robust_weights(ratio)
    return residual, scatter


def measure_continuum_loss(subtraction: Subtraction, sample: Sample, maps: LineMaps) -> Finding:
    """Return the fraction of the sources' continuum that was removed; negative for a gain."""
    overview = subtraction.overview
    clean = sample.clean.compute_level(overview)
    level = sample.sky.compute_level(overview)
    min_error = np.hypot(overview.white_noise, FLAT_FIELD_ERROR * np.median(level))
    removed, error = _fit_sky_level(level, maps.throughput, sample.faint_rows, min_error)
    total = clean + removed
    # Light that was removed entirely cannot be told from an uneven background.
    is_source = clean > MIN_REMAINING_FRACTION * total
    rows = np.flatnonzero(is_source & (total > DETECTION_SIGMA * error))
    if not rows.size:
        return Finding()
    total, removed = total[rows], removed[rows]
    # Each spectrum is tested alone, and together with those of similar brightness.
    octave = np.log2(total.max() / total).astype(int)
    groups = np.vstack([np.eye(rows.size), octave == np.unique(octave)[:, None]])
    group, loss = _select_worst_loss(
        groups @ removed, groups @ total, error * groups.sum(axis=1) ** ERROR_EXPONENT
    )
    row = rows[np.argmax(groups[group] * np.abs(removed))]
    return Finding(loss, f"in {subtraction.describe_spectrum(sample.index[row])}")
