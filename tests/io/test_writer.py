"""What is written: valid FITS of every kind, with nothing stale left unmentioned."""

import warnings
from pathlib import Path

import astropy.units as u
import numpy as np
import pytest
from astropy.io import fits

import skyaffiliate as sa
from skyaffiliate.cli import main

from ..files import CUBE, assert_valid_fits, clean_file, make_image_hdu, write_cube_file, write_file
from ..helpers import get_cube_scene, get_flux, measure_sky_error

HEADER = dict(CUBE._build_header())


def test_fpacked_primary_array_becomes_a_valid_extension():
    primary_header = make_image_hdu(CUBE.flux, None, HEADER).header
    write_file(make_image_hdu(None), fits.CompImageHDU(CUBE.flux, primary_header))
    assert "ZSIMPLE" in fits.getheader("in.fits", 1, disable_image_compression=True)
    assert measure_sky_error(CUBE, clean_file()[1].data) < 0.3


def test_every_output_of_the_command_is_valid_fits():
    write_cube_file()
    extras = "--skycube sky.fits.gz --varcurve curve.fits --save-model model.fits"
    assert main(f"subtract in.fits -o out.fits {extras}".split()) == 0
    get_cube_scene((16, 18), wavelength=tuple(CUBE.wavelength), seed=5).write("other.fits")
    joint = "subtract in.fits other.fits --joint --output-dir joint"
    assert main(joint.split()) == 0
    for name in (
        "out.fits",
        "sky.fits.gz",
        "curve.fits",
        "model.fits",
        "joint/in.fits",
    ):
        assert_valid_fits(name)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_range_cards_are_renewed(is_loaded):
    exposure = sa.read(write_cube_file(DATAMIN=5.0, DATAMAX=1e6))
    clean = sa.subtract_sky(exposure)
    if is_loaded:
        assert "DATAMAX" not in clean.data.header
    clean.write("out.fits")
    for name in "DATA", "STAT":
        data, header = fits.getdata("out.fits", name, header=True)
        assert (header["DATAMIN"], header["DATAMAX"]) == pytest.approx((data.min(), data.max()))


def test_stale_white_light_image_is_mentioned():
    write_cube_file(make_image_hdu(CUBE.flux.mean(axis=0), "WHITE"))
    result = sa.ZAPSkySubtractor().run(sa.read("in.fits"))
    assert "stale if made from the flux: HDU 3 (WHITE)" in result.summary()["Remarks"]


def test_failed_checksum_is_one_minor_note():
    with fits.open(write_cube_file(), memmap=False) as hdus:
        hdus.writeto("good.fits", checksum=True)
    Path("in.fits").write_bytes(Path("good.fits").read_bytes().replace(b"conforms", b"Conforms"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", sa.SkySubtractionWarning)
        result = sa.ZAPSkySubtractor().run(sa.read("in.fits"))
        result.clean.write("out.fits")
        result.sky.write("sky.fits")
    [note] = [str(x.message) for x in caught if x.category is sa.SkySubtractionWarning]
    assert note.startswith("Minor: in.fits fails its checksum")
    assert (result.notes, result.verdict) == ((note,), "good")
    with pytest.warns(sa.SkySubtractionWarning, match="fails its checksum"):
        sa.read("in.fits").write("copy.fits")


def test_cube_as_a_spectrum_has_uncertainty_mask_wcs_and_native_byte_order():
    flags = np.zeros(CUBE.flux.shape, "u1")
    flags[9, 3, 4] = 1
    exposure = sa.read(write_cube_file(make_image_hdu(flags, "DQ")))
    for item in exposure, sa.subtract_sky(exposure):
        spectrum = item.to_spectrum()
        np.testing.assert_array_equal(spectrum.flux.value, get_flux(item))
        np.testing.assert_array_equal(spectrum.uncertainty.array, item.uncertainty.array)
        np.testing.assert_array_equal(spectrum.mask, flags == 1)
        np.testing.assert_allclose(spectrum.spectral_axis.to_value(u.AA), CUBE.wavelength)
        corners = [data.wcs.celestial.pixel_to_world(17, 15) for data in (spectrum, item.data)]
        assert corners[0].separation(corners[1]) < 1 * u.mas
        assert spectrum.flux.dtype.isnative
        assert spectrum.uncertainty.array.dtype.isnative
