"""The choice of sky spectra, as users meet it on slits and on real files."""

from functools import cache

import numpy as np
import pytest

import skyaffiliate as sa
from benchmarks.real_data.dataset import build_input, get_flux_view
from benchmarks.real_data.observations import OBSERVATIONS_BY_NAME, load_observation
from skyaffiliate.simulate import long_slit

from ..helpers import (
    FIBRE_GRID,
    allow_warnings,
    evaluate_gaussian,
    find_real_data,
    get_flux,
    run_scene,
    with_source,
)

SLIT = long_slit(100, wavelength=FIBRE_GRID, peak=0)
SKY = SLIT.sky.mean(axis=0)
ON_LINE = int(SKY.argmax())
OFF_LINE = int(np.convolve(SKY, np.ones(41), "same")[60:-60].argmin()) + 60


@cache
def estimate_blank_sky():
    return get_flux(run_scene(SLIT, is_sky="auto").sky)


def measure_kept_flux(source):
    """Return the fraction of ``source`` that is kept when the sky rows are found."""
    removed = (
        get_flux(run_scene(with_source(SLIT, source), is_sky="auto").sky) - estimate_blank_sky()
    )
    region = source > 0.05 * source.max()
    return 1 - removed[region].sum() / source[region].sum()


def build_line(channel):
    return np.sqrt(SKY[channel]) * evaluate_gaussian(np.arange(SKY.size), channel, 2)


@pytest.mark.parametrize("peak", [2, 8, 100])
@pytest.mark.parametrize("channel", [ON_LINE, OFF_LINE], ids=["on", "off"])
def test_a_line_without_continuum_is_kept(channel, peak):
    source = np.outer(peak * evaluate_gaussian(np.arange(100), 30, 2), build_line(channel))
    assert measure_kept_flux(source) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("peak", [5, 30])
def test_a_nebula_along_the_whole_slit_is_kept(peak):
    source = np.outer(peak * (1 + 0.5 * np.sin(np.arange(100) / 9)), build_line(OFF_LINE))
    assert measure_kept_flux(source) == pytest.approx(1, abs=0.05)


def test_a_nebula_on_a_sky_line_gives_a_warning_with_its_size():
    profile = SKY[ON_LINE] * evaluate_gaussian(np.arange(SKY.size), ON_LINE, 1.2)
    source = np.outer(1 + np.sin(np.arange(100) / 9), profile)
    is_sky = np.arange(100) % 2 == 0
    with pytest.warns(sa.SkySubtractionWarning, match=r"varies by \d+%.* times the noise"):
        run_scene(with_source(SLIT, source), is_sky=is_sky)


def test_a_uniform_line_that_the_catalogue_lacks_is_sky():
    assert abs(measure_kept_flux(np.outer(np.full(100, 30), build_line(OFF_LINE)))) < 0.02


def subtract_observation(name, **inputs):
    find_real_data("slits")
    dataset = load_observation(OBSERVATIONS_BY_NAME[name])
    return dataset, get_flux_view(sa.subtract_sky(build_input(dataset, 0), **inputs))


def test_real_fibres_get_no_false_absorption_from_a_galaxy():
    dataset, clean = subtract_observation("koala_red", is_sky="auto")
    on_line = np.abs(dataset.wavelength - 6639.3) < 6
    continuum = np.nanmedian(clean[:, np.abs(dataset.wavelength - 6530) < 60], axis=1)
    flux = (clean[:, on_line] - continuum[:, None]).sum(axis=1)
    assert np.nanmin(flux / np.sqrt(dataset.variance[:, on_line].sum(axis=1))) > -6


@allow_warnings("has no blank sky")
def test_a_real_galaxy_that_fills_a_subtracted_slit_keeps_its_continuum():
    dataset, clean = subtract_observation("deimos_1254", is_sky="auto")
    assert 0.99 < np.nanmean(clean[12:22]) / np.nanmean(dataset.flux[12:22]) < 1.2


@pytest.mark.parametrize("name", ["nirspec_1", "nirspec_3"])
@allow_warnings("BARSHADOW", "much darker than")
def test_a_real_slitlet_with_dark_ends_loses_its_background(name):
    dataset, clean = subtract_observation(name, is_sky="auto")
    assert abs(np.nanmedian(clean[6:20])) < 0.1 * np.nanmedian(dataset.flux[6:20])


def test_a_real_cube_that_is_half_blank_is_cleaned_without_a_warning():
    [path] = find_real_data("cubes/koala_pox4_grid_2.fits")
    result = sa.ZAPSkySubtractor().run(sa.read(path))
    assert (result.verdict, result.notes) == ("good", ())


@pytest.mark.parametrize("sky_state", [None, "subtracted"])
@allow_warnings("has no blank sky")
def test_an_archived_spectrum_needs_no_sky_fibre(sky_state):
    exposure = sa.read(find_real_data("fibres/lamost_B6212/*.fits")[0])
    clean = get_flux(sa.subtract_sky(exposure, sky_state=sky_state))
    assert np.nanmean(clean) == pytest.approx(np.nanmean(get_flux(exposure)), rel=0.01)


def test_cosmic_rays_in_seven_real_sky_fibres_do_not_reach_the_others():
    is_sky = np.isin(np.arange(82), OBSERVATIONS_BY_NAME["sparsepak"].sky_fibres)
    dataset, clean = subtract_observation("sparsepak", is_sky=is_sky)
    is_quiet = dataset.wavelength < 5100
    z = clean[:, is_quiet] / np.sqrt(np.nanmedian(dataset.variance[:, is_quiet], axis=0))
    z -= np.nanmedian(z, axis=1, keepdims=True)
    assert np.nanmax(np.nanmedian(np.abs(z), axis=0)) < 3
