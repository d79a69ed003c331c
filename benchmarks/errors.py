"""The errors of aperture spectra, the measured variance, and the sky lines' calibration."""

import argparse
from collections import defaultdict
from dataclasses import replace

import astropy.units as u
import numpy as np
from specutils import Spectrum

import skyaffiliate as sa
from skyaffiliate.diagnostics import sky_line_channels

WAVELENGTH = 7700 + 1.25 * np.arange(1200)
FIELD_SIZE, APERTURE_SIZES, APERTURE_COUNT = 60, (1, 5, 15, 30), 4
LINE_CHANNELS, BAND_CHANNELS = 6, 200
TRUE_FWHM = 2.5  # Angstrom, of the simulator's lines


def measure_aperture_deviations(result, source, is_on_line, weights):
    """Return (extracted - true) / error, for lines on and between the sky lines, and for bands."""
    expected = np.tensordot(source, weights)
    spectrum = result.extract_spectrum(weights)
    deviation, variance, on_line_count = (
        values.reshape(-1, LINE_CHANNELS).sum(axis=1)
        for values in (spectrum.flux.value - expected, spectrum.uncertainty.array**2, is_on_line)
    )
    lines, is_on_line = deviation / np.sqrt(variance), on_line_count >= LINE_CHANNELS / 2
    bands = result.extract_spectrum(weights, bin_size=BAND_CHANNELS)
    band_deviation = bands.flux.value - expected.reshape(-1, BAND_CHANNELS).mean(axis=1)
    return {
        "lines on OH": lines[is_on_line],
        "other lines": lines[~is_on_line],
        "bands": band_deviation / bands.uncertainty.array,
    }


def measure_apertures(seeds):
    """Return the rms of the deviations, by aperture size and kind."""
    deviations = defaultdict(list)
    for seed in seeds:
        scene = sa.simulate.muse_like((FIELD_SIZE,) * 2, wavelength=WAVELENGTH, seed=seed)
        result = sa.subtract_sky(scene.data, uncertainty=scene.uncertainty, full_output=True)
        source, is_on_line = scene.source, sky_line_channels(scene.sky.mean(axis=(1, 2)))
        rng = np.random.default_rng(seed)
        for size in APERTURE_SIZES:
            for y, x in rng.integers(FIELD_SIZE - size + 1, size=(APERTURE_COUNT, 2)):
                weights = np.zeros((FIELD_SIZE,) * 2)
                weights[y : y + size, x : x + size] = 1
                kinds = measure_aperture_deviations(result, source, is_on_line, weights)
                for kind, values in kinds.items():
                    deviations[size, kind].extend(values)
    return {key: np.sqrt(np.mean(np.square(values))) for key, values in deviations.items()}


def measure_variance_ratio(seed):
    """Return the measured over the true variance of a slit: in its sky, and on its star."""
    scene = sa.simulate.long_slit(seed=seed)
    data = Spectrum(scene.data.flux, spectral_axis=scene.data.spectral_axis)
    result = sa.subtract_sky(data, is_sky="auto", uncertainty="auto", full_output=True)
    ratio = np.median(result.uncertainty.array / scene.variance, axis=1)
    return np.median(ratio), ratio[scene.source.mean(axis=1).argmax()]


def measure_calibration_errors(seed):
    """Return each range's error of the offset in channels, and of the width as a fraction."""
    offset = np.random.default_rng(seed).uniform(-3, 3)
    scene = sa.simulate.muse_like((20, 20), wavelength=WAVELENGTH, seed=seed)
    data = replace(scene, wavelength=WAVELENGTH + offset).data
    table = sa.subtract_sky(data, full_output=True).line_calibration
    offset_error = (table["offset"].to_value(u.AA) - offset) / np.diff(WAVELENGTH)[0]
    return np.array([offset_error, table["fwhm"].to_value(u.AA) / TRUE_FWHM - 1])


def main():
    from .common import check_target, exit_with_status

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=800)
    parser.add_argument("--count", type=int, default=12)
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.count)
    for (size, kind), value in measure_apertures(seeds).items():
        check_target(f"scatter over error, {size**2} spaxels, {kind}", value, 0.9, 1.1)
    ratios = np.array([measure_variance_ratio(seed) for seed in seeds]).T
    for name, values in zip(("sky", "star"), ratios, strict=True):
        worst = values[np.argmax(np.abs(values - 1))]
        check_target(f"measured over true variance, {name}, worst", worst, 0.8, 1.2)
    errors = np.hstack([measure_calibration_errors(seed) for seed in seeds])
    rms = np.sqrt(np.mean(errors**2, axis=1))
    print(f"rms errors of offset and width in {errors.shape[1]} ranges: {rms}")
    offset_error, width_error = np.abs(errors).max(axis=1)
    check_target("error of the wavelength offset, channels", offset_error, max_value=0.05)
    check_target("relative error of the line width", width_error, max_value=0.05)
    exit_with_status()


if __name__ == "__main__":
    main()
