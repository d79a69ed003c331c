"""Exposures of one field that are cleaned together."""

import os
import pickle
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import astropy.units as u
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import QTable
from spectral_cube import SpectralCube

import skyaffiliate as sa
from benchmarks import joint as figures
from skyaffiliate.cli import joint as command
from skyaffiliate.cli import main
from skyaffiliate.core.memmaps import copy_to_memmap
from skyaffiliate.simulate import deep_field

from ..files import assert_valid_fits
from ..helpers import (
    ALL,
    build_spectrum,
    compute_rms,
    evaluate_gaussian,
    get_fibre_scene,
    get_flux,
    replace_flux,
)

GRID = 7150 + 1.25 * np.arange(300)


def compute_galaxy(wavelength, north, west):
    return (
        30
        * evaluate_gaussian(np.hypot(north - 4, west + 3), 0, 2)
        * (1 + evaluate_gaussian(wavelength, 7300, 3))
    )


@cache
def simulate_small_field(count=3, **options):
    return deep_field(
        count, (32, 36), **{"wavelength": GRID, "dither": 3, "light": compute_galaxy} | options
    )


def write_scenes(scenes):
    for i, scene in enumerate(scenes):
        scene.write(f"{i}.fits")
    return [f"{i}.fits" for i in range(len(scenes))]


def assert_galaxy_is_stacked(stack, wcs):
    """The stack has the galaxy where the sky has it, with its flux and its line."""
    ra, dec = 150 + 3 * 0.2 / 3600 / np.cos(np.radians(30)), -30 + 4 * 0.2 / 3600
    x, y = wcs.celestial.world_to_pixel_values(ra, dec)
    rows, columns = np.indices(stack.shape[1:])
    near = np.hypot(rows - y, columns - x) < 4
    actual = stack[:, near].sum(axis=1) / (30 * 2 * np.pi * 4 * (1 - np.exp(-2)))
    assert np.median(actual) == pytest.approx(1, abs=0.1)
    assert abs(np.argmax(np.convolve(actual, np.ones(5), "same")) - 120) <= 1


@pytest.mark.parametrize("rotation", [0, 37, 90])
def test_exposures_come_back_on_their_own_grids_and_stack_on_the_sky(rotation):
    scenes = simulate_small_field(rotation=rotation, seed=1)
    joint = figures.clean_jointly(scenes)
    for scene, result in zip(scenes, joint.results, strict=True):
        assert result.clean.wcs.wcs.compare(scene.data.wcs.wcs)
        np.testing.assert_allclose(
            get_flux(result.clean) + get_flux(result.sky), scene.flux, atol=0.01
        )
        assert compute_rms((get_flux(result.sky) - scene.sky) / np.sqrt(scene.variance)) < 0.2
        assert result.source_mask[scene.source.mean(axis=0) > 3].all()
    assert isinstance(joint.stack, SpectralCube)
    assert joint.stack.unit == u.count
    np.testing.assert_allclose(joint.stack.spectral_axis.to_value(u.AA), GRID)
    assert_galaxy_is_stacked(get_flux(joint.stack), joint.stack.wcs)
    z = (get_flux(joint.stack) / np.sqrt(joint.uncertainty.array))[:, ~joint.source_mask]
    assert compute_rms(z) == pytest.approx(1, abs=0.05)


def test_a_nebula_that_only_the_stack_shows_is_kept():
    actual = figures.measure_kept_nebula(0, lambda scenes: figures.clean_jointly(scenes).results)
    assert actual["core"] == pytest.approx(1, abs=0.05)
    assert abs(actual["bowl"]) < 2  # the level's own noise differs between two masks


def test_diffuse_light_over_half_of_the_field_is_kept():
    actual = figures.measure_kept_diffuse_light(
        1, lambda scenes: figures.clean_jointly(scenes).results
    )
    assert actual["kept"] == pytest.approx(1, abs=0.1)


def test_a_pattern_of_the_detector_goes_and_one_of_the_sky_stays():
    pattern = np.random.default_rng(0).normal(0, 1.0, (32, 36)).astype("f4")
    scenes = [
        replace(s, flux=s.flux + pattern, sky=s.sky + pattern) for s in simulate_small_field(6)
    ]
    separate_error, joint_error = (
        compute_rms(np.mean(figures.compute_sky_errors(scenes, results), axis=1))
        for results in (figures.clean_separately(scenes), figures.clean_jointly(scenes).results)
    )
    assert joint_error < 0.6 * separate_error
    # Without any dither, the same pattern could be on the sky.
    undithered = [
        replace_flux(s, s.flux + pattern) for s in simulate_small_field(6, dither=0, rotation=0)
    ]
    removed = np.mean(
        figures.compute_sky_errors(undithered, figures.clean_jointly(undithered).results),
        axis=(0, 1),
    )
    assert abs(np.vdot(removed, pattern) / np.vdot(pattern, pattern)) < 0.05


def test_exposures_may_differ_in_size_grid_unit_direction_and_container():
    a, _, c = simulate_small_field(seed=1)
    replace(c, wavelength=GRID[::-1], flux=c.flux[::-1]).write("falling.fits")
    shifted = deep_field(
        3, (32, 36), seed=1, wavelength=GRID + 0.5, dither=3, light=compute_galaxy
    )[1]
    cubes = [
        a.data,
        shifted.data[10:, 2:, :-5].to(1e-3 * u.count),
        SpectralCube.read("falling.fits", hdu="DATA", use_dask=True),
    ]
    joint = sa.subtract_jointly(cubes, subtractor=ALL["template"])
    assert [item.clean.shape for item in joint.results] == [item.shape for item in cubes]
    assert_galaxy_is_stacked(get_flux(joint.stack), joint.stack.wcs)
    assert np.isfinite(get_flux(joint.stack)[:, 16, 18]).all()


@pytest.mark.parametrize("name", ["median", "bspline", "pca"])
def test_other_methods_and_subtracted_cubes(name):
    scenes = simulate_small_field(seed=1)
    if name == "pca":
        scenes = [replace_flux(s, s.flux - s.sky.mean(axis=(1, 2), keepdims=True)) for s in scenes]
    joint = sa.subtract_jointly([s.data for s in scenes], subtractor=ALL[name])
    assert_galaxy_is_stacked(get_flux(joint.stack), joint.wcs)


def test_a_joint_result_is_an_ordinary_one():
    scenes = simulate_small_field(seed=1)
    result = figures.clean_jointly(scenes).results[1]
    result.model.write("model.fits")
    again = sa.SkyModel.read("model.fits").apply(scenes[1].data)
    for other in again, pickle.loads(pickle.dumps(result)):
        np.testing.assert_allclose(get_flux(other.clean), get_flux(result.clean), atol=0.01)


def test_errors_name_the_exposures():
    a, b, c = simulate_small_field()
    far = replace(c, pointing=(500.0, 0.0, 0.0))
    plain = build_spectrum(np.moveaxis(a.flux, 0, -1), GRID, spectral_axis_index=2)
    for exposures, message in (
        ([a.data, b.data, far.data], "exposure 2 and exposure 0, exposure 1 do not overlap"),
        ([a.data, plain, get_fibre_scene().data], "celestial WCS, unlike exposure 1, exposure 2"),
        ([a.data, replace(b, wavelength=GRID + 900).data], "In wavelength, exposure 1 and"),
        ([a.data, replace_flux(b, np.nan * b.flux).data], "In exposure 1: "),
        ([a.data], "at least two"),
        (a.data, "list of exposures"),
    ):
        with pytest.raises(sa.SkySubtractionError, match=message):
            sa.subtract_jointly(exposures)
    with pytest.raises(sa.SkySubtractionError, match="one for each"):
        sa.subtract_jointly([a.data, b.data], uncertainty=a.uncertainty)


def test_the_command_line_gives_what_python_gives(capsys):
    paths = write_scenes(simulate_small_field(seed=1))
    arguments = ["subtract", *paths, "--joint", "--output-dir", "out", "--stack", "stack.fits"]
    assert main(arguments) == 0
    joint = sa.subtract_jointly(paths)
    for path, result in zip(paths, joint.results, strict=True):
        np.testing.assert_allclose(fits.getdata(f"out/{path}"), get_flux(result.clean), atol=1e-3)
    stack = sa.read("stack.fits")
    np.testing.assert_allclose(get_flux(stack), get_flux(joint.stack), atol=1e-3)
    np.testing.assert_allclose(stack.uncertainty.array, joint.uncertainty.array, rtol=1e-4)
    assert sorted(path.name for path in Path("out").iterdir()) == paths
    first = joint.results[0]
    for write in joint.write_stack, joint.stack.write, first.clean.write, first.model.write:
        with pytest.raises(sa.SkySubtractionError, match="is an input"):
            write("1.fits", overwrite=True)
    assert list(QTable.read("stack.fits", hdu="EXPOSURES")["name"]) == paths
    np.testing.assert_array_equal(fits.getdata("stack.fits", "SOURCE_MASK"), joint.source_mask)
    assert np.unique(fits.getdata("stack.fits", "EXPMAP").round()).tolist() == [0, 1, 2, 3]
    assert fits.getval("stack.fits", "SKYAVERD") == joint.verdict == "good"
    assert_valid_fits("stack.fits")

    assert main(arguments) == 0
    assert "0 cleaned, 3 skipped" in capsys.readouterr().out
    # Each output depends on the others' inputs.
    assert main([*arguments[:1], *arguments[2:]]) == 1
    assert "from another input" in capsys.readouterr().err


def test_a_rerun_continues_where_it_stopped(monkeypatch, capsys):
    arguments = ["subtract", *write_scenes(simulate_small_field(seed=1)), "--joint", "--output-dir"]
    assert main([*arguments, "whole"]) == 0
    original, results = command.summarize_result, []

    def interrupt_third_exposure(result, grid):
        results.append(result)
        if len(results) == 3:
            raise KeyboardInterrupt
        return original(result, grid)

    with monkeypatch.context() as patch:
        patch.setattr(command, "summarize_result", interrupt_third_exposure)
        assert main([*arguments, "out"]) == 130
    capsys.readouterr()
    assert main([*arguments, "out"]) == 0
    assert capsys.readouterr().err.count("first pass already done") == 2
    np.testing.assert_array_equal(fits.getdata("out/0.fits"), fits.getdata("whole/0.fits"))


def test_on_a_cluster():
    distributed = pytest.importorskip("distributed")
    arguments = ["subtract", *write_scenes(simulate_small_field(seed=1)), "--joint", "--output-dir"]
    assert main([*arguments, "here"]) == 0
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, dashboard_address=None
    ) as item:
        assert main([*arguments, "there", "--scheduler", item.scheduler_address]) == 0
    np.testing.assert_allclose(fits.getdata("there/2.fits"), fits.getdata("here/2.fits"), atol=1e-3)


@pytest.mark.parametrize(
    "arguments",
    [
        "--joint -o out.fits",
        "--output-dir out --stack stack.fits",
        "--joint --output-dir out --stack 0.fits --overwrite",
        "--joint --output-dir out --stack out/1.fits",
    ],
)
def test_bad_arguments_write_nothing(arguments):
    paths = write_scenes(simulate_small_field())
    before = [Path(path).read_bytes() for path in paths]
    assert main(["subtract", *paths, *arguments.split()]) == 1
    assert [path.read_bytes() for path in sorted(Path().rglob("*.fits"))] == before


def test_spilled_arrays_are_equal_and_hold_no_memory():
    value = {"a": np.arange(12.0).reshape(3, 4).T, "b": np.empty(0), "c": "text"}
    copy = copy_to_memmap(value)
    np.testing.assert_array_equal(copy["a"], value["a"])
    assert (copy["a"].flags.owndata, copy["b"].size, copy["c"]) == (False, 0, "text")


@pytest.mark.skipif(not Path("/dev/fd").exists(), reason="needs a list of the open files")
def test_run_holds_no_open_file_and_names_no_temporary_one(monkeypatch, tmp_path):
    paths = write_scenes(simulate_small_field(seed=1))
    (directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    monkeypatch.setattr(tempfile, "mkdtemp", None)
    open_count = len(os.listdir("/dev/fd"))
    stack = (joint := sa.subtract_jointly(paths)).stack
    assert len(os.listdir("/dev/fd")) <= open_count
    assert not list(directory.iterdir())
    assert_galaxy_is_stacked(get_flux(stack), joint.wcs)
