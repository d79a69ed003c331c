"""Dark and vignetted spectra, and frames without a flat field."""

from dataclasses import replace

import numpy as np
import pytest

import skyaffiliate as sa
from skyaffiliate.simulate import Airglow, lamost_like, long_slit

from ..helpers import (
    FIBRE_GRID,
    compute_rms,
    get_cube_scene,
    get_flux,
    measure_sky_error,
    replace_flux,
    run_scene,
)


def illuminate(scene, throughput, seed=0):
    """Return ``scene`` with its light scaled by ``throughput``, and new noise."""
    sky, source = scene.sky * throughput, scene.source * throughput
    variance = sky + source + 16
    noise = np.random.default_rng(seed).normal(size=sky.shape) * np.sqrt(variance)
    return replace(scene, flux=(sky + source + noise).astype("f4"), sky=sky, variance=variance)


@pytest.mark.parametrize("transmission", [0.001, 0.3, 0.8])
def test_dark_rows_of_a_cube_are_not_taken_for_the_sky(transmission):
    is_dark = np.indices((24, 24))[0] < 3
    scene = illuminate(get_cube_scene((24, 24)), np.where(is_dark, transmission, 1))
    result = run_scene(scene)
    assert (result.sky_state, result.verdict) == ("present", "good")
    assert measure_sky_error(scene, get_flux(result.clean), np.s_[:, ~is_dark]) < 0.2
    assert abs(get_flux(result.clean)[:, is_dark].mean()) < 0.03 * scene.sky.mean()


@pytest.mark.parametrize("transmission", [0.001, 0.5])
def test_dark_ends_of_a_slit_are_not_taken_for_the_sky(transmission):
    is_dark = np.abs(np.arange(80) - 39.5) > 30
    throughput = np.where(is_dark, transmission, 1)[:, None]
    scene = illuminate(long_slit(80, wavelength=FIBRE_GRID), throughput)
    result = run_scene(scene, is_sky="auto")
    assert not result.notes
    assert measure_sky_error(scene, get_flux(result.clean), ~is_dark) < 0.25


def test_dark_rows_without_sky_lines_give_a_warning():
    no_lines = Airglow(np.ones(1), np.ones(1), np.zeros(1, int))
    scene = long_slit(60, wavelength=np.linspace(4500, 5000, 400), airglow=no_lines)
    is_dark = np.abs(np.arange(60) - 29.5) > 22
    scene = illuminate(scene, np.where(is_dark, 0.001, 1)[:, None])
    with pytest.warns(sa.SkySubtractionWarning, match="27% of the spectra are much darker"):
        result = run_scene(scene, is_sky="auto")
    assert measure_sky_error(scene, get_flux(result.clean), ~is_dark) < 0.25


@pytest.mark.parametrize("seed", range(2))
def test_one_sky_line_gives_the_throughput_of_the_continuum(seed):
    grid = np.linspace(5450, 5800, 440)
    scene = lamost_like(80, 30, wavelength=grid, throughput_scatter=0.1, seed=seed)
    scene = replace_flux(
        scene, scene.flux - scene.source + scene.source.mean(axis=1, keepdims=True)
    )
    errors = [
        (sky - scene.sky)[~scene.is_sky][:, np.abs(grid - 5577) > 30].mean(axis=1)
        for sky in (get_flux(run_scene(scene).sky), np.median(scene.flux[scene.is_sky], axis=0))
    ]
    assert compute_rms(errors[0]) < 0.8 * compute_rms(errors[1])
