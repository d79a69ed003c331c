"""The night sky, as seen through an imperfect spectrograph."""

from dataclasses import dataclass
from importlib.resources import files

import numpy as np
from astropy.table import Table
from scipy import sparse

FWHM_PER_SIGMA = 2.354820045
AIR = 1.4388e8 / 280  # hc / kT, in Angstrom


@dataclass(frozen=True, eq=False)
class Airglow:
    """A list of sky emission lines on a flat continuum.

    Parameters
    ----------
    wavelength : ndarray
        Line centres in Angstrom, in air.
    width : ndarray
        Equivalent widths in Angstrom.
    band : ndarray of int
        Lines with the same number brighten and fade together.
    thermal : float
        The glow of the air and telescope at 2.4 microns, in units of the flat continuum. It is a
        black body of 280 K, and changes as one more band.

    Examples
    --------
    >>> import skyaffiliate as sa
    >>> import numpy as np
    >>> airglow = sa.simulate.Airglow(np.array([7850.0]), np.array([40.0]), np.array([0]))
    >>> scene = sa.simulate.long_slit(20, wavelength=range(7700, 8000), airglow=airglow)
    >>> int(scene.sky[0].argmax())
    150
    """

    wavelength: np.ndarray
    width: np.ndarray
    band: np.ndarray
    thermal: float = 0.0

    @classmethod
    def _read(cls, name: str, thermal: float = 0.0) -> Airglow:
        text = files(__package__).joinpath(f"data/{name}.ecsv").read_text("utf-8")
        table = Table.read(text, format="ascii.ecsv")
        band = np.unique(table["band"], return_inverse=True)[1]
        return cls(np.array(table["wavelength"]), np.array(table["width"]), np.array(band), thermal)

    @classmethod
    def paranal(cls) -> Airglow:
        """Lines from 3500 to 10000 Angstrom, measured from PypeIt's Paranal template.

        Returns
        -------
        Airglow
        """
        return cls._read("airglow")

    @classmethod
    def infrared(cls) -> Airglow:
        """Return the J, H and K bands: OH from PALACE (Noll et al. 2025), O2 and thermal light.

        Returns
        -------
        Airglow
        """
        return cls._read("infrared", thermal=60.0)

    @classmethod
    def covering(cls, wavelength: np.ndarray) -> Airglow:
        """Return `paranal` or `infrared`, whichever covers the middle of a grid in Angstrom.

        Parameters
        ----------
        wavelength : ndarray

        Returns
        -------
        Airglow
        """
        return cls.infrared() if np.median(wavelength) > 10_000 else cls.paranal()

    def stretched(self, factor: float) -> Airglow:
        """Return the same lines at ``factor`` times the wavelength: a sky that no catalogue has.

        Parameters
        ----------
        factor : float

        Returns
        -------
        Airglow
        """
        return Airglow(self.wavelength * factor, self.width * factor, self.band)

    @property
    def n_bands(self) -> int:
        """The number of bands."""
        return int(self.band.max(initial=0)) + 1 + bool(self.thermal)


def build_drift_terms(wavelength: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Three smooth functions of wavelength whose squares sum to 1 on average."""
    x = 2 * (wavelength - grid.min()) / np.ptp(grid) - 1
    terms = np.polynomial.legendre.legvander(x, 2) * np.sqrt([1, 3, 5])
    weights = np.array([1.0, 0.5, 0.25])
    return (terms * weights / np.linalg.norm(weights)).astype(np.float32)


class Spectrograph:
    """Draws every sky line anew for each spectrum, with that spectrum's own errors.

    Parameters
    ----------
    airglow : Airglow
    grid : ndarray
        Ascending channel wavelengths in Angstrom.
    fwhm : float
        Line width in Angstrom.
    """

    def __init__(self, airglow: Airglow, grid: np.ndarray, fwhm: float) -> None:
        self.sigma = fwhm / FWHM_PER_SIGMA
        half_width = 5.5 * self.sigma
        is_in_range = (airglow.wavelength > grid[0] - half_width) & (
            airglow.wavelength < grid[-1] + half_width
        )
        centre = airglow.wavelength[is_in_range]
        self.line, channel = np.nonzero(abs(centre[:, None] - grid) < half_width)
        self.offset = (grid[channel] - centre[self.line]).astype(np.float32)[:, None]
        self.width = airglow.width[is_in_range].astype(np.float32)[:, None]
        self.band, self.n_bands = airglow.band[is_in_range], airglow.n_bands
        planck = (24_000 / grid) ** 4 * np.exp(AIR * (1 / 24_000 - 1 / grid))
        self.thermal = (airglow.thermal * planck).astype(np.float32)[:, None]
        self.at_lines, self.at_channels = (
            build_drift_terms(centre, grid),
            build_drift_terms(grid, grid),
        )
        pairs = np.arange(channel.size)
        self.gather = sparse.csr_array(
            (np.ones(pairs.size, np.float32), (channel, pairs)), shape=(grid.size, pairs.size)
        )

    def compute_sky(self, errors: np.ndarray, bands: np.ndarray) -> np.ndarray:
        """Return the sky in units of its continuum, as (channels, spectra).

        Parameters
        ----------
        errors : ndarray, (4, 3, spectra)
            Wavelength error in Angstrom, relative width error, relative flat-field
            error and skew, each as the amplitudes of `build_drift_terms`.
        bands : ndarray, (bands, spectra)
            The brightness of each airglow band; 1 is nominal.
        """
        shift, stretch, _, skew = (self.at_lines @ error for error in errors)
        sigma = np.float32(self.sigma) * (1 + stretch)
        height = self.width * bands[self.band] / (sigma * np.float32(np.sqrt(2 * np.pi)))
        x = (self.offset - shift[self.line]) / sigma[self.line]
        hermite = x * (2 * x * x - 3) * np.float32(3**-0.5)
        profile = np.exp(-0.5 * x * x) * (1 + skew[self.line] * hermite) * height[self.line]
        # The skew of a very strong line could otherwise outweigh the continuum beside it.
        sky = (1 + self.gather @ profile).clip(0.05) + self.thermal * bands[-1]
        return sky * (1 + self.at_channels @ errors[2])

    def compute_nominal_sky(self) -> np.ndarray:
        """Return the sky of a perfect instrument, in units of its continuum."""
        bands = np.ones((self.n_bands, 1), np.float32)
        return self.compute_sky(np.zeros((4, 3, 1), np.float32), bands)[:, 0]
