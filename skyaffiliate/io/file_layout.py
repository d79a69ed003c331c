"""The description of one set of spectra in a file."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from astropy.io import fits

from ..core.blocks import Kind
from .array_locations import ArrayLocation
from .axes import SpectralAxis


@dataclass(frozen=True, eq=False)
class OwnOffset:
    """An offset sky that is in the same file as its ``target``.

    ``scale`` is the factor on the continuum of ``sky``, if the format fixes it.
    """

    target: FileLayout
    sky: FileLayout
    scale: float | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class FileLayout:
    """One set of spectra: a cube, or rows.

    Attributes
    ----------
    data, uncertainty : ArrayLocation
    header : Header
        The one that describes the axes.
    axis : int
        The NumPy index of the spectral axis.
    spectral : SpectralAxis
    unit : str
    kind : {"var", "std", "ivar", "istd"}
        What ``uncertainty`` holds.
    bad, absent : ndarray or None
        Non-zero where a sample is flagged, and where it did not receive this set's sky.
    is_sky, positions, groups : ndarray or None
        For each fibre, as far as the file lists them.
    used : frozenset
        The addresses of the arrays that were read.
    is_subtracted : bool
        The format is one whose sky has been removed.
    notes, remarks : tuple of str
        Warnings, and messages that are only recorded.
    section : tuple of slice
        The slit or the order within the stored arrays; empty for all. The other arrays of this
        class are already cut to it.
    label : str
        The number of that slit or order.
    sky_model : ArrayLocation or None
        The array that receives the sky, in a format whose flux stays unsubtracted.
    offset : OwnOffset or None
    """

    data: ArrayLocation
    uncertainty: ArrayLocation | None
    header: fits.Header
    axis: int
    spectral: SpectralAxis
    unit: str
    kind: Kind
    bad: np.ndarray | None
    absent: np.ndarray | None
    used: frozenset[Any]
    is_subtracted: bool
    is_sky: np.ndarray | None = None
    positions: np.ndarray | None = None
    groups: np.ndarray | None = None
    notes: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    section: tuple[slice, ...] = ()
    label: str = ""
    sky_model: ArrayLocation | None = None
    offset: OwnOffset | None = None

    def read_array(self, location: ArrayLocation) -> np.ndarray:
        """Return a view of the `section` of a stored array, with the spectral axis last."""
        return np.moveaxis(location.array[self.section], self.axis, -1)


def add_flags(flags: np.ndarray | None, more_flags: np.ndarray) -> np.ndarray | None:
    """Return the union of two arrays of flags; ``flags`` itself if the second has none."""
    if not more_flags.any():
        return flags
    return more_flags if flags is None else np.logical_or(flags, more_flags)
