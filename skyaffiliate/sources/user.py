"""Fibre lists, flats and wavelength ranges, as users have them."""

import os
from dataclasses import dataclass, field
from typing import Any

import astropy.units as u
import numpy as np

from ..core.spectra import Spectra
from ..core.units import convert_to_angstrom
from ..exceptions import SkySubtractionError, wrap_errors
from ..io.fibres import project_coordinates
from ..numerics import robust
from ..numerics.voxels import Voxels
from ..sky import SkyState
from .throughput_files import find_throughput_array

FALSE_ALARM_RATE = 1e-3


@dataclass(frozen=True, eq=False)
class Inputs:
    """What the user has said about an exposure, as plain arrays.

    Attributes
    ----------
    source_mask : ndarray of bool or None
        In the shape of the field.
    is_sky, throughput : ndarray or None
        One value for each spectrum.
    protect : ndarray, (ranges, 2)
        Wavelengths in Angstrom to leave out of fits.
    sky_state : SkyState or None
    variance : ndarray or None
        That of a faint spectrum, for an exposure that came with an uncertainty when it was fitted.
    auto_mask, false_alarm_rate
        The subtractor's settings.
    lines_only, offset_scale
        The keywords of those names.
    positions : ndarray, (spectra, 2), or None
        Where the fibres look, about their mean and in units of their spread.
    groups : ndarray of int or None
        The spectrograph of each fibre, if the file holds several.
    is_sky_found : bool
        ``is_sky`` is, or is to be, found from the data.
    lines : Voxels or None
        Samples of a cube that hold source lines, outside ``source_mask``.
    stack_mask : ndarray of bool or None
        The sources that a stack of exposures has shown, in the shape of the field.
    superflat : ndarray, (colours, ny, nx), or None
        The flat field's errors in the continuum, as other exposures have shown them.
    """

    source_mask: np.ndarray | None = None
    is_sky: np.ndarray | None = None
    throughput: np.ndarray | None = None
    protect: np.ndarray = field(default_factory=lambda: np.empty((0, 2)))
    sky_state: SkyState | None = None
    variance: np.ndarray | None = None
    auto_mask: bool = True
    false_alarm_rate: float = FALSE_ALARM_RATE
    lines_only: bool = False
    offset_scale: float | None = None
    positions: np.ndarray | None = None
    groups: np.ndarray | None = None
    is_sky_found: bool = False
    lines: Voxels | None = None
    stack_mask: np.ndarray | None = None
    superflat: np.ndarray | None = None


def parse_sky_fibres(is_sky: Any, spectra: Spectra) -> np.ndarray:
    """Return the sky fibres, given as booleans or indices, as flat booleans."""
    with wrap_errors("is_sky is not an array"):
        values, n = np.asarray(is_sky), spectra.n_spectra
    # Zeros and ones that repeat are flags, and not indices.
    if values.dtype == bool or (
        values.size > np.unique(values.astype(str)).size and np.isin(values, (0, 1)).all()
    ):
        if values.shape not in (spectra.shape, (n,)):
            raise SkySubtractionError(
                f"is_sky has shape {values.shape}, but the spectra have {spectra.shape}."
            )
        return values.ravel().astype(bool)
    if spectra.is_cube:
        raise SkySubtractionError(
            "A cube has no sky fibres. Mark its sources with source_mask= (--mask), or give is_sky "
            "as an image of booleans."
        )
    if values.size and (values.dtype.kind not in "iu" or values.min() < -n or values.max() >= n):
        raise SkySubtractionError(
            f'Sky fibres must be "auto", booleans, or indices from 0 to {n - 1}.'
        )
    flags = np.zeros(n, bool)
    flags[values.astype(int)] = True
    return flags


def parse_throughput(throughput: Any, spectra: Spectra) -> np.ndarray:
    """Return a throughput for each spectrum, or for each of its stored channels too.

    It is relative to the median spectrum's. In a fibre flat, NaN marks what is not positive.
    """
    if isinstance(throughput, str | os.PathLike):
        throughput = find_throughput_array(throughput, spectra).array
    with wrap_errors("throughput is not an array of numbers"):
        values = np.asarray(getattr(throughput, "flux", throughput), float)
    flat_shape = (*spectra.shape, spectra.n_channels)
    if not spectra.is_cube and flat_shape in (values.shape, values.shape[::-1]):
        values = values if values.shape == flat_shape else values.T
        values = np.where((values > 0) & np.isfinite(values), values, np.nan)
        if np.isnan(values).mean() < 0.5:
            return (values / robust.compute_median(values)).astype(np.float32)
    elif values.shape == spectra.shape and np.all((values > 0) & np.isfinite(values)):
        return (values / np.median(values)).astype(np.float32).ravel()
    shapes = f"{spectra.shape}" + f" or {flat_shape}" * (not spectra.is_cube)
    raise SkySubtractionError(
        f"throughput must be positive numbers of shape {shapes}; got shape {values.shape}."
    )


def parse_positions(positions: Any, spectra: Spectra) -> np.ndarray:
    """Return where the fibres look, about their mean and in units of their spread."""
    with wrap_errors("positions is neither an array nor a SkyCoord"):
        if hasattr(positions, "spherical"):
            positions = project_coordinates(
                positions.spherical.lon.deg, positions.spherical.lat.deg
            )
        values = np.array(positions, float)
    if values.shape != (spectra.n_spectra, 2) or spectra.is_cube:
        raise SkySubtractionError(
            f"positions must give two coordinates for each of {spectra.n_spectra} fibres; a cube "
            "takes none."
        )
    values[~np.isfinite(values).all(axis=1)] = np.nan
    values = np.nan_to_num(values - robust.compute_median(values))
    # A fibre that is parked far off the plate must not set the scale.
    size = np.quantile(np.hypot(*values.T), 0.8)
    return (values / (size or 1)).clip(-2, 2)


def parse_offset_scale(scale: Any) -> float:
    """Return the user's factor on the continuum of an offset sky."""
    with wrap_errors("offset_scale is not a number"):
        factor = float(scale)
    if not 0 < factor < np.inf:
        raise SkySubtractionError(f"offset_scale must be a positive number, not {scale!r}.")
    return factor


def parse_protected_ranges(protect: Any, spectra: Spectra) -> np.ndarray:
    """Return the ranges to protect, after checking that each lies within the data."""
    ranges, low, high = parse_ranges(protect), spectra.wavelength.min(), spectra.wavelength.max()
    for start, stop in ranges:
        if not (stop >= low and start <= high):
            raise SkySubtractionError(
                f"The protected range {start:g}-{stop:g} Angstrom is outside the data, "
                f"{low:.1f}-{high:.1f}. Is its unit right?"
            )
    return ranges


def parse_ranges(protect: Any) -> np.ndarray:
    """Return (ranges, 2) limits in Angstrom, from Quantity pairs or ``SpectralRegion``."""
    if protect is None:
        return np.empty((0, 2))
    if hasattr(protect, "subregions"):
        return parse_ranges([tuple(pair) for pair in protect.subregions])
    if isinstance(protect, list | tuple | u.Quantity) and not getattr(protect, "isscalar", False):
        if len(protect) == 2 and all(
            isinstance(end, u.Quantity) and end.isscalar for end in protect
        ):
            return np.sort([convert_to_angstrom(end, "protect") for end in protect])[None]
        return np.vstack([np.empty((0, 2)), *map(parse_ranges, protect)])
    raise SkySubtractionError(
        "protect takes pairs of wavelengths with units, such as [(6550 * u.AA, 6580 * u.AA)], "
        "or a SpectralRegion."
    )
