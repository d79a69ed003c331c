"""The grid of a stack, and how each exposure's samples are shared out on it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import astropy.units as u
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
lazy from astropy.wcs.utils import pixel_to_pixel

from ..core.spectra import Spectra
from ..core.units import compute_flux_factor, is_per_channel, is_proportional_to_time
from ..exceptions import SkySubtractionError, filter_library_warnings
from ..numerics import overlap
from ..numerics.grids import convert_air_to_vacuum, convert_vacuum_to_air

MAX_SPAXEL_MISMATCH = 0.1  # pixels, by which equal grids may drift apart across the field
MAX_CHANNEL_MISMATCH = 0.1  # channels; a larger shift would show in velocities
EDGE_MARGIN = 0.499  # pixels; one of which an exposure covers less is not its own
SURFACE_BRIGHTNESS_UNIT = re.compile(r"arcsec|arcmin|\bsr\b|deg|beam")

type Box = tuple[slice, slice]


class SpatialOverlaps(NamedTuple):
    """The ``box`` of the grid that an exposure covers, and the (pixels, spaxels) ``areas``."""

    box: Box
    areas: sparse.csr_array

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the box."""
        return tuple(side.stop - side.start for side in self.box)


def join_names(names: Sequence[str], is_selected: Sequence[bool] | np.ndarray) -> str:
    """Return the selected ``names``, for a message."""
    return ", ".join(name for name, selected in zip(names, is_selected, strict=True) if selected)


def _get_wcs(spectra: Spectra) -> Any:
    return spectra.celestial() if spectra.is_cube and spectra.celestial else None


def _transform_pixels(spectra: Spectra, wcs: Any, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return the y and x in ``wcs`` of these positions in an exposure."""
    with filter_library_warnings():
        return np.array(pixel_to_pixel(_get_wcs(spectra), wcs, x, y)[::-1])


def _compute_bounds(spectra: Spectra, wcs: Any) -> np.ndarray:
    """Return the first and the last (y, x) of the pixels of ``wcs`` that an exposure covers."""
    y, x = np.meshgrid(*([-0.5, length - 0.5] for length in spectra.shape))
    corners = _transform_pixels(spectra, wcs, y, x).reshape(2, -1)
    return np.rint([corners.min(axis=1) + EDGE_MARGIN, corners.max(axis=1) - EDGE_MARGIN])


def _compute_edges(centres: np.ndarray) -> np.ndarray:
    padded = np.pad(centres, 1, mode="reflect", reflect_type="odd")
    return (padded[1:] + padded[:-1]) / 2


def _snap_to_grid(corners: np.ndarray) -> np.ndarray:
    """Return spaxel ``corners`` on those of the nearest pixels, if the two grids are equal.

    Whole spaxels add no covariance, and blur an image less than shared ones do.
    """
    steps = [np.rint(np.diff(corners, axis=axis).mean(axis=(1, 2))) for axis in (1, 2)]
    lattice = np.tensordot(np.transpose(steps), np.indices(corners.shape[1:]), 1)
    offset = (corners - lattice).mean(axis=(1, 2), keepdims=True)
    is_equal = np.abs(corners - lattice - offset).max() < MAX_SPAXEL_MISMATCH
    if is_equal and np.abs(steps).sum(axis=1).tolist() == [1, 1]:
        return lattice + np.rint(offset + 0.5) - 0.5
    return corners


def _require_overlap(
    exposures: Sequence[Spectra], names: Sequence[str], bounds: np.ndarray
) -> None:
    """Raise an error unless the exposures, with the (2, exposures, 2) ``bounds``, form a mosaic."""
    low, high = bounds
    is_touching = np.all((low[:, None] <= high) & (high[:, None] >= low), axis=-1)
    group = connected_components(is_touching)[1]
    is_connected = group == np.bincount(group).argmax()
    if not is_connected.all():
        raise SkySubtractionError(
            f"By their WCS, {join_names(names, ~is_connected)} and "
            f"{join_names(names, is_connected)} do not overlap."
        )
    first, last = exposures[0].wavelength[[0, -1]]
    is_outside = [x.wavelength[0] >= last or x.wavelength[-1] <= first for x in exposures]
    if any(is_outside):
        raise SkySubtractionError(
            f"In wavelength, {join_names(names, is_outside)} and {names[0]} do not overlap."
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class StackGrid:
    """The first exposure's spaxels, extended to cover all, and its wavelengths, unit and length.

    The wavelengths are evenly spaced, or else evenly in the logarithm.
    """

    wcs: Any
    shape: tuple[int, int]
    wavelength: np.ndarray
    is_logarithmic: bool
    medium: str
    unit: str
    seconds: float

    @classmethod
    def from_exposures(cls, exposures: Sequence[Spectra], names: Sequence[str]) -> StackGrid:
        """Return the grid, or raise an error that names the exposures which cannot share one."""
        if len(exposures) < 2:
            raise SkySubtractionError("Cleaning jointly needs at least two exposures.")
        if lacking := join_names(names, [_get_wcs(spectra) is None for spectra in exposures]):
            raise SkySubtractionError(
                f"Cleaning jointly needs cubes with a celestial WCS, unlike {lacking}."
            )
        first, wcs = exposures[0], _get_wcs(exposures[0]).deepcopy()
        bounds = np.stack([_compute_bounds(spectra, wcs) for spectra in exposures], axis=1)
        _require_overlap(exposures, names, bounds)
        origin = bounds[0].min(axis=0)
        ny, nx = (bounds[1].max(axis=0) - origin + 1).astype(int).tolist()
        wcs.wcs.crpix -= origin[::-1]
        wcs.array_shape = ny, nx
        start, stop, count = first.wavelength[0], first.wavelength[-1], first.n_channels
        spacings = np.array([np.linspace(start, stop, count), np.geomspace(start, stop, count)])
        nearest = np.abs(spacings - first.wavelength).max(axis=1).argmin()
        return cls(
            wcs=wcs,
            shape=(ny, nx),
            wavelength=spacings[nearest],
            is_logarithmic=bool(nearest),
            medium=first.medium,
            unit=first.unit,
            seconds=first.timing.seconds,
        )

    @property
    def pixel_sizes(self) -> np.ndarray:
        """The sides of a pixel along y and x, in arcseconds."""
        return u.Quantity(self.wcs.proj_plane_pixel_scales()[::-1]).to_value(u.arcsec)

    def convert_wavelengths(self, spectra: Spectra) -> np.ndarray:
        """Return an exposure's wavelengths in this grid's medium."""
        conversions = {
            ("air", "vacuum"): convert_air_to_vacuum,
            ("vacuum", "air"): convert_vacuum_to_air,
        }
        return conversions.get((spectra.medium, self.medium), np.asarray)(spectra.wavelength)

    def compute_area_ratio(self, spectra: Spectra) -> float:
        """Return the area of an exposure's spaxel, in pixels of this grid."""
        return float(_get_wcs(spectra).proj_plane_pixel_area() / self.wcs.proj_plane_pixel_area())

    def compute_width_ratio(self, spectra: Spectra) -> np.ndarray:
        """Return the width of each of an exposure's channels, in channels of this grid."""
        wavelength = self.convert_wavelengths(spectra)
        grid_width = np.interp(wavelength, self.wavelength, np.gradient(self.wavelength))
        return np.gradient(wavelength) / grid_width

    def compute_flux_factor(self, spectra: Spectra) -> np.ndarray:
        """Return the factor from each channel's internal unit to that of a voxel of this grid."""
        factor = (
            compute_flux_factor(spectra.unit, self.unit, spectra.wavelength)
            * spectra.encoding.scale
        )
        if is_proportional_to_time(spectra.unit):
            factor = factor * np.nan_to_num(self.seconds / spectra.timing.seconds, nan=1)
        if not SURFACE_BRIGHTNESS_UNIT.search(spectra.unit or self.unit):
            factor = factor / self.compute_area_ratio(spectra)
        if is_per_channel(spectra.unit or self.unit):
            factor = factor / self.compute_width_ratio(spectra)
        return np.broadcast_to(factor, spectra.wavelength.shape)

    def find_nearest_pixels(self, spectra: Spectra) -> np.ndarray:
        """Return the index in the flattened grid of the pixel at each spaxel's centre."""
        centres = np.rint(_transform_pixels(spectra, self.wcs, *np.indices(spectra.shape)))
        index = np.ravel_multi_index(tuple(centres.astype(int)), self.shape, mode="clip")
        return index.astype(np.int32).ravel()

    def compute_spatial_overlaps(self, spectra: Spectra, *, snap: bool) -> SpatialOverlaps:
        """Return how the spaxels cover the pixels; with ``snap``, equal ones are moved whole."""
        low, high = _compute_bounds(spectra, self.wcs).astype(int)
        low, high = low.clip(0), np.minimum(high + 1, self.shape)
        y, x = np.indices([size + 1 for size in spectra.shape]) - 0.5
        corners = _transform_pixels(spectra, self.wcs, y, x) - low[:, None, None]
        areas = overlap.compute_cell_overlaps(
            _snap_to_grid(corners) if snap else corners, tuple(high - low)
        )
        return SpatialOverlaps((slice(low[0], high[0]), slice(low[1], high[1])), areas)

    def compute_spectral_overlaps(self, spectra: Spectra) -> sparse.csr_array:
        """Return the fraction of each of the grid's channels that each of an exposure's covers."""
        grid_edges = _compute_edges(self.wavelength)
        # The edges count channels of the grid, and go on beyond its ends.
        count, steps = grid_edges.size, np.diff(grid_edges)
        edges = _compute_edges(self.convert_wavelengths(spectra))
        positions = np.interp(edges, grid_edges, np.arange(count))
        positions += (edges - grid_edges[0]).clip(max=0) / steps[0]
        positions += (edges - grid_edges[-1]).clip(min=0) / steps[-1]
        is_inside = (positions > -1) & (positions < count)
        if np.abs(positions - np.rint(positions))[is_inside].max() < MAX_CHANNEL_MISMATCH:
            positions = np.rint(positions)
        return overlap.compute_interval_overlaps(positions, np.arange(count, dtype=float))
