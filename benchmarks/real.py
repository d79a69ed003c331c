"""Experiments on real observations, for the benchmarks and the tests."""

import warnings
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import astropy.units as u
import numpy as np
from astropy.io import fits
from astropy.nddata import InverseVariance
from scipy import ndimage
from specutils import Spectrum

import skyaffiliate as sa
from skyaffiliate.simulate import lamost_like

SPRAT_OBJECTS = np.r_[8:21, 36:46, 68:82, 86:96, 108:116, 210:214]


def get_mpdaf_path(name):
    return Path(find_spec("mpdaf").origin).parent / "data" / name


def measure_abell_478(before, after, variance, wavelength):
    """Return the fractions of the line, the continuum and the OH residual that are left."""
    line = (wavelength > 7095) & (wavelength < 7165)
    beside = (np.abs(wavelength - 7130) < 90) & (np.abs(wavelength - 7130) > 45)
    variance = np.nanmedian(variance, axis=(1, 2))
    oh = (wavelength > 7700) & (variance > 1.2 * ndimage.median_filter(variance, 151))

    def measure(cube):
        mean = np.nanmean(cube, axis=(1, 2), dtype=float)
        residual = mean - ndimage.median_filter(mean, 101)
        return np.array(
            [np.sum(mean[line] - np.median(mean[beside])), np.median(mean), np.std(residual[oh])]
        )

    return dict(zip(("line", "continuum", "oh"), measure(after) / measure(before), strict=True))


def _load_frames(directory, name):
    """Return real sky spectra as (container, which are sky) pairs."""
    if name == "GIRAFFE":
        exposure = sa.read(next(directory.glob("fibres/giraffe/*.fits")))
        return [(exposure.data, exposure.is_sky)]
    if name == "SPRAT":
        data = sa.read(next(directory.glob("fibres/sprat/*.fits"))).data
        return [(data, ~np.isin(np.arange(len(data.flux)), SPRAT_OBJECTS))]
    spectrographs = [[], []]
    for path in sorted(directory.glob("fibres/boss_3655/*.fits")):
        table = fits.getdata(path, 1)
        flux = (table["FLUX"] + table["SKY"] - table["MODEL"]) * u.count
        axis = 10 ** table["LOGLAM"].astype(float).round(4) * u.AA
        fibre = Spectrum(flux, spectral_axis=axis, uncertainty=InverseVariance(table["IVAR"]))
        spectrographs[int(path.stem[-4:]) > 500].append(fibre)
    return [(fibres, np.ones(len(fibres), bool)) for fibres in spectrographs]


def measure_held_out_residual(directory, name, method):
    """Return the rms on the sky lines of sky spectra that ``method`` took for objects.

    Each third is held out in turn. The unit is the scatter between the lines.
    """
    on, between = [], []
    for data, is_sky in _load_frames(Path(directory), name):
        for fold in range(3):
            held = is_sky & (np.arange(is_sky.size) % 3 == fold)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", sa.SkySubtractionWarning)
                clean = method(data, is_sky=is_sky & ~held)
            for i in np.flatnonzero(held):
                old, new = (
                    x[i].flux.value if isinstance(x, list) else x.flux.value[i]
                    for x in (data, clean)
                )
                good = (old != new) & np.isfinite(new)
                good &= data[i].uncertainty.array > 0 if isinstance(data, list) else True
                old, new = old[good].astype(float), new[good].astype(float)
                sky = ndimage.uniform_filter1d(old - new, 3)
                lines = sky > 2 * ndimage.median_filter(sky, 151)
                residual = new - ndimage.median_filter(new, 151)
                on.append(residual[lines])
                between.append(residual[~lines])
    return np.sqrt(np.mean(np.concatenate(on) ** 2)) / (
        1.4826 * np.median(np.abs(np.concatenate(between)))
    )


def load_lamost_stars(directory, grid):
    stars = []
    for path in sorted(Path(directory).glob("fibres/lamost_B6212/*.fits")):
        spectrum = sa.read(path).data
        flux, good = spectrum.flux.value[0], spectrum.uncertainty.array[0] > 0
        star = np.interp(grid, spectrum.spectral_axis.value[good], flux[good])
        stars.append((star / np.median(star)).clip(0, 5))
    return np.array(stars)


def measure_kept_absorption(directory, method, seed=0):
    """Return the depth left of each absorption line of real stars under a simulated sky."""
    grid = np.linspace(5700, 9000, 4096)
    scene = lamost_like(objects=load_lamost_stars(directory, grid), seed=seed)
    objects = ~scene.is_sky
    emitting = np.isin(np.arange(objects.size), [line.region[0] for line in scene.lines])
    truth = scene.source[objects & ~emitting].mean(axis=0)
    # The noise of the few sky fibres cancels between a run and one with the noise reversed.
    both = scene, replace(scene, flux=2 * (scene.sky + scene.source) - scene.flux)
    sky = np.mean([method.run(s.data, is_sky=s.is_sky).sky.flux.value for s in both], axis=0)
    error = (scene.sky - sky)[objects & ~emitting].mean(axis=0)
    kept = {}
    for name, centres in {
        "H-alpha": [6564.6],
        "Na D": [5891.6, 5897.6],
        "Ca triplet": [8500.4, 8544.4, 8664.5],
    }.items():
        depth = np.zeros(2)
        for centre in centres:
            distance = np.abs(grid - centre)
            for i, spectrum in enumerate((truth, truth + error)):
                depth[i] += np.sum(
                    np.median(spectrum[(distance > 15) & (distance < 40)]) - spectrum[distance < 4]
                )
        kept[name] = depth[1] / depth[0]
    return kept


SOURCES = {  # spatial sigma in spaxels, spectral sigma in channels, and range of peak S/N
    "point source": (1.5, np.inf, (0.5, 50)),
    "compact line": (1.5, 1.5, (3, 60)),
    "extended line": (5.0, 2.0, (1, 30)),
    "broad line": (2.0, 15.0, (1, 30)),
}


def measure_injected_fractions(path, kind, count, seed=0, channel=None, first_channel=0):
    """Add sources to a real cube one at a time, and return the fraction of each that survives."""
    rng, exposure = np.random.default_rng(seed), sa.read(path)
    cube = exposure.data[first_channel:]
    uncertainty = exposure.uncertainty and exposure.uncertainty[first_channel:]
    flux = np.array(cube.unmasked_data[:].value, "f4")
    noise = np.nanmedian(np.abs(np.diff(flux, axis=0)), axis=(1, 2)) / 0.954
    z, y, x = np.ogrid[tuple(slice(n) for n in flux.shape)]
    size, width, (faint, bright) = SOURCES[kind]

    def sky(values):
        data = Spectrum(values * u.count, spectral_axis=cube.spectral_axis, spectral_axis_index=0)
        given = uncertainty and type(uncertainty)(uncertainty.array)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", sa.SkySubtractionWarning)
            return sa.ZAPSkySubtractor().run(data, uncertainty=given).sky.flux.value

    without, fractions = sky(flux), []
    for _ in range(count):
        cz, cy, cx = rng.uniform([20, 6, 6], np.array(flux.shape) - [20, 6, 6])
        cz = channel or cz
        shape = np.exp(-0.5 * (((y - cy) ** 2 + (x - cx) ** 2) / size**2 + ((z - cz) / width) ** 2))
        source = (
            faint * (bright / faint) ** rng.uniform() * noise[int(cz)] * shape * (flux != 0)
        ).astype("f4")
        region = (shape > 0.05) & np.isfinite(flux)
        fractions.append(1 - (sky(flux + source) - without)[region].sum() / source[region].sum())
    return np.array(fractions)
