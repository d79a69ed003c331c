"""The light of a large source that reaches the spectra which count as sky."""

import numpy as np
from scipy import ndimage

from ..exceptions import CHECK
from ..numerics import robust
from ..sky import Overview
from .continuum import MAX_LOST_FRACTION
from .detection import Detection

MIN_SLIT_ROW_COUNT = 8  # adjacent rows without a source, which a frame of fibres does not have
MIN_FALL = 0.0045  # of the sky; a flat field leaves less on both sides of a source
MIN_OUTER_FALL = 0.25  # of the least fall that matters, which the outer two thirds must show
FALL_SIGMA = 2


def describe_outskirts(where: str, fall: float) -> str:
    """Return the warning for light that still falls by the fraction ``fall`` of the sky."""
    return (
        f"{CHECK}The light of a large source still falls at the {where}, so its outskirts are "
        f"taken for sky: at least {fall:.2%} of the sky's continuum may be lost from every "
        "spectrum. An offset sky would keep them."
    )


def measure_slit_outskirts(detection: Detection, overview: Overview, is_sky: np.ndarray) -> float:
    """Return by what part of the sky the light still falls away from a slit's brightest source.

    An uneven illumination does not count: it takes the sky lines with it, or falls on one side.
    """
    sky_level = overview.average_continuum(overview.median_spectrum)
    if overview.state != "present" or is_sky.all() or sky_level <= 0:
        return 0.0
    if ndimage.distance_transform_edt(is_sky).max() < MIN_SLIT_ROW_COUNT:
        return 0.0
    white = detection.colours[0]
    source_light = np.nan_to_num(white * ~is_sky).clip(1e-9 * sky_level)
    centre = int(np.argmax(source_light))
    # It must stand above the flat field's errors, and matter to the source.
    brightness = np.average(source_light, weights=source_light)
    min_fall = max(MIN_FALL * sky_level, MAX_LOST_FRACTION * brightness)
    light = white - (detection.throughput.values - 1) * sky_level
    rows = np.flatnonzero(is_sky & detection.is_usable)
    falls = []
    for side in rows[rows < centre][::-1], rows[rows > centre]:
        if side.size < MIN_SLIT_ROW_COUNT:
            return 0.0
        inner, middle, outer = map(np.median, np.array_split(light[side], 3))
        noise = robust.compute_rms(np.diff(light[side])) / np.sqrt(side.size / 3)
        if min(inner - outer - FALL_SIGMA * noise, (middle - outer) / MIN_OUTER_FALL) <= min_fall:
            return 0.0
        falls.append(inner - outer)
    return float(min(falls) / sky_level)
