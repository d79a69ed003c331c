"""Units as instrument files spell them."""

import re
from typing import Any

import astropy.units as u
import numpy as np

from ..exceptions import SkySubtractionError, filter_library_warnings

LENGTHS = (u.AA, u.nm, u.um, u.m)
COUNTS = frozenset({u.count, u.electron, u.adu, u.photon, u.DN})
PLAUSIBLE_RANGE = (900, 3e5)  # Angstrom, from the Lyman limit to the mid-infrared

# In a spectrum's unit, "A" is never the ampere.
_SPELLINGS = {
    r"^(?:Flux|Wavelength)[\w ]*\((.*)\)$": r"\1",
    r"\bFLAM(\d+)\b": r"1e-\1 erg/s/cm2/Angstrom",
    r"\bFLAM\b": "erg/s/cm2/Angstrom",
    r"\b(A|(?i:ang(stroe?ms?)?))\b": "Angstrom",
    r"(?i)\b(microns?|micromet(er|re)s?)\b": "um",
    r"(?i)\b(nm|nanomet(er|re)s?)\b": "nm",
    r"(?i)\belectrons?\b|\be-(?![\d.])": "electron",
    r"(?i)\bcounts?\b": "count",
    r"(?i)\badus?\b": "adu",
    r"\bergs\b": "erg",
    r"\b(spaxel|fiber)\b": "pix",
}


def parse_unit(text: str) -> u.UnitBase | None:
    """Return the unit that ``text`` names, or None if it is empty or not understood."""
    for pattern, standard in _SPELLINGS.items():
        text = re.sub(pattern, standard, text)
    with filter_library_warnings():
        unit = u.Unit(text.strip(), parse_strict="silent")
    return None if isinstance(unit, u.UnrecognizedUnit) or not text.strip() else unit


def find_spectral_unit(*texts: Any) -> u.UnitBase | None:
    """Return the first of ``texts`` that is a unit of wavelength, frequency or energy."""
    units = (parse_unit(str(text or "")) for text in texts)
    return next((x for x in units if x is not None and x.is_equivalent(u.m, u.spectral())), None)


def choose_wavelength_unit(user_unit: Any, *file_units: Any) -> u.UnitBase:
    """Return the user's unit, or else the first valid one that the file offers."""
    unit = find_spectral_unit(user_unit) if user_unit else find_spectral_unit(*file_units)
    if unit is None:
        cause = f"'{user_unit}' is not a unit" if user_unit else "The file does not give the unit"
        raise SkySubtractionError(
            f"{cause} of wavelength. Choose Angstrom, nm, um or m with wavelength_unit= "
            "(--wavelength-unit)."
        )
    return unit


def is_plausible(axis: u.Quantity) -> bool:
    """Return whether the finite values, if any, are wavelengths that a spectrograph can have."""
    values = convert_to_angstrom(axis[np.isfinite(axis)])
    return bool(
        values.size and PLAUSIBLE_RANGE[0] < values.min() and values.max() < PLAUSIBLE_RANGE[1]
    )


def compute_flux_factor(old: str, new: str, wavelength: np.ndarray) -> float | np.ndarray:
    """Return what turns flux in unit ``old`` into ``new``; 1 if either is unknown."""
    old_unit, new_unit = parse_unit(old), parse_unit(new)
    if old_unit is None or new_unit is None:
        return 1.0
    if old_unit.is_equivalent(new_unit):
        return float(old_unit.to(new_unit))
    try:
        return old_unit.to(
            new_unit, np.ones(wavelength.shape), u.spectral_density(wavelength * u.AA)
        )
    except u.UnitsError:
        raise SkySubtractionError(
            f"Flux in '{old}' cannot be converted to '{new}'. Calibrate both in the same way."
        ) from None


def is_proportional_to_time(text: str) -> bool | None:
    """Return whether flux in this unit grows with the exposure time; None if that is unknown."""
    if (unit := parse_unit(text)) is None or not unit.bases:
        return None
    is_counted = not COUNTS.isdisjoint(unit.bases)
    return is_counted and not any(base.is_equivalent(u.s) for base in unit.bases)


def is_per_channel(text: str) -> bool:
    """Return whether flux in this unit is counted in each channel, and so is no density."""
    if (unit := parse_unit(text)) is None or COUNTS.isdisjoint(unit.bases):
        return False
    return not any(
        power % 2 and (base.is_equivalent((u.m, u.eV)) or base == u.Hz)
        for base, power in zip(unit.bases, unit.powers, strict=True)
    )


def convert_to_angstrom(axis: u.Quantity, what: str = "The spectral axis") -> np.ndarray:
    """Return a spectral axis of wavelength, frequency or energy in Angstrom."""
    try:
        return np.asarray(axis.to_value(u.AA, u.spectral()), float)
    except u.UnitsError, ValueError, AttributeError:
        raise SkySubtractionError(
            f"{what} needs a unit of wavelength, frequency or energy, and has "
            f"'{getattr(axis, 'unit', 'none')}'."
        ) from None
