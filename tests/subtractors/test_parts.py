"""Flats and masks for files with several arms or IFUs."""

from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits

import skyaffiliate as sa

from ..files import CUBE, FIBRES, GRID, make_image_hdu, write_file
from ..helpers import get_flux

FLATS = 1 + np.random.default_rng(0).normal(0, 0.1, (2, 30, 1)) * np.linspace(-1, 1, 300)


@pytest.fixture
def arms():
    hdus = [make_image_hdu(FIBRES.flux * FLATS[i], "SCI", GRID, EXTVER=i + 1) for i in range(2)]
    return sa.read(write_file(make_image_hdu(None), *hdus))


def test_each_arm_gets_the_flat_with_its_extver(arms):
    hdus = [make_image_hdu(FLATS[i], "FLAT", EXTVER=i + 1) for i in (1, 0)]
    write_file(make_image_hdu(None), *hdus, name="flats.fits")
    clean = sa.subtract_sky(arms, is_sky=FIBRES.is_sky, throughput="flats.fits")
    for (name, part), flat in zip(arms.parts.items(), FLATS, strict=True):
        expected = sa.subtract_sky(part, is_sky=FIBRES.is_sky, throughput=flat)
        np.testing.assert_array_equal(get_flux(clean.parts[name]), get_flux(expected))


def test_shared_or_ambiguous_flat_is_refused(arms):
    fits.writeto("flat.fits", FLATS[0])
    for flat in "flat.fits", FLATS[0]:
        with pytest.raises(sa.SkySubtractionError, match="one fibre flat for the parts"):
            sa.subtract_sky(arms, is_sky=FIBRES.is_sky, throughput=flat)
    hdus = make_image_hdu(FLATS[0], "ONE"), make_image_hdu(FLATS[1], "TWO")
    write_file(make_image_hdu(None), *hdus, name="flats.fits")
    with pytest.raises(sa.SkySubtractionError, match="holds several images"):
        sa.subtract_sky(arms, is_sky=FIBRES.is_sky, throughput="flats.fits")


def test_mask_may_touch_only_one_ifu():
    header = dict(CUBE._build_header())
    hdus = [
        make_image_hdu(CUBE.flux, f"IFU.{i}.DATA", header, CRVAL2=header["CRVAL2"] + 0.01 * i)
        for i in range(2)
    ]
    exposure = sa.read(write_file(make_image_hdu(None), *hdus))
    method, path = sa.MedianSkySubtractor(auto_mask=False), Path("sources.csv")
    path.write_text(f"ra,dec,radius_arcsec\n{header['CRVAL1']},{header['CRVAL2']},0.5")
    results = method.run(exposure, source_mask=path)
    assert [result.source_mask.any() for result in results.values()] == [True, False]
    path.write_text(f"ra,dec,radius_arcsec\n{header['CRVAL1']},{header['CRVAL2'] + 1},0.5")
    with pytest.raises(sa.SkySubtractionError, match="In every part: No source"):
        method.run(exposure, source_mask=path)
