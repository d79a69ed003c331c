"""Files as their pipelines write them: fibre tables, flags, slits, orders and offset skies."""

import io

import asdf
import astropy.units as u
import gwcs
import numpy as np
import pytest
from astropy.io import fits
from astropy.modeling import models
from astropy.table import Table
from scipy import ndimage

import skyaffiliate as sa

from ..files import (
    CUBE,
    FIBRES,
    GRID,
    assert_same_file_except,
    clean_file,
    get_wavelengths,
    make_image_hdu,
    write_file,
)
from ..helpers import compute_rms, find_real_data, get_fibre_scene, get_flux, measure_sky_error

SKY_ROWS = np.flatnonzero(FIBRES.is_sky)
WAVELENGTHS = np.tile(FIBRES.wavelength, (30, 1))


def make_table_hdu(name, **columns):
    return fits.BinTableHDU(Table(columns), name=name)


def label_fibres(sky_label, object_label):
    return np.where(FIBRES.is_sky, sky_label, object_label)


@pytest.mark.parametrize("row", [0, SKY_ROWS[3], 29])
def test_unplugged_apogee_fibre_does_not_shift_the_plug_map(row):
    fibre_ids, kinds = np.arange(30, 0, -1), label_fibres("SKY", "STAR")
    fibre_ids[row], kinds[row] = -1, "none"
    flags = np.zeros((30, 300), "i2")
    flags[5, 7] = -(2**15)
    arrays = [FIBRES.flux, np.sqrt(FIBRES.variance), flags, WAVELENGTHS, *[FIBRES.sky] * 4]
    hdus = [make_image_hdu(array, "") for array in [*arrays, *[np.ones((30, 14))] * 2]]
    plug_map = make_table_hdu(None, FIBERID=fibre_ids, OBJTYPE=kinds)
    exposure = sa.read(write_file(make_image_hdu(None), *hdus, plug_map))
    np.testing.assert_array_equal(exposure.is_sky, kinds == "SKY")
    assert np.flatnonzero(exposure.data.mask[5]).tolist() == [7]


def test_desi_fibre_of_variable_throughput_is_cleaned_but_is_not_sky():
    status = np.zeros(30, "i4")
    status[SKY_ROWS[0]] = 1 << 14
    write_file(
        make_image_hdu(FIBRES.flux, None, GRID),
        make_image_hdu(np.ones((30, 300)), "CHI2PIX"),
        make_table_hdu("FIBERMAP", OBJTYPE=label_fibres("SKY", "TGT"), FIBERSTATUS=status),
    )
    exposure = sa.read("in.fits")
    assert np.flatnonzero(exposure.is_sky).tolist() == SKY_ROWS[1:].tolist()
    assert not exposure.data.mask.any()
    assert measure_sky_error(FIBRES, clean_file()[0].data) < 0.45


def test_sami_lists_its_fibres_in_another_extension():
    fibres = make_table_hdu("FIBRES_IFU", TYPE=label_fibres("S", "P"))
    exposure = sa.read(write_file(make_image_hdu(FIBRES.flux, None, GRID), fibres))
    np.testing.assert_array_equal(exposure.is_sky, FIBRES.is_sky)


@pytest.mark.parametrize(
    ("name", "cards", "informative_bits"),
    [("MASK", {"INSTRUME": "MaNGA"}, 1 << 24), ("PIXMASK", {}, 0), ("BITMASK", {}, 0)],
)
def test_only_bad_bits_flag_a_sample(name, cards, informative_bits):
    flags = np.full((30, 300), informative_bits, "i4")
    flags[5, 100:110] |= 1 << 30
    flux = make_image_hdu(FIBRES.flux, "FLUX", GRID)
    exposure = sa.read(
        write_file(make_image_hdu(None, None, cards), flux, make_image_hdu(flags, name))
    )
    assert exposure.data.mask.sum() == exposure.data.mask[5, 100:110].sum() == 10


def test_koala_cube_with_a_bitmask():
    arrays = {
        "INTENSITY": CUBE.flux,
        "VARIANCE": CUBE.variance,
        "BITMASK": 0 * CUBE.flux.astype("i2"),
    }
    hdus = [
        make_image_hdu(array, name, dict(CUBE._build_header())) for name, array in arrays.items()
    ]
    write_file(make_image_hdu(None), *hdus)
    assert measure_sky_error(CUBE, clean_file()["INTENSITY"].data) < 0.25
    assert_same_file_except({1, 2}, "in.fits", "out.fits")


@pytest.mark.parametrize("line_ratio", [1, 1.3])
def test_lvm_sky_telescopes_are_an_offset_sky(line_ratio):
    scene = get_fibre_scene(100, 30, throughput_scatter=0.005)
    continuum = ndimage.percentile_filter(scene.sky.mean(axis=0), 10, 151)
    offset = continuum + (scene.sky - continuum) * line_ratio
    light = np.where(scene.is_sky[:, None], offset, scene.sky + 30)
    flux = light + np.random.default_rng(0).normal(size=light.shape) * np.sqrt(light)
    telescopes, status = np.where(scene.is_sky, "SkyE", "Sci"), np.zeros(100, int)
    lamp_row, broken_row = np.flatnonzero(~scene.is_sky)[0], np.flatnonzero(scene.is_sky)[0]
    telescopes[lamp_row], status[broken_row] = "Spec", 3
    flux[[lamp_row, broken_row]] *= 20
    write_file(
        make_image_hdu(None),
        make_image_hdu(flux, "FLUX"),
        make_image_hdu(1 / light, "IVAR"),
        make_image_hdu(scene.wavelength, "WAVE"),
        make_table_hdu("SLITMAP", telescope=telescopes, fibstatus=status),
    )
    exposure = sa.read("in.fits")
    assert exposure.is_sky.sum() == 29
    clean, is_science = clean_file()["FLUX"].data, telescopes == "Sci"
    assert np.median(clean[is_science]) == pytest.approx(30, abs=1)
    np.testing.assert_array_equal(clean[~is_science], flux[~is_science])
    sa.TemplateSkySubtractor().fit(exposure).write("model.fits")
    np.testing.assert_allclose(
        get_flux(sa.SkyModel.read("model.fits").apply(exposure).clean), clean
    )


def write_spec2d(flux, wavelengths, *extra_hdus):
    arrays = {"SCIIMG": flux, "IVARRAW": 1 / FIBRES.variance, "SKYMODEL": 0.9 * FIBRES.sky}
    arrays |= {"IVARMODEL": 1 / FIBRES.variance, "WAVEIMG": wavelengths}
    arrays |= {"BPMMASK": 16 * (wavelengths == 0)}
    hdus = (make_image_hdu(array.T, f"DET01-{name}") for name, array in arrays.items())
    return write_file(make_image_hdu(None), *hdus, *extra_hdus)


def test_pypeit_sky_is_written_to_skymodel():
    wavelengths = WAVELENGTHS + 1e-3 * np.arange(30)[:, None]
    object_rows = np.flatnonzero(~FIBRES.is_sky)
    wavelengths[object_rows[2]], wavelengths[object_rows[7], :40] = 0, 0
    write_spec2d(FIBRES.flux, wavelengths)
    sky = clean_file(inputs={"is_sky": FIBRES.is_sky})["DET01-SKYMODEL"].data.T
    assert not sky[wavelengths == 0].any()
    assert measure_sky_error(FIBRES, FIBRES.flux - sky, wavelengths > 0) < 0.45
    assert_same_file_except({3}, "in.fits", "out.fits")


def test_pypeit_slits_that_share_columns_are_cleaned_apart():
    scenes = [
        get_fibre_scene(30, 30, wavelength=tuple(FIBRES.wavelength + shift), throughput_scatter=0)
        for shift in (0, 500)
    ]
    boundary = np.linspace(11, 18, 300)
    distance = np.arange(30)[:, None] - boundary
    is_inside = [distance < -1, distance > 1]
    flux = np.select(is_inside, [scene.flux for scene in scenes])
    slits = make_table_hdu(
        "DET01-SLITS",
        spat_id=[7, 22],
        left_init=[0 * boundary, boundary + 1],
        right_init=[boundary - 1, 0 * boundary + 29],
    )
    write_spec2d(flux, np.select(is_inside, [scene.wavelength for scene in scenes]), slits)
    assert list(sa.read("in.fits").parts) == ["DET01-SCIIMG,7", "DET01-SCIIMG,22"]
    assert len(sa.read("in.fits", hdu="DET01-SCIIMG,22").parts) == 1
    sky = clean_file(inputs={"is_sky": "auto"})["DET01-SKYMODEL"].data.T
    for scene, samples in zip(scenes, is_inside, strict=True):
        assert measure_sky_error(scene, scene.flux - sky, samples) < 0.5  # from some 12 rows
    assert_same_file_except({3}, "in.fits", "out.fits")


def test_dragons_frame_has_its_exact_wavelengths_in_an_extension():
    coefficients = {"c0": 770.0, "c1": 0.125, "c2": 1e-5}
    frame = gwcs.CoordinateFrame(1, ["SPATIAL"], [0], unit=[u.pix], name="pixels")
    wcs = gwcs.WCS(
        models.Polynomial1D(2, **coefficients), frame, gwcs.SpectralFrame(unit=[u.nm], name="world")
    )
    stream = io.BytesIO()
    asdf.AsdfFile({"wcs": wcs}).write_to(stream, all_array_storage="inline")
    table = fits.TableHDU.from_columns(
        [fits.Column("gWCS", "A200", array=stream.getvalue().decode().splitlines())], name="WCS"
    )
    science = make_image_hdu(FIBRES.flux[0], "SCI", GRID | {"FITS-WCS": "APPROXIMATE"})
    exposure = sa.read(write_file(make_image_hdu(None), science, table))
    np.testing.assert_allclose(get_wavelengths(exposure), 10 * wcs(np.arange(300)))


def test_dragons_frame_without_that_extension_gives_a_warning():
    write_file(make_image_hdu(FIBRES.flux, None, GRID | {"FITS-WCS": "APPROXIMATE"}))
    with pytest.warns(sa.SkySubtractionWarning, match="Check: .*approximate"):
        clean_file(inputs={"is_sky": FIBRES.is_sky})


@pytest.mark.parametrize(
    ("cards", "unit"),
    [({"WAT1_001": "wtype=linear label=Wavelength units=angstroms"}, None), ({}, "Angstrom")],
)
def test_stray_cunit_of_an_iraf_slit_is_overridden(cards, unit):
    cards = GRID | {"CTYPE1": "LINEAR", "CUNIT1": "deg"} | cards
    exposure = sa.read(write_file(make_image_hdu(FIBRES.flux, None, cards)), wavelength_unit=unit)
    np.testing.assert_allclose(get_wavelengths(exposure), FIBRES.wavelength)


def test_real_deep2_slitlet_in_table_cells():
    [path] = find_real_data("slits/deimos/slit.1306.077R*")
    before = fits.getdata(path, 1)
    expected = before["LAMBDA0"].astype(float) + before["DLAMBDA"][0]
    np.testing.assert_allclose(get_wavelengths(sa.read(path)), expected)
    with pytest.warns(sa.SkySubtractionWarning, match="Minor: .*no blank sky"):
        after = clean_file(path)[1].data
    change = (after["FLUX"] - before["FLUX"])[0] * np.sqrt(before["IVAR"][0])
    assert 0 < compute_rms(change) < 1
    assert np.abs(np.median(change, axis=-1)).max() < 0.1
    np.testing.assert_array_equal(after["DLAMBDA"], before["DLAMBDA"])


def test_real_hpf_orders_take_their_sky_from_the_sky_fibre():
    [path] = find_real_data("formats/Goldilocks_*0023*")
    assert len(sa.read(path).parts) == 28
    clean_file(path, hdu="Sci Flux,9")  # this order has no sky line, but a hot pixel
    clean_file(path, hdu="Sci Flux,17")
    before, after = (fits.getdata(name, "Sci Flux") for name in (path, "out.fits"))
    np.testing.assert_array_equal(np.delete(after, 17, 0), np.delete(before, 17, 0))
    is_on_line = before[17] > np.nanquantile(before[17], 0.99)
    assert compute_rms(after[17, is_on_line]) < 0.15 * compute_rms(before[17, is_on_line])
