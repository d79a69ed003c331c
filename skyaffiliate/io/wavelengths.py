"""The wavelengths of a file's flux: from an array beside it, or else from a header."""

from contextlib import suppress
from typing import Any

import astropy.units as u
import numpy as np
from astropy.io import fits

from ..core.units import (
    LENGTHS,
    choose_wavelength_unit,
    convert_to_angstrom,
    find_spectral_unit,
    is_plausible,
)
from ..exceptions import SkySubtractionError
from . import axes
from .array_locations import ArrayLocation
from .axes import NoWavelengthsError, SpectralAxis
from .conventions import Convention


def matches_data_shape(table: ArrayLocation, data: ArrayLocation) -> bool:
    """Return whether ``table`` has a value for each channel, or for each sample of a frame."""
    if len(table.extent) == 1:
        return table.extent[0] in data.extent
    return table.extent == data.extent and len(data.extent) == 2


def _parse_header_axis(
    data: ArrayLocation, locations: list[ArrayLocation], user_unit: Any, convention: Convention
) -> tuple[SpectralAxis, fits.Header]:
    """Read the array's own header, or else that of another of its shape, or the primary."""
    file, failure = data.file, None
    same_shape = [
        candidate.header
        for candidate in locations
        if candidate.shape == data.shape and not candidate.column
    ]
    for header in [data.header, *same_shape, *file.headers[:1] * (file.get_data(0) is None)]:
        try:
            return axes.parse_spectral_axis(
                header, data.shape, user_unit, convention.wavelength_unit, file.tables.values()
            ), header
        except NoWavelengthsError as error:
            failure = error
    assert failure is not None
    raise failure


def _parse_tabulated_axis(
    data: ArrayLocation,
    table: ArrayLocation,
    header_axis: SpectralAxis | None,
    user_unit: Any,
    fallback: str,
) -> SpectralAxis:
    values, ndim = table.array.astype(float).reshape(table.extent), len(data.shape)
    if table.word == "LOGLAM":
        with np.errstate(over="ignore"):
            values, fallback = 10**values, "Angstrom"
    if values.ndim == 2:
        valid_values = np.where(np.isfinite(values) & (values > 0), values, np.nan)
        # Wavelength runs one way along a spectrum. If it does across too, as in an echelle's
        # orders or on a slanted slit, the spectra are the longer way.
        steps = [np.nan_to_num(np.sign(np.diff(valid_values, axis=a))) for a in (0, 1)]
        monotonicity = [abs(step.sum()) / max(np.isfinite(valid_values).sum(), 1) for step in steps]
        spectral_index = int(np.argmax(np.multiply(monotonicity, values.shape)))
        number, values = (
            ndim - np.flatnonzero(np.array(data.shape) > 1)[spectral_index],
            np.moveaxis(valid_values, spectral_index, -1),
        )
    else:
        matching = [n for n in range(1, ndim + 1) if data.shape[-n] == values.size]
        default_number = (
            ndim if len(data.extent) == 3 or (data.column and table.shape[0] > 1) else 1
        )
        preferred = [
            None if data.column else axes.find_declared_axis(data.header, ndim),
            default_number,
        ]
        number = next(n for n in [*preferred, *matching] if n in matching)
    # Without a unit, a list has the only one that is possible, or that agrees with the header.
    plausible_units = [unit for unit in LENGTHS if is_plausible(values * unit)]
    if header_axis is not None:
        middle = np.median(convert_to_angstrom(header_axis.values))
        plausible_units = [
            x for x in plausible_units if 0.5 < np.nanmedian(values) * x.to(u.AA) / middle < 2
        ]
    cards = () if data.column else (table.header.get("CUNIT1"), data.header.get(f"CUNIT{number}"))
    unique_unit = plausible_units[0] if len(plausible_units) == 1 else None
    unit = choose_wavelength_unit(
        user_unit, find_spectral_unit(table.unit), unique_unit, *cards, fallback
    )
    return SpectralAxis(int(number), values * unit, header_axis.medium if header_axis else "")


def find_axis(
    data: ArrayLocation,
    table: ArrayLocation | None,
    locations: list[ArrayLocation],
    user_unit: Any,
    convention: Convention,
) -> tuple[SpectralAxis, fits.Header]:
    """Return the wavelengths of ``data``, and the header that describes its axes."""
    if table is None:
        if data.column:
            raise NoWavelengthsError(f"No column of wavelengths fits the flux in HDU {data}.")
        return _parse_header_axis(data, locations, user_unit, convention)
    header_axis, header = None, data.header
    if not data.column:
        with suppress(SkySubtractionError):
            header_axis, header = _parse_header_axis(data, locations, user_unit, convention)
    if (
        header_axis is not None
        and len(table.extent) == 1
        and np.ptp(np.sign(np.diff(table.array.ravel())))
    ):
        return (
            header_axis,
            header,
        )  # the array neither rises nor falls, and so is no list of wavelengths
    return _parse_tabulated_axis(
        data, table, header_axis, user_unit, convention.wavelength_unit
    ), header


def extrapolate_wavelengths(values: u.Quantity) -> u.Quantity:
    """Extend each spectrum's grid over the samples that have no wavelength, as beside a slit."""
    grids, x = values.value.copy(), np.arange(values.shape[-1])
    is_known = np.isfinite(grids)
    usable_rows = np.flatnonzero(is_known.sum(axis=1) > 1)
    if not usable_rows.size:
        raise SkySubtractionError("The file's array of wavelengths holds none.")
    for row in np.flatnonzero(~is_known.all(axis=1)):
        nearest_row = usable_rows[np.abs(usable_rows - row).argmin()]
        channels, measured = (
            x[is_known[nearest_row]],
            values.value[nearest_row, is_known[nearest_row]],
        )
        extension = (
            (x - x.clip(channels[0], channels[-1]))
            * (measured[-1] - measured[0])
            / (channels[-1] - channels[0])
        )
        grids[row] = np.interp(x, channels, measured) + extension
    return grids * values.unit
