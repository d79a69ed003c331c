"""Nothing is lost, skipped or silently changed."""

import bz2
import copy
import lzma
import os
import pickle
import shutil
import subprocess
import sys
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from mpdaf.obj import Cube
from threadpoolctl import threadpool_info, threadpool_limits

import skyaffiliate as sa
from skyaffiliate.cli import main
from skyaffiliate.io import fitsfile

from ..files import CUBE, FIBRES, GRID, clean_file, make_image_hdu, write_cube_file, write_file
from ..helpers import build_spectrum, get_flux, measure_sky_error, subtract_scene_sky


@pytest.fixture
def mapped(monkeypatch):
    monkeypatch.setattr(fitsfile, "MAX_LOADED_SIZE", 0)


def replace_card(start, card, path="in.fits"):
    content = Path(path).read_bytes()
    at = content.index(start, 2880)
    Path(path).write_bytes(content[:at] + card.ljust(80) + content[at + 80 :])


def test_no_output_replaces_any_input():
    (
        write_cube_file(),
        write_cube_file(name="offset.fits"),
        write_cube_file(name="second.fits"),
        write_cube_file(name="third.fits"),
    )
    write_file(make_image_hdu(np.zeros((16, 18), "u1")), name="mask.fits")
    inputs = {name: Path(name).read_bytes() for name in os.listdir()}
    offsets = [sa.read("offset.fits"), Cube("second.fits"), sa.read("third.fits").data]
    result = sa.ZAPSkySubtractor().run(
        sa.read("in.fits"), offset_sky=offsets, source_mask="mask.fits"
    )
    result.model.write("model.fits")
    inputs["model.fits"] = Path("model.fits").read_bytes()
    again = sa.SkyModel.read("model.fits").apply(sa.read("in.fits"))
    cases = [
        (write, name)
        for write in (result.clean.write, result.sky.write, result.report, result.model.write)
        for name in inputs
        if name != "model.fits"
    ]
    for write, name in [*cases, (again.clean.write, "model.fits"), (again.model.write, "in.fits")]:
        with pytest.raises(sa.SkySubtractionError, match="is an input"):
            write(name, overwrite=True)
    assert inputs == {name: Path(name).read_bytes() for name in os.listdir()}


@pytest.mark.parametrize("content", ["other", "none"])
def test_result_is_independent_of_later_file_changes(content):
    clean = sa.subtract_sky(sa.read(write_cube_file()))
    Path("in.fits").write_bytes(
        Path(write_file(make_image_hdu(CUBE.sky), name="b.fits")).read_bytes()
        * (content == "other")
    )
    clean.write("out.fits")
    assert measure_sky_error(CUBE, fits.getdata("out.fits")) < 0.25


@pytest.mark.usefixtures("mapped")
def test_a_mapped_file_that_changes_is_an_error():
    exposure, held = sa.read(write_cube_file()), sa.read("in.fits").data
    result, clean = sa.ZAPSkySubtractor().run(exposure), sa.subtract_sky(exposure)
    Path("in.fits").write_bytes(b"")
    for use in (
        lambda: clean.write("out.fits"),
        lambda: clean.data,
        lambda: exposure.data,
        lambda: result.uncertainty,
        lambda: repr(result),
        lambda: pickle.dumps(result),
        lambda: sa.subtract_sky(exposure),
    ):
        with pytest.raises(sa.SkySubtractionError, match="has changed since it was read"):
            use()
    assert os.listdir() == ["in.fits"]
    np.testing.assert_array_equal(get_flux(held), CUBE.flux)


@pytest.mark.usefixtures("mapped")
def test_a_mapped_file_may_be_replaced_or_removed():
    clean = sa.subtract_sky(sa.read(write_cube_file()))
    os.replace(write_file(make_image_hdu(CUBE.sky), name="b.fits"), "in.fits")
    clean.write("a.fits")
    os.remove("in.fits")
    clean.write("b.fits")
    assert (
        measure_sky_error(CUBE, fits.getdata("a.fits"))
        == measure_sky_error(CUBE, fits.getdata("b.fits"))
        < 0.25
    )


def test_result_detects_later_array_changes():
    data = build_spectrum(FIBRES.flux.copy(), FIBRES.wavelength)
    result = sa.TemplateSkySubtractor().run(data, is_sky=FIBRES.is_sky)
    data.data[:] *= 2
    with pytest.raises(sa.SkySubtractionError, match="has changed"):
        _ = result.clean


def test_edits_in_place_are_written():
    write_file(make_image_hdu(FIBRES.flux, None, GRID), make_image_hdu(FIBRES.variance, "VAR"))
    clean = sa.subtract_sky(sa.read("in.fits"), is_sky=FIBRES.is_sky)
    clean.data.flux[3], clean.data.uncertainty.array[4] = 0, 7
    clean.write("out.fits")
    np.testing.assert_array_equal(fits.getdata("out.fits"), get_flux(clean))
    assert not fits.getdata("out.fits")[3].any()
    assert np.all(fits.getdata("out.fits", 1)[4] == 7)
    with pytest.raises(ValueError, match="read-only"):
        clean.data.mask[0] = True
    with pytest.raises(AttributeError):
        clean.data = None
    cube = sa.read(write_cube_file())
    cube.data.unmasked_data[:].value[:, 2, 3] = np.nan
    sa.subtract_sky(cube).write("cube.fits")
    assert np.isnan(fits.getdata("cube.fits")).sum() == 300


@pytest.mark.parametrize(("at", "part"), [(-9000, "data"), (2880 + 75, "header")])
def test_a_failed_checksum_is_reported(at, part):
    with fits.open(write_cube_file(), memmap=False) as hdus:
        hdus.writeto("good.fits", checksum=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", sa.SkySubtractionWarning)
        clean_file("good.fits")
    content = bytearray(Path("good.fits").read_bytes())
    content[at - 1] ^= 1
    Path("in.fits").write_bytes(content)
    with pytest.warns(sa.SkySubtractionWarning, match=rf"Minor: .*checksum in HDU . \({part}\)"):
        assert "fails its checksum" in "".join(clean_file()[0].header["HISTORY"])


def test_batch_skips_only_what_was_made_from_the_same_files(capsys):
    for night in "night1", "night2":
        os.mkdir(night)
        write_cube_file(name=f"night{night[-1]}/cube.fits", OBJECT=night)
    (
        write_file(make_image_hdu(np.zeros((16, 18), "u1")), name="mask.fits"),
        write_cube_file(name="offset.fits"),
    )
    sa.MedianSkySubtractor().fit(CUBE.data).write("model.fits")

    def batch(night, *options):
        main(
            [
                "subtract",
                f"night{night}/cube.fits",
                "--output-dir",
                "".join(options[1:]) + "out",
                *options,
            ]
        )
        return capsys.readouterr().out.splitlines()[1].split()[1]

    assert [batch(1), batch(1), batch(2)] == ["cleaned", "skipped", "FAILED"]
    for option, name, change in [
        (
            "--mask",
            "mask.fits",
            lambda: write_file(make_image_hdu(np.eye(16, 18, dtype="u1")), name="mask.fits"),
        ),
        ("--offset-sky", "offset.fits", lambda: shutil.copy("night2/cube.fits", "offset.fits")),
        (
            "--model",
            "model.fits",
            lambda: sa.ZAPSkySubtractor().fit(CUBE.data).write("model.fits", overwrite=True),
        ),
    ]:
        assert [batch(1, option, name), batch(1, option, name)] == ["cleaned", "skipped"]
        before = os.stat(name)
        change()
        os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert batch(1, option, name) == "FAILED"


@pytest.mark.parametrize("suffix", [".bz2", ".xz", ".zip"])
def test_compressed_files_come_back_compressed(suffix):
    content = Path(write_cube_file()).read_bytes()
    if suffix == ".zip":
        with zipfile.ZipFile("c.fits.zip", "w") as archive:
            archive.write("in.fits")
    else:
        Path("c.fits" + suffix).write_bytes((bz2 if suffix == ".bz2" else lzma).compress(content))
    assert main(["subtract", "c.fits" + suffix, "--output-dir", "out"]) == 0
    assert Path("out/c.fits" + suffix).read_bytes()[:2] == Path("c.fits" + suffix).read_bytes()[:2]
    np.testing.assert_array_equal(fits.getdata("out/c.fits" + suffix), clean_file()[1].data)


@pytest.mark.parametrize(
    ("card", "value"),
    [
        (b"OBSERVER= 'M\xfcller'", "Muller"),
        (b"OBSERVER= 'a\tb'", "a b"),
        (b"OBSERVER= NGC 1234 / a comment", "NGC 1234"),
        (b"BUNIT   = erg/s/cm2/A", "erg/s/cm2/A"),
        (b"BUNIT   = 'DN/s'", "DN/s"),
        (b"CUNIT3  = Angstrom", "Angstrom"),
    ],
)
def test_cards_that_break_the_standard(card, value):
    key = card[:8].decode().strip()
    write_cube_file(**{key: "x"})
    replace_card(card[:9], card)
    assert sa.read("in.fits").data.shape == CUBE.flux.shape
    assert main(["subtract", "in.fits", "-o", "out.fits"]) == 0
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with fits.open("out.fits", checksum=True, memmap=False) as hdus:
            assert hdus[1].header[key] == value


def test_a_damaged_header_does_not_hide_the_hdus_after_it():
    content = bytearray(Path(write_cube_file()).read_bytes())
    at = content.index(b"XTENSION", 6000)
    for damage in bytes(512), b"XTENSION= 'IMAGE   '".ljust(80) + b"BITPIX  = 7".ljust(80):
        Path("in.fits").write_bytes(content[:at] + damage + content[at + len(damage) :])
        with pytest.raises(sa.SkySubtractionError, match=r"damaged|BITPIX"):
            sa.read("in.fits")


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_compressed_header_that_claims_27_gib():
    write_file(make_image_hdu(None), fits.CompImageHDU(CUBE.flux, CUBE._build_header(), "DATA"))
    for key in b"ZNAXIS1 =", b"ZTILE1  =":
        replace_card(key, key + b" 1500000")
    command = f"ulimit -v 2000000; {sys.executable} -m skyaffiliate subtract in.fits -o out.fits"
    done = subprocess.run(
        command,
        shell=True,
        capture_output=True,
        text=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    )
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "memory" in done.stderr


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize("in_memory", [0, 2**26])
def test_exposures_and_results_can_be_copied(duplicate, in_memory, monkeypatch):
    monkeypatch.setattr(fitsfile, "MAX_LOADED_SIZE", in_memory)
    exposure = sa.read(write_cube_file())
    result = sa.ZAPSkySubtractor().run(exposure)
    of_cube = duplicate(sa.ZAPSkySubtractor().run(CUBE.data))
    expected = get_flux(result.clean)
    copies = duplicate(result).clean, duplicate(result.clean), sa.subtract_sky(duplicate(exposure))
    assert duplicate(result).sky_state.reason == result.sky_state.reason
    os.remove("in.fits")
    for clean in copies:
        clean.write("out.fits", overwrite=True)
        np.testing.assert_array_equal(fits.getdata("out.fits"), expected)
    np.testing.assert_array_equal(get_flux(of_cube.clean), subtract_scene_sky(CUBE))


def test_threads_leave_blas_and_the_warning_filters_as_they_were():
    methods = [sa.ZAPSkySubtractor(), sa.ZAPSkySubtractor.zap2(), sa.MedianSkySubtractor()] * 3
    path = write_cube_file()
    expected = [get_flux(method(sa.read(path))) for method in methods[:3]]
    with threadpool_limits(2, "blas"):
        before = threadpool_info(), list(warnings.filters)
        with ThreadPoolExecutor(4) as pool:
            measured = list(pool.map(lambda method: get_flux(method(sa.read(path))), methods))
        assert (threadpool_info(), warnings.filters) == before
    np.testing.assert_allclose(measured, expected * 3, atol=0.01)
