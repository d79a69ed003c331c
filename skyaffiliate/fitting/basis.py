"""The terms: the ways in which one spectrum's sky differs from another's.

Each term is scaled to its typical size between spectra. Learning starts from these sizes.
"""

from dataclasses import dataclass

import numpy as np

from ..numerics import lines
from ..sky import Overview

# Relative changes of the throughput, for each Legendre polynomial in wavelength.
THROUGHPUT_SIZES = (0.02, 0.008, 0.005, 0.002, 0.001, 0.001, 0.0005, 0.0005, 0.0003)
# The same for each derivative of the sky, taken per standard deviation of a line. The even orders
# are also the expansion of a change of width beyond its linear term.
DISTORTION_SIZES = (
    (0.07, 0.05, 0.03, 0.015, 0.007, 0.004, 0.003, 0.002, 0.001),  # shift
    (0.03, 0.02, 0.015, 0.007, 0.004, 0.002, 0.0015, 0.001, 0.0005),  # width
    (0.008, 0.004, 0.002, 0.001),  # skew
    (0.002, 0.001, 0.0005, 0.0003),  # kurtosis
    (0.0002, 0.0001),
    (0.0001, 0.00005),
)
CONSTANT_DISTORTION_ROWS = np.cumsum([0, *map(len, DISTORTION_SIZES[:-1])])  # of the shape basis
FAMILY_DEGREES = 1, 4  # the polynomials with which a derivative's second and third family start
# Relative changes of the groups of airglow lines within one exposure, and between two.
AIRGLOW = {
    "OH": 0.003,
    "temperature": 0.001,
    "hot": 0.002,
    "level": 0.002,
    "band": 0.002,
    "species": 0.005,
}
AIRGLOW_IN_TIME = AIRGLOW | {"OH": 0.03, "level": 0.02, "band": 0.04, "species": 0.05}
LOCAL_SIZE = 0.002  # of changes of adjacent lines together, or of one line, whatever their cause
MAX_BUMP_COUNT, BUMP_LINE_WIDTHS = 16, 12  # the number of those groups, and the lines in each
# This many of the strongest windows also change alone, or they would set all the others.
DOMINANT_WINDOW_COUNT, DOMINANT_FRACTION = 4, 1 / 3


@dataclass(frozen=True, eq=False)
class BasisSpectra:
    """Spectra whose coefficients are independent unit Gaussians.

    Attributes
    ----------
    flux : ndarray, (terms, channels)
        Changes of the lines' strengths. They are measured from each window's sum.
    shape : ndarray, (terms, channels)
        Changes of their profiles, which mostly move flux within a window.
    """

    flux: np.ndarray
    shape: np.ndarray

    @classmethod
    def split(cls, components: np.ndarray, overview: Overview) -> BasisSpectra:
        """Split any components into the flux that they add to each window, and the rest."""
        windows, valid_channels = overview.windows, overview.valid_channels
        continuum = overview.continuum().filter_linear(components)
        window_sums = windows.reduce_sum((components - continuum) * valid_channels)
        profile = windows.normalize_profiles(overview.lines, valid_channels)
        flux = continuum + window_sums[:, windows.window_index] * profile
        return cls(flux, components - flux)


@dataclass(frozen=True, eq=False)
class TermFamilies:
    """Some (terms, channels) ``terms``. Those with the same ``family`` index share one prior."""

    terms: np.ndarray
    family: np.ndarray

    @classmethod
    def from_groups(cls, groups: list[np.ndarray]) -> TermFamilies:
        """Make each (terms, channels) array one family."""
        family = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
        return cls(np.vstack(groups, dtype=np.float32), family)


def build_bumps(is_on_line: np.ndarray, count: int) -> np.ndarray:
    """Return ``count`` overlapping Gaussians, each with an equal share of the lines' channels."""
    density = is_on_line + 0.1
    position = np.cumsum(density) / density.sum() * (count - 1)
    squared_distance = np.square(position - np.arange(count)[:, None], dtype=np.float32)
    return np.exp(-squared_distance.clip(0, 25))  # no smaller, since subnormal numbers are slow


def build_throughput_terms(sky: np.ndarray) -> np.ndarray:
    """Return the changes of ``sky`` by a throughput that is smooth in wavelength."""
    polynomials = lines.build_legendre_basis(sky.size, len(THROUGHPUT_SIZES))
    return (np.array(THROUGHPUT_SIZES)[:, None] * polynomials * sky).astype(np.float32)


def build_flux_basis(overview: Overview, airglow: dict[str, float] = AIRGLOW) -> TermFamilies:
    """Return the changes of the lines' strengths. The first are `build_throughput_terms`.

    ``airglow`` has the size of each kind of change of the airglow.
    """
    sky, windows = overview.lines, overview.windows
    groups = [term[None] for term in build_throughput_terms(sky)]
    groups += [airglow[name] * part * sky for name, part in overview.group_fractions.items()]

    is_on_line = overview.on_line if overview.on_line.any() else np.ones(sky.size)
    bump_count = is_on_line.sum() / (BUMP_LINE_WIDTHS * overview.line_width)
    bump_count = int(np.clip(bump_count, 2, MAX_BUMP_COUNT))
    groups.append(LOCAL_SIZE * build_bumps(is_on_line, bump_count) * sky)

    significance = windows.reduce_sum(sky) / np.sqrt(windows.reduce_sum(overview.noise**2))
    is_dominant = significance > DOMINANT_FRACTION * significance.max()
    for window in lines.select_strongest(significance, is_dominant, DOMINANT_WINDOW_COUNT):
        groups.append(LOCAL_SIZE * (windows.window_index == window)[None] * sky)
    return TermFamilies.from_groups(groups)


def build_shape_basis(overview: Overview, continuum: np.ndarray | float = 0.0) -> TermFamilies:
    """Return the changes of the lines' profiles, and of the features of ``continuum``.

    They are the derivatives of the sky times Legendre polynomials in wavelength. Each derivative
    has up to three families: its constant term, and its slow and fast changes with wavelength.
    """
    derivatives = lines.compute_derivatives(overview.lines + continuum, overview.line_width)
    derivatives += overview.aliasing_correction
    higher_orders = lines.compute_derivatives(derivatives[-1], overview.line_width)[:2]
    polynomials = lines.build_legendre_basis(overview.lines.size, len(DISTORTION_SIZES[0]))
    groups = []
    for derivative, sizes in zip([*derivatives, *higher_orders], DISTORTION_SIZES, strict=True):
        terms = np.array(sizes)[:, None] * polynomials[: len(sizes)] * derivative
        groups += [group for group in np.split(terms, FAMILY_DEGREES) if len(group)]
    return TermFamilies.from_groups(groups)
