"""The values and the header of a ``SpectralCube``, and its use as an uncertainty."""

from typing import Any

import astropy.units as u
import numpy as np
from astropy.io import fits
lazy from astropy.nddata import InverseVariance, StdDevUncertainty, VarianceUncertainty
lazy from spectral_cube import FunctionMask

from ..core.blocks import POWER, Kind
from ..exceptions import SkySubtractionError, filter_library_warnings
from ..io import conventions, headers

SPECTRAL_CUBE = "spectral_cube.spectral_cube", "BaseSpectralCube"


def get_values(cube: Any) -> Any:
    """Return the unmasked array of ``cube``, without copying or computing it."""
    # Every accessor of the values computes a Dask array, but a mask's function is handed it as is.
    identity = FunctionMask(lambda data, wcs, view: data)
    return cube.with_mask(identity, inherit_mask=False).get_mask_array()


def get_header(cube: Any) -> fits.Header:
    """Return the header of ``cube``; only its WCS, if spectral-cube cannot format its unit."""
    try:
        with filter_library_warnings():
            return cube.header
    except ValueError:
        header = cube.wcs.to_header()
        header["CUNIT3"] = cube.spectral_axis.unit.to_string("fits")
        return header


def convert_uncertainty_cube(cube: Any, flux_unit: u.UnitBase) -> Any:
    """Return a cube as an uncertainty, whose kind follows from its name, or else its unit.

    The name comes first, since a variance extension often has the unit of the flux.
    """
    classes: dict[Kind, Any] = {
        "var": VarianceUncertainty,
        "std": StdDevUncertainty,
        "ivar": InverseVariance,
    }
    kind = conventions.UNCERTAINTY_NAMES.get(headers.get_text(get_header(cube), "EXTNAME").upper())
    if kind is None:
        kinds = [name for name in classes if cube.unit.is_equivalent(flux_unit ** POWER[name])]
        if not kinds and u.one not in (cube.unit, flux_unit):
            raise SkySubtractionError(
                f"The uncertainty's unit, '{cube.unit}', does not suit flux in '{flux_unit}'."
            )
        kind = kinds[0] if kinds else "var"
    has_unit = cube.unit.is_equivalent(flux_unit ** POWER[kind])
    return classes[kind](
        np.asarray(get_values(cube)), unit=cube.unit if has_unit else None, copy=False
    )
