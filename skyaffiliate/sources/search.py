"""The search for emission lines: a matched filter, at one false-alarm rate."""

from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from ..core import memmaps, parallel
from ..numerics import robust
from ..numerics.arrays import convolve_binomial, dilate_mask, subsample
from ..numerics.voxels import Voxels
from ..sky.windows import Windows
from .segments import KEPT_BLANK_FRACTION
from .survey import STEPS_PER_SIGMA, LinePlanes, expand_cells

BIN_SIZES = 1, 3  # cells that are binned along each axis: for compact and for extended lines
BROAD_WINDOW_COUNT = 3  # that are added up for broad lines
SLAB_SIZE = 1_000_000  # cells that a thread filters at a time
MIN_BACKGROUND_COVERAGE = 0.8  # of the filter, for a cell to show a plane's background
BACKGROUND_SAMPLE_SIZE = 1500  # cells
NOISE_QUANTILE = 0.4  # of the planes' variances; below the median, since lines only raise them
NOISE_MARGIN = 1.3  # by which a plane without a sky line may be noisier than the others
# Lines and their wings may cover this much of a plane; the rest must show the sky.
MAX_COVERAGE = 1 - 0.75 * KEPT_BLANK_FRACTION


@dataclass(frozen=True, eq=False)
class Emission:
    """The lines found in an exposure.

    Attributes
    ----------
    voxels : Voxels
        The samples on lines, wings included.
    significance : ndarray, (ny, nx)
        The most significant line of each spectrum, over the threshold of detection.
    coverage : ndarray, (windows,)
        The fraction of the searched spectra in which each window has a line.
    """

    voxels: Voxels
    significance: np.ndarray
    coverage: np.ndarray


class _Peaks(NamedTuple):
    """The (planes, ...) bins that are significant, and each bin's highest ``significance``."""

    is_significant: np.ndarray
    significance: np.ndarray


def compute_detection_threshold(false_alarm_rate: float, window_count: int) -> float:
    """Return the sigma that noise exceeds, in any window of a spectrum, at the given rate."""
    return float(-special.ndtri(false_alarm_rate / window_count))


def _bin_cells(planes: np.ndarray, bin_size: int) -> np.ndarray:
    """Return sums of ``bin_size`` cells along each axis. Integers stay such, which is faster."""
    planes = planes.astype(np.result_type(planes, np.int16), copy=False)
    for axis in (-2, -1) if bin_size > 1 else ():
        rows = np.moveaxis(planes, axis, 0)
        total = rows[::bin_size].copy(order="K")
        for part in (rows[offset::bin_size] for offset in range(1, bin_size)):
            total[: len(part)] += part
        planes = np.moveaxis(total, 0, axis)
    return planes


def _apply_spatial_filter(planes: np.ndarray, bin_size: int) -> np.ndarray:
    # 16 bits hold the result: 127 times 3 x 3 cells times the filter's sum of 16.
    filtered = convolve_binomial(convolve_binomial(_bin_cells(planes, bin_size), axis=-2), axis=-1)
    return filtered.astype(np.float32, copy=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class _MatchedFilter:
    """The search on one spatial scale.

    Attributes
    ----------
    is_searched, has_continuum : ndarray of bool
        For each cell.
    bin_size : int
    threshold : float
        In sigma.
    n_threads : int or None
    """

    is_searched: np.ndarray
    has_continuum: np.ndarray
    bin_size: int
    threshold: float
    n_threads: int | None

    def find_peaks(self, planes: LinePlanes, spectrum_count: int) -> _Peaks:
        """Filter each plane, and compare it with its own background."""
        values, bin_size = planes.values, self.bin_size
        step = max(SLAB_SIZE // self.is_searched.size, 1)
        slabs = [slice(start, start + step) for start in range(0, len(values), step)]
        # The weights (1, 2, 1) have a sum of 4, and squares that sum to 6. A lone column gets 2.
        is_extended = [length > 1 for length in self.is_searched.shape]
        weight_sum = prod(4 * bin_size if extended else 2 for extended in is_extended)
        weight_norm = prod(6 * bin_size if extended else 4 for extended in is_extended) ** 0.5
        coverage = _apply_spatial_filter(self.is_searched, bin_size) / weight_sum
        unit = weight_norm * STEPS_PER_SIGMA

        # The background is measured on whole bins; if possible on those without absorption lines.
        is_whole = coverage >= MIN_BACKGROUND_COVERAGE * coverage.max()
        is_blank = is_whole & (_bin_cells(self.has_continuum, bin_size) == 0)
        is_background = is_blank if 2 * is_blank.sum() > is_whole.sum() else is_whole
        bins = subsample(np.flatnonzero(is_background), BACKGROUND_SAMPLE_SIZE)

        def sample_background(slab: slice) -> np.ndarray:
            filtered = _apply_spatial_filter(values[slab], bin_size).reshape(-1, coverage.size)
            return filtered[:, bins] / (unit * coverage.flat[bins])

        sample = np.vstack(
            list(parallel.map_in_threads(sample_background, slabs, self.n_threads))
        ).T
        lower = robust.compute_quantile(sample, robust.LOWER_SIGMA_QUANTILE)
        median = robust.compute_median(sample)
        # Correlated noise widens all planes alike; the sky's errors widen those on its lines.
        variances = np.mean(np.square(sample - median), axis=0)
        min_sigma = max(float(np.sqrt(np.quantile(variances, NOISE_QUANTILE))), 1)
        coherent_sigma = planes.coherent_fraction * weight_sum / weight_norm
        max_sigma = np.hypot(NOISE_MARGIN * min_sigma, coherent_sigma)
        # Where gas covers most of a plane, its median is not the background.
        background = np.minimum(median, lower + 2 * max_sigma).astype(np.float32)
        sigma = np.clip(background - lower, min_sigma, max_sigma) * np.sqrt(1 + 10 / bins.size)
        sigma = sigma.astype(np.float32)
        is_significant = memmaps.allocate_maps((len(values), *coverage.shape), bool, spectrum_count)

        def search_slab(slab: slice) -> np.ndarray:
            z = _apply_spatial_filter(values[slab], bin_size) / unit
            z -= background[slab, None, None] * coverage
            z /= sigma[slab, None, None] * np.sqrt(np.maximum(coverage, 0.5))
            is_significant[slab] = z > self.threshold
            return z.max(axis=0)

        significance = reduce(
            np.maximum, parallel.map_in_threads(search_slab, slabs, self.n_threads)
        )
        return _Peaks(is_significant, significance)


def _sum_adjacent_windows(planes: LinePlanes, window_count: int, spectrum_count: int) -> LinePlanes:
    """Return planes for broad lines, which may be below the threshold in each of their windows."""
    starts = np.arange(0, window_count, BROAD_WINDOW_COUNT)
    sums = memmaps.allocate_maps(
        (starts.size, *planes.values.shape[1:]), np.float32, spectrum_count
    )
    for plane, start in zip(sums, starts, strict=True):
        stop = min(start + BROAD_WINDOW_COUNT, window_count)
        plane[...] = planes.values[start:stop].sum(axis=0, dtype=np.int16)
        plane /= BROAD_WINDOW_COUNT**0.5
    return LinePlanes(sums, np.maximum.reduceat(planes.coherent_fraction[:window_count], starts))


def _dilate_plane(plane: np.ndarray, radius: int) -> np.ndarray:
    return dilate_mask(dilate_mask(plane, radius, 0), radius, 1)


def _add_wings(compact: np.ndarray, extended: np.ndarray, is_searched: np.ndarray) -> np.ndarray:
    """Return one plane's lines, with wings as wide as `MAX_COVERAGE` allows."""
    near = _dilate_plane(compact, 2)
    options = [
        near | expand_cells(_dilate_plane(extended, radius), BIN_SIZES[1], compact.shape)
        for radius in (1, 0)
    ]
    options += [near, _dilate_plane(compact, 1)]
    return next((mask for mask in options if mask[is_searched].mean() < MAX_COVERAGE), compact)


def find_emission(
    planes: LinePlanes,
    windows: Windows,
    *,
    is_searched: np.ndarray,
    has_continuum: np.ndarray,
    false_alarm_rate: float,
    n_threads: int | None,
) -> Emission:
    """Search ``planes``, which this overwrites.

    ``is_searched`` and ``has_continuum`` are (ny, nx) images. The other spectra get no lines.
    """
    shape, spectrum_count, window_count = is_searched.shape, is_searched.size, len(windows)
    threshold = compute_detection_threshold(false_alarm_rate, len(planes.values))
    is_searched = _bin_cells(is_searched, planes.cell_size) > 0
    has_continuum = _bin_cells(has_continuum, planes.cell_size) > 0
    planes.values[:, ~is_searched] = 0
    significance = np.zeros(is_searched.shape)
    flags_by_scale = []
    for bin_size in BIN_SIZES:
        matched_filter = _MatchedFilter(
            is_searched=is_searched,
            has_continuum=has_continuum,
            bin_size=bin_size,
            threshold=threshold,
            n_threads=n_threads,
        )
        narrow = matched_filter.find_peaks(planes, spectrum_count)
        broad_planes = _sum_adjacent_windows(planes, window_count, spectrum_count)
        broad = matched_filter.find_peaks(broad_planes, spectrum_count)
        peak = np.maximum(narrow.significance, broad.significance)
        significance = np.maximum(significance, expand_cells(peak, bin_size, is_searched.shape))
        flags = narrow.is_significant
        if bin_size == 1:
            # What is already found counts as faint, so that only large sources draw in their wings.
            np.minimum(planes.values, STEPS_PER_SIGMA, out=planes.values, where=flags)
        for window in range(window_count):
            flags[window] |= broad.is_significant[window // BROAD_WINDOW_COUNT]
        flags_by_scale.append(flags[:window_count])

    has_line, extended = flags_by_scale
    coverage = np.array([np.count_nonzero(plane & is_searched) for plane in has_line])
    for window in np.flatnonzero(has_line.any(axis=(1, 2)) | extended.any(axis=(1, 2))).tolist():
        has_line[window] = _add_wings(has_line[window], extended[window], is_searched) & is_searched
    # A line's wings reach into the next windows.
    flagged, cells = np.divmod(np.flatnonzero(dilate_mask(has_line, 1, 0)), is_searched.size)
    table = sparse.csr_array(
        (np.ones(cells.size, bool), (cells.astype("i4"), flagged.astype("i4"))),
        (is_searched.size, window_count),
    )
    cell_numbers = np.arange(is_searched.size, dtype="i4").reshape(is_searched.shape)
    cell_index = expand_cells(cell_numbers, planes.cell_size, shape).ravel()
    return Emission(
        voxels=Voxels(table, cell_index, windows.window_index),
        significance=expand_cells(significance * is_searched, planes.cell_size, shape) / threshold,
        coverage=coverage / is_searched.sum(),
    )
