"""Real slits with is_sky="auto", beside PypeIt's global sky, which is given the sky rows.

An object is added to blank rows, which are then no sky rows for either program.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from scipy import ndimage

from .. import real_slits
from ..common import check_target, exit_with_status, print_scores
from ..real_data.statistics import estimate_noise

OBJECT_PEAKS = 0.1, 0.3, 1  # of the brightest sky line
OBJECT_SIGMA, APERTURE_RADIUS, MARGIN = 3.5, 4, 18  # rows
CONTINUUM_WIDTH = 41  # channels


def run_pypeit(python, **arrays):
    """Return the ``sky`` and ``cpu_time`` that PypeIt gives in the interpreter ``python``."""
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "input.npz"), Path(directory, "output.npz")
        np.savez(input_path, **arrays)
        script = Path(__file__).with_name("peer.py")
        subprocess.run(
            [python, "-P", script, input_path, output_path], check=True, stderr=subprocess.DEVNULL
        )
        return dict(np.load(output_path))


def measure_line_residual(residuals, centres, is_on_line):
    """Return the rms on the sky lines of the frames' sums around the rows ``centres``."""
    spectra = [
        np.nansum(residual[centre - APERTURE_RADIUS : centre + APERTURE_RADIUS + 1], axis=0)
        for residual, centre in zip(residuals, centres, strict=True)
    ]
    high_pass = spectra - ndimage.median_filter(spectra, CONTINUUM_WIDTH, axes=1)
    return np.sqrt(np.mean(high_pass[:, is_on_line] ** 2))


def compare_on_slit(name, python):
    """Return our residual and CPU time over PypeIt's."""
    flux, wavelength = real_slits.load(name)
    rows = np.arange(len(flux))
    is_blank = np.isin(rows, real_slits.SLITS[name])
    is_on_line, line_peak = real_slits.flag_sky_lines(np.nanmedian(flux[is_blank], axis=0))
    interior = rows[ndimage.binary_erosion(is_blank, iterations=MARGIN)]
    centres = np.quantile(interior, [0.15, 0.5, 0.85], method="nearest")
    distance = np.abs(rows - centres[:, None])
    profiles = np.exp(-0.5 * (distance / OBJECT_SIGMA) ** 2)
    objects = (line_peak * np.array(OBJECT_PEAKS)[:, None] * profiles)[..., None]
    peer = run_pypeit(
        python,
        flux=flux + objects,
        variance=estimate_noise(flux[is_blank]) ** 2,
        is_sky=is_blank & (distance > real_slits.HELD),
    )
    real_slits.subtract_slit_sky(
        flux, wavelength, "auto"
    )  # PypeIt's time leaves out its imports too
    start = time.process_time()
    outputs = [real_slits.subtract_slit_sky(frame, wavelength, "auto") for frame in flux + objects]
    cpu_time = time.process_time() - start
    residual = measure_line_residual(outputs - objects, centres, is_on_line)
    peer_residual = measure_line_residual(flux - peer["sky"], centres, is_on_line)
    return {"residual": residual / peer_residual, "CPU time": cpu_time / peer["cpu_time"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pypeit_slits", description=__doc__)
    parser.add_argument("python", help="the interpreter of an environment that has PypeIt")
    python = parser.parse_args().python
    residual_ratios = []
    for name in real_slits.SLITS:
        ratios = compare_on_slit(name, python)
        print_scores(name, ratios)
        residual_ratios.append(ratios["residual"])
    check_target(
        "residual over PypeIt's, geometric mean", geometric_mean(residual_ratios), max_value=0.85
    )
    exit_with_status()
