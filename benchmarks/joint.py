"""Deep programmes: what a joint run keeps and leaves, stripes, time and memory."""

import argparse
import shutil
import sys
from dataclasses import replace

import numpy as np
from reproject import reproject_interp
from scipy import ndimage

import skyaffiliate as sa
from skyaffiliate.diagnostics import sky_line_channels
from skyaffiliate.simulate import deep_field

from .common import (
    WORK,
    average_scores,
    check_target,
    compute_rms,
    exit_with_status,
    measure_process,
    print_scores,
)

LINE = 7190.0, 6.0  # centre and sigma of the nebula, in Angstrom
NOISE = 8.8  # of a voxel there


def compute_nebula(wavelength, north, west):
    spectrum = np.exp(-0.5 * ((wavelength - LINE[0]) / LINE[1]) ** 2)
    return 0.3 * NOISE * spectrum * np.exp(-0.5 * (np.hypot(north, west) / 7) ** 2)


def compute_diffuse_light(wavelength, north, west):
    return 0.6 / (1 + np.exp((north + 0.3 * west) / 2)) + 0 * wavelength


def clean_jointly(scenes):
    return sa.subtract_jointly(
        [s.data for s in scenes], uncertainty=[s.uncertainty for s in scenes]
    )


def clean_separately(scenes):
    return [sa.ZAPSkySubtractor().run(s.data, uncertainty=s.uncertainty) for s in scenes]


def compute_sky_errors(scenes, results):
    return [r.sky.unmasked_data[:].value - s.sky for s, r in zip(scenes, results, strict=True)]


def measure_lost_light(light, seed, clean, shape=(60, 60)):
    """Return the light that is added to six exposures, how much more sky each loses, and them."""
    plain, with_light = (deep_field(6, shape, seed=seed, light=item) for item in (None, light))
    without, within = (
        np.array(compute_sky_errors(item, clean(item))) for item in (plain, with_light)
    )
    added = np.array([b.source - a.source for a, b in zip(plain, with_light, strict=True)])
    return added, within - without, with_light


def measure_kept_nebula(seed, clean):
    """Return what is kept of its core and of all of it, and the bowl around it in sigma."""
    added, lost, scenes = measure_lost_light(compute_nebula, seed, clean)
    near = np.abs(scenes[0].wavelength - LINE[0]) < 2.5 * LINE[1]
    added, lost = added[:, near].sum(axis=1), lost[:, near].sum(axis=1)
    core, outside = added > np.exp(-2) * added.max(), added < np.exp(-4.5) * added.max()
    variance = np.array([s.variance[near].sum(axis=0) for s in scenes])
    return {
        "core": 1 - lost[core].sum() / added[core].sum(),
        "all": 1 - lost.sum() / added.sum(),
        "bowl": -lost[outside].sum() / np.sqrt(variance[outside].sum()),
    }


def measure_kept_diffuse_light(seed, clean):
    added, lost, _ = measure_lost_light(compute_diffuse_light, seed, clean)
    is_bright = added > added.max() / 2
    return {"kept": 1 - lost[is_bright].sum(dtype=float) / added[is_bright].sum(dtype=float)}


def measure_stack_errors(seed, count=20):
    """Return the sky error of the stack over its noise, and its false lines for each channel."""
    scenes = deep_field(count, seed=seed)
    joint, on = clean_jointly(scenes), sky_line_channels(scenes[0].sky.mean(axis=(1, 2)))
    error, noise = np.zeros((2, scenes[0].wavelength.size, *joint.source_mask.shape))
    for scene, item in zip(scenes, compute_sky_errors(scenes, joint.results), strict=True):
        for total, cube in (error, item), (noise, scene.flux - scene.sky - scene.source):
            total += reproject_interp(
                (cube, scene.data.wcs.celestial), joint.wcs, total.shape, order="nearest-neighbor"
            )[0]
    # Only the part that all exposures cover is finite.
    sigma = np.nanstd(noise, axis=(1, 2), keepdims=True)
    wide = [ndimage.correlate(x[on] / sigma[on], np.ones((1, 5, 5))) for x in (error, noise)]
    z, pure = (ndimage.gaussian_filter(x / sigma, (1, 1.5, 1.5)) for x in (noise - error, noise))
    z = np.nan_to_num(z) / np.nanstd(pure)
    peaks = ((z > 3.5) & (z == ndimage.maximum_filter(z, 3))).sum(axis=(1, 2))
    return {
        "spaxels": compute_rms(error[on] / sigma[on]),
        "apertures": compute_rms(wide[0]) / compute_rms(wide[1]),
        "false on lines": peaks[on].mean(),
        "false between": peaks[~on].mean(),
    }


def measure_stripes(seed, subtracted, shape=(60, 60)):
    """Return the error of the white-light image over its noise, before and after."""
    scene = deep_field(1, shape, seed=seed, moonlight=300)[0]
    if subtracted:
        mean = scene.sky.mean(axis=(1, 2), keepdims=True)
        scene, sky = replace(scene, flux=scene.flux - mean, sky=scene.sky - mean), mean.ravel()
    else:
        sky = scene.sky.mean(axis=(1, 2))
    off = sky < 2 * np.median(sky)
    noise = np.sqrt(scene.variance[off].mean() / off.sum())
    residual = compute_sky_errors([scene], clean_separately([scene]))[0]
    return {
        name: x[off].mean(axis=0).std() / noise
        for name, x in (("before", scene.sky), ("after", residual))
    }


def check_accuracy(seeds):
    for name, clean in (
        ("alone", clean_separately),
        ("jointly", lambda item: clean_jointly(item).results),
    ):
        measured = [
            measure_kept_nebula(seed, clean) | measure_kept_diffuse_light(seed, clean)
            for seed in seeds
        ]
        print_scores(f"{name}, mean", mean := average_scores(measured))
        print_scores(f"{name}, least", {key: min(item[key] for item in measured) for key in mean})
    for seed, figures in zip(seeds, measured, strict=True):
        check_target(f"seed {seed}: nebula's core kept", figures["core"], 0.95, 1.05)
        check_target(f"seed {seed}: all of the nebula kept", figures["all"], 0.95, 1.05)
    check_target("deepest bowl, sigma", min(item["bowl"] for item in measured), min_value=-1)
    check_target("diffuse light kept", mean["kept"], min_value=0.9)
    print_scores(
        "stack of 20", mean := average_scores([measure_stack_errors(seed) for seed in seeds[:3]])
    )
    check_target("stack: sky error in spaxels", mean["spaxels"], max_value=0.2)
    check_target("stack: sky error in apertures", mean["apertures"], max_value=0.3)
    check_target(
        "false lines, on over between", mean["false on lines"] / mean["false between"], max_value=1
    )
    for subtracted in False, True:
        print_scores(
            name := f"stripes, {'subtracted' if subtracted else 'sky in'}",
            mean := average_scores([measure_stripes(seed, subtracted) for seed in seeds]),
        )
        check_target(name, mean["after"], max_value=1.5)


def measure_cost(count, side, channels):
    """Return the seconds and megabytes of the command line: one by one, jointly, with the stack."""
    directory = WORK / "joint"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    grid = 9350 - 1.25 * np.arange(channels)[::-1]
    for i, scene in enumerate(deep_field(count, (side, side), seed=400, wavelength=grid)):
        scene.write(directory / f"{i}.fits")
    command = [sys.executable, "-m", "skyaffiliate", "subtract", *sorted(directory.glob("*.fits"))]
    modes = {
        "alone": [],
        "joint": ["--joint"],
        "stack": ["--joint", "--stack", directory / "stack.fit"],
    }
    measured = {
        name: measure_process(*command, "--output-dir", directory / name, *item)
        for name, item in modes.items()
    }
    shutil.rmtree(directory)
    for name, (seconds, megabytes) in measured.items():
        print_scores(
            f"{count} of {side}x{side}x{channels}, {name}", {"seconds": seconds, "MB": megabytes}
        )
    check_target("time over one by one", measured["stack"][0] / measured["alone"][0], max_value=3)
    return measured["stack"]


def check_speed():
    few, many = measure_cost(3, 60, 1500), measure_cost(30, 60, 1500)
    check_target("memory for ten times the exposures", many[1] / few[1], max_value=1.2)
    check_target("time for ten times the exposures", many[0] / few[0], max_value=12)
    measure_cost(3, 200, 3681)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=400)
    first = parser.parse_args().first_seed
    check_accuracy(range(first, first + 6))
    check_speed()
    exit_with_status()
