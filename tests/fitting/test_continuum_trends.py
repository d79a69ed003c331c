"""Spatial trends of the sky's continuum."""

import numpy as np
import pytest

from skyaffiliate.core.estimate import Table
from skyaffiliate.fitting.continuum_trends import fit_continuum_trends

from ..helpers import compute_rms, evaluate_gaussian, get_fibre_scene, replace_flux
from .fields import prepare_scene


def test_a_line_off_the_airglow_gets_no_trend():
    scene = get_fibre_scene(40, 14)
    mean_sky = scene.sky.mean(axis=0)
    channel = np.convolve(mean_sky, np.ones(41), "same")[60:-60].argmin() + 60
    line = 5 * evaluate_gaussian(np.arange(mean_sky.size), channel, 2)
    light = np.outer(np.linspace(0, 8, 40), 1 + line)
    noise = np.random.default_rng(0).normal(size=light.shape) * np.sqrt(mean_sky)
    field = prepare_scene(replace_flux(scene, mean_sky + light + noise))
    trend = fit_continuum_trends(field, Table.of(40, mean_sky)).trends()
    change = trend[-1] - trend[0]
    assert np.median(change) == pytest.approx(8, rel=0.2)
    assert abs(change[channel] - np.median(change)) < 0.15 * 40


def test_slope_along_the_slit_is_predicted_for_the_object_fibres():
    scene = get_fibre_scene(40, 14)
    expected = np.outer(np.linspace(-20, 20, 40), np.linspace(0.5, 1, scene.wavelength.size))
    expected -= expected[scene.is_sky].mean(axis=0)
    mean_sky = scene.sky.mean(axis=0)
    noise = np.random.default_rng(0).normal(0, 5, expected.shape)
    field = prepare_scene(replace_flux(scene, mean_sky + expected + noise))
    trend = fit_continuum_trends(field, Table.of(40, mean_sky)).trends()
    assert compute_rms((trend - expected)[~scene.is_sky]) < 0.15 * compute_rms(expected)


@pytest.mark.parametrize(("step_sigma", "warning_count"), [(0, 0), (3, 1)])
def test_a_step_between_two_sky_fibres_gives_a_warning(step_sigma, warning_count):
    scene = get_fibre_scene(80, 20)
    sky_rows = np.flatnonzero(scene.is_sky)
    gap = 5 + np.diff(sky_rows)[5:-5].argmax()
    mean_sky = scene.sky.mean(axis=0)
    z = np.random.default_rng(0).normal(size=scene.flux.shape)
    z[sky_rows[gap] + 2 :, : z.shape[1] // 2] -= step_sigma
    z[sky_rows[gap] + 2 :, z.shape[1] // 2 :] += step_sigma
    field = prepare_scene(
        replace_flux(scene, mean_sky + z * np.sqrt(scene.variance[scene.is_sky][0]))
    )
    warnings = fit_continuum_trends(field, Table.of(80, mean_sky)).warnings
    assert len(warnings) == warning_count
    assert all(f"rows {sky_rows[gap] + 1}-{sky_rows[gap + 1] - 1}" in text for text in warnings)
