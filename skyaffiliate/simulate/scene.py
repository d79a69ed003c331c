"""A simulated exposure and its truth."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import astropy.units as u
import numpy as np
from astropy.io import fits
from astropy.nddata import VarianceUncertainty
from astropy.wcs import WCS
from scipy import ndimage
lazy from spectral_cube import BooleanArrayMask, SpectralCube
lazy from specutils import Spectrum, SpectrumCollection


@dataclass(frozen=True, eq=False)
class Line:
    """A source's emission line.

    Attributes
    ----------
    kind : str
        ``"bright"`` or ``"faint"``.
    region : tuple of slice
        Where the line is, as an index into `Scene.flux`.
    flux : float
        The line's true flux in that region.

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> frame = sa.simulate.lamost_like(30, 10, wavelength=range(7700, 8000))
    >>> line = frame.lines[0]
    >>> round(float(frame.source[line.region].sum() / line.flux)) >= 1
    True
    """

    kind: str
    region: tuple[Any, ...]
    flux: float


@dataclass(frozen=True, eq=False)
class Scene:
    """A simulated exposure, in counts.

    Cubes are indexed (channel, y, x) and fibre frames (fibre, channel). One scene less another
    is the scene of their difference.

    Attributes
    ----------
    wavelength : ndarray
        Channel wavelengths in Angstrom, in air; one row for each fibre if they differ.
    flux : ndarray
        Sky, sources and noise.
    variance : ndarray
        The true variance of the noise.
    sky : ndarray
        The true sky, without noise.
    read_noise : float
    source_mask : ndarray of bool
        The spectra that hold any source.
    continuum_mask : ndarray of bool
        The spectra that hold source continuum.
    lines : list of Line
        The source lines that lie on strong sky lines.
    is_sky : ndarray of bool or None
        The sky fibres of a fibre frame.
    pointing : (float, float, float)
        The row and the column of a cube at RA 150 and Dec -30, and its rotation in degrees.

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> frame = sa.simulate.lamost_like(30, 10, wavelength=range(7700, 8000))
    >>> noise = (frame.flux - frame.sky - frame.source) / frame.variance**0.5
    >>> round(float(noise.std()), 1)
    1.0
    """

    wavelength: np.ndarray
    flux: np.ndarray
    variance: np.ndarray
    sky: np.ndarray
    read_noise: float
    source_mask: np.ndarray
    continuum_mask: np.ndarray
    lines: list[Line] = field(repr=False)
    is_sky: np.ndarray | None = None
    _source: np.ndarray | None = field(default=None, repr=False)
    pointing: tuple[float, float, float] = (0.0, 0.0, 0.0)

    def __sub__(self, other: Scene) -> Scene:
        """Return the difference of two exposures, with the sources of ``other`` negative."""
        return Scene(
            self.wavelength,
            self.flux - other.flux,
            self.variance + other.variance,
            self.sky - other.sky,
            float(np.hypot(self.read_noise, other.read_noise)),
            self.source_mask | other.source_mask,
            self.continuum_mask | other.continuum_mask,
            self.lines,
            None if self.is_sky is None or other.is_sky is None else self.is_sky & other.is_sky,
            self.source - other.source,
            self.pointing,
        )

    @property
    def source(self) -> np.ndarray:
        """The true sources, without noise."""
        if self._source is not None:
            return self._source
        return self.variance - self.sky - np.float32(self.read_noise**2)

    @property
    def uncertainty(self) -> VarianceUncertainty:
        """The variance, as an Astropy uncertainty."""
        return VarianceUncertainty(self.variance, unit=u.count**2, copy=False)

    @cached_property
    def data(self) -> SpectralCube | Spectrum | SpectrumCollection:
        """The exposure as a ``SpectralCube``, ``Spectrum`` or ``SpectrumCollection``."""
        flux = self.flux << u.count
        if self.flux.ndim == 3:
            header = self._build_header()
            wcs = WCS(header)
            mask = BooleanArrayMask(np.isfinite(self.flux), wcs)
            return SpectralCube(flux, wcs, mask=mask, header=header)
        kind = Spectrum if self.wavelength.ndim == 1 else SpectrumCollection
        return kind(flux=flux, spectral_axis=self.wavelength * u.AA, uncertainty=self.uncertainty)

    def _build_header(self) -> fits.Header:
        first, second = self.wavelength[:2]
        linear = np.allclose(np.diff(self.wavelength), second - first, rtol=1e-6)
        row, column, angle = self.pointing
        sin, cos = 0.2 / 3600 * np.array([np.sin(np.radians(angle)), np.cos(np.radians(angle))])
        return fits.Header({
            "BUNIT": "count",
            "CTYPE1": "RA---TAN", "CUNIT1": "deg", "CRVAL1": 150.0, "CRPIX1": column + 1.0,
            "CTYPE2": "DEC--TAN", "CUNIT2": "deg", "CRVAL2": -30.0, "CRPIX2": row + 1.0,
            "CTYPE3": "AWAV" if linear else "AWAV-LOG", "CUNIT3": "Angstrom",
            "CRVAL3": first, "CRPIX3": 1.0,
            "CD1_1": -cos, "CD2_2": cos, **dict.fromkeys(["CD1_2", "CD2_1"] * bool(angle), sin),
            "CD3_3": second - first if linear else first * np.log(second / first),
        })  # fmt: skip

    def write(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a cube in the layout of MUSE, or a fibre frame in that of DESI.

        Parameters
        ----------
        path : path-like
        overwrite : bool
            Whether to replace an existing file.
        """
        hdus = fits.HDUList([fits.PrimaryHDU()])
        if self.flux.ndim == 3:
            hdus[0].header["INSTRUME"] = "MUSE"
            hdus.append(fits.ImageHDU(self.flux, self._build_header(), name="DATA"))
            hdus.append(fits.ImageHDU(self.variance, self._build_header(), name="STAT"))
            hdus["STAT"].header["BUNIT"] = "count**2"
        else:
            assert self.is_sky is not None
            kind = fits.Column("OBJTYPE", "3A", array=np.where(self.is_sky, "SKY", "TGT"))
            hdus.append(fits.ImageHDU(self.flux, fits.Header({"BUNIT": "count"}), name="FLUX"))
            hdus.append(fits.ImageHDU(1 / self.variance, name="IVAR"))
            unit = fits.Header({"BUNIT": "Angstrom"})
            hdus.append(fits.ImageHDU(self.wavelength, unit, name="WAVELENGTH"))
            hdus.append(fits.BinTableHDU.from_columns([kind], name="FIBERMAP"))
        hdus.writeto(path, overwrite=overwrite)


def add_noise(
    rng: np.random.Generator,
    source: np.ndarray,
    sky: np.ndarray,
    read_noise: float,
    correlated: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the noisy flux and its variance; ``source`` becomes the latter."""
    variance = source
    variance += sky
    flux = rng.standard_normal(sky.shape, np.float32)
    if correlated:
        kernel = np.array([0.2, 1, 0.2]) / np.sqrt(1.08)
        for axis in range(3):
            flux = ndimage.correlate1d(flux, kernel, axis, mode="wrap")
    for noise, plane in zip(flux, variance, strict=True):
        noise *= np.sqrt(plane + read_noise**2)
        noise += plane
        plane += read_noise**2
    return flux, variance
