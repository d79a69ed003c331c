"""The MUSE-like scene beside zap 2.2, which is given the true continuum mask.

``--size 150`` takes about 8 minutes; ``--size 320`` half an hour and 20 GB, for zap.
"""

import argparse
import subprocess
import sys

import numpy as np
from astropy.io import fits

from skyaffiliate.diagnostics import score, sky_line_channels
from skyaffiliate.simulate import muse_like

from .common import (
    WORK,
    check_target,
    compute_rms,
    exit_with_status,
    measure_process,
    print_scores,
    time_command,
    time_zap,
    warm_page_cache,
)

SOURCE, MASK, OURS, THEIRS = (WORK / f"{name}.fits" for name in ("cube", "mask", "ours", "zap"))


def write_scene(size, seed):
    scene = muse_like((size, size), seed=seed)
    scene.write(SOURCE, overwrite=True)
    fits.writeto(MASK, scene.continuum_mask.astype("u1"), overwrite=True)


def check_accuracy(scene):
    actual, baseline = (score(scene, fits.getdata(path, "DATA")) for path in (OURS, THEIRS))
    print_scores("skyaffiliate", actual)
    print_scores("zap 2.2", baseline)
    for key, max_value in {"blank": 0.45, "under_sources": 0.4, "aperture": 0.5}.items():
        check_target(
            f"sky error over zap's, {key}", actual[key] / baseline[key], max_value=max_value
        )
    check_target("bright line bias", actual["bright_bias"], -0.01, 0.01)
    check_target("faint line bias", actual["faint_bias"], -0.03, 0.03)
    on = sky_line_channels(scene.sky.mean(axis=(1, 2)))
    clean, variance, source = fits.getdata(OURS, "DATA"), fits.getdata(OURS, "STAT"), scene.source
    groups = {
        "on lines": on,
        "at 5577": np.abs(scene.wavelength - 5577.3) < 1.9,
        "between lines": ~on,
    }
    for name, channels in groups.items():
        at = np.flatnonzero(channels)[:: 1 + channels.sum() // 400]
        check_target(
            f"error over uncertainty {name}",
            compute_rms((clean[at] - source[at]) / np.sqrt(variance[at])),
            0.95,
            1.05,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=150)
    parser.add_argument("--seed", type=int, default=100)
    args = parser.parse_args()
    # In a process of its own, so that all memory is free for zap.
    code = f"from benchmarks.cubes import write_scene; write_scene({args.size}, {args.seed})"
    subprocess.run([sys.executable, "-c", code], check=True)
    warm_page_cache(SOURCE)
    copy, _ = measure_process("cp", SOURCE, OURS)
    seconds, memory = time_command(SOURCE, OURS, repeats=3)
    print_scores("skyaffiliate", {"seconds": seconds, "MB": memory, "plain copy, seconds": copy})
    zap_seconds, zap_memory = time_zap(SOURCE, THEIRS, "--mask", MASK)
    print_scores("zap 2.2", {"seconds": zap_seconds, "MB of its main process": zap_memory})
    check_target(
        "speed over zap's", zap_seconds / seconds, min_value=300 if args.size >= 320 else 30
    )
    scene = muse_like((args.size, args.size), seed=args.seed)
    check_accuracy(scene)
    if args.size >= 320:
        check_target(
            "memory over the data extension", memory * 1e6 / scene.flux.nbytes, max_value=1
        )
        exit_with_status()
    for preset in "soto2016", "zap2":
        seconds, _ = time_command(SOURCE, OURS, "--method", preset, "--mask", MASK)
        print_scores(preset, {"seconds": seconds, **score(scene, fits.getdata(OURS, "DATA"))})
        check_target(f"{preset}: speed over zap's", zap_seconds / seconds, min_value=20)
    difference = (fits.getdata(OURS, "DATA") - fits.getdata(THEIRS, "DATA")) / np.sqrt(
        scene.variance
    )
    check_target("zap2: rms difference from zap, sigma", compute_rms(difference), max_value=0.01)
    check_target(
        "zap2: difference in count",
        fits.getval(OURS, "SKYANCMP") - fits.getval(THEIRS, "ZAPNEV0", 1),
        0,
        0,
    )
    exit_with_status()


if __name__ == "__main__":
    main()
