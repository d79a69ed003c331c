"""The exposure that a model was learned from, and how to know it again."""

import hashlib
from dataclasses import dataclass

import numpy as np

from ..core import memmaps
from ..core.estimate import get_float_type
from ..core.spectra import Spectra
from ..fitting import Field


@dataclass(frozen=True, eq=False)
class Origin:
    """What a model remembers of its exposure.

    Attributes
    ----------
    unit, scale, medium
        As in `~skyaffiliate.subtractors.Spectra`.
    lines_in : bool
        It held its sky lines.
    channels, samples : ndarray
        Three stored channels, and every spectrum's values in them.
    fingerprint : str
        Stands in for those in a model of format 1.
    """

    unit: str
    scale: float
    medium: str
    lines_in: bool
    channels: np.ndarray | None = None
    samples: np.ndarray | None = None
    fingerprint: str = ""

    @classmethod
    def from_field(cls, field: Field) -> Origin:
        """Describe ``field``."""
        spectra, valid_channels = field.native, np.flatnonzero(field.overview.valid_channels)
        fractions = np.quantile(valid_channels, [0.25, 0.5, 0.75]) / field.spectra.n_channels
        channels = (
            (1 - fractions if spectra.encoding.descending else fractions) * spectra.n_channels
        ).astype(int)
        return cls(
            spectra.unit,
            spectra.encoding.scale,
            spectra.medium,
            field.overview.has_sky_lines,
            channels,
            np.moveaxis(_read_planes(spectra, channels), 0, -1),
            _format_wavelength_range(spectra),
        )

    def is_of(self, spectra: Spectra) -> bool:
        """Return whether ``spectra`` is that exposure. Single voxels may have been changed."""
        if self.channels is None or self.samples is None:
            text = f"{spectra.fingerprint} {_format_wavelength_range(spectra)}"
            return self.fingerprint == hashlib.sha256(text.encode()).hexdigest()[:32]
        if (self.fingerprint, self.samples.shape[:-1]) != (
            _format_wavelength_range(spectra),
            spectra.shape,
        ) or self.channels.max() >= spectra.n_channels:
            return False
        pairs = zip(
            _read_planes(spectra, self.channels), np.moveaxis(self.samples, -1, 0), strict=True
        )
        match_count = sum(
            np.isclose(*pair, 1e-5, 0, equal_nan=True).view(np.uint8) for pair in pairs
        )
        return bool(np.all(match_count >= 2))


def _format_wavelength_range(spectra: Spectra) -> str:
    return "{:.7g} {:.7g}".format(
        *(spectra.wavelength if spectra.stated is None else spectra.stated).ravel()[[0, -1]]
    )


def _read_planes(spectra: Spectra, channels: np.ndarray) -> np.ndarray:
    flux = spectra.cached.flux
    planes = np.asarray(np.moveaxis(flux, -1, 0)[channels], get_float_type(flux.dtype))
    return memmaps.move_to_memmap(planes, spectra.n_spectra)
