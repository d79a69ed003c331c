"""Source masks on other grids, in three dimensions, and as catalogues."""

from dataclasses import replace
from pathlib import Path

import astropy.units as u
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.nddata import CCDData
from astropy.table import QTable, Table
from astropy.wcs import WCS

import skyaffiliate as sa
from skyaffiliate.cli import main

from ..helpers import (
    RED,
    build_spectrum,
    evaluate_gaussian,
    get_cube_scene,
    get_flux,
    replace_flux,
    run_scene,
)

DISTANCE = np.hypot(*(np.indices((36, 40)) - np.array([12, 25])[:, None, None]))
EXACT = sa.MedianSkySubtractor(auto_mask=False)


def get_centre():
    return get_cube_scene().data.wcs.celestial.pixel_to_world(25, 12)


def build_image(scale, angle, radius=1.0, side=200):
    """Return a segmentation map of a circle, on pixels of ``scale`` arcseconds."""
    wcs, (sin, cos) = WCS(naxis=2), scale / 3600 * np.array([np.sin(angle), np.cos(angle)])
    wcs.wcs.ctype, wcs.wcs.crpix = ["GLON-TAN", "GLAT-TAN"], [side / 2 + 1] * 2
    wcs.wcs.crval = get_centre().galactic.l.deg, get_centre().galactic.b.deg
    wcs.wcs.cd = [[-cos, sin], [sin, cos]]
    return (np.hypot(*(np.indices((side, side)) - side / 2)) * scale <= radius).astype(
        "i2"
    ) * 7, wcs


def assert_mask_matches(mask):
    measured = run_scene(get_cube_scene(), EXACT, source_mask=mask).source_mask
    assert measured[DISTANCE < 4.2].all()
    assert not measured[DISTANCE > 6.5].any()


@pytest.mark.parametrize(("scale", "side"), [(0.03, 200), (0.2, 36), (0.25, 12)])
@pytest.mark.parametrize("form", ["hdu", "pair", "ccd", "file", "cube"])
def test_an_image_with_another_wcs_is_reprojected(scale, side, form):
    array, wcs = build_image(scale, 0.6, side=side)
    hdu = fits.PrimaryHDU(
        np.array([0 * array, array]) if form == "cube" else array, wcs.to_header()
    )
    hdu.writeto("mask.fits")
    assert_mask_matches(
        {"hdu": hdu, "pair": (array, wcs), "ccd": CCDData(array, wcs=wcs, unit="")}.get(
            form, "mask.fits"
        )
    )


def test_a_source_smaller_than_a_spaxel_is_not_lost():
    array, wcs = build_image(0.02, 0, radius=0.01)
    wcs.wcs.crpix += 3
    measured = run_scene(get_cube_scene(), EXACT, source_mask=(array, wcs)).source_mask
    assert 1 <= measured.sum() == measured[DISTANCE < 1.5].sum()


def test_catalogues():
    ra, dec = [get_centre().ra.deg, 10.0], [get_centre().dec.deg, 40.0]
    both = SkyCoord(ra, dec, unit="deg")
    assert_mask_matches((get_centre(), 1 * u.arcsec))
    assert_mask_matches((both.galactic, [1, 5] * u.arcsec))
    assert_mask_matches(QTable({"where": both, "radius": [1 / 60, 1] * u.arcmin}))
    table = Table({"RA": ra, "DEC": dec, "RADIUS": [1, 1] * u.arcsec})
    for name in "cat.ecsv", "cat.fits", "cat.vot":
        table.write(name, format="votable" if "vot" in name else None)
        assert_mask_matches(name)
    Path("cat.csv").write_text(f"\ufeffRA, Dec, radius_arcsec\r\n{ra[0]}, {dec[0]}, 1\r\n", "utf-8")
    assert_mask_matches("cat.csv")
    for delimiter in ";", "\t":
        text = f"ra,dec,radius_arcsec\n,,\n{ra[0]},{dec[0]},1\n"
        Path("CAT.CSV").write_text(text.replace(",", delimiter))
        assert_mask_matches("CAT.CSV")
    Path("gap.csv").write_text(f"ra,dec,radius_arcsec\n{ra[0]},{dec[0]},1\n,{dec[0]},1\n")
    with pytest.raises(sa.SkySubtractionError, match="needs a position"):
        assert_mask_matches("gap.csv")
    get_cube_scene().write("in.fits")
    assert main(["subtract", "in.fits", "-o", "out.fits", "--mask", "cat.csv"]) == 0
    assert fits.getval("out.fits", "SKYAMASK") >= np.mean(DISTANCE < 4.9)


def test_invalid_mask_error_messages():
    array, wcs = build_image(0.2, 0)
    wcs.wcs.crval += 1
    for mask, words in (
        ((array, wcs), "does not overlap"),
        (array, "need a celestial WCS"),
        (get_centre(), "needs radii"),
        ((get_centre(), 3), "angular unit"),
        ((get_centre(), -1 * u.arcsec), "positive radius"),
        ((SkyCoord(1, 2, unit="deg"), 1 * u.arcsec), "No source"),
        (Table({"x": [1], "dec": [1], "radius": [1]}), "right ascension"),
        (Table({"ra": ["10:00:00"], "dec": [1], "radius": [1]}), "in degrees"),
        (Table({"ra": [150], "dec": [-30], "radius": [1]}), "angular unit"),
    ):
        with pytest.raises(sa.SkySubtractionError, match=words):
            run_scene(get_cube_scene(), source_mask=mask)
    plain = build_spectrum(np.moveaxis(get_cube_scene().flux, 0, -1), RED, spectral_axis_index=2)
    with pytest.raises(sa.SkySubtractionError, match="no celestial WCS"):
        sa.subtract_sky(plain, source_mask=(get_centre(), 1 * u.arcsec))


def test_a_mask_of_three_dimensions_masks_its_spaxels():
    mask = (DISTANCE < 5) & (np.abs(RED - 7500) < 5)[:, None, None]
    assert_mask_matches(mask)
    assert_mask_matches(np.moveaxis(mask, 0, -1))


@pytest.mark.parametrize("order", [1, -1])
def test_lines_that_cover_the_field_between_them_are_masked_voxel_by_voxel(order):
    scene, residual = get_cube_scene(), np.arange(40) < 20
    lines = evaluate_gaussian(RED[:, None, None], np.where(residual, 7450, 7650), 3) * np.ones(
        (36, 1)
    )
    scene, mask = replace_flux(scene, scene.flux + 0.7 * lines), (lines > 0.005)[::order]
    has_source, plain = (
        replace(item, wavelength=RED[::order], flux=item.flux[::order]).data
        for item in (scene, get_cube_scene())
    )
    model = sa.ZAPSkySubtractor().fit(has_source, source_mask=mask)
    model.write("model.fits")
    result = sa.SkyModel.read("model.fits").apply(has_source)
    removed = get_flux(result.sky) - get_flux(
        sa.ZAPSkySubtractor().run(plain, source_mask=mask).sky
    )
    assert result.source_mask.mean() < 0.2
    assert abs(removed[mask].sum()) < 0.03 * 0.7 * lines.sum()
