"""The variance that ``uncertainty="auto"`` returns."""

import astropy.units as u
import numpy as np
import pytest
from astropy.io import fits
from specutils import Spectrum

import skyaffiliate as sa
from skyaffiliate.cli import main

from ..files import assert_valid_fits
from ..helpers import (
    RED,
    build_gaussian_image,
    build_spectrum,
    evaluate_gaussian,
    get_cube_scene,
    get_fibre_scene,
    with_source,
)

STAR = evaluate_gaussian(np.arange(60), 30, 1.5)[:, None] * np.full(RED.size, 20_000.0)
SLIT = with_source(sa.simulate.long_slit(60, wavelength=RED), STAR)


def assert_true_variance(actual, expected, *selections):
    for selection in selections:
        assert np.median((actual / expected)[selection]) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(("step", "unit"), [(1, 1), (-1, 1e-20)])
def test_variance_includes_the_photon_noise_of_a_star(step, unit):
    data = build_spectrum(unit * SLIT.flux[:, ::step].astype(float), RED[::step])
    clean = sa.subtract_sky(data, is_sky="auto", uncertainty="auto")
    assert SLIT.variance[30].mean() > 10 * SLIT.variance[2].mean()
    assert_true_variance(clean.uncertainty.array[:, ::step] / unit**2, SLIT.variance, 2, 26, 30)
    np.testing.assert_array_equal(clean.flux, sa.subtract_sky(data, is_sky="auto").flux)


def test_gain_follows_a_flux_calibration():
    response = np.linspace(1, 3, RED.size)
    clean = sa.subtract_sky(
        build_spectrum(SLIT.flux * response, RED), is_sky="auto", uncertainty="auto"
    )
    ratio = clean.uncertainty.array[30] / (SLIT.variance[30] * response**2)
    np.testing.assert_allclose(np.median(ratio.reshape(2, -1), axis=1), 1, atol=0.25)


def test_variance_includes_the_photon_noise_of_a_line():
    scene = get_cube_scene((16, 18))
    channel = int(np.argmin(scene.sky[50:-50, 0, 0])) + 50
    line = (
        5000
        * evaluate_gaussian(np.arange(RED.size), channel, 1.5)[:, None, None]
        * build_gaussian_image((16, 18), (8, 9), 1.5)
    )
    scene = with_source(scene, line)
    result = sa.subtract_sky(scene.data, uncertainty="auto", full_output=True)
    assert result.uncertainty.unit == u.ct**2
    assert_true_variance(result.uncertainty.array, scene.variance, line > 1000, line < 1)


def test_list_with_its_own_grids_gets_a_variance_for_each_spectrum():
    scene = get_fibre_scene(own_grids=True)
    rows = zip(scene.flux, scene.wavelength, strict=True)
    data = [Spectrum(flux * u.ct, grid * u.AA) for flux, grid in rows]
    clean = sa.subtract_sky(data, is_sky=scene.is_sky, uncertainty="auto")
    assert_true_variance(np.array([x.uncertainty.array for x in clean]), scene.variance, ...)


def test_file_gains_an_extension_that_is_read_back():
    cards = {"CTYPE1": "WAVE", "CUNIT1": "Angstrom", "CRVAL1": RED[0], "CRPIX1": 1, "CDELT1": 1.25}
    fits.writeto("in.fits", SLIT.flux, fits.Header(cards))
    options = ["--sky-fibres", "auto", "--uncertainty", "auto"]
    assert main(["subtract", "in.fits", "-o", "out.fits", *options]) == 0
    assert_valid_fits("out.fits")
    stored = sa.read("out.fits").uncertainty.array
    assert_true_variance(stored, SLIT.variance, 2, 30)
    clean = sa.subtract_sky(sa.read("in.fits"), is_sky="auto", uncertainty="auto")
    np.testing.assert_array_equal(clean.data.uncertainty.array, stored)


def test_variance_that_the_data_has_is_kept_and_other_text_is_refused():
    data = build_spectrum(SLIT.flux, RED, 2 * SLIT.variance)
    clean = sa.subtract_sky(data, is_sky="auto", uncertainty="auto")
    assert_true_variance(clean.uncertainty.array, 2 * SLIT.variance, ...)
    with pytest.raises(sa.SkySubtractionError, match="got 'measure'"):
        sa.subtract_sky(data, is_sky="auto", uncertainty="measure")
