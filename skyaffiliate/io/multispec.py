"""IRAF's multispec wavelengths (Valdes 1993, The IRAF/NOAO Spectral World Coordinate Systems)."""

import re

import numpy as np
from astropy.io import fits
from numpy.polynomial import chebyshev, legendre

CARD_LENGTH = 68


def read_attributes(header: fits.Header, number: int) -> str:
    """Return the text that an axis's WAT cards spell together."""
    keys = sorted(key for key in header if re.fullmatch(rf"WAT{number}_\d+", key))
    return "".join(str(header[key]).ljust(CARD_LENGTH) for key in keys)


def _evaluate_dispersion(
    kind: int, order: int, parameters: np.ndarray, x: np.ndarray
) -> tuple[np.ndarray, int]:
    """Return one dispersion function at the pixels ``x``, and its number of ``parameters``."""
    if kind == 5:  # a wavelength for each pixel
        return np.interp(x, np.arange(1, len(parameters[:order]) + 1), parameters[:order]), order
    if kind == 6:  # pairs of pixel and wavelength, after a place-holder
        return np.interp(x, *parameters[1 : 1 + 2 * order].reshape(order, 2).T), 1 + 2 * order
    count = order + {1: 0, 2: 0, 3: 3, 4: 1}[kind]
    s, c = (
        (x - parameters[0]) / (parameters[1] - parameters[0]),
        parameters[2 : 2 + count].reshape(count),
    )
    if kind in (1, 2):
        return (chebyshev.chebval if kind == 1 else legendre.legval)(2 * s - 1, c), 2 + count
    interval = np.floor(s * order).astype(int).clip(0, order - 1)
    b = s * order - interval
    a = 1 - b
    cubic = [a**3, 1 + 3 * a * (1 + a * b), 1 + 3 * b * (1 + a * b), b**3]
    terms = [w * c[interval + i] for i, w in enumerate(cubic if kind == 3 else [a, b])]
    return np.sum(terms, axis=0), 2 + count


def compute_wavelengths(header: fits.Header, row_count: int, channel_count: int) -> np.ndarray:
    """Return the wavelengths of each row, in the unit of the WAT1 cards."""
    solutions = dict(re.findall(r'spec(\d+)\s*=\s*"([^"]*)"', read_attributes(header, 2)))
    # The functions are of the pixels before any section was cut out.
    x = (np.arange(1, channel_count + 1) - header.get("LTV1", 0)) / header.get("LTM1_1", 1)
    rows = (np.arange(1, row_count + 1) - header.get("LTV2", 0)) / header.get("LTM2_2", 1)
    wavelengths = np.zeros((row_count, channel_count))
    for values, row in zip(wavelengths, np.rint(rows).astype(int), strict=True):
        if str(row) not in solutions:
            raise ValueError(f"its WAT2 cards lack spec{row}")
        fields = np.array(solutions[str(row)].upper().replace("D", "E").split(), float)
        (kind, first, step, _, redshift), parameters = fields[2:7], fields[9:]
        if kind not in (0, 1, 2):
            raise ValueError(f"spec{row} is not calibrated in wavelength")
        if kind != 2:
            values += first + step * (x - 1)
        while kind == 2 and parameters.size:
            weight, offset, function, order = parameters[:4]
            term, parameter_count = _evaluate_dispersion(
                int(function), max(int(order), 1), parameters[4:], x
            )
            values += weight * (offset + term)
            parameters = parameters[4 + parameter_count :]
        values[:] = (10**values if kind == 1 else values) / (1 + redshift)
    return wavelengths
