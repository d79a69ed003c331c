"""Real data: mpdaf's cubes, and the fibres and cubes in SKYAFFILIATE_DATA if that is set."""

import os
from pathlib import Path

import numpy as np
from astropy.io import fits

import skyaffiliate as sa

from . import real
from .common import (
    WORK,
    average_scores,
    check_target,
    compute_rms,
    exit_with_status,
    print_scores,
    time_command,
    time_zap,
)

OURS, THEIRS = WORK / "real_ours.fits", WORK / "real_zap.fits"


def check_muse_cubes():
    for name in "minicube", "subcub_mosaic":
        path = WORK / f"{name}.fits"
        with fits.open(real.get_mpdaf_path(f"sdetect/{name}.fits")) as hdus:
            hdus[0].header["INSTRUME"] = "MUSE"  # which zap requires
            hdus.writeto(path, overwrite=True, output_verify="ignore")
        before, variance = fits.getdata(path, "DATA"), fits.getdata(path, "STAT")
        time_zap(path, THEIRS)
        time_command(path, OURS, "--method", "zap2")
        baseline = fits.getdata(THEIRS, "DATA")
        check_target(
            f"{name}: zap2 minus zap, sigma",
            compute_rms((fits.getdata(OURS, "DATA") - baseline) / np.sqrt(variance)),
            max_value=0.01,
        )
        check_target(
            f"{name}: difference in count",
            fits.getval(OURS, "SKYANCMP") - fits.getval(THEIRS, "ZAPNEV0", 1),
            0,
            0,
        )
        time_command(path, OURS)
        for who, after in ("skyaffiliate", fits.getdata(OURS, "DATA")), ("zap 2.2", baseline):
            measured = {"change, sigma": compute_rms((after - before) / np.sqrt(variance))}
            if name == "minicube":
                measured |= real.measure_abell_478(
                    before, after, variance, sa.read(path).data.spectral_axis.value
                )
            print_scores(f"{name}, {who}", measured)


def check_injections(paths):
    for path in paths:
        for kind in real.SOURCES:
            kept = real.measure_injected_fractions(path, kind, 15, seed=301)
            print_scores(
                f"{path.name[:14]}, {kind}",
                {"median": np.median(kept), "mean": kept.mean(), "worst": kept.min()},
            )


def check_fibres(directory):
    methods = {"median": sa.MedianSkySubtractor(), "template": sa.TemplateSkySubtractor()}
    for name in "GIRAFFE", "SPRAT", "BOSS":
        residual = {
            key: real.measure_held_out_residual(directory, name, method)
            for key, method in methods.items()
        }
        print_scores(name, residual)
        check_target(
            f"{name}: template over median", residual["template"] / residual["median"], max_value=1
        )
    kept = average_scores(
        [
            real.measure_kept_absorption(directory, methods["template"], seed)
            for seed in range(100, 106)
        ]
    )
    for line, depth in kept.items():
        check_target(f"LAMOST stars: depth of {line}", depth, 0.97, 1.03)


if __name__ == "__main__":
    check_muse_cubes()
    check_injections(
        real.get_mpdaf_path(f"sdetect/{name}.fits") for name in ("minicube", "subcub_mosaic")
    )
    if folder := os.environ.get("SKYAFFILIATE_DATA"):
        check_injections(Path(folder).glob("cubes/kcwi_sdss*"))
        check_fibres(folder)
    exit_with_status()
