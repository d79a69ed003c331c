"""The wavelength offset and the width of the sky lines, and their mask."""

from dataclasses import replace

import astropy.units as u
import numpy as np
import pytest

import skyaffiliate as sa
from skyaffiliate.numerics.grids import convert_air_to_vacuum
from skyaffiliate.simulate import Airglow

from ..helpers import RED, build_spectrum, get_cube_scene, get_fibre_scene, replace_flux

SCENE = get_cube_scene((16, 16))


def run_on_grid(wavelength):
    return sa.subtract_sky(replace(SCENE, wavelength=wavelength).data, full_output=True)


@pytest.mark.parametrize("offset", [-0.4, 0, 3])
def test_offset_and_width_along_the_spectrum(offset):
    table = run_on_grid(RED + offset).line_calibration
    assert len(table) >= 3
    np.testing.assert_allclose(table["offset"].to_value(u.AA), offset, atol=0.05 * 1.25)
    np.testing.assert_allclose(table["fwhm"].to_value(u.AA), 2.5, rtol=0.05)
    assert np.all(np.abs(table["offset"] - offset * u.AA) < 3 * table["offset_error"])


@pytest.mark.parametrize(
    ("wavelength", "cause"),
    [
        (RED + 0.3, None),
        (convert_air_to_vacuum(RED), "fits wavelengths in vacuum"),
        (RED * (1 - 28 / 3e5), "A barycentric correction"),
        (RED - 3, "Neither"),
    ],
)
def test_summary_explains_an_offset_over_half_a_channel(wavelength, cause):
    text = run_on_grid(wavelength).summary().get("Wavelength offset")
    assert cause in text if cause else text is None


def test_medium_that_is_not_stated_is_the_one_that_fits():
    scene = get_fibre_scene()
    data = build_spectrum(scene.flux, convert_air_to_vacuum(scene.wavelength))
    table = sa.subtract_sky(data, is_sky=scene.is_sky, full_output=True).line_calibration
    assert table.meta["medium"] == "vacuum"
    assert abs(np.median(table["offset"])) < 0.1 * u.AA


def test_table_is_empty_without_catalogued_lines():
    unlisted = sa.simulate.muse_like(
        (16, 16), wavelength=RED, density=0, airglow=Airglow.paranal().stretched(1.013)
    )
    for scene in unlisted, replace_flux(SCENE, SCENE.flux - SCENE.sky):
        assert len(sa.subtract_sky(scene.data, full_output=True).line_calibration) == 0


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("step", [1, -1])
def test_mask_is_in_the_order_of_the_input(step, as_list):
    scene = get_fibre_scene()
    data = build_spectrum(scene.flux[:, ::step], scene.wavelength[::step])
    data = [data[row] for row in range(len(scene.flux))] if as_list else data
    mask = sa.subtract_sky(data, is_sky=scene.is_sky, full_output=True).sky_line_mask
    sky = scene.sky.mean(axis=0)[::step]
    assert mask[sky > 3 * np.quantile(sky, 0.2)].all()
    assert mask[sky < np.quantile(sky, 0.2)].mean() < 0.1
