"""Sources in images, found with photutils and grown to cover their wings."""

import numpy as np
from scipy import ndimage
lazy from photutils.segmentation import detect_sources

from ..exceptions import filter_library_warnings
from ..numerics import robust

MIN_BLANK_FRACTION = 0.1  # of the field, below which it counts as filled
KEPT_BLANK_FRACTION = 0.2  # of the field, which the wings of the sources leave
WING_RADII = 0.4  # of a source, by which its wings reach beyond what is detected


def compute_source_distance(
    significance: np.ndarray,
    threshold: float,
    *,
    min_pixel_count: int = 1,
    wing_radii: float = WING_RADII,
) -> np.ndarray:
    """Return the distance from the nearest source, in units of the extent of its wings.

    It is zero inside a detection. The extent, in pixels, is
    ``1 + wing_radii * radius + log10(peak / threshold)``.
    """
    image = np.nan_to_num(significance)
    with filter_library_warnings():
        segments = detect_sources(image, threshold, min_pixel_count)
    if segments is None:
        return np.full(image.shape, np.inf)
    labels, index = segments.data, segments.labels
    if labels.all():
        return np.zeros(image.shape)
    radius = ndimage.maximum(ndimage.distance_transform_edt(labels), labels, index)
    peak = ndimage.maximum(image, labels, index) / threshold
    extent = np.ones(labels.max() + 1)
    extent[index] = 1 + wing_radii * np.asarray(radius) + np.log10(peak)
    extent[index[segments.areas == 1]] = 1  # such as a fibre, whose neighbours look elsewhere
    distance, nearest = ndimage.distance_transform_edt(labels == 0, return_indices=True)
    return distance / extent[labels[tuple(nearest)]]


def mask_sources(distance: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Return the sources with their wings, cut short if they would leave too little sky."""
    if not valid.any():
        return distance < 1
    limit = np.quantile(distance[valid], 1 - KEPT_BLANK_FRACTION, method="lower")
    return (distance == 0) | (distance < min(limit, 1))


def mask_sources_and_lines(
    distance: np.ndarray,
    line_significance: np.ndarray,
    valid: np.ndarray,
    wing_radii: float = WING_RADII,
) -> np.ndarray:
    """Return the continuum sources at ``distance`` and the lines above 1, with their wings."""
    line_distance = compute_source_distance(line_significance, 1, wing_radii=wing_radii)
    combined = np.minimum(distance, line_distance)
    # Lines are also kept out sample by sample, so their spectra can be spared if need be.
    has_room = np.mean(combined[valid] > 0) >= KEPT_BLANK_FRACTION
    return mask_sources(combined if has_room else distance, valid)


def mask_bright_spaxels(white: np.ndarray, n_sigma: float) -> np.ndarray:
    """Return the spaxels that lie ``n_sigma`` above the clipped background, without wings."""
    values = white[np.isfinite(white)]
    level = np.median(values)
    scatter = max(float(robust.compute_rms(values - level)), 1e-30)
    return compute_source_distance((white - level) / scatter, n_sigma) == 0
