"""Every method through every interface, and how time and memory grow with the field."""

import sys
from dataclasses import replace
from functools import partial

import astropy.units as u
import numpy as np
from astropy.io import fits
from spectral_cube import DaskSpectralCube
from specutils import Spectrum, SpectrumCollection

import skyaffiliate as sa
from skyaffiliate.cli.options import create_subtractor
from skyaffiliate.cli.parser import METHODS
from skyaffiliate.containers.cube_arrays import get_values
from skyaffiliate.core.blocks import Stored
from skyaffiliate.core.spectra import Spectra
from skyaffiliate.core.validation import validate_spectra
from skyaffiliate.simulate import filled_field, lamost_like, muse_like
from skyaffiliate.sources import Inputs

from .common import (
    WORK,
    check_target,
    exit_with_status,
    measure_best_time,
    measure_interleaved,
    measure_process,
    print_scores,
    time_command,
)

SOURCE, OUTPUT = WORK / "interface_in.fits", WORK / "interface_out.fits"


def run_on_arrays(method, scene):
    """Do the work of a call on bare arrays."""
    axis = 0 if scene.flux.ndim == 3 else -1
    stored = Stored(scene.flux, None, scene.variance).map_arrays(lambda a: np.moveaxis(a, axis, -1))
    spectra = validate_spectra(Spectra(stored, scene.wavelength))
    renderer = method._run(None, spectra, Inputs(is_sky=scene.is_sky))._renderer
    return [spectra.render(renderer, product) for product in ("clean", "uncertainty")]


def build_containers(scene):
    """Return the scene in each container, with the time that specutils needs to build it."""
    flux, axis = scene.flux << u.count, scene.wavelength * u.AA
    if scene.flux.ndim == 3:
        spectrum = Spectrum(flux, spectral_axis=axis, spectral_axis_index=0)
        lazy = DaskSpectralCube(flux, scene.data.wcs)
        return {"SpectralCube": (scene.data, 0), "Spectrum": (spectrum, 0), "Dask": (lazy, 0)}
    first = Spectrum(flux[0], spectral_axis=axis)

    def rows():
        return [Spectrum(row, spectral_axis=first.spectral_axis, wcs=first.wcs) for row in flux]

    return {
        "Spectrum": (scene.data, 0),
        "Collection": (SpectrumCollection(flux, spectral_axis=axis * np.ones((len(flux), 1))), 0),
        "list": (rows(), measure_best_time(rows)),
    }


def time_containers():
    scenes = {
        "20x20": muse_like((20, 20), seed=103, density=0),
        "70x70": muse_like((70, 70), seed=103),
        "40 fibres": lamost_like(40, 6, seed=103),
        "1000 fibres": lamost_like(1000, 40, seed=103),
    }
    for label, scene in scenes.items():
        scene.write(SOURCE, overwrite=True)
        built = build_containers(scene)
        for name in METHODS:
            method = create_subtractor(name, None)
            is_default = name == ("zap" if scene.flux.ndim == 3 else "template")

            def call(data, method=method, scene=scene):
                result = method.run(data, is_sky=scene.is_sky, uncertainty=scene.uncertainty)
                return (
                    get_values(result.clean).compute()
                    if isinstance(data, DaskSpectralCube)
                    else result.clean
                )

            calls = {kind: partial(call, data) for kind, (data, _) in built.items()}
            seconds = measure_interleaved(
                {"arrays": partial(run_on_arrays, method, scene)} | calls, 1 + 6 * is_default
            )
            for kind, (_, building) in built.items():
                seconds[kind] -= building
            if is_default:
                worst = max(seconds.values()) / seconds["arrays"] - 1
            seconds["command"] = time_command(SOURCE, OUTPUT, "--method", name)[0]
            print_scores(f"{label}, {name}", seconds)
        check_target(f"{label}: most that a container adds to the default", worst, max_value=0.2)


def time_unusual_inputs():
    plain = muse_like((90, 90), seed=104)
    flux = plain.flux.copy()
    flux[np.random.default_rng(0).random(flux.shape) < 0.01] = flux[:, :6] = flux[:3] = np.nan
    galaxy, offset = filled_field((90, 90), seed=104)
    fibres, item = (lamost_like(1000, 40, seed=104, own_grids=flag) for flag in (False, True))
    calls = {
        "90x90": (plain.data, {}),
        "with NaNs": (replace(plain, flux=flux).data, {}),
        "crowded": (muse_like((90, 90), seed=104, density=3).data, {}),
        "offset sky": (galaxy.data, {"offset_sky": offset.data}),
        "1000 fibres": (fibres.data, {"is_sky": fibres.is_sky}),
        "own grids": (item.data, {"is_sky": item.is_sky}),
    }
    print_scores(
        "seconds",
        {
            k: measure_best_time(lambda d=d, i=i: sa.subtract_sky(d, **i), 2)
            for k, (d, i) in calls.items()
        },
    )


def measure_growth():
    runs = []
    for side in 320, 1012:
        tile = muse_like((side // 4, side // 4), seed=105, wavelength=7600 + 1.25 * np.arange(500))
        header = tile._build_header()
        sky, variance = np.tile(tile.variance - 16, (1, 4, 4)), np.tile(tile.variance, (1, 4, 4))
        sky += np.random.default_rng(0).standard_normal(sky.shape, "f4") * np.sqrt(variance)
        hdus = [
            fits.PrimaryHDU(),
            fits.ImageHDU(sky, header, "DATA"),
            fits.ImageHDU(variance, header, "STAT"),
        ]
        fits.HDUList(hdus).writeto(SOURCE, overwrite=True)
        runs.append(time_command(SOURCE, OUTPUT))
        print_scores(
            f"{side}x{side}x500",
            {"seconds": runs[-1][0], "MB": runs[-1][1], "data MB": sky.nbytes / 1e6},
        )
    check_target("time at ten times the spaxels", runs[1][0] / runs[0][0], max_value=12)
    check_target("memory at ten times the spaxels", runs[1][1] / runs[0][1], max_value=1.2)


def in_memory():
    muse_like((320, 320), seed=105).write(SOURCE, overwrite=True)
    code = (
        "import sys, numpy, astropy.units as u, specutils, skyaffiliate as sa\n"
        "from astropy.io import fits\n"
        "flux = numpy.array(fits.getdata(sys.argv[1]), 'f4') << u.count\n"
        "axis = (4750 + 1.25 * numpy.arange(3681)) * u.AA\n"
        "sa.subtract_sky(specutils.Spectrum(flux, spectral_axis=axis, spectral_axis_index=0))"
    )
    seconds, memory = measure_process(sys.executable, "-c", code, SOURCE)
    print_scores("full cube in memory", {"seconds": seconds, "MB": memory})
    check_target(
        "memory over input + output", memory * 1e6 / (2 * 4 * 3681 * 320**2), max_value=1.25
    )


if __name__ == "__main__":
    parts = {
        f.__name__: f for f in (time_containers, time_unusual_inputs, measure_growth, in_memory)
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
    exit_with_status()
