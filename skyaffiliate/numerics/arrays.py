"""Helpers that keep blocks in the memory order of a cube, where spectra are adjacent.

Mixing orders makes NumPy several times slower.
"""

from itertools import pairwise
from typing import Any

import numpy as np
from scipy import ndimage

INVERSE_GOLDEN_RATIO = 0.6180339887498949


def multiply_fortran(coefficients: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return ``coefficients @ basis`` in Fortran order."""
    return (basis.T @ coefficients.T).T


def sum_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return ``sum(a * b, axis=0)``, without a temporary array."""
    return np.vecdot(a, b, axis=0)


def gather_rows(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return ``x[rows]`` for integer ``rows``."""
    return np.take(x.T, rows, axis=1).T if x.flags.f_contiguous else x[rows]


def select_rows(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return ``x[rows]`` for ascending ``rows``, without a copy if all are selected."""
    return x if len(rows) == len(x) else gather_rows(x, rows)


def gather_spectra(data: Any, index: np.ndarray) -> np.ndarray:
    """Return the spectra of the (..., channels) ``data`` at the flat spatial ``index``.

    ``data`` is an array, or any object with a shape and a dtype whose slices are arrays.
    """
    coordinates = np.unravel_index(index, data.shape[:-1])
    if isinstance(data, np.ndarray) and abs(data.strides[-1]) <= abs(data.strides[-2]):
        return np.asarray(data)[coordinates]
    # Each run of adjacent spectra is copied as one slice, which is faster in a large cube.
    *leading_coordinates, columns = coordinates
    spectra = np.empty((index.size, data.shape[-1]), data.dtype, order="F")
    run_starts = np.flatnonzero((np.diff(index, prepend=-2) != 1) | (columns == 0)).tolist()
    for start, stop in pairwise([*run_starts, index.size]):
        row = (coordinate[start] for coordinate in leading_coordinates)
        spectra[start:stop] = data[*row, columns[start] : columns[start] + stop - start]
    return spectra


def zero_missing(x: np.ndarray) -> np.ndarray | None:
    """Set the NaNs of ``x`` to zero, and return their mask, or None if there is none."""
    missing = np.isnan(x)
    if not missing.any():
        return None
    np.copyto(x, 0, where=missing)
    return missing


def fill_nan(x: np.ndarray, value: float = 0.0) -> np.ndarray:
    """Return a copy of ``x`` with ``value`` for each NaN."""
    x = x.copy(order="K")
    np.copyto(x, value, where=np.isnan(x))
    return x


def dilate_mask(mask: np.ndarray, radius: int, axis: int = -1) -> np.ndarray:
    """Return the binary dilation of ``mask`` by ``radius`` elements along ``axis``."""
    dilated = np.moveaxis(mask.copy(order="K"), axis, 0)
    current_radius = 0
    while current_radius < radius:
        step = min(current_radius + 1, radius - current_radius)
        previous = dilated.copy(order="K")
        dilated[step:] |= previous[:-step]
        dilated[:-step] |= previous[step:]
        current_radius += step
    return np.moveaxis(dilated, 0, axis)


def convolve_binomial(x: np.ndarray, passes: int = 1, axis: int = -1) -> np.ndarray:
    """Convolve with (1, 2, 1) along ``axis``, ``passes`` times, without normalising."""
    x = np.moveaxis(x, axis, 0)
    for _ in range(passes):
        convolved = x + x
        convolved[1:] += x[:-1]
        convolved[:-1] += x[1:]
        x = convolved
    return np.moveaxis(x, 0, axis)


def smooth_triangular(x: np.ndarray, width: float) -> np.ndarray:
    """Convolve each row of ``x`` with a triangular kernel whose FWHM is ``width`` channels."""
    odd_width = int(width) | 1
    return ndimage.uniform_filter1d(ndimage.uniform_filter1d(x, odd_width), odd_width)


def subsample(items: np.ndarray, max_count: int, run_length: int = 1) -> np.ndarray:
    """Return up to about ``max_count`` of ``items``, in runs of ``run_length`` adjacent ones."""
    if len(items) <= max_count:
        return items
    # A golden-ratio sequence is deterministic and uniform, and does not alias with a cube's rows.
    positions = np.arange(max(max_count // run_length, 1)) * INVERSE_GOLDEN_RATIO % 1
    run_starts = np.unique((positions * (len(items) // run_length)).astype(int)) * run_length
    return items[(run_starts[:, None] + np.arange(run_length)).ravel()]


def find_runs(flags: np.ndarray) -> np.ndarray:
    """Return the first and last index of each run of True, as (runs, 2)."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return edges.reshape(-1, 2) - np.arange(2)
