"""The battery's real files. Each function returns figures, for the benchmark and the tests."""

import warnings

import astropy.units as u
import numpy as np
from astropy.io import fits
from astropy.nddata import VarianceUncertainty
from scipy import ndimage
from specutils import Spectrum

import skyaffiliate as sa

from ..real import get_mpdaf_path

# Brackett gamma, He I and molecular hydrogen in the KMOS cube, in Angstrom.
KMOS_NEBULA = [21661, 20587, 20338, 20656, 20735, 21218, 21542, 22014, 22235, 22477]


def measure_abell_crops(seeds):
    """Yield a label and the relative change of flux for random crops; NaN if one is refused."""
    path = get_mpdaf_path("sdetect/minicube.fits")
    flux, variance = (fits.getdata(path, name).astype("f4") for name in ("DATA", "STAT"))
    wave = sa.read(path).data.spectral_axis.to_value(u.AA)
    for seed in seeds:
        rng = np.random.default_rng(seed)
        sizes = np.array([80 * 46 ** rng.uniform(), *rng.integers(14, 41, 2)], int)
        starts = rng.integers(0, np.array(flux.shape) - sizes + 1)
        crop = tuple(map(slice, starts.tolist(), (starts + sizes).tolist(), strict=True))
        data = Spectrum(
            flux[crop] * u.count,
            spectral_axis=wave[crop[0]] * u.AA,
            uncertainty=VarianceUncertainty(variance[crop]) if seed % 2 else None,
            spectral_axis_index=0,
        )
        label = " ".join(f"{part.start}:{part.stop}" for part in crop)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", sa.SkySubtractionWarning)
                clean = sa.subtract_sky(data).flux.value
        except sa.SkySubtractionError:
            yield label, np.nan
            continue
        yield label, float(np.nansum(clean, dtype=float) / np.nansum(flux[crop], dtype=float) - 1)


def measure_kmos(path, after):
    """Return the mean OH residual that is left, and the star's largest change off the OH lines."""
    before, noise = fits.getdata(path, 1), fits.getdata(path, 2)
    valid_channels = (noise > 0).mean(axis=(1, 2)) > 0.5
    wave = sa.read(path).data.spectral_axis.to_value(u.AA)[valid_channels]
    before, after, noise = (np.asarray(x[valid_channels], float) for x in (before, after, noise))
    variance = np.nanmedian(noise, axis=(1, 2)) ** 2
    excess = variance / ndimage.percentile_filter(variance, 20, 101)
    oh = (excess > 1.5) & (wave > 19700) & (wave < 22900)
    oh &= np.abs(wave[:, None] - KMOS_NEBULA).min(axis=1) > 12
    residual = []
    for cube in before, after:
        mean = np.nanmean(cube[:, 2:15, 9:15], axis=(1, 2))
        residual.append(np.sqrt(np.mean((mean - ndimage.median_filter(mean, 101))[oh] ** 2)))
    star, cleaned = (np.nanmean(cube[:, 7:10, 4:7], axis=(1, 2)) for cube in (before, after))
    off = ~ndimage.binary_dilation((excess > 1.15) & (wave < 23000), iterations=2) & (wave > 19700)
    change = (cleaned - star) / ndimage.median_filter(star, 101)
    return {"oh": float(residual[1] / residual[0]), "star": float(np.nanmax(np.abs(change[off])))}
