"""Timing, memory, and the list of targets."""

import io
import subprocess
import sys
import tarfile
import time
import warnings
from pathlib import Path

import numpy as np

import skyaffiliate as sa

REFERENCE_COMMIT = "9e8188e"  # against which accuracy and time are stated as ratios
WORK = Path(__file__).parent / "work"
WORK.mkdir(exist_ok=True)
warnings.simplefilter("ignore", sa.SkySubtractionWarning)
_missed = []


def check_target(name, value, min_value=-np.inf, max_value=np.inf):
    met = min_value <= value <= max_value
    _missed.extend([name] * (not met))
    print(
        f"{'ok  ' if met else 'MISS'} {name}: {value:.4g} (target {min_value:g} to {max_value:g})",
        flush=True,
    )


def extract_commit(commit):
    """Return a directory that holds the package and the benchmarks as they were at ``commit``."""
    directory = WORK / commit
    if not directory.exists():
        archive = subprocess.check_output(
            ["git", "archive", commit, "skyaffiliate", "benchmarks"], cwd=WORK.parents[1]
        )
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(directory, filter="data")
    return directory


def exit_with_status():
    sys.exit(f"Missed: {'; '.join(_missed)}" if _missed else 0)


def print_scores(name, scores):
    print(
        f"{name:<34}", "  ".join(f"{key} {value:.4g}" for key, value in scores.items()), flush=True
    )


def average_scores(scores):
    return {key: float(np.mean([one[key] for one in scores])) for key in scores[0]}


def compute_rms(x):
    return float(np.sqrt(np.nanmean(np.square(x), dtype=float)))


def measure_best_time(function, repeats=3):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_interleaved(functions, repeats):
    """Return the best time of each function. They take turns, since a machine's speed drifts."""
    turns = [
        {name: measure_best_time(item, 1) for name, item in functions.items()}
        for _ in range(repeats)
    ]
    return {name: min(turn[name] for turn in turns) for name in functions}


def measure_process(*command):
    """Run a program; return its seconds, and its peak memory in MB apart from mapped files."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        status = Path(f"/proc/{process.pid}/status")  # Linux only
        while process.poll() is None:
            item = status.read_text().partition("RssAnon:")[2].split()
            peak = max(peak, int(item[0]) if item else 0)
            time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - start, peak * 1024 / 1e6


def warm_page_cache(path):
    """Bring a file into the page cache, so that every program starts alike."""
    with open(path, "rb") as stream:
        while stream.read(2**26):
            pass


def time_command(source, output, *options, repeats=1):
    """Time the command line, file to file, imports included; return the median run."""
    runs = []
    for _ in range(repeats):
        Path(output).unlink(missing_ok=True)
        warm_page_cache(source)
        runs.append(
            measure_process(
                sys.executable, "-m", "skyaffiliate", "subtract", source, "-o", output, *options
            )
        )
    return sorted(runs)[repeats // 2]


def time_zap(source, output, *options):
    """Time zap 2.2's command line."""
    warm_page_cache(source)
    return measure_process(
        sys.executable, "-m", "zap", source, "-o", output, "--overwrite", *options
    )
