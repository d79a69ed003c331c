"""The stack: the flux of a star in it, its variance on a blank field, and real dithers."""

import argparse
import os
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from astropy.io import fits
from scipy import ndimage

import skyaffiliate as sa
from skyaffiliate.simulate import deep_field

from .common import WORK, check_target, exit_with_status, print_scores

STAR_FLUX = 20_000  # counts in a channel of 1.25 Angstrom
SUBSAMPLE_COUNT = 12  # along each side of a spaxel
# What differs between the exposures: the keywords of `write_star_exposure` for each.
GEOMETRIES = {
    "sub-spaxel dither": [{}, {"centre": (0.13, -0.07)}],
    "rotated by 37 degrees": [{}, {"angle": 37}],
    "oblong at two angles": [{"spaxel": (0.29, 1.35), "angle": angle} for angle in (0, 90)],
    "finer spaxels": [{"spaxel": (0.6, 0.6)}, {"spaxel": (0.2, 0.2)}],
    "coarser spaxels": [{}, {"spaxel": (0.7, 0.7), "angle": 10}],
    "half the channel width": [{}, {"channel_width": 0.625}],
    "surface brightness": [{"spaxel": (x, x), "unit": "count / arcsec2"} for x in (0.3, 0.5)],
    "seeing of 0.5 to 1.4 arcsec": [{"seeing": seeing} for seeing in (0.5, 1.2, 1.4, 1.3)],
}
SCALES = {
    "shutter closed": [{}, {}, {"transparency": 0, "sky_level": 0}],
    "cloud in the first": [{"transparency": 0.3}, {}, {}],
    "other unit, not stated": [{}, {"gain": 1e-4, "unit": ""}],
    "900 s and 300 s": [{"unit": "e-", "seconds": seconds} for seconds in (900, 300)],
    "300 s and 900 s, no unit": [{"unit": "", "seconds": seconds} for seconds in (300, 900)],
}
H_ALPHA_RANGE, CONTINUUM_RANGE = (6629, 6653), (6560, 6590)  # of POX 4, in Angstrom


def write_star_exposure(
    path,
    seed,
    *,
    spaxel=(0.3, 0.3),
    angle=0,
    centre=(0, 0),
    channel_width=1.25,
    seeing=0.8,
    transparency=1,
    sky_level=1,
    seconds=None,
    gain=1,
    unit="count",
):
    """Write a cube of 12 arcsec with a star, which has a bright emission line.

    ``spaxel`` and ``centre`` are along y and x, in arcsec. Counts are for 300 seconds by default.
    """
    wavelength = 7700 + channel_width * (np.arange(round(150 / channel_width)) + 0.5)
    shape = np.ceil(12 / np.array(spaxel)).astype(int)
    y, x = (
        ((np.arange(n * SUBSAMPLE_COUNT) + 0.5) / SUBSAMPLE_COUNT - n / 2) * size - offset
        for n, size, offset in zip(shape, spaxel, centre, strict=True)
    )
    profiles = [np.exp(-0.5 * (axis * 2.355 / seeing) ** 2) for axis in (y, x)]
    image = np.outer(*(p.reshape(-1, SUBSAMPLE_COUNT).sum(axis=1) / p.sum() for p in profiles))
    spectrum = STAR_FLUX * transparency * (1 + 3 * np.exp(-0.5 * ((wavelength - 7780) / 1.5) ** 2))
    sky = sa.simulate.muse_like((4, 4), wavelength=wavelength, density=0).sky.mean(axis=(1, 2))
    light = (
        spectrum[:, None, None] * image + sky_level * sky[:, None, None] * np.prod(spaxel) / 0.09
    )
    light *= channel_width / 1.25 * (seconds or 300) / 300
    variance = light + 16
    flux = np.random.default_rng(seed).normal(light, np.sqrt(variance))
    gain /= np.prod(spaxel) if "arcsec" in unit else 1

    sin, cos = np.sin(np.radians(angle)), np.cos(np.radians(angle))
    matrix = np.array([[-cos, sin], [sin, cos]]) * spaxel[::-1] / 3600
    header = fits.Header(dict(zip(["CD1_1", "CD1_2", "CD2_1", "CD2_2"], matrix.flat, strict=True)))
    reference_y, reference_x = (shape + 1) / 2 + np.divide(centre, spaxel)
    header.update(CTYPE1="RA---TAN", CRVAL1=150.0, CRPIX1=reference_x, BUNIT=unit)
    header.update(CTYPE2="DEC--TAN", CRVAL2=0.0, CRPIX2=reference_y)
    header.update(CTYPE3="AWAV", CUNIT3="Angstrom", CRVAL3=wavelength[0], CRPIX3=1)
    header.update({"CD3_3": channel_width} | ({"EXPTIME": seconds} if seconds else {}))
    hdus = [
        fits.PrimaryHDU((gain * flux).astype("f4"), header),
        fits.ImageHDU((gain**2 * variance).astype("f4"), name="VAR"),
    ]
    fits.HDUList(hdus).writeto(path, overwrite=True)
    return path


def stack_star_exposures(exposures, directory, seed=0):
    paths = [
        write_star_exposure(Path(directory) / f"{index}.fits", 100 * seed + index, **keywords)
        for index, keywords in enumerate(exposures)
    ]
    return sa.subtract_jointly(paths)


def measure_star_flux(joint, first_exposure):
    """Return the star's flux within 3.5 arcsec over the truth, in the continuum and in its line."""
    cube = joint.stack.data
    y, x = np.indices(cube.shape[1:])
    longitude, latitude = joint.wcs.pixel_to_world_values(x, y)
    is_inside = 3600 * np.hypot(longitude - 150, latitude) < 3.5
    spectrum = cube.unmasked_data[:].value[:, is_inside].sum(axis=1, dtype=float)
    spectrum /= STAR_FLUX * first_exposure.get("seconds", 300) / 300
    if "arcsec" in first_exposure.get("unit", ""):
        spectrum *= np.prod(first_exposure["spaxel"])
    is_line = np.abs(cube.spectral_axis.value - 7780) < 8
    continuum = np.nanmean(spectrum[~is_line])
    return continuum, 1.25 * (spectrum[is_line] - continuum).sum() / (4.5 * np.sqrt(2 * np.pi))


def measure_blank_stack(seed, moonlight, shape=(44, 44), channel_count=600):
    """Return a matched filter's scatter over what STAT predicts, and the masked fraction."""
    wavelength = 7700 + 1.25 * np.arange(channel_count)
    scenes = deep_field(
        6, shape, seed=seed, wavelength=wavelength, dither=2, rotation=0, moonlight=moonlight
    )
    cubes = [replace(scene, flux=scene.flux - scene.source).data for scene in scenes]
    joint = sa.subtract_jointly(cubes, uncertainty=[scene.uncertainty for scene in scenes])
    flux, variance = joint.stack.unmasked_data[:].value, joint.uncertainty.array
    for axis, sigma in enumerate((1.3, 1.5, 1.5)):
        kernel = np.exp(-0.5 * (np.arange(-5, 6) / sigma) ** 2)
        flux = ndimage.convolve1d(flux, kernel, axis)
        variance = ndimage.convolve1d(variance, kernel**2, axis)
    scores = (flux / np.sqrt(variance))[6:-6, 9:-9, 9:-9]
    return float(np.nanstd(scores)), float(joint.source_mask.mean())


def measure_koala_ratios():
    """Return the stack's H-alpha flux over each exposure's, in the spaxels that this one has."""
    paths = sorted(Path(os.environ["SKYAFFILIATE_DATA"]).glob("cubes/koala_pox4_grid_*.fits"))
    joint = sa.subtract_jointly(paths)

    def sum_line(cube):
        wavelength, flux = cube.spectral_axis.value, cube.unmasked_data[:].value
        line, continuum = (
            flux[(wavelength > low) & (wavelength < high)]
            for low, high in (H_ALPHA_RANGE, CONTINUUM_RANGE)
        )
        return np.sum(line - np.median(continuum, axis=0), axis=0)

    stack_image, ratios = sum_line(joint.stack.data), []
    for cube in (result.clean.data for result in joint.results):
        image = sum_line(cube)
        world = cube.wcs.celestial.pixel_to_world_values(*np.indices(image.shape)[::-1])
        x, y = np.rint(joint.wcs.world_to_pixel_values(*world)).astype(int)
        is_valid = np.isfinite(image + stack_image[y, x])
        ratios.append(float(stack_image[y, x][is_valid].sum() / image[is_valid].sum()))
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=500)
    first_seed = parser.parse_args().first_seed
    for cases, tolerance in (GEOMETRIES, 0.01), (SCALES, 0.03):
        ratios = []
        for name, exposures in cases.items():
            joint = stack_star_exposures(exposures, WORK, first_seed)
            continuum, line = measure_star_flux(joint, exposures[0])
            print_scores(name, {"continuum": continuum, "line": line, "warnings": len(joint.notes)})
            ratios += [continuum, line]
        check_target(
            "largest error of the star's flux", np.abs(np.log(ratios)).max(), max_value=tolerance
        )
    # Moonlight has steps of its own flat field, which so small a dither cannot tell from the sky.
    for moonlight, seed in product((0, 20), range(first_seed, first_seed + 6)):
        scatter, masked_fraction = measure_blank_stack(seed, moonlight)
        name = f"moonlight {moonlight}, seed {seed}"
        check_target(f"{name}: matched filter over STAT", scatter, 0.95, 1.05)
        check_target(f"{name}: blank field masked", masked_fraction, max_value=0.02)
    if "SKYAFFILIATE_DATA" in os.environ:
        for index, ratio in enumerate(measure_koala_ratios()):
            check_target(f"KOALA: H-alpha of the stack over exposure {index}", ratio, 0.97, 1.03)
    exit_with_status()


if __name__ == "__main__":
    main()
