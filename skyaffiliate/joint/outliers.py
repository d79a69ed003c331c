"""Rejection of voxels that disagree with the other exposures, such as cosmic rays.

A voxel is an outlier if it differs from the median of the exposures by more than the noise, plus
all that another seeing could move there from the sources around it. A point source of flux ``F``
puts at most ``0.12 F / r**2`` into a pixel at the distance ``r``, whatever its Gaussian width.
"""

from collections.abc import Sequence

import numpy as np

from ..numerics import robust
from .stack_input import Slab

MIN_EXPOSURE_COUNT = 3
OUTLIER_SIGMA = 5
MEDIAN_VARIANCE_RATIO = np.pi / 2  # of a median, over that of a mean
# By the half width of a box in pixels, the factor on the mean flux in it. Their sum exceeds the
# bound above out to 10 pixels, and allows for a core that is 8 times brighter in better seeing.
SEEING_FACTORS = {1: 8, 4: 2, 10: 2}
CONTINUUM_SAMPLE_SIZE = 7  # channels
CONTINUUM_ERROR = 0.2  # of a difference in the continuum, by which it may vary within a slab

type Voxels = tuple[np.ndarray, ...]  # y, x and channel


def _compute_trimmed_mean(slabs: Sequence[Slab], shape: tuple[int, ...]) -> np.ndarray:
    """Return the mean without the highest and lowest value; NaN with too few exposures."""
    total, count = np.zeros(shape, np.float32), np.zeros(shape, np.uint8)
    highest, lowest = np.full(shape, -np.inf, np.float32), np.full(shape, np.inf, np.float32)
    for slab in slabs:
        has_data = slab.coverage > 0
        total[slab.box] += slab.flux
        count[slab.box] += has_data
        np.maximum(highest[slab.box], slab.flux, out=highest[slab.box], where=has_data)
        np.minimum(lowest[slab.box], slab.flux, out=lowest[slab.box], where=has_data)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = (total - highest - lowest) / (count - np.float32(2))
    np.copyto(mean, np.nan, where=count < MIN_EXPOSURE_COUNT)
    return mean


def _sample_slab(slab: Slab, voxels: Voxels) -> np.ndarray:
    """Return the flux at ``voxels`` of the grid; NaN where the slab has none."""
    y, x = voxels[0] - slab.box[0].start, voxels[1] - slab.box[1].start
    ny, nx = slab.flux.shape[:2]
    index = y.clip(0, ny - 1), x.clip(0, nx - 1), voxels[2]
    has_data = (index[0] == y) & (index[1] == x) & (slab.coverage[index] > 0)
    return np.where(has_data, slab.flux[index], np.nan)


class _SeeingTolerance:
    """How much another seeing can change the voxels of a (y, x, channels) ``cube``."""

    def __init__(self, cube: np.ndarray) -> None:
        self.cumulative = np.zeros((cube.shape[0] + 1, cube.shape[1] + 1, cube.shape[2]), "f4")
        np.copyto(self.cumulative[1:, 1:], cube, where=np.isfinite(cube))
        for axis in 0, 1:
            np.cumsum(self.cumulative, axis, out=self.cumulative)

    def evaluate(self, y: np.ndarray, x: np.ndarray, channel: np.ndarray | int) -> np.ndarray:
        """Return the tolerance at these voxels."""
        sums, tolerance = self.cumulative, np.zeros(y.size)
        for radius, factor in SEEING_FACTORS.items():
            top, bottom = (y - radius).clip(0), (y + radius + 1).clip(max=sums.shape[0] - 1)
            left, right = (x - radius).clip(0), (x + radius + 1).clip(max=sums.shape[1] - 1)
            box_sum = sums[bottom, right, channel] - sums[bottom, left, channel]
            box_sum -= sums[top, right, channel] - sums[top, left, channel]
            tolerance += factor * np.abs(box_sum) / (2 * radius + 1) ** 2
        return tolerance


def reject_outliers(slabs: Sequence[Slab], shape: tuple[int, ...]) -> None:
    """Set the coverage of each slab's outliers to 0. The grid has the (y, x, channels) ``shape``.

    Seeing changes a continuum alike in all channels, so on a star that part is removed first.
    """
    if len(slabs) < MIN_EXPOSURE_COUNT:
        return
    reference = _compute_trimmed_mean(slabs, shape)
    typical_variance = robust.compute_median(np.array([slab.typical_variance for slab in slabs]))
    reference_variance = MEDIAN_VARIANCE_RATIO * typical_variance / len(slabs)
    channels = np.linspace(0, shape[2] - 1, CONTINUUM_SAMPLE_SIZE).astype(int)
    continuum = robust.compute_median(reference.reshape(-1, shape[2]).T[channels])
    continuum = continuum.reshape(*shape[:2], 1)
    continuum_tolerance = _SeeingTolerance(continuum)
    line_tolerance = _SeeingTolerance(reference - continuum)

    outliers = []
    for slab in slabs:
        max_square = OUTLIER_SIGMA**2 * (slab.variance + reference_variance)
        is_candidate = np.square(slab.flux - reference[slab.box]) > max_square
        local = np.nonzero(is_candidate & (slab.coverage > 0))
        y, x, channel = local[0] + slab.box[0].start, local[1] + slab.box[1].start, local[2]
        # Two hits in one voxel shift the trimmed mean, but not the median.
        values = np.array([_sample_slab(other, (y, x, channel)) for other in slabs])
        residual = slab.flux[local] - robust.compute_median(values)
        spectra = np.broadcast_arrays(y, x, channels[:, None])
        continuum_residual = robust.compute_median(_sample_slab(slab, spectra) - reference[spectra])
        tolerance = np.sqrt(max_square[local]) + line_tolerance.evaluate(y, x, channel)
        seeing_change = continuum_tolerance.evaluate(y, x, 0)
        is_outlier = np.abs(residual) > tolerance + seeing_change
        # A hot spaxel is recognised by its continuum, also in a channel with a sky line's noise.
        continuum_limit = np.sqrt(robust.compute_median(max_square[*local[:2], channels[:, None]]))
        is_outlier |= np.abs(continuum_residual) > continuum_limit + seeing_change
        tolerance += CONTINUUM_ERROR * np.abs(continuum_residual)
        is_outlier |= np.abs(residual - continuum_residual) > tolerance
        outliers.append(tuple(index[is_outlier] for index in local))
    for slab, voxels in zip(slabs, outliers, strict=True):
        slab.coverage[voxels] = 0
