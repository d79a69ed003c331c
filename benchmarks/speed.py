"""The full cube beside a copy, a NumPy floor and the reference commit; frames; small inputs."""

import os
import subprocess
import sys
from pathlib import Path

import skyaffiliate as sa
from skyaffiliate.simulate import lamost_like, long_slit

from .common import (
    REFERENCE_COMMIT,
    WORK,
    check_target,
    exit_with_status,
    extract_commit,
    measure_interleaved,
    measure_process,
    print_scores,
    time_command,
    warm_page_cache,
)
from .slits import run_specreduce

SEED, REPEAT_COUNT = 208, 3
FRAMES = {
    "KOALA": "fibres/koala/koala_10mar20091red.fits",
    "X-shooter": "slits/SCI_SLIT_MERGE2D_1h_NIR.fits",
}
SOURCE, OUTPUT = WORK / "speed_in.fits", WORK / "speed_out.fits"
FOR_FIBRES = "astropy.io.fits, astropy.units, scipy.fft, scipy.linalg, scipy.ndimage, scipy.sparse"


def build_commands(source, *options):
    """Return the commands that clean ``source`` at the reference commit, and now."""
    command = [sys.executable, "-m", "skyaffiliate", "subtract", source, "-o", OUTPUT, *options]
    return {"reference": ["env", "-C", extract_commit(REFERENCE_COMMIT), *command], "now": command}


def measure_in_turns(commands, source):
    """Return each command's median run. They take turns, since the machine's speed drifts."""
    runs = {name: [] for name in commands}
    for _ in range(REPEAT_COUNT):
        for name, command in commands.items():
            OUTPUT.unlink(missing_ok=True)
            warm_page_cache(source)
            runs[name].append(measure_process(*command))
    OUTPUT.unlink()
    medians = {name: sorted(runs[name])[REPEAT_COUNT // 2] for name in commands}
    for name, (seconds, megabytes) in medians.items():
        least, most = min(runs[name])[0], max(runs[name])[0]
        print_scores(name, {"least": least, "median": seconds, "most": most, "MB": megabytes})
    return medians


def time_full_cube():
    code = (
        "import skyaffiliate as sa; sa.simulate.muse_like((320, 320), "
        f"seed={SEED}).write({str(SOURCE)!r}, overwrite=True)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    commands = {
        "copy": ["cp", SOURCE, OUTPUT],
        "floor": [sys.executable, "-m", "benchmarks.floor", SOURCE, OUTPUT],
    }
    runs = measure_in_turns(commands | build_commands(SOURCE), SOURCE)
    seconds, megabytes = runs["now"]
    check_target(f"speed over {REFERENCE_COMMIT}", runs["reference"][0] / seconds, min_value=1.6)
    check_target("memory in MB", megabytes, max_value=500)
    SOURCE.unlink()


def time_real_frames():
    for name, relative_path in FRAMES.items():
        path = Path(os.environ["SKYAFFILIATE_DATA"], relative_path)
        runs = measure_in_turns(build_commands(path, "--sky-fibres", "auto"), path)
        ratio = runs["reference"][0] / runs["now"][0]
        check_target(f"{name}: speed over {REFERENCE_COMMIT}", ratio, min_value=1.5)


def time_small_inputs():
    lamost_like(40, 6, seed=SEED).write(SOURCE, overwrite=True)
    files = {"40 fibres": (SOURCE, FOR_FIBRES)}
    if directory := os.environ.get("SKYAFFILIATE_DATA"):
        kmos = Path(directory) / "cubes/kmos_gum43_K.fits.gz"
        files["KMOS"] = kmos, f"{FOR_FIBRES}, photutils.segmentation"
    for name, (path, modules) in files.items():
        pairs = [
            (
                time_command(path, OUTPUT)[0],
                measure_process(sys.executable, "-c", f"import {modules}")[0],
            )
            for _ in range(5)
        ]
        seconds, imports = map(min, zip(*pairs, strict=True))
        print_scores(name, {"seconds": seconds, "imports": imports})
        check_target(f"{name}: time over its imports", seconds / imports, max_value=1.5)
    slit = long_slit(seed=SEED)
    data = slit.data
    calls = {
        "ours": lambda: sa.subtract_sky(data, is_sky=slit.is_sky),
        "specreduce": lambda: run_specreduce(slit),
    }
    seconds, baseline = measure_interleaved(calls, 7).values()
    print_scores("slit", {"seconds": seconds, "specreduce": baseline})
    check_target("slit: time over specreduce's", seconds / baseline, max_value=2)


if __name__ == "__main__":
    parts = {f.__name__: f for f in (time_small_inputs, time_real_frames, time_full_cube)}
    for part in sys.argv[1:] or parts:
        parts[part]()
    exit_with_status()
