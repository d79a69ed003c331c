"""Flags, masks, options and other libraries' objects."""

import astropy.units as u
import numpy as np
import pytest
import regions
from astropy.io import fits
from astropy.nddata import CCDData, NDData, StdDevUncertainty
from astropy.wcs import WCS
from mpdaf.obj import Cube
from radio_beam import Beams
from spectral_cube import SpectralCube, VaryingResolutionSpectralCube

import skyaffiliate as sa

from ..files import (
    CUBE,
    FIBRES,
    GRID,
    clean_file,
    compare_with_plain_frame,
    make_image_hdu,
    write_cube_file,
    write_file,
)
from ..helpers import (
    DEFAULTS,
    build_spectrum,
    compute_rms,
    get_flux,
    measure_sky_error,
    parametrize_methods,
    subtract_scene_sky,
)

FLAGGED = np.random.default_rng(0).random(CUBE.flux.shape) < 0.01
FLAGGED[:, 3:5, 6:8] = True


@parametrize_methods()
def test_flagged_samples_take_no_part_and_lose_their_sky(method):
    flux = CUBE.flux + 500 * FLAGGED.astype("f4")
    flux[:, 0, 0], flux[:, 0, 1] = 0, np.nan
    flags = 4 * FLAGGED.astype("u1")
    flags[:, 0, :2] = 1
    write_file(
        make_image_hdu(flux, None, dict(CUBE._build_header())), make_image_hdu(flags, "FLAGS")
    )
    clean = method(sa.read("in.fits")).data
    np.testing.assert_array_equal(clean.mask.include(), flags == 0)
    np.testing.assert_array_equal(get_flux(clean)[:, 0, :2], flux[:, 0, :2])
    real = np.isfinite(flux) & (flux != 0)
    assert measure_sky_error(CUBE, get_flux(clean) - 500, FLAGGED & real) < 1.2
    assert (
        measure_sky_error(CUBE, get_flux(clean), ~FLAGGED & real)
        < 1.1 * measure_sky_error(CUBE, subtract_scene_sky(CUBE, method)) + 0.02
    )


@pytest.mark.parametrize("form", ["frame", "list", "ivar"])
def test_flagged_fibre_samples_lose_their_sky(form):
    mask = np.random.default_rng(0).random(FIBRES.flux.shape) < 0.02
    data = build_spectrum(FIBRES.flux, FIBRES.wavelength, mask=mask)
    if form == "ivar":
        data = sa.read(
            write_file(
                make_image_hdu(FIBRES.flux, None, GRID),
                make_image_hdu(~mask / FIBRES.variance, "IVAR"),
            )
        )
    clean = sa.subtract_sky(
        [data[i] for i in range(30)] if form == "list" else data, is_sky=FIBRES.is_sky
    )
    assert measure_sky_error(FIBRES, get_flux(clean), mask) < 0.7


def test_flags_of_the_good_samples_are_refused():
    write_cube_file(make_image_hdu((~FLAGGED).astype("u1"), "MASK"))
    with pytest.raises(sa.SkySubtractionError, match=r"cover 97\.\d% of the samples.*invert"):
        clean_file()
    assert measure_sky_error(CUBE, clean_file(mask_hdu="none")[1].data) < 0.25
    with pytest.raises(sa.SkySubtractionError, match="cover"):
        sa.subtract_sky(CUBE.data.with_mask(FLAGGED))


def get_source_mask(source):
    return sa.MedianSkySubtractor(auto_mask=False).run(CUBE.data, source_mask=source).source_mask


def test_ds9_exclusions():
    y, x = np.indices((16, 18)) + 1
    radius = np.hypot(x - 9, y - 8)
    with open("m.reg", "w") as file:
        file.write("image\ncircle(9,8,6.2)\n-circle(9,8,2.1)\n-point(13,8)\n-box(1,1,1,1,0)\n")
    np.testing.assert_array_equal(
        get_source_mask("m.reg"), (radius < 6.2) & (radius > 2.1) & ((x != 13) | (y != 8))
    )
    wcs = CUBE.data.wcs.celestial
    on_sky = regions.Regions([shape.to_sky(wcs) for shape in regions.Regions.read("m.reg")])
    np.testing.assert_array_equal(get_source_mask(on_sky), get_source_mask("m.reg"))
    assert not on_sky[1].meta["include"]


@pytest.mark.parametrize(
    "line", ["circle(6,6)", "circel(6,6,2)", "circle(6,6,-1)", "circle(a,6,1)"]
)
def test_a_bad_region_is_not_skipped(line):
    with open("m.reg", "w") as file:
        file.write(f"image\ncircle(3,3,2)\n{line}\n")
    with pytest.raises(sa.SkySubtractionError, match=r"m\.reg"):
        get_source_mask("m.reg")


def test_a_mask_file_of_several_images_is_ambiguous():
    marks = np.eye(16, 18, dtype="u1")
    np.testing.assert_array_equal(
        get_source_mask(write_file(make_image_hdu(marks), make_image_hdu(1 - marks, "DQ"))), marks
    )
    with pytest.raises(sa.SkySubtractionError, match="several images"):
        get_source_mask(write_file(make_image_hdu(0.5 * marks), make_image_hdu(marks, "SEGMAP")))


def test_region_mask():
    shape = regions.CirclePixelRegion(regions.PixCoord(16, 4), 3.2)
    np.testing.assert_array_equal(get_source_mask(shape.to_mask()), get_source_mask(shape))
    with pytest.raises(sa.SkySubtractionError, match="covers no spaxel"):
        get_source_mask(regions.CirclePixelRegion(regions.PixCoord(90, 4), 3).to_mask())


@parametrize_methods(DEFAULTS)
def test_the_scale_of_the_throughputs_does_not_matter(method):
    relative = 1 + 0.01 * np.cos(np.arange(30))
    a, b = (subtract_scene_sky(FIBRES, method, throughput=k * relative) for k in (1, 100))
    assert compute_rms((a - b) / np.sqrt(FIBRES.variance)) < 0.01


@pytest.mark.parametrize("flags", [FIBRES.is_sky[:-1].astype(int), [0, 1, 1], np.ones(31), [1, 1]])
def test_flags_of_the_wrong_length_are_no_indices(flags):
    with pytest.raises(sa.SkySubtractionError, match="is_sky has shape"):
        sa.subtract_sky(FIBRES.data, is_sky=flags)


@parametrize_methods()
def test_numeric_options_refuse_what_is_no_number(method):
    for name, default in (method.settings | {"block_size": 1}).items():
        optional = "None" in str(method.__dataclass_fields__[name].type)
        if not isinstance(default, str):
            for value in "3", np.nan, [[1, 2]], *[None] * (not optional):
                with pytest.raises(sa.SkySubtractionError, match=name):
                    type(method)(**{name: value})


@pytest.mark.parametrize("kind", [NDData, CCDData])
@pytest.mark.parametrize("scene", [CUBE, FIBRES], ids=["cube", "fibres"])
def test_nddata(kind, scene):
    wcs = WCS(CUBE._build_header() if scene is CUBE else fits.Header(GRID | {"WCSAXES": 2}))
    sigma, mask = StdDevUncertainty(np.sqrt(scene.variance)), np.zeros(scene.flux.shape, bool)
    data = kind(
        scene.flux, uncertainty=sigma, mask=mask, wcs=wcs, unit="count", meta=fits.Header({"A": 1})
    )
    result = sa.subtractors.get_default_subtractor(data).run(data, is_sky=scene.is_sky)
    clean = result.clean
    np.testing.assert_allclose(result.model.wavelength.value, scene.wavelength)
    assert (type(clean), clean.unit, clean.meta["A"], type(clean.uncertainty)) == (
        kind,
        u.count,
        1,
        StdDevUncertainty,
    )
    assert clean.wcs.wcs.compare(wcs.wcs)
    expected = subtract_scene_sky(scene, uncertainty=scene.uncertainty)
    assert compute_rms((clean.data - expected) / sigma.array) < 0.01
    with pytest.raises(sa.SkySubtractionError, match="no WCS"):
        sa.subtract_sky(kind(scene.flux, unit="count"))


def test_ccddata_of_an_iraf_slit():
    cards = {
        "CTYPE1": "LINEAR",
        "CTYPE2": "LINEAR",
        "CRVAL2": 7700.0,
        "CRPIX2": 1.0,
        "CD1_1": 1.0,
        "CD2_2": 1.25,
    }
    write_file(
        make_image_hdu(
            FIBRES.flux.T,
            None,
            cards,
            BUNIT="adu",
            WAT2_001="wtype=linear label=Wavelength units=angstroms",
        )
    )
    clean = sa.subtract_sky(CCDData.read("in.fits"), is_sky=FIBRES.is_sky)
    assert compare_with_plain_frame(clean.data.T) < 0.01


def test_mpdaf_cube():
    cube = Cube(write_cube_file())
    cube.mask[:, 2, 3] = True
    clean = sa.subtract_sky(cube)
    assert (type(clean), clean.unit, clean.primary_header["SKYAMETH"]) == (
        Cube,
        cube.unit,
        "ZAPSkySubtractor",
    )
    assert clean.wave.isEqual(cube.wave)
    assert clean.wcs.isEqual(cube.wcs)
    np.testing.assert_array_equal(clean.mask, cube.mask)
    np.testing.assert_array_equal(cube.data.data, CUBE.flux)
    assert measure_sky_error(CUBE, clean.data.data) < 0.25
    assert 0 < compute_rms(clean.var.data / CUBE.variance - 1) < 0.1


def test_varying_resolution_cube():
    beams = Beams(np.linspace(1, 1.1, 300) * u.arcsec)
    cube = VaryingResolutionSpectralCube(CUBE.flux * u.count, CUBE.data.wcs, beams=beams)
    clean = sa.subtract_sky(cube)
    assert type(clean) is type(cube)
    assert np.all(clean.beams == beams)
    assert measure_sky_error(CUBE, get_flux(clean)) < 0.25


def test_cleaned_cube_writes_its_provenance():
    sa.subtract_sky(SpectralCube.read(write_cube_file(), hdu=1)).write("out.fits")
    header = fits.getheader("out.fits")
    assert header["SKYASTAT"] == "present"
    assert "sky removed" in "".join(header["HISTORY"])
