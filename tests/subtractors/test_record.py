"""What a saved model remembers of the exposure that it was made for."""

from pathlib import Path

import astropy.units as u
import numpy as np
import pytest
from astropy.io import fits

import skyaffiliate as sa
from skyaffiliate.cli import main

from ..files import CUBE, FIBRES, GRID, make_fibre_table, make_image_hdu, write_file
from ..helpers import (
    RED,
    allow_warnings,
    compute_rms,
    get_cube_scene,
    get_fibre_scene,
    get_flux,
    replace_flux,
)


@pytest.mark.parametrize(
    "options", ["--lines-only", "--offset-scale 1.11", "--protect 7790:7800", "--mask mask.fits"]
)
@allow_warnings("continuum comes from the offset")
def test_model_of_an_offset_run_gives_the_same_output_again(options):
    CUBE.write("target.fits")
    offset = get_cube_scene((16, 18), wavelength=tuple(CUBE.wavelength), seed=5)
    replace_flux(offset, 0.9 * offset.flux).write("offset.fits")
    fits.writeto("mask.fits", np.eye(16, 18))
    fit = f"--offset-sky offset.fits --save-model model.fits {options}"
    assert main(f"subtract target.fits -o first.fits {fit}".split()) == 0
    assert main(["subtract", "target.fits", "-o", "again.fits", "--model", "model.fits"]) == 0
    np.testing.assert_array_equal(fits.getdata("again.fits"), fits.getdata("first.fits"))


def test_sky_fibres_of_the_fit_override_those_of_the_file():
    fibres = make_fibre_table("FIBRES", "TYPE", "S", "P")
    exposure = sa.read(write_file(make_image_hdu(FIBRES.flux, None, GRID), fibres))
    method, rows = sa.TemplateSkySubtractor(), np.flatnonzero(FIBRES.is_sky)[:6]
    actual = method.fit(exposure, is_sky=rows).apply(exposure)
    np.testing.assert_array_equal(actual.source_mask, method.run(exposure, is_sky=rows).source_mask)


def run_with_offset():
    scene, offset = (get_fibre_scene(20, 6, wavelength=tuple(RED[540:620]), seed=n) for n in (1, 2))
    result = sa.TemplateSkySubtractor().run(
        scene.data,
        offset_sky=offset.data[np.flatnonzero(offset.is_sky), :],
        offset_scale=0.5,
        protect=[(7900 * u.AA, 7905 * u.AA)],
    )
    return scene, result


def test_stored_target_of_format_4_still_opens():
    """The sample is the model of `run_with_offset`."""
    scene, expected = run_with_offset()
    model = sa.SkyModel.read(Path(__file__).parents[1] / "data/model-v4-target.fits.gz")
    actual = model.apply(scene.data)
    assert (
        compute_rms((get_flux(actual.clean) - get_flux(expected.clean)) / np.sqrt(scene.variance))
        < 0.3
    )
    assert "as given by offset_scale" in actual.summary()["Remarks"]
