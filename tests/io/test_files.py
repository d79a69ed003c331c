"""Reading files by their structure, and writing them back."""

import gzip
import os
import shutil
from pathlib import Path

import astropy.units as u
import numpy as np
import pytest
from astropy.io import fits
from astropy.nddata import VarianceUncertainty
from astropy.table import Table

import skyaffiliate as sa
from skyaffiliate.core.units import parse_unit
from skyaffiliate.io import writer

from ..files import (
    CUBE,
    FIBRES,
    LOG_CUBE,
    LOG_FIBRES,
    LOG_GRID,
    assert_same_file_except,
    make_fibre_table,
    make_image_hdu,
)
from ..helpers import (
    allow_warnings,
    compute_rms,
    get_fibre_scene,
    get_flux,
    run_scene,
    subtract_scene_sky,
)


def make_cube_layouts():
    c, h, sigma, zeros = (
        CUBE,
        dict(CUBE._build_header()),
        np.sqrt(CUBE.variance),
        np.zeros(CUBE.flux.shape, "u1"),
    )
    microns = {"CTYPE3": "WAVE", "CUNIT3": "um", "CRVAL3": 0.77, "CD3_3": 1.25e-4}
    no_sky = {key: value for key, value in h.items() if key[-1] == "3" and key != "CUNIT3"} | {
        "CTYPE3": "LAMBDA"
    }
    return {
        "MUSE": (
            c,
            [
                make_image_hdu(None),
                make_image_hdu(c.flux, "DATA", h),
                make_image_hdu(c.variance, "STAT", h, BUNIT="wrong"),
                make_image_hdu(zeros, "DQ"),
                make_image_hdu(c.flux[0], "WHITE"),
            ],
        ),
        "KCWI": (
            c,
            [
                make_image_hdu(c.flux, None, h, BUNIT="FLAM16", CRPIX3=-9, CRVAL3=7687.5),
                make_image_hdu(sigma, "UNCERT"),
                make_image_hdu(zeros, "MASK"),
                make_image_hdu(zeros, "FLAGS"),
            ],
        ),
        "KMOS": (
            c,
            [
                make_image_hdu(None),
                make_image_hdu(None, "001.DATA"),
                make_image_hdu(c.flux, "002.DATA", h | microns),
                make_image_hdu(sigma, "002.NOISE", h | microns),
            ],
        ),
        "MaNGA": (
            LOG_CUBE,
            [
                make_image_hdu(None),
                make_image_hdu(
                    LOG_CUBE.flux,
                    "FLUX",
                    dict(LOG_CUBE._build_header()),
                    CTYPE3="WAVE-LOG",
                    BUNIT="1E-17 erg/s/cm^2/Ang/spaxel",
                ),
                make_image_hdu(1 / LOG_CUBE.variance, "IVAR"),
                make_image_hdu(np.zeros(LOG_CUBE.flux.shape, "i4"), "MASK"),
                make_image_hdu(LOG_GRID, "WAVE"),
            ],
        ),
        "SAMI": (
            c,
            [
                make_image_hdu(
                    c.flux.astype("f8"),
                    None,
                    h,
                    CD1_1=None,
                    CD2_2=None,
                    CD3_3=None,
                    CDELT1=-1e-4,
                    CDELT2=1e-4,
                    CDELT3=1.25,
                ),
                make_image_hdu(c.variance.astype("f8"), "VARIANCE"),
            ],
        ),
        "GMOS": (
            c,
            [
                make_image_hdu(None),
                make_image_hdu(c.flux, "SCI", no_sky, BUNIT="erg/cm2/s/A/arcsec2"),
                make_image_hdu(sigma, "ERR", no_sky),
            ],
        ),
        "CD and CDELT3": (
            c,
            [
                make_image_hdu(
                    c.flux, None, h, CD3_3=None, CDELT3=1.25, CUNIT3="Angstroms", CTYPE3="LINEAR"
                ),
                make_image_hdu(c.variance, "VAR"),
            ],
        ),
        "compressed": (
            c,
            [
                make_image_hdu(None),
                fits.CompImageHDU(c.flux, c._build_header(), "SCI", "GZIP_1", quantize_level=0),
                make_image_hdu(c.variance, "VAR"),
            ],
        ),
    }


def make_fibre_layouts():
    f, g, grid = FIBRES, LOG_FIBRES, {"CRVAL1": 7700.0, "CRPIX1": 1, "CDELT1": 1.25}
    bits, coefficients = np.full(g.flux.shape, 2**22, "i4"), {"COEFF0": 3.87, "COEFF1": 1e-4}
    plugmap = fits.BinTableHDU(
        Table({"OBJTYPE": np.where(g.is_sky, "SKY             ", "GALAXY          ")})
    )
    sdss = [
        make_image_hdu(1 / g.variance, ""),
        make_image_hdu(bits, ""),
        make_image_hdu(np.log10(LOG_GRID) * np.ones((30, 1)), ""),
        make_image_hdu(bits, ""),
        plugmap,
        make_image_hdu(g.sky, ""),
    ]
    return {
        "DESI": (
            f,
            [
                make_image_hdu(f.flux, None, EXTNAME="FLUX"),
                make_image_hdu(1 / f.variance, "IVAR"),
                make_image_hdu(np.zeros(f.flux.shape, "u4"), "MASK"),
                make_image_hdu(f.wavelength, "WAVELENGTH"),
                make_image_hdu(np.ones((30, 11, 300), "f4"), "RESOLUTION"),
                make_fibre_table("FIBERMAP", "OBJTYPE", "SKY", "TGT"),
            ],
        ),
        "spCFrame": (g, [make_image_hdu(g.flux), *sdss]),
        "spPlate": (
            g,
            [
                make_image_hdu(g.flux, None, coefficients),
                *[make_image_hdu(bits, "") if i == 2 else hdu.copy() for i, hdu in enumerate(sdss)],
            ],
        ),
        "2dfdr": (
            f,
            [
                make_image_hdu(f.flux, None, grid, CTYPE1="Wavelength", CUNIT1="Angstroms"),
                make_image_hdu(f.variance, "VARIANCE"),
                make_fibre_table("FIBRES", "TYPE", "S", "P"),
                make_image_hdu(f.flux, "RWSS"),
            ],
        ),
        "GIRAFFE": (
            f,
            [
                make_image_hdu(
                    f.flux.T,
                    None,
                    CTYPE1="INDEX",
                    CTYPE2="AWAV",
                    CUNIT2="nm",
                    CRVAL2=770.0,
                    CRPIX2=1,
                    CDELT2=0.125,
                ),
                make_image_hdu(np.sqrt(f.variance.T), "ERR"),
                make_fibre_table("FIBER_SETUP", "TYPE", "S", "M"),
            ],
        ),
    }


@pytest.mark.parametrize("suffix", [".fits", ".fits.gz"])
@pytest.mark.parametrize("name", [*make_cube_layouts(), *make_fibre_layouts()])
def test_layout_is_read_cleaned_and_written_back(name, suffix):
    scene, hdus = (make_cube_layouts() | make_fibre_layouts())[name]
    fits.HDUList(hdus).writeto("in" + suffix, checksum=True)
    exposure = sa.read("in" + suffix)
    np.testing.assert_allclose(exposure.data.spectral_axis.to_value(u.AA) / scene.wavelength, 1)
    np.testing.assert_array_equal(get_flux(exposure), scene.flux)
    np.testing.assert_array_equal(exposure.is_sky, scene.is_sky)
    np.testing.assert_allclose(
        exposure.uncertainty.represent_as(VarianceUncertainty).array, scene.variance, rtol=1e-5
    )

    sa.subtract_sky(exposure).write("out" + suffix)
    layout, clean, expected = (
        exposure._part.layout,
        sa.read("out" + suffix),
        run_scene(scene, uncertainty=scene.uncertainty),
    )
    assert_same_file_except(
        {layout.data.hdu, layout.uncertainty.hdu}, "in" + suffix, "out" + suffix
    )
    assert (
        compute_rms((get_flux(clean) - get_flux(expected.clean)) / np.sqrt(scene.variance)) < 0.01
    )
    assert (
        compute_rms(
            clean.uncertainty.represent_as(VarianceUncertainty).array / expected.uncertainty.array
            - 1
        )
        < 0.002
    )
    assert "SkySubtractor(auto_mask=True" in "".join(fits.getheader("out" + suffix)["HISTORY"])


@allow_warnings("continuum comes from the offset")
def test_one_lamost_fibre_with_an_offset_sky():
    row = int(np.flatnonzero(~LOG_FIBRES.is_sky)[0])
    rows = np.stack([LOG_FIBRES.flux[row], 1 / LOG_FIBRES.variance[row], *np.ones((3, 400), "f4")])
    make_image_hdu(rows, None, COEFF0=3.87, COEFF1=1e-4, FIBERTYP="Obj").writeto("in.fits")
    exposure = sa.read("in.fits")
    assert exposure.is_sky.tolist() == [False]
    blank = get_fibre_scene(40, 40, wavelength=tuple(LOG_GRID), seed=3)
    sa.subtract_sky(exposure, offset_sky=blank.data).write("out.fits")
    assert_same_file_except({0}, "in.fits", "out.fits")
    new = fits.getdata("out.fits")
    assert compute_rms((new[0] - LOG_FIBRES.source[row]) * np.sqrt(new[1])) < 1.3
    assert np.all(new[2:] == 1)


def test_integer_counts_come_back_as_floats():
    counts = np.rint(CUBE.flux).astype("u2")
    make_image_hdu(counts, None, dict(CUBE._build_header())).writeto("in.fits")
    sa.subtract_sky(sa.read("in.fits")).write("out.fits")
    clean = fits.getdata("out.fits")
    assert clean.dtype == ">f4"
    assert compute_rms((clean - subtract_scene_sky(CUBE)) / np.sqrt(CUBE.variance)) < 0.1


def test_ambiguous_files_name_the_choices():
    header = dict(CUBE._build_header())
    fits.HDUList(
        [
            make_image_hdu(None),
            make_image_hdu(CUBE.flux, "001.DATA", header),
            make_image_hdu(2 * CUBE.flux, "002.DATA", header),
        ]
    ).writeto("two.fits")
    with pytest.raises(sa.SkySubtractionError, match=r"001.DATA; 002.DATA.*hdu="):
        sa.ZAPSkySubtractor().fit(sa.read("two.fits"))
    np.testing.assert_array_equal(get_flux(sa.read("two.fits", hdu="002.data")), 2 * CUBE.flux)
    with pytest.raises(sa.SkySubtractionError, match=r"no HDU 'SCI'.*001.DATA"):
        sa.read("two.fits", hdu="SCI")

    make_image_hdu(CUBE.flux, None, header, CUNIT3=None).writeto("bare.fits")
    with pytest.raises(sa.SkySubtractionError, match="Angstrom, nm, um or m"):
        sa.read("bare.fits")
    assert sa.read("bare.fits", wavelength_unit="nm").data.spectral_axis[0].to_value(
        u.nm
    ) == pytest.approx(7700)

    fits.writeto("noise.fits", CUBE.variance)
    options = {"wavelength_unit": "Angstrom", "uncertainty_file": "noise.fits"}
    with pytest.raises(sa.SkySubtractionError, match="variance, sigma, ivar"):
        sa.read("bare.fits", **options)
    np.testing.assert_array_equal(
        sa.read("bare.fits", uncertainty_type="variance", **options).uncertainty.array,
        CUBE.variance,
    )


def make_damaged_files():
    CUBE.write("good.fits")
    whole = Path("good.fits").read_bytes()
    width = b"NAXIS1  =                   18"
    return {
        "truncated": (whole[:-50_000], "truncated"),
        "cut in a header": (whole[:4000], "truncated|whole FITS"),
        "cut gzip": (gzip.compress(whole)[:-9000], "not a whole FITS"),
        "claims more": (whole.replace(width, b"NAXIS1  =               180000"), "truncated"),
        "absurd": (
            whole.replace(width, b"NAXIS1  =       18000000000000"),
            "accepted maximum|impossible size",
        ),
        "too large": (
            whole.replace(width, b"NAXIS1  =            180000000"),
            "accepted maximum",
        ),
        "absurd gzip": (
            gzip.compress(whole.replace(width, b"NAXIS1  =       18000000000000")),
            "accepted maximum|impossible size",
        ),
        "negative": (
            whole.replace(width, b"NAXIS1  =                  -18"),
            "invalid NAXIS1, -18",
        ),
        "text": (b"wavelength,flux\n" * 500, "not a whole FITS"),
        "empty": (b"", "not a whole FITS"),
    }


def test_damaged_files_are_refused_in_one_line():
    for name, (content, message) in make_damaged_files().items():
        Path(name).write_bytes(content)
        with pytest.raises(sa.SkySubtractionError, match=message) as caught:
            sa.read(name)
        assert "\n" not in str(caught.value)
    fits.writeto("image.fits", CUBE.flux[0], CUBE.data.wcs.celestial.to_header())
    with pytest.raises(sa.SkySubtractionError, match="An image"):
        sa.read("image.fits")
    with pytest.raises(sa.SkySubtractionError, match="No such file"):
        sa.read("missing.fits")


def test_nothing_is_overwritten_unasked():
    CUBE.write("in.fits")
    original, clean = Path("in.fits").read_bytes(), sa.subtract_sky(sa.read("in.fits"))
    Path("out.fits").write_text("precious")
    os.symlink("in.fits", "link.fits")
    for path, overwrite, message in [
        ("out.fits", False, "exists"),
        ("in.fits", True, "is an input"),
        ("link.fits", True, "is an input"),
        ("nowhere/out.fits", True, "Cannot write"),
        (".", True, "not a regular file"),
    ]:
        with pytest.raises(sa.SkySubtractionError, match=message):
            clean.write(path, overwrite=overwrite)
    assert Path("out.fits").read_text() == "precious"
    clean.write("out.fits", overwrite=True)
    assert Path("in.fits").read_bytes() == original
    assert sorted(os.listdir()) == ["in.fits", "link.fits", "out.fits"]


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_interrupted_write_leaves_the_old_file(failure, monkeypatch):
    CUBE.write("in.fits")
    shutil.copy("in.fits", "out.fits")

    def fail(*_, **__):
        raise failure

    monkeypatch.setattr(writer, "_write_bytes", fail)
    with pytest.raises((KeyboardInterrupt, sa.SkySubtractionError)):
        sa.subtract_sky(sa.read("in.fits")).write("out.fits", overwrite=True)
    assert Path("out.fits").read_bytes() == Path("in.fits").read_bytes()
    assert sorted(os.listdir()) == ["in.fits", "out.fits"]


@pytest.mark.parametrize(
    ("text", "unit"),
    [
        ("FLAM16", "1e-16 erg / (s cm2 Angstrom)"),
        ("erg/s/cm2/A", "erg / (s cm2 Angstrom)"),
        ("ADU", "adu"),
        ("1E-17 erg/s/cm^2/Ang/spaxel", "1e-17 erg / (s cm2 Angstrom pix)"),
        ("MICRONS", "um"),
        ("whatever", None),
        ("", None),
    ],
)
def test_units_as_files_spell_them(text, unit):
    assert parse_unit(text) == ((unit and u.Unit(unit)) or None)
