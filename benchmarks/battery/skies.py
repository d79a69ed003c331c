"""Measured skies, seen through instruments whose errors are not the functions that are fitted."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from astropy.io import fits
from scipy import ndimage, signal

from skyaffiliate.simulate import Airglow

# Air wavelengths between which a range is drawn, and its counts between the lines.
BANDS = {
    "blue": (3900, 5150, 15),
    "green": (5150, 7000, 30),
    "red": (6800, 9900, 40),
    "J": (11000, 13400, 40),
    "H": (14900, 17900, 60),
    "K": (19800, 24300, 60),
}
ATOMIC = np.array([5199, 5577.3, 5893, 6300.3, 6363.8])
OXYGEN_BANDS = [(8610, 8710), (12500, 12900), (15700, 15900)]
FINE = 12  # samples in a line width


@cache
def load_infrared_lines():
    """Return the lines of a real X-shooter sky, or else the optical ones, stretched."""
    if "SKYAFFILIATE_DATA" not in os.environ:
        parts = [Airglow.paranal().stretched(factor) for factor in (1.36, 1.8, 2.3)]
        red = Airglow.paranal().wavelength > 8100
        return np.hstack([(p.wavelength[red], 3 * p.width[red]) for p in parts])
    path = Path(os.environ["SKYAFFILIATE_DATA"]) / "sky_pairs/SKY_SLIT_MERGE1D_1h_NIR.fits"
    flux, header = fits.getdata(path, header=True)
    wave = 10 * (header["CRVAL1"] + header["CDELT1"] * np.arange(flux.size))
    flux = ndimage.gaussian_filter1d(flux.astype(float), 1)
    flux = (flux - ndimage.percentile_filter(flux, 30, 301)) * (wave < 22600)
    noise = ndimage.median_filter(np.abs(flux), 601)
    peak = signal.find_peaks(flux, height=5 * noise + 1, width=2.5)[0]
    a, b, c = (flux[peak + i] for i in (-1, 0, 1))
    centre = wave[peak] + (wave[1] - wave[0]) * (a - c) / (2 * (a - 2 * b + c))
    return np.array([centre, b / np.quantile(b, 0.97) * 1200])


def draw_absorption(rng, wave, count, depth, width):
    """Return a spectrum near 1 with ``count`` random absorption lines."""
    comb = np.zeros(wave.size)
    np.add.at(comb, rng.integers(0, wave.size, count), rng.exponential(depth, count))
    sigma = max(width / (wave[1] - wave[0]), 0.5)
    return np.exp(-ndimage.gaussian_filter1d(comb, sigma) * sigma * 2.5)


@dataclass
class Sky:
    """The sky on a fine grid, for three line widths, and which lines change together."""

    fine: np.ndarray
    fwhm: float
    lines: np.ndarray  # (widths, fine)
    continuum: np.ndarray  # (widths, fine)
    group: np.ndarray  # (fine,)
    solar: np.ndarray
    oh: np.ndarray  # (fine,) whether lines there are OH

    @classmethod
    def draw(cls, rng, band, wave, fwhm, moon):
        fine = np.arange(wave[0] - 12 * fwhm, wave[-1] + 12 * fwhm, fwhm / FINE)
        optical = Airglow.paranal()
        centre, width = (
            load_infrared_lines() if band in "JHK" else (optical.wavelength, optical.width)
        )
        inside = (centre > fine[0]) & (centre < fine[-2]) & (band != "blue")
        at, comb = (centre[inside] - fine[0]) / (fwhm / FINE), np.zeros(fine.size)
        for index, share in (at.astype(int), 1 - at % 1), (at.astype(int) + 1, at % 1):
            np.add.at(comb, index, share * width[inside] * FINE / fwhm)
        solar = draw_absorption(
            rng, fine, int(np.ptp(fine) / (6 if band == "blue" else 40)), 0.15, 0.6
        )
        continuum = (fine / fine.mean()) ** rng.normal(0, 1) + moon * solar
        if band == "K":
            heat = 1 - 0.5 * draw_absorption(rng, fine, int(np.ptp(fine) / 30), 0.4, 1.0)
            continuum = continuum + 60 * np.exp((fine - 24300) / 900) * heat
        x, wing = np.arange(-4 * FINE, 4 * FINE + 1) / FINE, rng.uniform(0, 0.02)
        power = rng.uniform(2, 3)  # from Gaussian to the flat top of a wide slit

        def observed(spectrum):
            kernels = [
                2 ** -(np.abs(2 * x / s) ** power) + wing / (1 + (x / s) ** 2) ** 2
                for s in (0.85, 1, 1.15)
            ]
            return np.array([ndimage.convolve1d(spectrum, k / k.sum()) for k in kernels])

        oh, group = np.ones(fine.size, bool), np.zeros(fine.size, int)
        lines = observed(comb)
        # Bands of about 5 % in wavelength, parted where there is no line.
        for edge in np.exp(
            np.arange(np.log(fine[0]) + rng.uniform(0, 0.05), np.log(fine[-1]), 0.05)
        ):
            group[np.argmin(lines[1] + 1e9 * (np.abs(fine - edge) > 5 * fwhm)) :] += 1
        others = [(c - 3 * fwhm - 4, c + 3 * fwhm + 4) for c in ATOMIC] + OXYGEN_BANDS
        for low, high in others:
            if (item := (fine > low) & (fine < high)).any():
                group[item], oh[item] = group.max() + 1, False
        return cls(fine, fwhm, lines, observed(continuum), group, observed(solar)[1], oh)

    def __call__(self, wave, stretch, skew, groups):
        """Return (spectra, channels), for each sample's true wavelength and line width."""
        at = ((wave - self.fine[0]) * (FINE / self.fwhm)).astype("f4")
        s = (stretch / 0.15).astype("f4")
        shares = s * (s - 1) / 2, 1 - s * s, s * (s + 1) / 2

        def look_up(table, at):
            i, part = at.astype(int), at % 1
            return sum(
                share * (row[i] + part * np.gradient(row)[i] + part**2 / 2 * bend[i])
                for share, row, bend in zip(
                    shares,
                    table.astype("f4"),
                    np.diff(table, 2, prepend=0, append=0).astype("f4"),
                    strict=True,
                )
            )

        lines = (1 - skew) * look_up(self.lines, at) + skew * look_up(self.lines, at + 0.8 * FINE)
        return lines.clip(0) * groups[:, self.group[at[0].astype(int)]], look_up(self.continuum, at)


def draw_instrument(rng, shape):
    """Return a function that draws one error for each spectrum, shared as instruments share it."""
    y, x = np.indices(shape if len(shape) == 2 else (*shape, 1))
    angle = rng.choice([0, np.pi / 2, rng.uniform(0, np.pi)]) * (len(shape) == 2)
    row = np.rint(y * np.cos(angle) + x * np.sin(angle)).astype(int)
    row, shared = row - row.min(), rng.uniform(0.3, 0.95)

    def draw():
        slices = rng.normal(size=row.max() + 1)
        slices = 0.7 * slices + np.sin(np.arange(slices.size) / slices.size * 5 + rng.uniform(0, 7))
        return (shared * slices[row] + (1 - shared**2) ** 0.5 * rng.normal(size=y.shape)).ravel()

    return draw


def draw_drift(rng, draw, n_channels):
    """Return (spectra, channels) errors of unit size that wander along the spectrum."""
    x = np.linspace(0, 1, n_channels)
    waves = [np.ones(n_channels)] + [
        size * np.sin(rate * rng.uniform(0.7, 1.3) * x + rng.uniform(0, 7))
        for size, rate in ((0.7, 2.5), (0.4, 6), (0.15, 12))
    ]
    return (np.array([draw() for _ in waves]).T @ np.array(waves) / 1.15).astype("f4")
