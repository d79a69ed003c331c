"""Wavelength grids: air and vacuum, a common grid, resampling."""

import numpy as np
from scipy import ndimage

GRID_TOLERANCE = 1e-3  # channels; grids that differ by less are not resampled
MAX_NAN_WEIGHT = 0.01  # of a NaN in the linear interpolation of a valid sample; allows for rounding


def _compute_refractive_index(vacuum: np.ndarray) -> np.ndarray:
    """Return the index of standard air (Morton 2000), held constant below 2000 Angstrom."""
    s2 = (1e4 / np.maximum(vacuum, 2000.0)) ** 2
    return 1 + 8.34254e-5 + 2.406147e-2 / (130 - s2) + 1.5998e-4 / (38.9 - s2)


def convert_vacuum_to_air(wavelength: np.ndarray) -> np.ndarray:
    """Convert vacuum wavelengths in Angstrom to air."""
    return wavelength / _compute_refractive_index(wavelength)


def convert_air_to_vacuum(wavelength: np.ndarray) -> np.ndarray:
    """Convert air wavelengths in Angstrom to vacuum."""
    return wavelength * _compute_refractive_index(
        wavelength * _compute_refractive_index(wavelength)
    )


def is_same_grid(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether two grids agree within `GRID_TOLERANCE`."""
    step = np.abs(np.diff(a)).min(initial=np.inf)
    return a.shape == b.shape and bool(np.abs(a - b).max() <= GRID_TOLERANCE * step)


def build_common_grid(grids: np.ndarray) -> np.ndarray:
    """Return one ascending grid that covers all rows, from the channels of three of them."""
    middle = grids[np.argsort(grids[:, 0])[len(grids) // 2]]
    blue = grids[grids[:, 0].argmin()]
    red = grids[grids[:, -1].argmax()]
    blue = blue[blue < middle[0] - 0.5 * (middle[1] - middle[0])]
    red = red[red > middle[-1] + 0.5 * (middle[-1] - middle[-2])]
    return np.concatenate([blue, middle, red])


def fill_gaps(spectrum: np.ndarray, fill_value: float = 0.0) -> np.ndarray:
    """Interpolate the NaNs of one spectrum linearly; if all are NaN, return ``fill_value``."""
    if (finite := np.isfinite(spectrum)).all():
        return spectrum
    valid_channels = np.flatnonzero(finite)
    if not valid_channels.size:
        return np.full_like(spectrum, fill_value)
    return np.interp(np.arange(spectrum.size), valid_channels, spectrum[valid_channels]).astype(
        spectrum.dtype
    )


def resample_if_needed(
    curves: np.ndarray, input_grid: np.ndarray, output_grid: np.ndarray
) -> np.ndarray:
    """Resample ``curves`` if the grids differ, with constant extrapolation."""
    if is_same_grid(input_grid, output_grid):
        return curves
    return resample_spectra(curves, input_grid, output_grid.clip(input_grid[0], input_grid[-1]))


def resample_spectra(
    values: np.ndarray, input_grid: np.ndarray, output_grid: np.ndarray, order: int = 5
) -> np.ndarray:
    """Interpolate each row of ``values`` with a spline of the given ``order``.

    A grid is one row for all spectra, or one for each. The result is NaN next to a NaN, and
    more than one channel outside ``input_grid``.
    """
    rows = np.ascontiguousarray(np.atleast_2d(values))
    resampled = np.empty((len(rows), output_grid.shape[-1]), np.float32)
    padded_channels = np.arange(-1.0, rows.shape[1] + 1)
    channels = padded_channels[1:-1]
    padded_grid = np.pad(np.atleast_2d(input_grid), ((0, 0), (1, 1)), "reflect", reflect_type="odd")
    source_grids = np.broadcast_to(padded_grid, (len(rows), padded_channels.size))
    target_grids = np.broadcast_to(output_grid, resampled.shape)
    for output, row, source, target in zip(
        resampled, rows, source_grids, target_grids, strict=True
    ):
        positions = np.interp(target, source, padded_channels).clip(0, row.size - 1)
        filled = fill_gaps(row)
        if order == 1:
            output[:] = np.interp(positions, channels, filled)
        else:
            output[:] = ndimage.map_coordinates(filled, positions[None], order=order, mode="mirror")
        output[(target < source[0]) | (target > source[-1])] = np.nan
        if filled is not row:
            output[np.interp(positions, channels, np.isnan(row)) > MAX_NAN_WEIGHT] = np.nan
    return resampled.reshape(*values.shape[:-1], output_grid.shape[-1])
