"""The right axis, with the right wavelengths, however a header spells them."""

import astropy.units as u
import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from scipy.interpolate import BSpline

import skyaffiliate as sa
from skyaffiliate.cli import main

from ..files import (
    CUBE,
    FIBRES,
    GRID,
    clean_file,
    compare_with_plain_frame,
    get_wavelengths,
    make_image_hdu,
    write_cube_file,
    write_file,
)
from ..helpers import compute_rms, find_real_data, get_flux, measure_sky_error, subtract_scene_sky

WAVELENGTH = CUBE.wavelength
LOG = np.log10(WAVELENGTH[[0, -1]])
NO_CD = dict.fromkeys(["CD1_1", "CD1_2", "CD2_1", "CD2_2"])
PC = NO_CD | {"CDELT1": -5e-5, "CDELT2": 5e-5, "PC1_1": 1.0, "PC2_2": 1.0}
EV = (WAVELENGTH[[0, -1]] * u.AA).to_value(u.eV, u.spectral())
SPELLINGS = {
    "quoted": (
        {"CRVAL3": "7700.0", "CD3_3": "1.25D0", "CRPIX3": " 1", "CRVAL1": "53.16"},
        WAVELENGTH,
    ),
    "PC with CD3_3": (PC, WAVELENGTH),
    "unit PC3_3 with CD3_3": (PC | {"PC3_3": 1.0, "CDELT3": 1.0}, WAVELENGTH),
    "PC3_3": (PC | {"CD3_3": None, "PC3_3": 0.5, "CDELT3": 2.5}, WAVELENGTH),
    "stale CDELT3": ({"CDELT3": 9.0}, WAVELENGTH),
    "no CRPIX3": ({"CRPIX3": None}, WAVELENGTH),
    "DC-FLAG": (
        {"CTYPE3": "LINEAR", "DC-FLAG": 1, "CRVAL3": LOG[0], "CD3_3": np.diff(LOG)[0] / 299},
        np.geomspace(WAVELENGTH[0], WAVELENGTH[-1], 300),
    ),
    "focal plane in mm": (
        {
            "CTYPE1": "LINEAR",
            "CTYPE2": "LINEAR",
            "CUNIT1": "mm",
            "CUNIT2": "mm",
            "CTYPE3": "LINEAR",
        },
        WAVELENGTH,
    ),
    "focal plane in um": (
        {
            "CTYPE1": None,
            "CTYPE2": None,
            "CUNIT1": "um",
            "CUNIT2": "um",
            "CTYPE3": None,
            "CD1_1": 15.0,
            "CD2_2": 15.0,
        },
        WAVELENGTH,
    ),
    "x in um": (
        {"CTYPE1": None, "CUNIT1": "um", "CRVAL1": 1.0, "CD1_1": 0.5, "CTYPE3": None},
        WAVELENGTH,
    ),
    "stale DISPAXIS": ({"CTYPE1": None, "CUNIT1": None, "CTYPE3": None, "DISPAXIS": 1}, WAVELENGTH),
    "DC-FLAG with -LOG": (
        {"CTYPE3": "WAVE-LOG", "DC-FLAG": 1, "CRVAL3": LOG[0], "CD3_3": np.diff(LOG)[0] / 299},
        np.geomspace(WAVELENGTH[0], WAVELENGTH[-1], 300),
    ),
    "ENER": (
        {"CTYPE3": "ENER", "CUNIT3": "eV", "CRVAL3": EV[0], "CD3_3": np.diff(EV)[0] / 299},
        (np.linspace(*EV, 300) * u.eV).to_value(u.AA, u.spectral()),
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_data_and_the_fit_share_the_wavelengths(name):
    cards, expected = SPELLINGS[name]
    exposure = sa.read(write_cube_file(**cards))
    np.testing.assert_allclose(get_wavelengths(exposure), expected, 1e-9)
    result = sa.ZAPSkySubtractor().run(exposure)
    np.testing.assert_allclose(result.model.wavelength.value, expected, 1e-9)
    assert measure_sky_error(CUBE, get_flux(result.clean)) < 0.25


def test_contradictory_steps_and_text_for_numbers_are_named():
    for cards, message in [
        (PC | {"PC3_3": 2.0}, "CD3_3 gives a step of 1.25, and PC3_3 one of 2"),
        ({"CRVAL3": 3.88, "CD3_3": 1e-4}, "runs from 3.88 Angstrom"),
        ({"CRVAL3": "red"}, "CRVAL3 is 'red'"),
    ]:
        with pytest.raises(sa.SkySubtractionError, match=message):
            sa.read(write_cube_file(**cards))


def test_grating_axis_agrees_with_wcslib():
    grating = {"PV3_0": 4.5e5, "PV3_1": 1, "PV3_2": 27.0, "PV3_3": 1.765, "PV3_4": -1.077e6}
    exposure = sa.read(write_cube_file(CTYPE3="AWAV-GRA", **grating))
    wcs = WCS(fits.getheader("in.fits", 1)).spectral
    expected = 1e10 * wcs.wcs_pix2world(np.arange(300), 0)[0]
    assert np.abs(expected - WAVELENGTH).max() > 0.1
    np.testing.assert_allclose(get_wavelengths(exposure), expected, 1e-9)


def test_table_axis_as_jwst_writes_it():
    uneven = WAVELENGTH + 0.3 * np.sin(np.arange(300) / 50)
    column = fits.Column(
        "wavelength", "300D", "um", dim="(1,300)", array=uneven.reshape(1, -1, 1) / 1e4
    )
    cards = PC | {"CTYPE3": "WAVE-TAB", "CUNIT3": "um", "PS3_0": "WCS-TABLE", "PS3_1": "wavelength"}
    cards |= {"PC3_3": 1.0, "CD3_3": None, "CRVAL3": None, "CRPIX3": None}
    write_cube_file(fits.BinTableHDU.from_columns([column], name="WCS-TABLE"), **cards)
    assert measure_sky_error(CUBE, clean_file()[1].data) < 0.25
    np.testing.assert_allclose(get_wavelengths(sa.read("out.fits")), uneven, 1e-9)


@pytest.mark.parametrize("unit", [None, "Angstrom"])
def test_native_grid_of_wifes(unit):
    uneven = WAVELENGTH + 0.3 * np.sin(np.arange(300) / 50)
    cards = dict(CUBE._build_header()) | {"CTYPE3": "PIXEL", "CUNIT3": "pixel", "CD3_3": 1.0}
    write_file(
        make_image_hdu(CUBE.flux, None, cards, PYWWVREF="AIR"), make_image_hdu(uneven, "WAVELENGTH")
    )
    np.testing.assert_allclose(get_wavelengths(sa.read("in.fits", wavelength_unit=unit)), uneven)


@pytest.mark.parametrize("position", [0, 1])
def test_degenerate_fourth_axis(position):
    header = dict(CUBE._build_header()) | {"CTYPE4": "STOKES"}
    if position:
        header = {k.replace("3", "4"): v for k, v in header.items() if k[-1] == "3"} | {
            "CTYPE3": "STOKES"
        }
    flux = np.expand_dims(CUBE.flux, position)
    write_file(
        make_image_hdu(flux, None, header),
        make_image_hdu(np.expand_dims(CUBE.variance, position), "VAR"),
    )
    out = clean_file()
    assert out[0].shape == out[1].shape == flux.shape
    assert measure_sky_error(CUBE, out[0].data.squeeze()) < 0.25
    np.testing.assert_allclose(get_wavelengths(sa.read("out.fits")), WAVELENGTH)


@pytest.mark.parametrize(
    "declared",
    [
        {"DISPAXIS": 2, "CUNIT2": "Angstrom"},
        {"WAT2_001": "wtype=linear label=Wavelength units=angstroms"},
        {"CUNIT1": "mm", "CUNIT2": "Angstrom"},
        {"CD1_1": 0.2},
    ],
)
def test_dispersion_along_the_columns(declared):
    cards = {"CTYPE1": "LINEAR", "CRVAL1": 1.0, "CD1_1": 1.0, "CTYPE2": "LINEAR", "CRVAL2": 7700.0}
    write_file(make_image_hdu(FIBRES.flux.T, None, cards | {"CD2_2": 1.25} | declared))
    out = clean_file(wavelength_unit="Angstrom", inputs={"is_sky": FIBRES.is_sky})
    assert compare_with_plain_frame(out[0].data.T) < 0.01


@pytest.mark.parametrize(
    "cards",
    [
        {},
        {"CRVAL1": 1.0, "CDELT1": 1.0, "DISPAXIS": 1},
        {"CRVAL1": 1.0, "CDELT1": 2.0},
        {"CRVAL1": 200.0, "CDELT1": 1.0, "CRVAL2": 1.0, "CDELT2": 1.0, "DISPAXIS": 2},
        {"CRVAL1": 1.0, "CDELT1": 1.0, "CRPIX1": 1.0, "CTYPE1": "WAVE"},
        {"CRVAL1": 1851.0, "CDELT1": 1.0, "CUNIT1": "pixel"},
        {"CRVAL1": 1851.0, "CDELT1": 1.0, "CTYPE1": "X"},
    ],
)
@pytest.mark.parametrize("unit", [None, "Angstrom", "nm", "um"])
def test_no_unit_makes_wavelengths_of_pixels(cards, unit):
    with pytest.raises(sa.SkySubtractionError, match="raw frame") as caught:
        sa.read(write_file(make_image_hdu(FIBRES.flux, None, cards)), wavelength_unit=unit)
    assert "unit" not in str(caught.value)


@pytest.mark.parametrize("name", ["pynot*", "osiris*"])
def test_real_raw_frames_are_refused(name, capsys):
    path = str(find_real_data(f"formats/{name}")[0])
    assert main(["subtract", path, "-o", "o.fits", "--wavelength-unit", "Angstrom"]) == 1
    assert "raw frame" in capsys.readouterr().err


def make_multispec_hdu(flux, solutions, **cards):
    declared = "wtype=multispec " + " ".join(
        f'spec{i + 1} = "{i + 1} 1 {extra_cards}"' for i, extra_cards in enumerate(solutions)
    )
    cards |= {f"WAT2_{i // 68 + 1:03d}": declared[i : i + 68] for i in range(0, len(declared), 68)}
    cards |= {"CTYPE1": "MULTISPE", "CTYPE2": "MULTISPE", "CD1_1": 1.0, "CD2_2": 1.0}
    return write_file(
        make_image_hdu(
            flux, None, cards, WAT1_001="wtype=multispec label=Wavelength units=angstroms"
        )
    )


def test_every_kind_of_multispec_solution():
    p, start = np.arange(1, 301), "2 7700. 1.25 300 0. 1. 5. 1. 0."
    n, listed = (p - 150.5) / 149.5, 7700 + 1.25 * p + 1e-4 * p**2
    knots = np.array([1200, 1280, 1350, 1430, 1500.0])
    solutions = {
        "0 7700. 1.25 300 0. 1. 5.": 7698.75 + 1.25 * p,
        "0 7.7D3 1.25 300 0.01 1. 5.": (7698.75 + 1.25 * p) / 1.01,
        "1 3.88 1e-4 300 0. 1. 5.": 10 ** (3.8799 + 1e-4 * p),
        f"{start} 1 3 1. 300. 7900. 180. 2.": 7900 + 180 * n + 2 * (2 * n**2 - 1),
        f"{start} 2 3 1. 300. 7900. 180. 2.": 7900 + 180 * n + 3 * n**2 - 1,
        f"{start} 3 2 1. 300. {' '.join(map(str, knots))}": 6
        * BSpline(np.arange(-3, 6), knots, 3)(n + 1),
        f"{start} 4 2 1. 300. 7700. 7900. 8000.": np.interp(n, [-1, 0, 1], [7700, 7900, 8000]),
        f"{start} 5 300 {' '.join(map(str, listed))}": listed,
        f"{start} 1 2 1. 300. 7900. 180. 0.5 4. 1 1 1. 300. 6.": 7905 + 180 * n,
    }
    actual = get_wavelengths(sa.read(make_multispec_hdu(FIBRES.flux[:9], solutions)))
    np.testing.assert_allclose(actual, list(solutions.values()), 1e-10)


def test_multispec_with_its_sky_and_sigma_bands():
    bands = np.array([FIBRES.flux, FIBRES.sky, np.sqrt(FIBRES.variance)], "f4")
    ids = {
        "BANDID1": "spectrum - background none",
        "BANDID2": "background",
        "BANDID3": "sigma - background none",
    }
    make_multispec_hdu(bands, ["0 7687.5 1.25 310 0. 1. 5."] * 30, LTV1=-10.0, **ids)
    out = clean_file(inputs={"is_sky": FIBRES.is_sky})[0].data
    assert measure_sky_error(FIBRES, out[0]) < 1.1 * measure_sky_error(
        FIBRES, subtract_scene_sky(FIBRES)
    )
    np.testing.assert_array_equal(out[1], bands[1])
    assert 0 < compute_rms(out[2] / bands[2] - 1) < 0.2


def test_wavelengths_in_an_extension_that_the_user_names():
    write_file(
        make_image_hdu(FIBRES.flux[:, ::-1]),
        make_image_hdu(np.tile(WAVELENGTH[::-1], (30, 1)), "GRID"),
    )
    with pytest.raises(sa.SkySubtractionError, match="no wavelengths"):
        sa.read("in.fits")
    options = ["--wavelength-hdu", "grid", "--wavelength-unit", "A", "--sky-fibres"]
    sky = ",".join(map(str, np.flatnonzero(FIBRES.is_sky)))
    assert main(["subtract", "in.fits", "-o", "out.fits", *options, sky]) == 0
    assert compare_with_plain_frame(fits.getdata("out.fits")[:, ::-1]) < 0.01


def test_frame_with_a_degenerate_third_axis():
    write_file(make_image_hdu(FIBRES.flux[None], None, GRID))
    assert sa.read("in.fits").data.shape == FIBRES.flux.shape
