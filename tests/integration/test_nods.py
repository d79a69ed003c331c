"""Differences of two exposures, with negative objects and residuals of either sign."""

import numpy as np
import pytest

from skyaffiliate.diagnostics import score
from skyaffiliate.simulate import nod_pair

from ..helpers import allow_warnings, get_flux, measure_sky_error, run_scene

GRID = 15_000 + 2.0 * np.arange(700)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", [120, (30, 32)], ids=["slit", "cube"])
def test_both_objects_keep_their_flux(shape, seed):
    a, b = nod_pair(shape, seed=seed, wavelength=GRID, airglow_change=0.1)
    scene = a - b
    result = run_scene(scene, uncertainty=scene.uncertainty if seed % 2 else None)
    clean = get_flux(result.clean)
    assert (result.sky_state, result.notes) == ("subtracted", ())
    assert measure_sky_error(scene, clean) < min(0.3, 0.2 * measure_sky_error(scene, scene.flux))
    residual, between = clean - scene.flux + scene.sky, a.sky < 2 * np.quantile(a.sky, 0.1)
    for one in a, b:
        core = one.source > 0.2 * one.source.max(
            axis=0 if clean.ndim == 2 else (1, 2), keepdims=True
        )
        core &= between
        assert abs(residual[core].sum() / one.source[core].sum()) < 0.01
    assert set(score(scene, clean)) >= {"between_lines", "bright_bias"}


@allow_warnings("Sky fibres left out")
def test_negative_dead_fibre_is_not_classified_as_nod():
    scene = nod_pair(wavelength=GRID)[0]
    scene.flux[:3] = np.random.default_rng(0).normal(-300, 4, (3, GRID.size))
    assert run_scene(scene).sky_state == "present"
