"""One sky less another of a different time, beside ESO's skycorr 1.1.2.

The real spectra are skycorr's own examples, in ``SKYAFFILIATE_DATA``. Its figures are from a run on
them with the same measures, and are not made again here. The method was developed on `PAIRS` and
on simulated pairs with seeds below `FIRST_SEED`. The bands of `HELD_OUT_BANDS` were not used.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import astropy.units as u
import numpy as np
from scipy import ndimage
from specutils import Spectrum

import skyaffiliate as sa
from skyaffiliate.simulate.airglow import AIR, Airglow, Spectrograph

# The science and reference spectra, the FWHM in channels, and skycorr's residual in per cent.
PAIRS = {
    "FORS": ("sky_fors_0918", "sky_fors_0919", 5, 1.36),
    "SINFONI J": ("sky_sinfo_6", "sky_sinfo_7", 4, 4.29),
    "SINFONI H": ("sky_sinfo_1", "sky_sinfo_2", 3.5, 2.24),
    "X-shooter VIS": ("SKY_SLIT_MERGE1D_1h_VIS", "SKY_SLIT_MERGE1D_3h_VIS", 5, 28.5),
}
GALAXIES = {
    "FORS": "NGC4594-FORS_1",
    "SINFONI J": "NGC4594-Sinfoni_J",
    "SINFONI H": "NGC4594-Sinfoni_H",
}
HELD_OUT_FILES = "SKY_SLIT_MERGE1D_1h_NIR", "SKY_SLIT_MERGE1D_3h_NIR"
HELD_OUT_BANDS = {"J": (11_000, 13_500), "H": (14_500, 18_000), "K": (19_700, 24_000)}
HELD_OUT_FWHM = 5
FIRST_SEED, SIMULATED_COUNT = 100, 4


@dataclass(frozen=True)
class Pair:
    """A ``science`` and a ``reference`` sky, whose lines have the ``fwhm`` in channels."""

    science: Spectrum
    reference: Spectrum
    fwhm: float

    def subtract_sky(self, added=0.0):
        """Return the cleaned flux of the science spectrum plus ``added``."""
        data = Spectrum(self.science.flux + added * u.count, self.science.spectral_axis)
        return sa.subtract_sky(data, offset_sky=self.reference).flux.value

    def find_sky_lines(self):
        """Return the height of the sky lines, and the channels on the strong ones."""
        sky = self.science.flux.value
        height = sky - ndimage.percentile_filter(sky, 20, int(40 * self.fwhm))
        is_on_line = height > 0.05 * np.quantile(height, 0.995)
        is_on_line &= self.science.spectral_axis.value < 23_000
        is_on_line[:31] = is_on_line[-30:] = False
        return height, is_on_line


def read_spectrum(name, limits=(0, np.inf)):
    data = sa.read(Path(os.environ["SKYAFFILIATE_DATA"]) / f"sky_pairs/{name}.fits").data
    wavelength = data.spectral_axis.to_value(u.AA)
    is_inside = (wavelength >= limits[0]) & (wavelength <= limits[1])
    flux = np.nan_to_num(data.flux.value.astype(float))
    return Spectrum(flux[is_inside] * u.count, wavelength[is_inside] * u.AA)


def read_pair(name):
    science, reference, fwhm, _ = PAIRS[name]
    return Pair(read_spectrum(science), read_spectrum(reference), fwhm)


def simulate_k_band_pair(seed):
    """Return two K-band skies with thermal light, both as a continuum and as unlisted lines."""
    rng = np.random.default_rng(seed)
    grid, fwhm = np.arange(19_500, 24_500, 2.45), rng.uniform(2.2, 3.5)
    airglow = Airglow.infrared()
    centres = np.r_[rng.uniform(19_500, 20_800, 80), rng.uniform(22_400, 24_500, 120)]
    planck = (24_000 / centres) ** 4 * np.exp(AIR * (1 / 24_000 - 1 / centres))
    airglow = Airglow(
        wavelength=np.r_[airglow.wavelength, centres],
        width=np.r_[airglow.width, airglow.thermal * planck * rng.exponential(5, centres.size)],
        band=np.r_[airglow.band, np.full(centres.size, airglow.band.max() + 1)],
        thermal=airglow.thermal,
    )
    spectrograph, spectra = Spectrograph(airglow, grid, 2.45 * fwhm), []
    for _ in range(2):
        bands = np.exp(rng.normal(0, 0.05, (airglow.n_bands, 1)))
        bands[:-2] *= np.exp(rng.normal(0, 0.15))
        errors = rng.normal(size=(4, 3, 1)) * np.reshape([0.2, 0.015, 0.01, 0.005], (4, 1, 1))
        sky = 300 * spectrograph.compute_sky(errors.astype("f4"), bands.astype("f4"))[:, 0].astype(
            float
        )
        spectra.append(Spectrum(rng.normal(sky, np.sqrt(sky)) * u.count, grid * u.AA))
    return Pair(*spectra, fwhm)


def measure_pair(pair, ranks=slice(1, 18, 3)):
    """Return the residual in per cent of the lines' height, and what stays of added lines.

    Each is 15 % as high as the OH line that it is put on. ``ranks`` chooses those by brightness.
    """
    wavelength, fwhm = pair.science.spectral_axis.value, pair.fwhm
    (height, is_on_line), clean = pair.find_sky_lines(), pair.subtract_sky()
    residual = clean - ndimage.median_filter(clean, int(40 * fwhm))
    is_oh = (wavelength > 6800) & (abs(wavelength - 12_700) > 300) & (abs(wavelength - 8650) > 60)
    is_peak = height == ndimage.maximum_filter1d(height, int(12 * fwhm))
    peaks = np.flatnonzero(is_peak & is_on_line & is_oh)
    kept = []
    for peak in peaks[np.argsort(-height[peaks])][ranks]:
        distance = (np.arange(clean.size) - peak) / fwhm
        line = 0.15 * height[peak] * np.exp(-0.5 * (distance / 0.55) ** 2)
        kept.append((pair.subtract_sky(line) - clean)[np.abs(distance) < 3].sum() / line.sum())
    return 100 * np.abs(residual[is_on_line]).mean() / height[is_on_line].mean(), np.array(kept)


def measure_kept_absorption(name):
    """Return the depth that the galaxy's features keep: over all channels, and on sky lines."""
    pair = read_pair(name)
    galaxy = read_spectrum(GALAXIES[name]).flux.value - pair.science.flux.value
    expected, actual = (
        x - ndimage.gaussian_filter1d(x, 10 * pair.fwhm)
        for x in (galaxy, pair.subtract_sky(galaxy) - pair.subtract_sky())
    )
    on_line = expected * pair.find_sky_lines()[1]
    return actual @ expected / (expected @ expected), actual @ on_line / (expected @ on_line)


def generate_held_out_pairs():
    for band, (low, high) in HELD_OUT_BANDS.items():
        spectra = (read_spectrum(name, (low, high)) for name in HELD_OUT_FILES)
        yield f"X-shooter {band}", Pair(*spectra, HELD_OUT_FWHM)
    for seed in range(FIRST_SEED, FIRST_SEED + SIMULATED_COUNT):
        yield f"simulated K, seed {seed}", simulate_k_band_pair(seed)


def main():
    from .common import check_target, exit_with_status, measure_best_time, print_scores

    ratios, kept = [], []
    for name, (*_, peer) in PAIRS.items():
        residual, fractions = measure_pair(read_pair(name))
        ratios.append(residual / peer)
        kept += list(fractions)
        figures = {"residual": residual, "skycorr": peer}
        print_scores(name, figures | {"kept": fractions.mean(), "least": fractions.min()})
    for name, pair in generate_held_out_pairs():
        residual, fractions = measure_pair(pair)
        kept += list(fractions)
        print_scores(
            name, {"residual": residual, "kept": fractions.mean(), "least": fractions.min()}
        )
    check_target(
        "residual over skycorr's, geometric mean", np.exp(np.mean(np.log(ratios))), max_value=0.9
    )
    check_target("residual over skycorr's, worst", max(ratios), max_value=1)
    check_target("added line kept, mean", np.mean(kept), min_value=0.97)
    check_target("added line kept, least", min(kept), min_value=0.95)
    for name in GALAXIES:
        for what, depth in zip(("", " on sky lines"), measure_kept_absorption(name), strict=True):
            check_target(f"{name}: the galaxy's features kept{what}", depth, 0.95, 1.05)
    print_scores(
        "X-shooter VIS", {"seconds": measure_best_time(read_pair("X-shooter VIS").subtract_sky)}
    )
    exit_with_status()


if __name__ == "__main__":
    main()
