"""Diffuse light, which shows once the flat field's errors are out of the white-light image."""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from ..numerics import robust
from ..numerics.stripes import convolve_normalized, filter_high_pass
from .segments import KEPT_BLANK_FRACTION

MIN_FIELD_SIZE = 18  # spaxels on a side
# By how many sigma the level must fall for the mask to grow, and to grow on.
FIRST_FALL_SIGMA, NEXT_FALL_SIGMA = 2.7, 2.0
RING_EDGES = np.array([0.03, 0.07, 0.15, 0.3, 0.5, 0.75, 1])  # of the spaxels that can be spared
CLIP_SIGMA = 5
# Wings are taken to have this core in spaxels, and to fall with this power.
CORE_RADIUS, WING_EXPONENT = 5.0, 3.0
CORRELATION_RADIUS = 2.5  # spaxels, within which the noise may be correlated
MAX_WING_RADIUS = 150  # spaxels; wings that wrap around from beyond are too faint to matter
SEEING_SIGMA = 1.5  # spaxels, over which the sources' brightness is averaged


@dataclass(frozen=True, eq=False)
class Wings:
    """What is left blank once the mask has grown.

    Attributes
    ----------
    blank : ndarray of bool, (ny, nx)
    fall : float
        By how much the light still falls across the faintest half of the field, or zero.
    brightness : float
        The sources' mean surface brightness, weighted by their light.
    """

    blank: np.ndarray
    fall: float
    brightness: float


def _predict_wings(light: np.ndarray) -> np.ndarray:
    """Return how bright the wings of the other spaxels' ``light`` would be at each."""
    shape = [fft.next_fast_len(n + min(n, MAX_WING_RADIUS), real=True) for n in light.shape]
    y, x = (fft.fftfreq(n, 1 / n).astype(np.float32) for n in shape)
    squared_radius = y[:, None] ** 2 + x**2
    kernel = (1 + squared_radius / CORE_RADIUS**2) ** (-WING_EXPONENT / 2)
    kernel *= squared_radius > CORRELATION_RADIUS**2
    modes = fft.rfft2(light.astype(np.float32), shape)
    modes *= fft.rfft2(kernel)
    return fft.irfft2(modes, shape, overwrite_x=True)[: light.shape[0], : light.shape[1]].copy()


def _measure_noise(white: np.ndarray, blank: np.ndarray) -> float:
    """Return the noise of a spaxel, raised so that it holds for sums of neighbours too."""
    high_pass = filter_high_pass(white, blank).astype(float)
    power = np.vdot(high_pass, high_pass) + 1e-300
    correlations = [np.vdot(x[1:], x[:-1]) / power for x in (high_pass, high_pass.T)]
    return float(np.sqrt(power / blank.sum() * np.prod(1 + 2 * np.clip(correlations, 0, 1))))


def can_grow_mask(blank: np.ndarray) -> bool:
    """Return whether a field has the room to show diffuse light."""
    return min(blank.shape) >= MIN_FIELD_SIZE and blank.sum() > MIN_FIELD_SIZE**2 / 4


def grow_mask(white: np.ndarray, blank: np.ndarray, slope: float, bands: float) -> Wings:
    """Give up the spaxels with most light around them, ring by ring, until the level stops falling.

    The flat field may still be off by ``slope`` across the field, and by ``bands`` in any part.
    """
    noise, valid = _measure_noise(white, blank), np.isfinite(white)
    light = np.where(valid, white - np.median(white[blank]), 0)
    limit = CLIP_SIGMA * robust.compute_rms(light[blank])
    light = light.clip(-limit, np.where(blank, limit, np.inf))
    order = np.flatnonzero(blank)[np.argsort(-_predict_wings(light)[blank], kind="stable")]
    values = light.flat[order]
    spare_count = int(order.size - KEPT_BLANK_FRACTION * valid.sum())

    def measure_fall(start: int, stop: int) -> tuple[float, float]:
        """Return by how much a ring outshines the spaxels beyond it, and the error of that."""
        # The order rests on the same noise, which doubles the variance.
        error = noise * np.sqrt(2 / (stop - start) + 2 / (order.size - stop))
        return float(values[start:stop].mean() - values[stop:].mean()), error

    masked_count = 0
    for stop in np.unique((RING_EDGES * spare_count).astype(int)):
        if stop > masked_count:
            fall, error = measure_fall(masked_count, stop)
            error = np.sqrt(error**2 + slope**2 * (stop - masked_count) / order.size + bands**2)
            if fall > error * (NEXT_FALL_SIGMA if masked_count else FIRST_FALL_SIGMA):
                masked_count = stop
    if not masked_count:
        return Wings(blank, 0.0, 0.0)
    remaining = blank.copy()
    remaining.flat[order[:masked_count]] = False
    smooth = convolve_normalized(light, valid, SEEING_SIGMA)[0] - values[masked_count:].mean()
    source_light = smooth.clip(0)[valid & ~remaining]
    # If the faintest half of the field slopes too, the light has no floor within it.
    fall, error = measure_fall(order.size // 2, 3 * order.size // 4)
    is_falling = fall > NEXT_FALL_SIGMA * np.hypot(error, bands / 2)
    return Wings(
        blank=remaining,
        fall=fall * (is_falling and masked_count >= order.size // 3),
        brightness=float(source_light @ source_light / (source_light.sum() or 1)),
    )
