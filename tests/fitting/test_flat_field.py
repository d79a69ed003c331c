"""Stripes, and the faint wings of sources."""

from dataclasses import replace

import numpy as np
import pytest

import skyaffiliate as sa
from benchmarks import joint as figures
from skyaffiliate.simulate import deep_field

from ..helpers import (
    get_cube_scene,
    get_flux,
    measure_kept_flux,
    replace_flux,
    run_scene,
    with_source,
)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("subtracted", [False, True])
def test_stripes_are_removed_from_the_white_light_image(seed, subtracted):
    stripe_rms = figures.measure_stripes(seed, subtracted)
    assert stripe_rms["after"] < 1.5 < 4 < stripe_rms["before"]


@pytest.mark.parametrize("seed", range(3))
def test_a_gradient_across_the_stripes_of_a_subtracted_cube_stays(seed):
    scene = deep_field(1, seed=seed)[0]
    mean = scene.sky.mean(axis=(1, 2), keepdims=True)
    scene, light = (
        replace_flux(scene, scene.flux - mean),
        np.linspace(0, 3, 60)[:, None] + 0 * scene.flux,
    )
    loss = get_flux(run_scene(replace_flux(scene, scene.flux + light)).sky) - get_flux(
        run_scene(scene).sky
    )
    assert abs(loss[:, 40:].mean()) < 0.1 * light[:, 40:].mean()


@pytest.mark.parametrize("seed", range(3))
def test_the_mask_grows_over_a_quasars_wings(seed):
    scene = get_cube_scene((60, 60), seed=seed)
    radius = np.hypot(*(np.indices((60, 60)) - 30))
    quasar = 3000 * (1 + (radius / 3.5) ** 2) ** -2.5 + 0 * scene.flux
    loss = get_flux(run_scene(with_source(scene, quasar)).sky) - get_flux(run_scene(scene).sky)
    ring = (radius > 12) & (radius < 20)
    assert loss[:, ring].sum() / quasar[:, ring].sum() == pytest.approx(0, abs=0.08)


@pytest.mark.filterwarnings("ignore::skyaffiliate.SkySubtractionWarning")
def test_an_ultra_diffuse_galaxy_is_kept():
    radius = np.hypot(*(np.indices((60, 60)) - 30))
    kept_fractions = []
    for scene in (get_cube_scene((60, 60), seed=seed) for seed in range(4)):
        galaxy = 1.6 * np.exp(-1.68 * radius / 8) * (radius < 16) + 0 * scene.flux
        kept_fractions.append(measure_kept_flux(scene, galaxy, mirror=True))
    assert np.mean(kept_fractions) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_edge_gradient_warning_states_amplitude(seed):
    scene = get_cube_scene((60, 60), seed=seed)
    light = 1.6 * np.exp(-np.arange(60) / 40) + 0 * scene.flux
    with pytest.warns(sa.SkySubtractionWarning, match=r"at least \d\.\d+% of the sky"):
        run_scene(replace(scene, flux=(scene.flux + light).astype("f4")))
