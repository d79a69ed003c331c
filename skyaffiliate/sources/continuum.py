"""The sources in the white light, and whether they leave any blank sky."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage
lazy from scipy import signal

from ..numerics import robust, trends
from ..numerics.stripes import convolve_normalized
from .segments import MIN_BLANK_FRACTION, compute_source_distance, mask_sources

DETECTION_SIGMA = 3.5
# The Gaussian sigmas, in pixels, for which sources are sought. Adjacent fibres may be unrelated.
IMAGE_SCALES, ROW_SCALES = (1.0, 3.0), (0.0, 1.5, 4.0)
MIN_SCALE_COUNT = 8  # a scale is tried if the field is this many times its sigma
MIN_IMAGE_PIXEL_COUNT = 3  # of a detection in an image
NOISE_MARGIN = 1.7  # by which correlation between pixels may raise the noise of a smoothed image
BACKGROUND_QUANTILE, BACKGROUND_QUANTILE_SIGMA = 0.1, 1.1  # and its distance from the level

MIN_FALL_SAMPLE_SIZE = 8  # spaxels
FALL_SIGMA = 8  # over the square root of the number of spaxels; about 3 sigma of a difference
FAR_FRACTION = 1 / 3
MAX_LOST_FRACTION = 0.01  # of the sources' light, which may be lost without a warning
LARGE_SOURCE_RADIUS = 0.15  # of the field's size; a smaller source has no outskirts at its edge
MAX_ROUGHNESS_RATIO = 3  # over the photon noise; crowded stars roughen the image beyond that

MAX_SLOPE_ITERATIONS = 6  # each extends the slope to the rows that the last one has shown blank
FLAT_RUN_LENGTH = 5  # rows on either side of a step
# Of a step, over the range of the rows beside it. Seeing makes a source's edge less sharp.
STEP_CONTRAST = 3


@dataclass(frozen=True, eq=False)
class ContinuumSources:
    """The continuum sources of a field.

    Attributes
    ----------
    distance : ndarray
        See `~.segments.compute_source_distance`.
    has_blank_sky : bool
        Whether the light levels off somewhere.
    unevenness : float
        The scatter of the blank sky beyond its noise.
    fall : float
        How far the light still falls outside a large source.
    """

    distance: np.ndarray
    has_blank_sky: bool
    unevenness: float = 0.0
    fall: float = 0.0


def _segment_image(white: np.ndarray, noise: float, tolerance: float) -> np.ndarray:
    """Return the distance from the sources of an image, or of a frame's single column."""
    valid = np.isfinite(white)
    lengths = [length for length in white.shape if length > 1] or [1]
    is_image = len(lengths) == white.ndim
    distance = np.full(white.shape, np.inf)
    for index, sigma in enumerate(IMAGE_SCALES if is_image else ROW_SCALES):
        # What is already found stays out, or smoothing would spread it far and wide.
        remaining = valid & (distance > 0)
        is_filled = remaining.sum() < MIN_BLANK_FRACTION * valid.sum()
        if index and (is_filled or min(lengths) < MIN_SCALE_COUNT * sigma):
            break
        smooth = np.where(remaining, convolve_normalized(white, remaining, sigma)[0], np.nan)
        min_scatter = noise / max(2 * np.sqrt(np.pi) * sigma, 1) ** (len(lengths) / 2)
        max_scatter = np.hypot(NOISE_MARGIN * min_scatter, tolerance)
        lower, median = np.quantile(smooth[remaining], [BACKGROUND_QUANTILE, 0.5])
        # Where sources cover most of the field, its median is not the background.
        level = min(median, lower + 2 * max_scatter)
        scatter = np.clip((level - lower) / BACKGROUND_QUANTILE_SIGMA, min_scatter, max_scatter)
        new_distance = compute_source_distance(
            (smooth - level) / scatter,
            DETECTION_SIGMA,
            min_pixel_count=MIN_IMAGE_PIXEL_COUNT if is_image else 1,
        )
        distance = np.minimum(distance, new_distance)
    return distance


def _measure_fall(white: np.ndarray, distance: np.ndarray, noise: float) -> float:
    """Return by how much, beyond the noise, the nearer half outshines the farther one."""
    if white.size < MIN_FALL_SAMPLE_SIZE or not np.isfinite(distance).any():
        return 0.0
    near, far = map(np.median, np.array_split(white[np.argsort(distance, kind="stable")], 2))
    return float(near - far - FALL_SIGMA * noise / np.sqrt(white.size))


def find_image_sources(white: np.ndarray, noise: float, tolerance: float) -> ContinuumSources:
    """Detect compact and extended sources in a white-light image.

    ``noise`` is the photon noise of a pixel, and ``tolerance`` how uneven blank sky may be.
    """
    valid = np.isfinite(white)
    image = np.where(valid, white, np.nanmedian(white))
    high_pass = image - ndimage.median_filter(image, 3, mode="nearest")
    roughness = max(noise, float(robust.compute_rms(high_pass[valid])))
    distance = _segment_image(white, roughness, tolerance)

    # Under a galaxy that fills the field, the light keeps falling away from the detections.
    remaining = valid & (distance > 0)
    blank = valid & ~mask_sources(distance, valid)
    if not blank.any():
        return ContinuumSources(distance, has_blank_sky=False, unevenness=np.inf)
    has_blank_sky = remaining.sum() >= MIN_BLANK_FRACTION * valid.sum()
    has_blank_sky &= _measure_fall(white[blank], distance[blank], roughness) < 2 * tolerance
    radius = ndimage.distance_transform_edt(distance == 0).max()
    is_large = radius > LARGE_SOURCE_RADIUS * min(white.shape)
    # The light must level off in the third of the field that is farthest from the sources.
    is_far = remaining & (
        distance >= np.quantile(distance[valid], 1 - FAR_FRACTION, method="lower")
    )
    fall = is_large * _measure_fall(white[is_far], distance[is_far], roughness)
    light = (white[valid & ~blank] - np.median(white[blank])).clip(0)
    is_significant = fall * light.sum() > MAX_LOST_FRACTION * light @ light
    scatter = robust.compute_rms(white[blank] - np.median(white[blank]))
    pixel_noise = min(roughness, MAX_ROUGHNESS_RATIO * noise)
    return ContinuumSources(
        distance,
        has_blank_sky=bool(has_blank_sky),
        unevenness=float(np.sqrt(max(scatter**2 - pixel_noise**2, 0))),
        fall=float(fall * is_significant),
    )


def _measure_roughness(values: np.ndarray, noise: float) -> float:
    """Return the scatter of one of ``values``, from the differences between adjacent ones."""
    if values.size < FLAT_RUN_LENGTH:
        return noise
    return max(noise, float(robust.compute_rms(np.diff(values))) / np.sqrt(2))


def _estimate_steps(light: np.ndarray, noise: float) -> np.ndarray:
    """Return the steps of the background: jumps within two rows, between two runs of flat rows."""
    jumps = np.zeros_like(light)
    length = 2 * FLAT_RUN_LENGTH + 1
    if light.size >= length:
        runs = sliding_window_view(light, length)
        before, after = runs[:, :FLAT_RUN_LENGTH], runs[:, -FLAT_RUN_LENGTH:]
        differences = after.mean(axis=1) - before.mean(axis=1)
        ranges = np.maximum(np.ptp(before, axis=1), np.ptp(after, axis=1))
        contrast = np.nan_to_num(np.abs(differences) / np.maximum(ranges, noise))
        starts, _ = signal.find_peaks(contrast, STEP_CONTRAST, distance=FLAT_RUN_LENGTH)
        # The row between the runs belongs to the one whose level it is nearer to.
        middle = runs[starts, FLAT_RUN_LENGTH] - before[starts].mean(axis=1)
        is_before = np.abs(middle) < np.abs(differences[starts]) / 2
        jumps[starts + FLAT_RUN_LENGTH + is_before] = differences[starts]
    return np.cumsum(jumps)


def find_row_sources(
    white: np.ndarray,
    noise: float,
    tolerance: float,
    *,
    positions: np.ndarray | None,
    has_sky: bool,
) -> ContinuumSources:
    """Detect sources in the (rows, 1) white light of a frame, whose background is not flat.

    Extended sources are sought above a slope and steps, since a curve would follow them. Faint
    compact ones are then sought above a curve. The parameters are those of `find_image_sources`.
    """
    light = white[:, 0]
    valid = np.isfinite(white)
    mode, scatter = robust.estimate_mode(white[valid], noise)
    roughness = _measure_roughness(light[light < mode + DETECTION_SIGMA * scatter], noise)
    light = light - _estimate_steps(light, roughness)
    rows, slope = np.zeros(0, int), np.zeros_like(light)
    fit_trend = partial(
        trends.fit_trend, row_count=light.size, positions=positions, has_steps=False
    )
    for _ in range(MAX_SLOPE_ITERATIONS):
        distance = _segment_image((light - slope)[:, None], roughness, tolerance)
        previous_rows, rows = rows, np.flatnonzero(valid & ~mask_sources(distance, valid))
        if np.array_equal(rows, previous_rows):
            break
        slope = fit_trend(light[rows], rows, is_curved=False)
        roughness = _measure_roughness(light[rows], noise)
    above_curve = light - fit_trend(light[rows], rows)
    distance = np.minimum(distance, _segment_image(above_curve[:, None], roughness, tolerance))

    rows = np.flatnonzero(valid & ~mask_sources(distance, valid))
    # Once the sky has been subtracted, a slope is more likely a source's.
    fall = _measure_fall((light - slope * has_sky)[rows], distance[rows, 0], roughness)
    min_count = max(MIN_BLANK_FRACTION * valid.sum(), 0 if has_sky else MIN_FALL_SAMPLE_SIZE)
    return ContinuumSources(distance, bool(rows.size >= min_count and fall < 2 * tolerance))
