"""Real slits and sky fibres, with an object's continuum added to the spectra that are held out."""

import os
import warnings
from pathlib import Path

import astropy.units as u
import numpy as np
from astropy.io import fits
from astropy.nddata import InverseVariance
from scipy import ndimage
from specutils import Spectrum

import skyaffiliate as sa

# The rows that hold only sky.
SLITS = {
    "sprat_v_e_20190522_8": np.r_[0:56, 115:209],
    "isis_red": np.r_[0:129, 160:300],
    "alfosc_MALS0304": np.r_[0:161, 195:370],
    "goodman_PKS0049": np.r_[0:391, 470:651, 760:810],
}
HELD = 12  # rows on either side of an added object that are no sky rows


def get_data_directory():
    return Path(os.environ["SKYAFFILIATE_DATA"])


def get_slit_path(name):
    return get_data_directory() / f"slits/{name}.fits"


def load(name):
    data = sa.read(get_slit_path(name)).data
    return data.flux.value.astype(float), data.spectral_axis.to_value(u.AA)


def subtract_slit_sky(flux, wave, is_sky, **parts):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sa.SkySubtractionWarning)
        return sa.subtract_sky(
            Spectrum(flux * u.adu, wave * u.AA, **parts), is_sky=is_sky
        ).flux.value


def subtract_quadratic(flux, sky):
    """Subtract from each column a parabola through the rows ``sky``, clipped at 4 sigma."""
    powers, rows = np.polynomial.polynomial.polyvander(np.linspace(-1, 1, len(flux)), 2), flux[sky]
    use = np.isfinite(rows)
    for _ in range(4):
        normal = np.einsum("ri,rj,rc->cij", powers[sky], powers[sky], use) + 1e-9 * np.eye(3)
        side = np.where(use, rows, 0).T @ powers[sky]
        model = powers @ np.linalg.solve(normal, side[..., None])[..., 0].T
        miss = np.abs(rows - model[sky])
        use = miss < 4 * 1.48 * np.median(np.nan_to_num(miss), axis=0) + 1e-9
    return flux - model


def flag_sky_lines(sky):
    """Return the twentieth of the channels in which the lines stand highest."""
    height = sky - ndimage.median_filter(sky, 101)
    return height > np.quantile(height, 0.95), height.max()


def measure_held_out(name, positions=6):
    """Return our rms on the sky lines and continuum error in 9 rows, over a parabola's.

    Objects of 0.1, 0.3 and 1 times the brightest sky line are put on sky rows in turn.
    """
    (flux, wave), rows, measured = load(name), SLITS[name], []
    on, peak = flag_sky_lines(np.nanmedian(flux[rows], axis=0))
    inside = [row for row in rows if np.isin(np.arange(row - 18, row + 19), rows).all()]
    for i, row in enumerate(
        np.array(inside)[np.linspace(0, len(inside) - 1, positions).astype(int)]
    ):
        star = (
            [0.1, 0.3, 1][i % 3]
            * peak
            * np.exp(-0.5 * ((np.arange(len(flux)) - row) / 3.5) ** 2)[:, None]
        )
        sky = rows[np.abs(rows - row) > HELD]
        for residual in (
            subtract_slit_sky(flux + star, wave, sky),
            subtract_quadratic(flux + star, sky),
        ):
            residual = np.nansum((residual - star)[row - 4 : row + 5], axis=0)
            smooth = ndimage.median_filter(residual, 41)
            blocks = [np.median(part) for part in np.array_split(residual[~on], 8)]
            measured.append([np.mean((residual - smooth)[on] ** 2), np.mean(np.square(blocks))])
    return np.sqrt(np.mean(measured[::2], axis=0) / np.mean(measured[1::2], axis=0))


def measure_sprat_galaxy():
    """Return the largest departure from the continuum at 5577 and 6300: ours, the pipeline's."""
    name = "sprat_v_e_20190522_8"
    flux, wave = load(name)
    actual, baseline = (
        subtract_slit_sky(flux, wave, SLITS[name])[76:88].sum(axis=0),
        fits.getdata(get_slit_path(name), "SPEC_SS")[0],
    )
    near = np.abs(wave[:, None] - [5577, 6300]).min(axis=1) < 25
    return [
        np.abs(x / ndimage.median_filter(x.astype(float), 21) - 1)[near].max()
        for x in (actual, baseline)
    ]


def measure_goodman_residual():
    """Return what is left of [O I] 5577 at the end of the slit, over its height."""
    flux, wave = load("goodman_PKS0049")
    near = np.abs(wave - 5577) < 10
    residual = subtract_slit_sky(flux, wave, SLITS["goodman_PKS0049"])[770:805].mean(axis=0)
    return np.abs(residual[near]).max() / np.median(flux, axis=0)[near].max()


def measure_sdss(plate, spectrograph):
    """Return chi on the sky lines of held-out sky fibres: ours, a median's and the pipeline's."""
    paths = sorted(get_data_directory().glob(f"fibres/sdss_sky/spec-{plate}-*.fits"))
    tables = [
        fits.getdata(path, 1) for path in paths if (int(path.stem[-4:]) > 320) == spectrograph - 1
    ]
    low, high = max(t["loglam"][0] for t in tables), min(t["loglam"][-1] for t in tables)
    baseline, sky, weight, grid = (
        np.array(
            [
                t[name][np.abs(t["loglam"] - (low + high) / 2) < (high - low) / 2 + 5e-5]
                for t in tables
            ],
            float,
        )
        for name in ("flux", "sky", "ivar", "loglam")
    )
    flux, actual, median = baseline + sky, np.zeros_like(sky), np.zeros_like(sky)
    for fold, continuum in enumerate([5, 20, 60, 20]):
        held = np.arange(len(flux)) % 4 == fold
        added = flux + continuum * held[:, None]
        actual[held] = (
            subtract_slit_sky(added, 10 ** grid[0], ~held, uncertainty=InverseVariance(weight))[
                held
            ]
            - continuum
        )
        median[held] = flux[held] - np.median(flux[~held], axis=0)
    use = flag_sky_lines(np.median(flux, axis=0))[0] & (weight > 0)
    return [np.sqrt(np.mean((x**2 * weight)[use])) for x in (actual, median, baseline)]
