"""The spectral and celestial axes of a header."""

import re
from dataclasses import dataclass
from typing import Any

import astropy.units as u
import numpy as np
from astropy.io import fits
lazy from astropy.wcs import WCS

from ..core.units import (
    LENGTHS,
    PLAUSIBLE_RANGE,
    choose_wavelength_unit,
    convert_to_angstrom,
    find_spectral_unit,
    is_plausible,
)
from ..exceptions import SkySubtractionError, filter_library_warnings, wrap_errors
from . import multispec
from .conventions import AXIS_TYPES
from .headers import convert_numeric_cards, get_text

MAX_PIXEL_INDEX = 3000  # below which bare numbers in steps of 1 are pixels, and not Angstrom
INVALID = "The header's spectral axis is not valid"
_NOT_SPECTRAL = re.compile(
    r"RA--.*|DEC-.*|.L(ON|AT).*|X|Y|PIXELS?|INDEX|FIB(ER|RE).*|STOKES|V[A-Z]{3}(-.*)?"
)


class NoWavelengthsError(SkySubtractionError):
    """No axis of an array is calibrated in wavelength."""


@dataclass(frozen=True, eq=False)
class SpectralAxis:
    """The wavelengths of an array.

    Attributes
    ----------
    number : int
        Which axis, as FITS counts: from 1, and from NumPy's last.
    values : Quantity
        In the file's own unit; (spectra, channels) if each spectrum has its own.
    medium : str
        ``"air"``, ``"vacuum"``, or empty.
    """

    number: int
    values: u.Quantity
    medium: str = ""


def _get_axis_type(header: fits.Header, number: int) -> tuple[str, str, str] | None:
    ctype = get_text(header, f"CTYPE{number}").upper()
    return next((row for start, row in AXIS_TYPES.items() if ctype.startswith(start)), None)


def find_declared_axis(header: fits.Header, ndim: int) -> int | None:
    """Return the axis that CTYPE, or else IRAF's cards, call spectral."""
    numbers = range(1, ndim + 1)
    typed = [n for n in numbers if _get_axis_type(header, n)]
    labelled = [n for n in numbers if "label=wave" in multispec.read_attributes(header, n).lower()]
    dispersed = [n for n in numbers if get_text(header, "DISPAXIS").partition(".")[0] == str(n)]
    return next(iter(typed or labelled or dispersed), None)


def _get_axis_unit(header: fits.Header, number: int) -> u.UnitBase | None:
    iraf = multispec.read_attributes(header, number).partition("units=")[2].split(" ")[0]
    implied = (_get_axis_type(header, number) or ("", "", ""))[2]
    return find_spectral_unit(header.get(f"CUNIT{number}"), iraf, implied)


def _get_increment(header: fits.Header, n: int) -> float | None:
    """Return the increment of an axis, however CD, PC and CDELT are mixed."""
    matrix, scale, step = (header.get(key) for key in (f"CD{n}_{n}", f"PC{n}_{n}", f"CDELT{n}"))
    if scale is not None:
        step = scale * (1 if step is None else step)
        if matrix and 1 not in (step, matrix) and not np.isclose(step, matrix, 1e-3, 0):
            raise SkySubtractionError(
                f"{INVALID}: CD{n}_{n} gives a step of {matrix:g}, and PC{n}_{n} one of {step:g}."
            )
    return matrix if matrix and (matrix != 1 or scale is None) else step


def _compute_axis_values(
    header: fits.Header, n: int, size: int, unit: u.UnitBase, tables: Any
) -> np.ndarray | None:
    """Return the values along an axis; None if it only counts pixels, or is on the sky."""
    ctype, step = get_text(header, f"CTYPE{n}").upper(), _get_increment(header, n)
    algorithm = (
        ctype[4:] if _get_axis_type(header, n) and re.fullmatch(r"\w{4}-\w{3}", ctype) else ""
    )
    if algorithm != "-TAB":
        first = header.get(f"CRPIX{n}", 1)
        if (
            _NOT_SPECTRAL.fullmatch(ctype)
            or get_text(header, f"CUNIT{n}").lower().startswith("pix")
            or (header.get("DC-FLAG") == -1 and not _get_axis_type(header, n))
            or step is None
            or f"CRVAL{n}" not in header
            or (step == 1 and abs(header[f"CRVAL{n}"] - first) <= 1)
        ):
            return None
        values = header[f"CRVAL{n}"] + step * (np.arange(1.0, size + 1) - first)
        # IRAF gives logarithms of base 10. In the standard's -LOG, CRVAL is no logarithm.
        if header.get("DC-FLAG") == 1 and (not algorithm or (unit == u.AA and values.max() < 10)):
            return 10**values
        if not algorithm:
            return values
    axis_header = fits.Header({"NAXIS": 1, "CTYPE1": ctype, "CUNIT1": unit.to_string("fits")})
    axis_header.update(CDELT1=step or 1.0, CRPIX1=float(algorithm != "-TAB"))
    for key in header:
        if match := re.fullmatch(rf"(CRVAL|CRPIX|PV|PS){n}(_\d+)?", key):
            axis_header[f"{match[1]}1{match[2] or ''}"] = header[key]
    wcs = parse_wcs(axis_header, fits.HDUList([fits.PrimaryHDU(), *tables]))
    return (wcs.wcs_pix2world(np.arange(size), 0)[0] * wcs.wcs.cunit[0]).to_value(unit)


def _choose_axis(
    header: fits.Header, candidates: list[int], declared: int | None, ndim: int
) -> int:
    """Return the spectral axis, among those whose values are ``candidates`` as wavelengths."""
    # A focal plane may be measured in microns, but never in Angstrom, nanometres or hertz.
    with_unit = [
        n
        for n in candidates
        if _get_axis_unit(header, n) not in (None, u.um) or (n == 3 and _get_axis_unit(header, n))
    ]
    if declared is not None and (not with_unit or declared in with_unit):
        candidates = [declared] * (declared in candidates)
    elif with_unit:
        candidates = with_unit
    if not candidates:
        raise NoWavelengthsError(
            "The file gives no wavelengths: no axis in its header is calibrated in them, and it "
            "has no WAVELENGTH extension. An image or a raw frame cannot be cleaned."
        )
    if len(candidates) > 1 and not (ndim > 2 and 3 in candidates):
        raise SkySubtractionError(
            "More than one axis could hold the wavelengths. Say which with the card DISPAXIS."
        )
    return 3 if 3 in candidates else candidates[0]


def parse_spectral_axis(
    header: fits.Header, shape: tuple[int, ...], user_unit: Any, fallback: str, tables: Any = ()
) -> SpectralAxis:
    """Return the wavelengths that a header gives to an array.

    An axis that CTYPE does not call spectral must have values that wavelengths can have.
    ``user_unit`` is the user's unit, and ``fallback`` that of the file's format.
    """
    with wrap_errors(INVALID), np.errstate(all="ignore"):
        header, ndim = convert_numeric_cards(header), len(shape)
        fallback = fallback or ("Angstrom" if header.get("DC-FLAG") == 1 else "")
        if "COEFF0" in header and "COEFF1" in header and ndim <= 2:
            logarithm = header["COEFF0"] + header["COEFF1"] * np.arange(shape[-1])
            return SpectralAxis(1, 10**logarithm * u.AA)
        if get_text(header, "CTYPE1").upper().startswith("MULTISPE") and ndim <= 2:
            unit = choose_wavelength_unit(user_unit, _get_axis_unit(header, 1), u.AA)
            return SpectralAxis(1, multispec.compute_wavelengths(header, *(1, *shape)[-2:]) * unit)
        declared, values_by_axis = find_declared_axis(header, ndim), {}
        typed = declared is not None and _get_axis_type(header, declared)
        for n in [declared] if typed and declared else range(1, ndim + 1):
            unit = find_spectral_unit(user_unit, _get_axis_unit(header, n), fallback)
            values = (
                _compute_axis_values(header, n, shape[-n], unit or u.AA, tables)
                if shape[-n] > 1
                else None
            )
            if (
                not (typed or _get_axis_unit(header, n))
                and _get_increment(header, n) == 1
                and header.get(f"CRVAL{n}", 0) < MAX_PIXEL_INDEX
            ):
                continue  # a window of the detector
            card_unit = find_spectral_unit(header.get(f"CUNIT{n}"))
            is_spatial = get_text(header, f"CUNIT{n}") and card_unit in (None, u.mm, u.cm)
            # IRAF's cards and the user's unit override a CUNIT that is left over from an image.
            if card_unit is None and (user_unit or _get_axis_unit(header, n)):
                is_spatial = False
            if values is not None and (
                typed
                or (
                    not is_spatial
                    and any(is_plausible(values * x) for x in ([unit] if unit else LENGTHS))
                )
            ):
                values_by_axis[n] = values
    number = _choose_axis(header, list(values_by_axis), declared, ndim)
    values = values_by_axis[number] * choose_wavelength_unit(
        user_unit, _get_axis_unit(header, number), fallback
    )
    if convert_to_angstrom(values).max() < PLAUSIBLE_RANGE[0]:
        raise SkySubtractionError(
            f"{INVALID}: it runs from {values[0]:.5g} to {values[-1]:.5g}. Is the unit right?"
        )
    return SpectralAxis(number, values, typed[1] if typed else "")


def build_cube_header(header: fits.Header, axis: SpectralAxis) -> fits.Header | None:
    """Return a standard header whose third axis has these wavelengths, if they are regular."""
    values, unit, x = axis.values.value, axis.values.unit, np.arange(axis.values.size)
    kinds = {
        "frequency": "FREQ",
        "wavenumber": "WAVN",
        "length": "AWAV" if axis.medium == "air" else "WAVE",
    }
    ctype = next((name for kind, name in kinds.items() if unit.physical_type == kind), None)
    first, step = values[0], (values[-1] - values[0]) / x[-1]
    tolerance = 1e-3 * abs(step)
    if ctype is None:
        return None
    if not np.allclose(first + step * x, values, 0, tolerance):
        ctype, step = ctype + "-LOG", first * np.log(values[-1] / first) / x[-1]
        if not np.allclose(first * np.exp(step / first * x), values, 0, tolerance):
            return None
    header = _remove_higher_axes(header)
    has_matrix = "CD1_1" in header and not any(re.fullmatch(r"PC\d_\d", key) for key in header)
    header.update(NAXIS=3, NAXIS3=x.size, CTYPE3=ctype, CUNIT3=unit.to_string("fits"), CRPIX3=1.0)
    header.update({"CRVAL3": first, "CD3_3" if has_matrix else "CDELT3": step})
    return header


def _remove_higher_axes(header: fits.Header) -> fits.Header:
    """Return a copy without the cards of the third and later axes."""
    header = convert_numeric_cards(header)
    pattern = r"(NAXIS|C(TYPE|UNIT|RVAL|RPIX|DELT|ROTA|SYER|RDER|NAME))[3-9]|P[SV][3-9]_\d+"
    pattern += r"|(CD|PC)([3-9]_\d|\d_[3-9])|WCSAXES|DC-FLAG"
    for key in {key for key in header if re.fullmatch(pattern, key)}:
        header.remove(key, remove_all=True)
    return header


def parse_wcs(header: fits.Header, hdus: fits.HDUList | None = None) -> Any:
    """Return the WCS of a header."""
    with filter_library_warnings():
        return WCS(header, hdus)


def parse_celestial_wcs(header: fits.Header) -> Any:
    """Return the celestial WCS of a header, or None if it has no valid one."""
    try:
        with wrap_errors("The WCS is not valid"):
            if any(
                _NOT_SPECTRAL.fullmatch(get_text(header, f"CTYPE{n}")) for n in (1, 2)
            ) and not any(_get_axis_type(header, n) for n in (1, 2)):
                header = _remove_higher_axes(header)
                header["NAXIS"] = 2
            wcs = parse_wcs(convert_numeric_cards(header))
            return wcs.celestial if wcs.has_celestial else None
    except SkySubtractionError:
        return None
