"""Whether a result says that it can be trusted, and how much flux it keeps."""

import inspect
import pickle
import warnings

import astropy.units as u
import numpy as np
import pytest
from matplotlib.figure import Figure

import skyaffiliate as sa
from skyaffiliate.diagnostics import plot_mean_residual, score
from skyaffiliate.diagnostics.injection import SOURCE_SIGMAS, build_line_profile
from skyaffiliate.subtractors.keywords import NAMES

from ..helpers import (
    ALL,
    build_gaussian_image,
    get_cube_scene,
    get_fibre_scene,
    get_flux,
    replace_flux,
    run_scene,
)


@pytest.fixture(autouse=True)
def _no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sa.SkySubtractionWarning)
        yield


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "make",
    [lambda seed: get_cube_scene(density=1.0, seed=seed), lambda seed: get_fibre_scene(seed=seed)],
    ids=["cube", "fibres"],
)
def test_an_ordinary_exposure_is_good(make, seed):
    verdict = run_scene(make(seed)).verdict
    assert verdict == "good"
    assert verdict.reason.endswith(".")
    assert pickle.loads(pickle.dumps(verdict)).reason == verdict.reason


@pytest.mark.parametrize("name", ["template", "median"])
@pytest.mark.parametrize("seed", range(3))
def test_one_sky_fibre_is_not_good_and_its_error_is_shown(name, seed):
    scene = get_fibre_scene(seed=seed)
    result = run_scene(scene, ALL[name], is_sky=np.flatnonzero(scene.is_sky)[:1])
    assert result.verdict != "good"
    assert result.sky_error > min(score(scene, result.clean)["on_lines"], 0.7)


@pytest.mark.parametrize("seed", range(3))
def test_the_error_of_a_very_deep_exposure_is_not_hidden_in_its_noise(seed):
    scene = get_fibre_scene(100, 50, seed=seed, continuum=1e6)
    result = run_scene(scene, uncertainty=scene.uncertainty)
    true = score(scene, result.clean)["on_lines"]
    assert true / 2 < result.sky_error < 1.5 * true


def test_a_method_that_takes_a_galaxy_for_sky_is_bad():
    scene = get_cube_scene()
    galaxy = 30 * build_gaussian_image(scene.flux.shape[1:], (18, 20), 3)
    result = run_scene(
        replace_flux(scene, scene.flux + galaxy),
        source_mask=galaxy < 15,
        method=sa.MedianSkySubtractor(auto_mask=False),
    )
    loss = 1 - np.sum(get_flux(result.clean).mean(axis=0) * galaxy) / np.sum(galaxy**2)
    assert loss > 0.2
    assert result.verdict == "bad"


def test_counts_in_the_summary_add_up():
    scene = get_fibre_scene()
    flux = scene.flux.copy()
    rejected = np.flatnonzero(scene.is_sky)[3]
    flux[rejected] += 2000
    result = run_scene(replace_flux(scene, flux))
    assert result.summary()["Spectra"] == (
        "60 rows: 9 blank, 50 not used as sky, 1 rejected or without data"
    )
    assert result.quality["is_sky"].sum() == 9
    mean_residual = plot_mean_residual(result, ax=Figure().add_subplot()).lines[0].get_ydata()
    assert abs(np.median(mean_residual)) < 5
    assert "Sky fibres left out" in repr(result)
    assert "Sky fibres left out" not in result._repr_html_()


@pytest.mark.parametrize(("name", "kinds"), [("zap", list(SOURCE_SIGMAS)), ("zap2", ["compact"])])
def test_flux_kept_agrees_with_lines_added_elsewhere(name, kinds):
    scene, rng = get_cube_scene((40, 44)), np.random.default_rng(5)
    result = run_scene(scene, ALL[name])
    table, sky = result.flux_kept, get_flux(result.sky)
    for kind in kinds:
        measured = []
        for wavelength in table["wavelength"].to_value(u.AA):
            line = build_line_profile(result._field, np.abs(scene.wavelength - wavelength).argmin())
            image = build_gaussian_image((40, 44), rng.uniform(8, 32, 2), SOURCE_SIGMAS[kind])
            added = line[:, None, None] * image * (image > 0.02)
            other = get_flux(run_scene(replace_flux(scene, scene.flux + added), ALL[name]).sky)
            measured.append(1 - (other - sky)[added > 0].sum(dtype=float) / added.sum())
        assert np.mean(table[kind]) == pytest.approx(np.mean(measured), abs=0.03)
    assert np.all(table["filling"] < 0.1)


def test_flux_kept_of_fibres():
    table = run_scene(get_fibre_scene()).flux_kept
    assert table["on_sky_line"].any()
    assert np.all(np.diff(table["wavelength"]) > 0)
    assert np.mean(table["compact"]) == pytest.approx(1, abs=0.03)
    assert np.mean(table["extended"]) == pytest.approx(1, abs=0.03)
    assert np.all(np.abs(table["filling"]) < 0.1)


@pytest.mark.parametrize(
    "function",
    [
        sa.subtract_sky,
        sa.subtract_jointly,
        sa.compare,
        sa.SkySubtractor.run,
        sa.SkySubtractor.__call__,
    ],
)
def test_public_functions_spell_out_and_document_every_input(function):
    parameters = inspect.signature(function).parameters
    assert set(NAMES) <= set(parameters)
    assert all(name in function.__doc__ for name in set(parameters) - {"self"})
    assert "{" not in function.__doc__.split("Examples")[0].replace('{"present"', "")
