"""A galaxy that fills the field: with an offset sky, with lines_only, and beside zap 2.2."""

import logging
import sys
from dataclasses import replace

import numpy as np
from astropy.io import fits
from scipy import ndimage

import skyaffiliate as sa
from skyaffiliate.diagnostics import score
from skyaffiliate.simulate import filled_field

SEEDS = range(200, 208)
BEFORE = 0.168  # the sky error of commit 4205e9c on these seeds
SHARES = 0.02, 0.05, 0.15, 0.5  # of the flux of the OH line beneath


def get_sky(scene, **inputs):
    return np.asarray(sa.ZAPSkySubtractor().run(scene.data, **inputs).sky.unmasked_data[:].value)


def measure_kept_lines(galaxy, sky, seed, **inputs):
    """Add a line of each of `SHARES` on OH, all at once; return what stays of each."""
    wave, (ny, nx) = galaxy.wavelength, galaxy.flux.shape[1:]
    height = galaxy.sky.mean(axis=(1, 2)) - 40
    is_oh = (wave > 7500) & (np.abs(wave[:, None] - [7774, 8446, 8630, 8670]).min(axis=1) > 20)
    peaks = np.flatnonzero(
        (height == ndimage.maximum_filter1d(height, 25)) & (height > 150) & is_oh
    )
    peaks = np.random.default_rng(seed).choice(peaks[peaks < wave.size - 10], len(SHARES), False)
    y, x = np.indices((ny, nx))
    image = np.exp(-np.hypot(y - ny / 2, x - nx / 2) / (0.4 * nx))
    image, doppler = image / image.mean(), 0.6 * np.tanh(6 * x / nx - 3)
    flux, totals = galaxy.flux.copy(), []
    for peak, share in zip(peaks, SHARES, strict=True):
        near = slice(peak - 6, peak + 7)
        line = image * np.exp(-0.5 * ((wave[near, None, None] - wave[peak] - doppler) / 1.4) ** 2)
        flux[near] += (line := line * share * height[peak] * 1.06 / 1.4)
        totals.append((near, line.sum()))
    removed = get_sky(replace(galaxy, flux=flux), **inputs) - sky
    return [1 - removed[near].sum(dtype=float) / total for near, total in totals]


def score_lines(galaxy, sky):
    """Score a sky that lacks the continuum."""
    smooth = ndimage.median_filter((galaxy.sky - sky).mean(axis=(1, 2)), 101)
    return score(galaxy, galaxy.flux - sky - smooth[:, None, None])


def compare_with_zap(galaxy, offset):
    import zap

    from .common import WORK

    logging.disable(logging.INFO)
    source, sky, output = (
        str(WORK / f"{name}.fits") for name in ("galaxy", "offset", "zap_galaxy")
    )
    galaxy.write(source, overwrite=True)
    offset.write(sky, overwrite=True)
    zap.process(source, outcubefits=output, extSVD=zap.SVDoutput(sky), overwrite=True)
    return score(galaxy, fits.getdata(output, "DATA"))


def main():
    from .common import average_scores, check_target, exit_with_status, print_scores

    actual, kept, narrow = [], [], []
    for seed in SEEDS:
        galaxy, offset = filled_field(seed=seed)
        sky = get_sky(galaxy, offset_sky=offset.data)
        actual.append(score(galaxy, galaxy.flux - sky))
        kept.append(measure_kept_lines(galaxy, sky, seed, offset_sky=offset.data))
        narrow.append(score_lines(galaxy, get_sky(galaxy, lines_only=True)))
        print_scores(
            f"offset, seed {seed}", actual[-1] | dict(zip(map(str, SHARES), kept[-1], strict=True))
        )
        print_scores(f"lines_only, seed {seed}", narrow[-1])
    check_target("offset: sky error", average_scores(actual)["under_sources"], max_value=BEFORE)
    check_target("offset: line bias, mean", average_scores(actual)["bright_bias"], -0.01, 0.01)
    check_target("offset: least that an added line keeps", np.min(kept), min_value=0.97)
    check_target(
        "lines_only: narrow sky error, worst",
        max(s["under_sources"] for s in narrow),
        max_value=0.5,
    )
    check_target(
        "lines_only: line bias, worst", max(abs(s["bright_bias"]) for s in narrow), max_value=0.03
    )
    if "--no-zap" not in sys.argv:
        baseline = compare_with_zap(*filled_field(seed=SEEDS[0]))
        print_scores(f"zap 2.2, seed {SEEDS[0]}", baseline)
        check_target(
            "sky error over zap's",
            actual[0]["under_sources"] / baseline["under_sources"],
            max_value=0.25,
        )
    exit_with_status()


if __name__ == "__main__":
    main()
