"""Real slits and sky fibres, and simulated frames beside desispec and specreduce."""

import logging
import os

import astropy.units as u
import numpy as np
from astropy.table import Table
from scipy import ndimage

import skyaffiliate as sa
from skyaffiliate.diagnostics import score, sky_line_channels
from skyaffiliate.simulate import lamost_like, long_slit

from . import real_slits
from .common import (
    average_scores,
    check_target,
    compute_rms,
    exit_with_status,
    measure_best_time,
    print_scores,
)

OII = 3727.1, 3729.9


def check_real_data():
    for name in real_slits.SLITS:
        lines, continuum = real_slits.measure_held_out(name)
        check_target(f"{name}: sky lines, over a parabola's", lines, max_value=0.9)
        check_target(f"{name}: continuum, over a parabola's", continuum, max_value=1)
    actual, baseline = real_slits.measure_sprat_galaxy()
    check_target("SPRAT galaxy: departure at 5577 and 6300", actual, max_value=baseline)
    check_target(
        "Goodman: left of the curved 5577", real_slits.measure_goodman_residual(), max_value=0.03
    )
    for plate in 1947, 2297:
        for spectrograph in 1, 2:
            actual, median, baseline = real_slits.measure_sdss(plate, spectrograph)
            name = f"SDSS {plate}, spectrograph {spectrograph}"
            print_scores(name, {"chi": actual, "median": median, "pipeline": baseline})
            check_target(f"{name}: chi over the pipeline's", actual / baseline, max_value=1.1)


def run_desispec(scene, fwhm):
    """Return a function that runs desispec, which is told the nominal line profile."""
    os.environ["DESI_LOGLEVEL"] = "error"
    from desispec.frame import Frame
    from desispec.sky import compute_sky, subtract_sky

    logging.disable(logging.WARNING)
    (n, channels), grid = scene.flux.shape, scene.wavelength
    profile = np.exp(-0.5 * (np.arange(-5, 6) * (grid[1] - grid[0]) * 2.355 / fwhm) ** 2)
    resolution = np.tile((profile / profile.sum())[:, None], (n, 1, channels))
    fibres = Table(
        {"OBJTYPE": np.where(scene.is_sky, "SKY", "TGT"), "FIBERSTATUS": np.zeros(n, int)}
    )
    for name in "FIBER", "TARGETID", "FIBERASSIGN_X", "FIBERASSIGN_Y":
        fibres[name] = np.arange(n)

    def clean():
        frame = Frame(
            grid, scene.flux.astype(float), 1 / scene.variance.astype(float),
            resolution_data=resolution, fibermap=fibres, spectrograph=0, meta={"CAMERA": "z0"},
        )  # fmt: skip
        subtract_sky(frame, compute_sky(frame, adjust_wavelength=True, adjust_lsf=True))
        return frame.flux, frame.ivar

    return clean


def count_false_doublets(scene, clean, fwhm):
    """Return the [O II] doublets that the sky's error and the noise show at 5 sigma."""
    grid, residual = scene.wavelength, (clean - scene.source)[scene.source_mask]
    step, x = grid[1] - grid[0], np.arange(-15, 16)
    half = (OII[1] - OII[0]) * grid.mean() / OII[0] / 2 / step
    kernel = np.exp(-0.5 * ((np.abs(x) - half) * step * 2.355 / fwhm) ** 2)
    weights = 1 / scene.variance[scene.source_mask]
    residual = residual - ndimage.median_filter(residual, (1, 101))
    z = ndimage.convolve1d(residual * weights, kernel) / np.sqrt(
        ndimage.convolve1d(weights, kernel**2)
    )
    return int(np.sum((z > 5) & (z == ndimage.maximum_filter1d(z, 21))))


def compare_with_desispec():
    fwhm, grid = 2.0, 7520 + 0.8 * np.arange(2881)
    scene = lamost_like(500, 50, seed=300, wavelength=grid, fwhm=fwhm)
    data, baseline = scene.data, run_desispec(scene, fwhm)
    runs = {
        "skyaffiliate": lambda: sa.subtract_sky(data, is_sky=scene.is_sky).flux.value,
        "desispec": lambda: baseline()[0],
    }
    measured = {}
    for name, run in runs.items():
        clean = run()
        measured[name] = {
            "sky error": score(scene, clean)["on_lines"],
            "false [O II]": count_false_doublets(scene, clean, fwhm),
            "seconds": measure_best_time(run, 2),
        }
        print_scores(name, measured[name])
    actual, baseline = measured.values()
    check_target(
        "sky error over desispec's", actual["sky error"] / baseline["sky error"], max_value=0.5
    )
    check_target("false [O II]", actual["false [O II]"], max_value=baseline["false [O II]"])
    check_target("speed over desispec's", baseline["seconds"] / actual["seconds"], min_value=4)


def run_specreduce(scene):
    """Return the frame less the mean of 20 rows on either side of the object."""
    from specreduce.background import Background
    from specreduce.tracing import FlatTrace

    rows, image = np.flatnonzero(scene.source_mask), scene.flux * u.count
    background = Background.two_sided(
        image, FlatTrace(image, rows.mean()), rows.size / 2 + 10, width=20
    )
    return background.sub_image().flux.value


def compare_with_specreduce():
    for label, options in ("rectified", {}), ("curved", {"curvature": 3}):
        measured = []
        for scene in (long_slit(seed=seed, **options) for seed in range(300, 306)):
            on, rows = sky_line_channels(scene.sky.mean(axis=0)), scene.source_mask
            cleaned = {
                "skyaffiliate": sa.subtract_sky(scene.data, is_sky="auto").flux.value,
                "specreduce": run_specreduce(scene),
            }
            measured.append({
                name: compute_rms(
                    ((scene.flux - clean - scene.sky) / np.sqrt(scene.variance))[rows][:, on]
                )
                for name, clean in cleaned.items()
            })  # fmt: skip
        print_scores(f"{label} slit, sky error", mean := average_scores(measured))
        check_target(
            f"{label}: over specreduce's", mean["skyaffiliate"] / mean["specreduce"], max_value=0.6
        )


if __name__ == "__main__":
    if "SKYAFFILIATE_DATA" in os.environ:
        check_real_data()
    compare_with_specreduce()
    compare_with_desispec()
    exit_with_status()
