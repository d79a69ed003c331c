"""The whole estimator: what it keeps of a line, and its continuity."""

import astropy.units as u
import numpy as np
import pytest
from specutils import Spectrum

import skyaffiliate as sa

from ..helpers import (
    compute_rms,
    get_cube_scene,
    get_fibre_scene,
    get_flux,
    replace_flux,
    subtract_scene_sky,
)
from .helpers import prepare_scene

SCENES = {
    "fibres": lambda: get_fibre_scene(seed=0),
    "cube": lambda: get_cube_scene((20, 22), seed=0),
}


@pytest.mark.parametrize(
    ("significance", "max_loss"), [(2, 0.05), (20, 0.015)], ids=["faint", "bright"]
)
@pytest.mark.parametrize("kind", SCENES)
def test_flux_added_to_a_window_is_not_taken_for_sky(kind, significance, max_loss):
    """The line has the profile of the strongest sky line, under which it lies.

    It still changes the weights of the other windows, so the sky is not exactly the same.
    """
    scene = SCENES[kind]()
    overview = prepare_scene(scene).overview
    windows = overview.windows
    in_window = windows.window_index == windows.reduce_sum(overview.lines).argmax()
    if kind == "fibres":
        region = np.argmin(np.where(scene.is_sky, np.inf, scene.source.mean(axis=1))), in_window
    else:
        region = in_window, 9, 12
    added_flux = significance * np.sqrt(scene.variance[region].sum())
    flux = scene.flux.copy()
    flux[region] += added_flux * overview.lines[in_window] / overview.lines[in_window].sum()
    model = sa.TemplateSkySubtractor().fit(scene.data, is_sky=scene.is_sky)
    before, after = (
        get_flux(model.apply(x.data).sky)[region] for x in (scene, replace_flux(scene, flux))
    )
    assert abs((after - before).sum()) < max_loss * added_flux


MASK_JUMPS = pytest.mark.xfail(reason="a source at the threshold enters the mask", strict=False)


@pytest.mark.parametrize(
    ("kind", "has_fixed_mask"),
    [("fibres", False), ("cube", True), pytest.param("cube", False, marks=MASK_JUMPS)],
)
def test_small_noise_changes_the_result_little(kind, has_fixed_mask):
    scene = SCENES[kind]()
    inputs = {}
    if has_fixed_mask:
        inputs["method"] = sa.ZAPSkySubtractor(auto_mask=False)
        inputs["source_mask"] = sa.ZAPSkySubtractor().run(scene.data).source_mask
    sigma = np.sqrt(scene.variance)
    perturbation = 1e-3 * sigma * np.random.default_rng(0).normal(size=sigma.shape)
    perturbed = replace_flux(scene, scene.flux + perturbation)
    change = (
        subtract_scene_sky(perturbed, **inputs) - subtract_scene_sky(scene, **inputs) - perturbation
    )
    assert compute_rms(change / sigma) < 0.01


def measure_reorientation_change(scene, reorient):
    """Return the rms change of the sky, over the noise, if the cube is given in another layout."""

    def estimate_sky(flux):
        data = Spectrum(flux * u.count, scene.wavelength * u.AA, spectral_axis_index=0)
        return get_flux(sa.ZAPSkySubtractor().run(data).sky)

    difference = reorient(estimate_sky(reorient(scene.flux).copy())) - estimate_sky(scene.flux)
    return compute_rms(difference / np.sqrt(scene.variance))


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    "reorient", [lambda cube: cube[:, ::-1, ::-1], lambda cube: cube.mT], ids=["flip", "transpose"]
)
def test_flipping_or_transposing_a_cube_changes_the_result_little(reorient, seed):
    assert measure_reorientation_change(get_cube_scene((21, 22), seed=seed), reorient) < 0.02


def test_cold_pixels_do_not_change_the_sky_of_their_spectrum():
    scene = SCENES["fibres"]()
    row = np.flatnonzero(~scene.is_sky)[scene.source[~scene.is_sky].mean(axis=1).argmin()]
    flux = scene.flux.copy()
    channel = scene.sky[row].argmin()
    flux[row, channel] = -flux.shape[1] * np.median(scene.sky)
    change = (subtract_scene_sky(replace_flux(scene, flux)) - subtract_scene_sky(scene))[
        row
    ] / np.sqrt(scene.variance[row])
    assert compute_rms(np.delete(change, channel)) < 0.15


def test_a_dim_column_does_not_change_the_sky_under_a_star_beside_it():
    scene = get_cube_scene((24, 26), seed=0)
    light = scene.source.mean(axis=0)
    column = np.unravel_index(light.argmax(), light.shape)[1]
    flux = scene.flux.copy()
    flux[:, :, column] *= 0.4
    is_measured = (light > 0.1 * light.max()) & (np.arange(26) != column)
    change = (subtract_scene_sky(replace_flux(scene, flux)) - subtract_scene_sky(scene))[
        :, is_measured
    ]
    assert abs(change.mean()) < 0.005 * np.median(scene.sky)
