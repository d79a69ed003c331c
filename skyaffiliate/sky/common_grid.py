"""Resampling of spectra with their own wavelengths to one grid, and back."""

from dataclasses import replace

import numpy as np

from ..core import parallel
from ..core.spectra import Spectra
from ..numerics.grids import build_common_grid, resample_spectra

RESAMPLING_BATCH_SIZE = 50  # rows that a thread resamples at a time


def resample_rows(
    rows: np.ndarray, old_grid: np.ndarray, new_grid: np.ndarray, order: int, n_threads: int | None
) -> np.ndarray:
    """Return `~skyaffiliate.numerics.grids.resample_spectra` of a frame, computed on threads."""

    def resample_batch(batch: slice) -> np.ndarray:
        old, new = (grid[batch] if grid.ndim == 2 else grid for grid in (old_grid, new_grid))
        return resample_spectra(rows[batch], old, new, order)

    starts = range(0, len(rows), RESAMPLING_BATCH_SIZE)
    batches = [slice(start, start + RESAMPLING_BATCH_SIZE) for start in starts]
    return np.vstack(list(parallel.map_in_threads(resample_batch, batches, n_threads)))


def resample_to_common_grid(native: Spectra) -> Spectra:
    """Return a copy of ``native`` on one grid, or ``native`` itself if it has only one."""
    if native.wavelength.ndim == 1:
        return native
    grid, variance = build_common_grid(native.wavelength), native.variance()
    flux = resample_rows(native.flux(), native.wavelength, grid, 5, native.n_threads)
    if variance is not None:
        variance = resample_rows(variance, native.wavelength, grid, 1, native.n_threads)
    return replace(Spectra.from_arrays(native, flux, variance, native.shape), wavelength=grid)
