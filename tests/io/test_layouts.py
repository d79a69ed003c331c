"""Instruments' files: which arrays are found, which fibres count, and what is written."""

import warnings

import astropy.units as u
import numpy as np
import pytest
from astropy.io import fits
from astropy.nddata import StdDevUncertainty, VarianceUncertainty
from astropy.table import Table
from astropy.wcs import WCS
from specutils import Spectrum

import skyaffiliate as sa
from skyaffiliate.cli import main

from ..files import (
    CUBE,
    FIBRES,
    GRID,
    assert_same_file_except,
    clean_file,
    get_wavelengths,
    make_image_hdu,
    write_cube_file,
    write_file,
)
from ..helpers import (
    allow_warnings,
    compute_rms,
    find_real_data,
    get_cube_scene,
    get_fibre_scene,
    get_flux,
    measure_sky_error,
    subtract_scene_sky,
)

HEADER, SIGMA = dict(CUBE._build_header()), np.sqrt(CUBE.variance)
OTHER = get_cube_scene((16, 18), wavelength=tuple(CUBE.wavelength), seed=5)
SKY, OBJECTS = np.flatnonzero(FIBRES.is_sky), np.flatnonzero(~FIBRES.is_sky)
SPECIAL_ROWS = OBJECTS[[2, 7, 11]]


def get_variance(exposure):
    return exposure.uncertainty.represent_as(VarianceUncertainty).array


def make_table_hdu(name, **columns):
    return fits.BinTableHDU(Table(columns), name=name)


def make_column(sky, other, odd=None):
    actual = np.where(FIBRES.is_sky, sky, other).astype(object)
    actual[SPECIAL_ROWS] = other if odd is None else odd
    return np.array(actual.tolist())


@pytest.mark.parametrize(
    ("flux", "name", "power", "cards", "extra_cards"),
    [
        ("FLUX", "SIG", 1, {}, {}),
        ("FLUX", "STD", 1, {}, {}),
        ("FLUX", "ERRS", 1, {}, {}),
        ("Z_FLUX", "Z_IVAR", -2, {}, {}),
        ("FLUX", "Z_IVAR", -2, {}, {}),
        ("FLUX", "FLUX_ERR", 1, {}, {}),
        ("CUBE", "W", -2, {"ERRDATA": "W"}, {"HDUCLAS3": "INVMSE"}),
        ("CUBE", "W", -1, {"ERRDATA": "W"}, {"HDUCLAS3": "INVRMSE"}),
        ("DATA", "ERROR", 2, {}, {"HDUCLAS3": "MSE"}),
        ("DATA", "STAT", 2, {"HDUCLAS2": "DATA"}, {"HDUCLAS2": "DATA"}),
        ("SCI", "E", 1, {"ERREXT": "E"}, {"ERRTYPE": "ERR"}),
    ],
)
def test_uncertainty_is_found_by_name_or_card(flux, name, power, cards, extra_cards):
    write_file(
        make_image_hdu(None),
        make_image_hdu(CUBE.flux, flux, HEADER | cards),
        make_image_hdu(SIGMA**power, name, extra_cards),
    )
    np.testing.assert_allclose(get_variance(sa.read("in.fits")), CUBE.variance, 1e-5)
    expected = sa.ZAPSkySubtractor().run(CUBE.data, uncertainty=CUBE.uncertainty).uncertainty.array
    assert compute_rms(clean_file()[2].data ** (2 / power) / expected - 1) < 0.002


@pytest.mark.parametrize(
    ("name", "bad", "good", "cards"),
    [
        ("BPM", 1, 0, {}),
        ("Q", 0, 1, {"HDUCLAS2": "QUALITY", "HDUCLAS3": "MASKONE"}),
        ("DQ", 6, 1, {"HDUCLAS3": "FLAG32BIT", "QUALMASK": 0xFFFFFFFC}),
    ],
)
def test_flags_are_found_by_name_or_card(name, bad, good, cards):
    flagged = np.random.default_rng(0).random(CUBE.flux.shape) < 0.01
    write_cube_file(make_image_hdu(np.where(flagged, bad, good).astype("i4"), name, cards))
    np.testing.assert_array_equal(sa.read("in.fits").data.mask.include(), ~flagged)


def test_an_array_that_was_not_used_is_named():
    write_cube_file(make_image_hdu(SIGMA, "DOUBT"), make_image_hdu(CUBE.sky, "SKY"))
    with pytest.warns(sa.SkySubtractionWarning, match=r"3 \(DOUBT\) has the shape") as caught:
        history = "".join(clean_file()[0].header["HISTORY"])
    assert "(SKY)" in history
    assert "(SKY)" not in str(caught[0].message)


@pytest.mark.parametrize("choices", [{}, {"uncertainty_hdu": "VAR"}, {"hdu": "SCI"}])
def test_each_extver_keeps_its_own_variance(choices):
    hdus = [make_image_hdu(None)]
    for version, scene in enumerate([CUBE, OTHER], 1):
        hdus += [
            make_image_hdu(scene.flux, "SCI", HEADER, EXTVER=version),
            make_image_hdu(version * scene.variance, "VAR", EXTVER=version),
        ]
    write_file(*hdus)
    out = clean_file(**choices)
    for version, scene in enumerate([CUBE, OTHER], 1):
        assert measure_sky_error(scene, out["SCI", version].data) < 0.25
        assert 0 < compute_rms(out["VAR", version].data / scene.variance / version - 1) < 0.1
    for key in 3, "SCI,2", ("sci", 2):
        clean_file(hdu=key, uncertainty_hdu="VAR")
        assert_same_file_except({3, 4}, "in.fits", "out.fits")
    with pytest.raises(sa.SkySubtractionError, match="share one uncertainty"):
        sa.read("in.fits", uncertainty_hdu=2)


@allow_warnings("It holds no data")
def test_every_ifu_in_one_run(capsys):
    hdus = [make_image_hdu(None), make_image_hdu(None, "IFU.1.DATA")]
    for n, flux in enumerate([CUBE.flux, OTHER.flux, np.nan * CUBE.flux], 2):
        hdus += [
            make_image_hdu(flux, f"IFU.{n}.DATA", HEADER),
            make_image_hdu(SIGMA, f"IFU.{n}.NOISE", HEADER),
        ]
    write_file(*hdus)
    assert main(["subtract", "in.fits", "-o", "out.fits", "--skycube", "sky.fits"]) == 0
    assert_same_file_except({2, 3, 4, 5}, "in.fits", "out.fits")
    for hdu, scene in (2, CUBE), (4, OTHER):
        assert measure_sky_error(scene, fits.getdata("out.fits", hdu)) < 0.25
        assert measure_sky_error(scene, scene.flux - fits.getdata("sky.fits", hdu)) < 0.25
    results = sa.ZAPSkySubtractor().run(sa.read("in.fits"))
    assert list(results) == ["IFU.2.DATA", "IFU.3.DATA"]
    assert results.notes == ("Minor: In IFU.4.DATA: It holds no data, and is unchanged.",)
    np.testing.assert_array_equal(get_flux(results.clean.data[1]), fits.getdata("out.fits", 4))
    assert main(["subtract", "in.fits", "-o", "again.fits", "--report", "r.html"]) == 1
    assert "--hdu" in capsys.readouterr().err


def test_every_arm_in_one_run():
    red = get_fibre_scene(30, 10, wavelength=tuple(FIBRES.wavelength + 600))
    status = np.zeros(30, "i4")
    status[SKY[0]], status[SKY[1]] = 1 << 24, 1 << 3 | 1 << 22
    hdus = [
        make_image_hdu(None),
        make_table_hdu("FIBERMAP", OBJTYPE=make_column("SKY", "TGT"), FIBERSTATUS=status),
    ]
    for arm, scene in ("R", FIBRES), ("Z", red):
        hdus += [
            make_image_hdu(scene.wavelength, f"{arm}_WAVELENGTH"),
            make_image_hdu(scene.flux, f"{arm}_FLUX"),
        ]
        hdus += [
            make_image_hdu(1 / scene.variance, f"{arm}_IVAR"),
            make_image_hdu(np.ones((30, 3, 300), "f4"), f"{arm}_RESOLUTION"),
        ]
    parts = sa.read(write_file(*hdus)).parts
    assert [part.is_sky.sum() for part in parts.values()] == [10, 9]
    protect = [(8400 * u.AA, 8405 * u.AA)]  # which only one arm covers
    out = clean_file(inputs={"protect": protect})
    for (name, part), scene in zip(parts.items(), (FIBRES, red), strict=True):
        expected = subtract_scene_sky(scene, is_sky=part.is_sky, protect=protect * (scene is red))
        assert measure_sky_error(scene, out[name].data) < 1.1 * measure_sky_error(scene, expected)


def make_megara_hdus():
    cards = {f"FIB{n + 1:03d}_B": 93 * int(sky) for n, sky in enumerate(FIBRES.is_sky)}
    cards |= {"BUN000_T": "SOURCE", "BUN093_T": "SKY"} | {
        f"FIB{n + 1:03d}_A": False for n in SPECIAL_ROWS
    }
    return [
        make_image_hdu(np.ones((30, 300), "i2"), "WLMAP"),
        make_image_hdu(None, "FIBERS", cards),
    ]


UNUSED = {
    "GIRAFFE": lambda: [
        make_table_hdu("FIBER_SETUP", TYPE=make_column("S", "M", ""), RP=make_column(5, 7, -1))
    ],
    "2dfdr": lambda: [make_table_hdu("FIBRES", TYPE=make_column("S", "P", ["U", "N", "F"]))],
    "MEGARA": make_megara_hdus,
}


@pytest.mark.parametrize("name", UNUSED)
def test_fibres_that_see_no_sky_spoil_nothing_and_stay(name):
    outputs = []
    for lamp in 0.01, 3e4:
        flux = FIBRES.flux.copy()
        flux[SPECIAL_ROWS] = lamp * np.random.default_rng(0).random((3, 300)) ** 8
        write_file(make_image_hdu(flux, None, GRID), *UNUSED[name]())
        np.testing.assert_array_equal(sa.read("in.fits").is_sky, FIBRES.is_sky)
        with warnings.catch_warnings():
            warnings.simplefilter("error", sa.SkySubtractionWarning)
            outputs.append(clean_file()[0].data)
        np.testing.assert_array_equal(outputs[-1][SPECIAL_ROWS], flux[SPECIAL_ROWS])
    others = np.setdiff1d(np.arange(30), SPECIAL_ROWS)
    np.testing.assert_array_equal(outputs[0][others], outputs[1][others])
    assert measure_sky_error(FIBRES, outputs[0], others) < 1.1 * measure_sky_error(
        FIBRES, subtract_scene_sky(FIBRES), others
    )


def test_barred_fibres_take_no_part_but_lose_their_sky():
    flux, status = FIBRES.flux.copy(), np.zeros(30, "i4")
    flux[SKY[0]] += 300
    status[[SKY[0], SPECIAL_ROWS[0], SKY[1], SKY[2]]] = 1 << 9, 1 << 23, 1 << 22, 1 << 13
    fibres = make_table_hdu("FIBERMAP", OBJTYPE=make_column("SKY", "TGT"), FIBERSTATUS=status)
    exposure = sa.read(
        write_file(
            make_image_hdu(flux, None, CAMERA="r3"),
            make_image_hdu(FIBRES.wavelength, "WAVELENGTH"),
            fibres,
        )
    )
    assert np.flatnonzero(exposure.is_sky).tolist() == SKY[1:].tolist()
    assert np.flatnonzero(exposure.data.mask.all(axis=1)).tolist() == sorted(
        [SKY[0], SPECIAL_ROWS[0]]
    )
    assert np.median(clean_file()[0].data[SKY[0]]) == pytest.approx(300, abs=15)


def test_weave():
    arrays = {"DATA": FIBRES.flux - FIBRES.sky, "IVAR": 1 / FIBRES.variance}
    arrays |= {"DATA_NOSS": FIBRES.flux, "IVAR_NOSS": 1 / FIBRES.variance, "SENSFUNC": FIBRES.sky}
    hdus = [make_image_hdu(array, f"RED_{name}", GRID) for name, array in arrays.items()]
    write_file(
        make_image_hdu(None), *hdus, make_table_hdu("FIBTABLE", TARGUSE=make_column("S", "T"))
    )
    np.testing.assert_array_equal(sa.read("in.fits").is_sky, FIBRES.is_sky)
    clean_file()
    assert_same_file_except({1, 2}, "in.fits", "out.fits")
    with warnings.catch_warnings():
        warnings.simplefilter("error", sa.SkySubtractionWarning)
        assert measure_sky_error(FIBRES, clean_file(hdu="RED_DATA_NOSS")[3].data) < 0.45
    assert_same_file_except({3, 4}, "in.fits", "out.fits")


def test_unsubtracted_arrays_without_cards_of_their_own():
    write_file(
        make_image_hdu(CUBE.flux - CUBE.sky, None, HEADER),
        make_image_hdu(SIGMA, "UNCERT"),
        make_image_hdu(CUBE.flux, "NOSKYSUB"),
    )
    assert measure_sky_error(CUBE, clean_file(hdu="NOSKYSUB")[2].data) < 0.25
    assert_same_file_except({1, 2}, "in.fits", "out.fits")
    fibres = make_table_hdu("FIBRES", TYPE=make_column("S", "P"))
    write_file(
        make_image_hdu(FIBRES.flux - FIBRES.sky, None, GRID),
        fibres,
        make_image_hdu(FIBRES.flux, "RWSS"),
    )
    assert measure_sky_error(FIBRES, clean_file(hdu="RWSS")[2].data) < 0.45
    assert_same_file_except({2}, "in.fits", "out.fits")


def test_subtracted_rss_without_sky_fibres():
    flux = FIBRES.flux - 1.05 * FIBRES.sky + 0.05 * np.quantile(FIBRES.sky, 0.1)
    hdus = make_image_hdu(
        flux.astype("f4"), "FLUX", CUNIT1="Angstrom", BUNIT="1E-17 erg/s/cm^2/Ang/fiber"
    )
    write_file(
        make_image_hdu(None),
        hdus,
        make_image_hdu(1 / FIBRES.variance, "IVAR"),
        make_image_hdu(FIBRES.wavelength, "WAVE"),
    )
    with pytest.warns(sa.SkySubtractionWarning, match="no blank sky"):
        out = clean_file()[1].data
    residuals = [
        compute_rms((x - FIBRES.flux + FIBRES.sky) / np.sqrt(FIBRES.variance)) for x in (flux, out)
    ]
    assert residuals[1] < 0.7 * residuals[0]
    between = FIBRES.sky.mean(axis=0) < np.quantile(FIBRES.sky.mean(axis=0), 0.25)
    assert np.abs(((out - flux) / np.sqrt(FIBRES.variance))[:, between].mean(axis=1)).max() < 0.2


def test_pypeit_cube():
    cards = {"CTYPE3": "WAVE", "CUNIT3": "m", "CRVAL3": 7.7e-7, "CD3_3": 1.25e-10}
    flags = np.zeros(CUBE.flux.shape, "u1")
    flags[9, 3, 4] = 1
    hdus = (
        make_image_hdu(CUBE.flux, "FLUX", HEADER | cards),
        make_image_hdu(SIGMA, "SIG"),
        make_image_hdu(flags, "BPM"),
    )
    exposure = sa.read(
        write_file(make_image_hdu(None), *hdus, make_image_hdu(CUBE.wavelength, "WAVE"))
    )
    np.testing.assert_allclose(get_wavelengths(exposure), CUBE.wavelength)
    np.testing.assert_allclose(get_variance(exposure), CUBE.variance, 1e-5)
    np.testing.assert_array_equal(exposure.data.mask.include(), flags == 0)


def test_apogee_frame():
    flags = np.full((30, 300), 1 << 12, "i2")
    flags[3, 4] = 2
    arrays = [FIBRES.flux, np.sqrt(FIBRES.variance), flags, np.tile(FIBRES.wavelength, (30, 1))]
    hdus = [make_image_hdu(array[:, ::-1], "") for array in [*arrays, *[FIBRES.sky] * 4]]
    plugmap = make_table_hdu(
        None, FIBERID=np.arange(1, 31), OBJTYPE=make_column("SKY", "STAR")[::-1]
    )
    write_file(
        make_image_hdu(None),
        *hdus,
        *[make_image_hdu(np.ones((30, 14)), "") for _ in range(2)],
        plugmap,
    )
    assert sa.read("in.fits").data.mask.sum() == 1
    assert measure_sky_error(FIBRES, clean_file()[1].data[:, ::-1]) < 0.45
    assert_same_file_except({1, 2}, "in.fits", "out.fits")


@pytest.mark.parametrize("name", ["desi_coadd*", "apVisit*", "../fibres/sdss_sky/*0020.fits"])
@allow_warnings("has no blank sky", "fails its checksum")
def test_real_survey_files_are_cleaned_and_keep_their_continua(name):
    path = find_real_data(f"formats/{name}")[0]
    assert main(["subtract", str(path), "-o", "out.fits"]) == 0
    parts = sa.read(path).parts
    assert len(parts) == (3 if "desi" in name else 1)
    for old, new in zip(parts.values(), sa.read("out.fits").parts.values(), strict=True):
        change = (get_flux(new) - get_flux(old)) / np.sqrt(get_variance(old))
        assert 0 < compute_rms(change) < 1
        assert np.abs(np.median(change, axis=-1)).max() < 0.1


@pytest.mark.parametrize("form", ["wcs1d-fits", "tabular-fits", "one row", "integers", "ascii"])
@allow_warnings("continuum comes from the offset")
def test_one_spectrum(form):
    row, grid = OBJECTS[0], FIBRES.wavelength
    flux, sigma, mask = FIBRES.flux[row], np.sqrt(FIBRES.variance[row]), np.arange(300) == 7
    parts = {"uncertainty": StdDevUncertainty(sigma), "mask": mask}
    columns = {"WAVE": grid * u.AA, "FLUX": flux, "ERR": sigma, "QUAL": mask.astype("i2")}
    if form == "wcs1d-fits":
        Spectrum(flux * u.count, wcs=WCS(fits.Header(GRID)), **parts).write("in.fits", format=form)
    elif form == "tabular-fits":
        Spectrum(flux * u.count, grid * u.AA, **parts).write("in.fits", format=form)
    elif form == "one row":
        Table({name: array[None] for name, array in columns.items()}).write("in.fits")
    elif form == "integers":
        Table(columns | {"FLUX": np.rint(flux).astype("u2")}).write("in.fits")
    else:
        extra_cards = [
            fits.Column(name, "E20.10", "Angstrom" * (name == "WAVE"), array=np.array(x, float))
            for name, x in columns.items()
        ]
        write_file(make_image_hdu(None), fits.TableHDU.from_columns(extra_cards))
    blank = get_fibre_scene(40, 40, wavelength=tuple(grid), seed=3).data
    expected = sa.subtract_sky(sa.read("in.fits").data, offset_sky=blank)
    clean_file(inputs={"offset_sky": blank})
    actual = Spectrum.read("out.fits", format=form) if "fits" in form else sa.read("out.fits").data
    np.testing.assert_allclose(actual.spectral_axis.to_value(u.AA), grid)
    np.testing.assert_allclose(actual.flux.value, expected.flux.value, atol=0.01)
    np.testing.assert_allclose(actual.uncertainty.array, expected.uncertainty.array, 1e-4)
    np.testing.assert_array_equal(actual.mask, mask)
    assert compute_rms((actual.flux.value - FIBRES.source[row]) / sigma) < 1.6


def test_many_spectra_in_a_specutils_table():
    FIBRES.data.write("in.fits", format="tabular-fits")
    clean_file(inputs={"is_sky": FIBRES.is_sky})
    actual = Spectrum.read("out.fits", format="tabular-fits").flux.value
    assert compute_rms((actual - subtract_scene_sky(FIBRES)) / np.sqrt(FIBRES.variance)) < 0.05


@pytest.mark.parametrize("has_own", [False, True])
def test_uncertainty_from_another_file_is_written(has_own):
    write_file(
        make_image_hdu(CUBE.flux, None, HEADER), *[make_image_hdu(9 * SIGMA, "ERR")] * has_own
    )
    write_file(make_image_hdu(SIGMA), name="noise.fits")
    clean_file(uncertainty_file="noise.fits", uncertainty_type="sigma")
    expected = sa.ZAPSkySubtractor().run(CUBE.data, uncertainty=CUBE.uncertainty).uncertainty.array
    assert compute_rms(get_variance(sa.read("out.fits")) / expected - 1) < 0.002


@pytest.mark.parametrize(
    ("name", "power"), [("ERR_FLUX", 1), ("VAR_DATA", 2), ("INV_VAR", -2), ("INVERSE_VARIANCE", -2)]
)
def test_names_of_two_words(name, power):
    exposure = sa.read(
        write_file(
            make_image_hdu(None),
            make_image_hdu(CUBE.flux, "FLUX", HEADER),
            make_image_hdu(SIGMA**power, name),
        )
    )
    assert len(exposure.parts) == 1
    np.testing.assert_allclose(get_variance(exposure), CUBE.variance, 1e-5)


def test_a_word_in_another_name_makes_no_uncertainty():
    write_file(make_image_hdu(CUBE.flux, None, HEADER), make_image_hdu(SIGMA, "SIGNAL_TO_NOISE"))
    with pytest.warns(sa.SkySubtractionWarning, match="SIGNAL_TO_NOISE"):
        np.testing.assert_array_equal(clean_file()[1].data, SIGMA)
    with pytest.raises(sa.SkySubtractionError, match="No uncertainty was found"):
        sa.read("in.fits", uncertainty_type="sigma")


def test_the_variance_of_another_extver_is_not_taken():
    fluxes = [make_image_hdu(CUBE.flux, "SCI", HEADER, EXTVER=n) for n in (1, 2)]
    write_file(make_image_hdu(None), *fluxes, make_image_hdu(CUBE.variance, "VAR", EXTVER=2))
    assert [part.uncertainty is None for part in sa.read("in.fits").parts.values()] == [True, False]
    with pytest.raises(sa.SkySubtractionError, match="goes with the flux"):
        sa.read("in.fits", hdu="SCI,1", uncertainty_hdu="VAR")


def test_columns_by_prefix_or_by_choice():
    grid, flux = FIBRES.wavelength * u.AA, FIBRES.flux
    Table({"OPT_WAVE": grid, "OPT_FLUX": flux[0], "BOX_WAVE": grid * 2, "BOX_FLUX": flux[1]}).write(
        "a.fits"
    )
    parts = sa.read("a.fits").parts
    np.testing.assert_allclose(
        [get_wavelengths(parts[f"{x}_FLUX"])[0] for x in ("OPT", "BOX")], [7700, 15400]
    )
    Table({"WAVE": grid, "COUNTS": flux[0]}).write("b.fits")
    np.testing.assert_array_equal(get_flux(sa.read("b.fits", hdu="COUNTS")), flux[0])
    write_file(
        make_image_hdu(flux, None, COEFF0=3.0, COEFF1=1e-4), make_table_hdu("WAVELENGTH", W=grid)
    )
    np.testing.assert_allclose(get_wavelengths(sa.read("in.fits", wavelength_hdu=1)), grid.value)


@allow_warnings("has no blank sky")
def test_a_subtracted_spectrum_keeps_its_uncertainty_between_the_lines():
    flux = FIBRES.flux[OBJECTS[0]] - FIBRES.sky[OBJECTS[0]]
    write_file(make_image_hdu(flux, None, GRID), make_image_hdu(FIBRES.variance[OBJECTS[0]], "VAR"))
    assert np.median(clean_file()[1].data / FIBRES.variance[OBJECTS[0]]) == pytest.approx(
        1, abs=0.03
    )
