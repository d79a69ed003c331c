"""Ways to spoil a correct sky subtraction, by 20 % of a clear source or by 2 sigma of sky.

Each function takes a `Case`, and returns the (spectra, channels) flux to add to the input and to
the output, or None if the case cannot show that fault.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

LOSS = 0.2  # of a source's flux
SKY_ERROR = 2  # sigma
SOURCE_PEAK = 30  # of an added line or continuum, in sigma
SOURCE_SIGMA = 1.7  # spaxels or rows


@dataclass(frozen=True)
class Case:
    """A correct subtraction. ``clean`` is (spectra, channels), and the others are (channels,)."""

    shape: tuple
    clean: np.ndarray
    noise: np.ndarray
    lines: np.ndarray
    on_lines: np.ndarray
    line_width: float


def build_image(case, rng):
    """Return a compact source on spectra that have data."""
    coordinates = np.indices(case.shape).reshape(len(case.shape), -1).T
    centre = rng.choice(coordinates[np.isfinite(case.clean).mean(axis=1) > 0.7])
    return np.exp(-0.5 * np.square((coordinates - centre) / SOURCE_SIGMA).sum(axis=1))


def build_line(case, rng, is_on_sky_line):
    """Return a line on a strong sky line or far from any; None if there is no such channel."""
    width = 4 * round(case.line_width) + 1
    is_allowed = ndimage.maximum_filter1d(case.lines / case.noise, width) < 1
    if is_on_sky_line:
        is_allowed = case.on_lines & (case.lines == ndimage.maximum_filter1d(case.lines, 3))
    has_data = np.isfinite(case.clean).mean(axis=0) > 0.7
    is_allowed &= ndimage.minimum_filter1d(has_data, width, mode="constant")
    if not is_allowed.any():
        return None
    centre = rng.choice(np.flatnonzero(is_allowed))
    distance = (np.arange(case.noise.size) - centre) / (0.55 * case.line_width)
    return SOURCE_PEAK * case.noise[centre] * np.exp(-0.5 * distance**2)


def remove_part_of_source(image, spectrum):
    if spectrum is None:
        return None
    source = np.outer(image, spectrum)
    return source, (1 - LOSS) * source


def scale_to_sky_error(case, pattern):
    """Return a ``pattern`` whose rms on the sky lines is `SKY_ERROR`."""
    return SKY_ERROR * pattern / np.sqrt(np.mean((pattern / case.noise)[case.on_lines] ** 2))


def lose_line_between_sky_lines(case, rng):
    return remove_part_of_source(build_image(case, rng), build_line(case, rng, False))


def lose_line_on_sky_line(case, rng):
    return remove_part_of_source(build_image(case, rng), build_line(case, rng, True))


def lose_nebula(case, rng):
    position = np.indices(case.shape)[0].ravel() / case.shape[0]
    image = 1 + 0.5 * np.sin(2 * np.pi * (rng.uniform(1, 3) * position + rng.uniform()))
    return remove_part_of_source(image, build_line(case, rng, False))


def lose_star(case, rng):
    continuum = np.full(case.noise.size, SOURCE_PEAK * np.median(case.noise))
    return remove_part_of_source(build_image(case, rng), continuum)


def brighten_star(case, rng):
    source, _ = lose_star(case, rng)
    return source, (1 + LOSS) * source


def subtract_source_line_from_all(case, rng):
    if (line := build_line(case, rng, False)) is None:
        return None
    source = np.outer(build_image(case, rng), line)
    return source, source - LOSS * line


def leave_sky_lines(case, rng):
    return (0, scale_to_sky_error(case, case.lines)) if case.on_lines.any() else None


def oversubtract_sky_lines(case, rng):
    return (0, -scale_to_sky_error(case, case.lines)) if case.on_lines.any() else None


def shift_sky_lines(case, rng):
    if not case.on_lines.any():
        return None
    shifts = rng.standard_normal((len(case.clean), 1))
    return 0, shifts / shifts.std() * scale_to_sky_error(case, np.gradient(case.lines))


def ruin_quarter_of_spectra(case, rng):
    if not case.on_lines.any():
        return None
    is_ruined = rng.permutation(len(case.clean)) < len(case.clean) / 4
    return 0, np.outer(is_ruined, scale_to_sky_error(case, np.gradient(case.lines)))


def oversubtract_continuum(case, rng):
    return 0, -SKY_ERROR * np.median(case.noise)


FAULTS = (
    lose_line_between_sky_lines,
    lose_line_on_sky_line,
    lose_nebula,
    lose_star,
    brighten_star,
    subtract_source_line_from_all,
    leave_sky_lines,
    oversubtract_sky_lines,
    shift_sky_lines,
    ruin_quarter_of_spectra,
    oversubtract_continuum,
)
