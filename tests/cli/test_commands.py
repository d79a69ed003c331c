"""The command line."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import astropy.units as u
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import QTable
from distributed import LocalCluster

import skyaffiliate as sa
from skyaffiliate.cli import main
from skyaffiliate.cli.parser import METHODS, parse_index_ranges, parse_wavelength_ranges

from ..helpers import (
    ALL,
    compute_rms,
    get_cube_scene,
    get_fibre_scene,
    get_filled_scenes,
    get_flux,
    subtract_scene_sky,
)

CUBE, FIBRES = get_cube_scene((20, 22)), get_fibre_scene()


def run_command(text):
    try:
        return main(text.split())
    except SystemExit as stop:
        return stop.code


def run_python(code, **options):
    return subprocess.run(
        [sys.executable, "-c", code], text=True, timeout=120, check=False, **options
    )


@pytest.mark.parametrize("name", METHODS)
def test_each_method_matches_python(name):
    FIBRES.write("in.fits")
    assert run_command(f"subtract in.fits -o out.fits --method {name} --ncpu 1") == 0
    assert (
        compute_rms(
            (fits.getdata("out.fits", "FLUX") - subtract_scene_sky(FIBRES, ALL[name]))
            / np.sqrt(FIBRES.variance)
        )
        < 0.01
    )


def test_zap_users_command_line():
    CUBE.write("in.fits")
    mask = np.zeros((20, 22), "u1")
    mask[:4] = 1
    fits.writeto("mask.fits", mask)
    assert (
        run_command(
            "subtract in.fits --method zap2 --outcube out.fits --mask mask.fits "
            "--skycube sky.fits --varcurve curve.fits --nevals 6 --zlevel sigclip "
            "--cftype median --cfwidthSVD 100 --cfwidthSP 50 --no-clean --ncpu 2 --overwrite"
        )
        == 0
    )
    method = sa.ZAPSkySubtractor.zap2(
        n_components=6,
        zero_level="sigclip",
        continuum_width=100,
        projection_width=50,
        fill_nans=False,
    )
    np.testing.assert_allclose(
        fits.getdata("out.fits"), subtract_scene_sky(CUBE, method, source_mask=mask), atol=0.01
    )
    np.testing.assert_allclose(
        fits.getdata("out.fits") + fits.getdata("sky.fits"), CUBE.flux, atol=1e-3
    )
    assert fits.getval("out.fits", "SKYANCMP") == 6
    assert np.all(np.diff(fits.getdata("curve.fits")["col0"]) <= 0)


def test_offset_sky_protect_and_saved_model():
    galaxy, offset = get_filled_scenes()
    galaxy.write("galaxy.fits")
    offset.write("sky.fits")
    assert (
        run_command(
            "subtract galaxy.fits -o a.fits --offset-sky sky.fits "
            "--protect 690:700nm --save-model m.fits"
        )
        == 0
    )
    assert run_command("subtract galaxy.fits -o b.fits --model m.fits --protect 6900-7000") == 0
    expected = sa.subtract_sky(
        sa.read("galaxy.fits"), offset_sky=sa.read("sky.fits"), protect=[6900, 7000] * u.AA
    )
    for name in "a.fits", "b.fits":
        assert (
            compute_rms((fits.getdata(name) - get_flux(expected)) / np.sqrt(galaxy.variance)) < 0.01
        )


def test_sky_fibres_of_a_plain_stack():
    fits.writeto(
        "in.fits",
        FIBRES.flux,
        fits.Header({"CRVAL1": 7200.0, "CDELT1": 1000 / 1239, "CUNIT1": "Angstrom"}),
    )
    assert (
        run_command(
            "subtract in.fits -o out.fits --sky-fibres "
            + ",".join(map(str, np.flatnonzero(FIBRES.is_sky)))
        )
        == 0
    )
    assert np.std((fits.getdata("out.fits") - FIBRES.source) / np.sqrt(FIBRES.variance)) < 1.05


@pytest.mark.parametrize(
    "text",
    [
        "0,5,10-12",
        "0, 5, 10 \u2013 12",
        "0;5;10:12",
        "0 5 10..12",
        "[0, 5, 10, 11, 12]",
        "0,5,10-12,",
    ],
)
def test_parse_index_ranges(text):
    assert parse_index_ranges(text) == [0, 5, 10, 11, 12]


@pytest.mark.parametrize(
    "text", ["655:658.5nm", "655-658.5 nm", " 655 nm \u2013 658.5 nm", "6.55e2..658.5nm"]
)
def test_parse_wavelength_ranges(text):
    assert parse_wavelength_ranges(text) == [(655, 658.5, "nm")]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing.fits -o out.fits", "No such file"),
        ("in.fits -o in.fits --overwrite", "is an input"),
        ("in.fits -o old.fits", "--overwrite"),
        ("in.fits -o out.fits --skycube old.fits", "--overwrite"),
        ("in.fits -o out.fits --report out.fits", "same name"),
        ("in.fits -o old.fits --mask old.fits --overwrite", "is an input"),
        ("in.fits -o no/out.fits", "Cannot write"),
        ("old.fits -o out.fits", "An image"),
        ("in.fits -o out.fits --mask old.fits", "(3, 4)"),
        ("in.fits -o out.fits --protect 6550,6580", "6550:6580"),
        ("in.fits -o out.fits --protect 1:2kg", "'kg' is not a unit"),
        ("in.fits -o out.fits --sky-fibres 9-2", "'9-2'"),
        ("in.fits -o out.fits --method median --nevals 3", "--nevals does not apply"),
        ("in.fits -o out.fits --method median --varcurve v.fits", "eigenspectra"),
        ("in.fits -o out.fits --ncpu 0", "at least 1"),
        ("in.fits old.fits -o out.fits", "--output-dir"),
        ("in.fits", "-o"),
    ],
)
def test_invalid_arguments_print_one_line_and_write_nothing(arguments, cause, capsys):
    CUBE.write("in.fits")
    fits.writeto("old.fits", np.zeros((3, 4)))
    assert run_command("subtract " + arguments) in (1, 2)
    message = capsys.readouterr().err
    assert cause in message
    assert message.count("\n") == 1
    assert sorted(os.listdir()) == ["in.fits", "old.fits"]


@pytest.mark.parametrize("on_cluster", [False, True])
def test_batch_continues_after_a_bad_file_and_resumes(on_cluster, capsys):
    CUBE.write("a.fits")
    FIBRES.write("c.fits")
    Path("b.fits").write_bytes(Path("a.fits").read_bytes()[:9000])
    with LocalCluster(
        n_workers=int(on_cluster), threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        batch = (
            "subtract a.fits b.fits c.fits --output-dir out"
            + f" --scheduler {cluster.scheduler_address}" * on_cluster
        )
        assert run_command(batch) == 1
        table = capsys.readouterr().out
        assert "2 cleaned, 0 skipped, 1 failed" in table
        assert "truncated" in table
        CUBE.write("b.fits", overwrite=True)
        assert run_command(batch) == 0
    assert "1 cleaned, 2 skipped, 0 failed" in capsys.readouterr().out
    assert sorted(os.listdir("out")) == ["a.fits", "b.fits", "c.fits"]
    assert run_command("subtract a.fits --output-dir . --overwrite") == 1
    assert run_command("subtract a.fits --output-dir out --ncpu 1") == 0
    assert run_command("subtract a.fits --output-dir out --method median") == 1
    assert "made with other options" in capsys.readouterr().out


@pytest.mark.skipif(os.name == "nt", reason="Windows has no signals between processes")
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGKILL"])
def test_killed_while_writing(signal_name):
    stop = getattr(signal, signal_name)
    CUBE.write("in.fits")
    original = Path("in.fits").read_bytes()
    ended = run_python(
        "import os, time; from skyaffiliate.cli import main; from skyaffiliate.io import writer\n"
        f"writer._write_bytes = lambda *_: (os.kill(os.getpid(), {int(stop)}), time.sleep(0.5))\n"
        "main('subtract in.fits -o out.fits --method median'.split())"
    )
    assert ended.returncode != 0
    assert not Path("out.fits").exists()
    assert Path("in.fits").read_bytes() == original
    if stop == signal.SIGKILL:
        assert run_command("subtract in.fits -o out.fits") == 0
    assert not list(Path().glob(".*"))


def test_import_and_help_load_no_scientific_library():
    ended = run_python(
        "import sys, skyaffiliate; from skyaffiliate.cli import main\n"
        "try: main(['subtract', '--help'])\n"
        "finally: print({'numpy', 'astropy', 'scipy'} & set(sys.modules))",
        capture_output=True,
    )
    assert "--offset-sky" in ended.stdout
    assert ended.stdout.endswith("set()\n")


def test_progress_shows_on_a_terminal_only():
    pty, termios = map(pytest.importorskip, ("pty", "termios"))
    code = (
        "import time; from skyaffiliate.core import parallel\n"
        "list(parallel.map_in_threads(time.sleep, [0.2] * 4, 1, 'Fitting'))"
    )
    assert run_python(code, capture_output=True).stderr == ""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (20, 70))
    run_python(code, stderr=terminal)
    os.set_blocking(screen, False)
    assert b"Fitting" in os.read(screen, 4096)


def test_compare(capsys):
    FIBRES.write("in.fits")
    assert run_command("compare in.fits --methods template median --line 7913 -o table.ecsv") == 0
    assert "bright_kept" in capsys.readouterr().out
    assert list(QTable.read("table.ecsv")["method"]) == ["template", "median"]


@pytest.mark.parametrize("flag", ["", "--fibres", "--slit"])
def test_demo(flag, capsys):
    Path("skyaffiliate-demo.png").write_text("earlier")
    assert run_command("demo " + flag) == 0
    median, actual = map(float, capsys.readouterr().out.splitlines()[2].split()[-2:])
    assert actual < (0.8 if flag == "--slit" else 0.2) * median
    assert Path("skyaffiliate-demo.png").read_text() == "earlier"
    assert Path("skyaffiliate-demo-2.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(os.name == "nt", reason="Windows forbids such names")
def test_control_characters_in_file_names_are_escaped(capsys):
    FIBRES.write(name := "a\x1b[31m\nb.fits")
    Path(damaged := "c\x1b[2J.fits").write_text("no FITS file")
    assert main(["subtract", name, damaged, "--method", "median", "--output-dir", "out"]) == 1
    output = "".join(capsys.readouterr())
    assert r"a\x1b[31m\nb.fits  cleaned" in output
    assert "\x1b" not in output
