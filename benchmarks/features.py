"""Each feature through each container and the command line, and with ten times the spectra."""

import sys
from functools import partial

import numpy as np

import skyaffiliate as sa
from skyaffiliate.simulate import filled_field, lamost_like, long_slit, muse_like, nod_pair

from .common import (
    WORK,
    check_target,
    exit_with_status,
    measure_best_time,
    print_scores,
    time_command,
)
from .interfaces import build_containers

SOURCE, OFFSET, OUTPUT = (WORK / f"feature_{name}.fits" for name in ("in", "offset", "out"))
SIDES, ROWS, GRID, SEED = (40, 126), (120, 1200), 6500 + 1.25 * np.arange(1500), 107


def build_offset_case(side):
    galaxy, blank = filled_field((side, side), seed=SEED, wavelength=GRID)
    blank.write(OFFSET, overwrite=True)
    return galaxy, {"offset_sky": blank.data}, ["--offset-sky", OFFSET]


def build_lines_only_case(side):
    galaxy, _ = filled_field((side, side), seed=SEED, wavelength=GRID)
    return galaxy, {"lines_only": True}, ["--lines-only"]


def build_nod_case(shape):
    a, b = nod_pair(shape, seed=SEED)
    difference = a - b
    return difference, {"is_sky": difference.is_sky}, []


def build_slit_case(rows):
    return long_slit(rows, seed=SEED, curvature=3), {"is_sky": "auto"}, ["--sky-fibres", "auto"]


def build_measured_variance_case(rows):
    scene = long_slit(rows, seed=SEED)
    return scene, {"is_sky": scene.is_sky, "uncertainty": "auto"}, ["--uncertainty", "auto"]


def build_fibre_case(count):
    scene = lamost_like(count, count // 10, seed=SEED)
    return scene, {"is_sky": scene.is_sky}, []


FEATURES = {
    "offset": (build_offset_case, SIDES),
    "lines_only": (build_lines_only_case, SIDES),
    "nodded cube": (build_nod_case, [(side, side) for side in SIDES]),
    "nodded slit": (build_nod_case, ROWS),
    "curved slit": (build_slit_case, ROWS),
    "measured variance": (build_measured_variance_case, ROWS),
    "fibres": (build_fibre_case, (500, 5000)),
}


def clean_data(data, inputs):
    clean = sa.subtract_sky(data, **inputs)
    return clean.unmasked_data[:] if hasattr(clean, "unmasked_data") else clean


def check_growth(name, runs):
    check_target(
        f"{name}: time for ten times the spectra",
        max(runs[1][way] / runs[0][way] for way in runs[0]),
        max_value=12,
    )


def time_interfaces():
    for name, (make, sizes) in FEATURES.items():
        runs = []
        for size in sizes:
            scene, inputs, options = make(size)
            inputs.setdefault("uncertainty", scene.uncertainty)
            scene.write(SOURCE, overwrite=True)
            seconds = {
                kind: measure_best_time(partial(clean_data, data, inputs), 2) - building
                for kind, (data, building) in build_containers(scene).items()
            }
            runs.append(seconds | {"command": time_command(SOURCE, OUTPUT, *options)[0]})
            print_scores(f"{name}, {size}", runs[-1])
        check_growth(name, runs)


def time_diagnostics():
    scenes = {
        "cube": [muse_like((side, side), seed=SEED, wavelength=GRID) for side in SIDES],
        "frame": [build_fibre_case(count)[0] for count in (200, 2000)],
    }
    for name, pair in scenes.items():
        runs = []
        for scene in pair:
            method = sa.ZAPSkySubtractor() if name == "cube" else sa.TemplateSkySubtractor()
            run = partial(method.run, scene.data, is_sky=scene.is_sky)
            result = run()
            steps = {
                part: partial(getattr, result, part) for part in ("verdict", "quality", "flux_kept")
            }
            aperture = np.zeros(scene.source_mask.shape)
            aperture[np.s_[10:20,] * aperture.ndim] = 1
            steps["extract_spectrum"] = partial(result.extract_spectrum, aperture)
            steps["assess_subtraction"] = partial(sa.assess_subtraction, scene.data, run().clean)
            steps["report"] = partial(result.report, WORK / "report.html", overwrite=True)
            runs.append(
                {key: measure_best_time(step, 1) for key, step in ({"run": run} | steps).items()}
            )
            print_scores(f"{name}, {scene.source_mask.size} spectra", runs[-1])
            ratio = (runs[-1]["flux_kept"] + runs[-1]["report"]) / runs[-1]["run"]
            check_target("time of the whole report over the run's", ratio, max_value=3)
        check_growth(f"diagnostics of a {name}", runs)


if __name__ == "__main__":
    parts = {f.__name__: f for f in (time_interfaces, time_diagnostics)}
    for part in sys.argv[1:] or parts:
        parts[part]()
    exit_with_status()
