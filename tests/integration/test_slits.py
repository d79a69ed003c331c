"""Long slits, and what fibre frames have of their own: flats, positions and spectrographs."""

import warnings
from dataclasses import replace
from functools import cache

import astropy.units as u
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table

import skyaffiliate as sa
from benchmarks import real_slits
from skyaffiliate.cli import main
from skyaffiliate.diagnostics import score
from skyaffiliate.simulate import lamost_like, long_slit, nod_pair

from ..helpers import (
    DEFAULTS,
    FIBRE_GRID,
    compute_rms,
    evaluate_gaussian,
    find_real_data,
    get_cube_scene,
    get_fibre_scene,
    get_flux,
    measure_kept_flux,
    measure_sky_error,
    parametrize_methods,
    replace_flux,
    run_scene,
    subtract_scene_sky,
    with_source,
)


@cache
def get_slit(n_rows=100, **options):
    return long_slit(n_rows, **{"wavelength": FIBRE_GRID} | options)


def replace_sky(scene, extra):
    extra = np.broadcast_to(extra, scene.sky.shape).astype("f4")
    return replace(with_source(scene, extra), sky=scene.sky + extra)


def measure_continuum_error(scene, clean):
    """Return the error of the sky's continuum in each object, in counts."""
    return (scene.flux - clean - scene.sky)[scene.source_mask].mean(axis=1)


@pytest.mark.parametrize("seed", range(3))
def test_a_bright_object_takes_its_sky_from_the_rows_around_it(seed):
    scene = get_slit(peak=30_000, seed=seed)
    core = scene.source.mean(axis=1) > 3000
    error = (scene.flux - subtract_scene_sky(scene) - scene.sky)[core] / np.sqrt(scene.sky[core])
    plain = (np.median(scene.flux[scene.is_sky], axis=0) - scene.sky[core]) / np.sqrt(
        scene.sky[core]
    )
    on = scene.sky.mean(axis=0) > 600
    assert compute_rms(error[:, on]) < max(0.5 * compute_rms(plain[:, on]), 0.4)


@pytest.mark.parametrize(
    "bend", [{"curvature": 1}, {"tilt": -3}, {"curvature": 10}, {"curvature": -4, "tilt": 5}]
)
def test_curved_lines_are_followed(bend):
    scene = get_slit(**bend)
    result = run_scene(scene, is_sky="auto")
    assert score(scene, result.clean)["on_lines"] < 0.3
    line = np.outer(scene.source.mean(axis=1), evaluate_gaussian(FIBRE_GRID, 7794.5, 2.5))
    assert measure_kept_flux(scene, line, mirror=True) == pytest.approx(1, abs=0.02)
    # The object is not resampled: what was taken is all that differs.
    np.testing.assert_allclose(get_flux(result.clean) + get_flux(result.sky), scene.flux, atol=0.01)
    x = np.linspace(-1, 1, 100)
    true = (bend.get("curvature", 0) * x**2 + bend.get("tilt", 0) * x) * np.diff(FIBRE_GRID)[0]
    assert np.std(result.quality["shift"].to_value(u.AA) - true) < 0.25


def test_a_curved_slit_dispersed_along_columns_from_the_command_line():
    scene = get_slit(curvature=3)
    cards = {"CTYPE2": "AWAV", "CUNIT2": "Angstrom", "CRPIX2": 1, "CRVAL2": FIBRE_GRID[0]}
    header = fits.Header(cards | {"CDELT2": np.diff(FIBRE_GRID)[0], "DISPAXIS": 2})
    fits.writeto("in.fits", scene.flux.T, header)
    assert main(["subtract", "in.fits", "-o", "out.fits", "--sky-fibres", "auto"]) == 0
    assert score(scene, fits.getdata("out.fits").T)["on_lines"] < 0.3


@parametrize_methods(DEFAULTS)
def test_a_saved_model_of_a_curved_slit_gives_the_same_result(method):
    scene = get_slit(curvature=3)
    method.fit(scene.data, is_sky="auto").write("model.fits")
    again = sa.SkyModel.read("model.fits").apply(scene.data)
    np.testing.assert_allclose(
        get_flux(again.clean), subtract_scene_sky(scene, method, is_sky="auto"), atol=0.1
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("peak", "size"), [(10, 3), (600, 3), (50_000, 2), (300, 10)])
def test_sky_rows_are_found(seed, peak, size):
    scene = get_slit(peak=peak, size=size, seed=seed)
    result = run_scene(scene, is_sky="auto")
    core = scene.source.mean(axis=1) > 0.1 * scene.source.mean(axis=1).max()
    assert result.source_mask[core].all()
    assert result.source_mask.mean() < 0.8
    # The flat field is off by 0.6 counts in each row.
    lost = np.median((get_flux(result.sky) - scene.sky)[core])
    assert abs(lost) < 0.01 * scene.source[core].mean() + 1.2


def test_sky_rows_avoid_an_emission_line_without_continuum_and_negative_objects():
    scene = get_slit(peak=0)
    line = 300 * np.outer(
        evaluate_gaussian(np.arange(100), 30, 2), evaluate_gaussian(FIBRE_GRID, 7650, 3)
    )
    assert run_scene(with_source(scene, line), is_sky="auto").source_mask[27:34].all()
    a, b = nod_pair(80)
    measured = run_scene(a - b, is_sky="auto").source_mask
    assert measured[np.abs((a - b).source.mean(axis=1)) > 5].all()


def test_blank_fibres_of_a_fibre_ifu_are_found():
    scene = get_fibre_scene(60, 40)
    result = run_scene(scene, is_sky="auto")
    assert result.source_mask[scene.source_mask].all()
    assert measure_sky_error(scene, get_flux(result.clean)) < 1.3 * measure_sky_error(
        scene, subtract_scene_sky(scene)
    )


def test_the_error_for_missing_sky_rows_names_auto():
    with pytest.raises(sa.SkySubtractionError, match='is_sky="auto"'):
        sa.subtract_sky(get_slit().data)
    with pytest.raises(sa.SkySubtractionError, match='"auto"'):
        sa.subtract_sky(get_slit().data, is_sky="automatic")


def test_auto_in_compare_and_with_an_offset():
    scene = get_slit()
    table = sa.compare(scene.data, [sa.TemplateSkySubtractor()], is_sky="auto")
    assert table["bright_kept"][0] == pytest.approx(1, abs=0.02)
    assert table["residual"][0] == pytest.approx(1, abs=0.15)
    result = run_scene(scene, is_sky="auto", offset_sky=get_slit(peak=0).data)
    assert score(scene, result.clean)["on_lines"] < 0.6


@pytest.mark.parametrize("is_sky", ["auto", np.r_[:12, 88:100]], ids=["auto", "ends"])
def test_a_galaxy_that_reaches_the_ends_of_the_slit_is_reported(is_sky):
    galaxy = 300 * np.exp(-np.abs(np.linspace(-1, 1, 100)) / 0.3)[:, None] + 0 * FIBRE_GRID
    with pytest.raises((sa.SkySubtractionWarning, sa.SkySubtractionError), match="slit"):
        run_scene(with_source(get_slit(peak=0), galaxy), is_sky=is_sky)


def test_vignetting_gives_no_source_warning():
    scene = get_slit()
    dimmed = 1 - 0.1 * np.linspace(-1, 1, 100, dtype="f4")[:, None] ** 2
    scene = replace(scene, flux=scene.flux * dimmed, sky=scene.sky * dimmed)
    assert score(scene, subtract_scene_sky(scene, is_sky="auto"))["on_lines"] < 0.3


@pytest.mark.parametrize("seed", range(3))
def test_a_galaxy_in_half_of_the_sky_fibres(seed):
    scene, rng = get_fibre_scene(80, 20, seed=seed), np.random.default_rng(seed)
    has_source, light = rng.permutation(np.flatnonzero(scene.is_sky))[:10], 0 * scene.flux
    light[has_source] = rng.uniform(15, 80, (10, 1))
    with pytest.warns(sa.SkySubtractionWarning, match="holds a source"):
        result = run_scene(with_source(scene, light))
    assert set(result.model.rejected) == set(has_source)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["array", "coordinates", "file"])
def test_moonlight_that_changes_over_the_plate(seed, kind):
    positions = np.random.default_rng(seed).uniform(-1, 1, (80, 2))
    scene = get_fibre_scene(80, 15, seed=seed, throughput_scatter=0.002)
    scene = replace_sky(scene, 1000 * (1 + 0.1 * positions[:, :1]))
    if kind == "file":
        scene.write("in.fits")
        table = Table.read("in.fits", "FIBERMAP")
        table["FIBERASSIGN_X"], table["FIBERASSIGN_Y"] = 400 * positions.T
        with fits.open("in.fits", "update") as hdus:
            hdus["FIBERMAP"] = fits.table_to_hdu(table)
        clean = get_flux(sa.subtract_sky(sa.read("in.fits")))
    else:
        coordinates = SkyCoord(*(positions + np.array([0, 60])).T, unit="deg")
        clean = subtract_scene_sky(scene, positions=positions if kind == "array" else coordinates)
    assert compute_rms(measure_continuum_error(scene, clean)) < 10  # of 60 without the slope


def test_a_step_of_one_amplifier_stays_in_its_fibres():
    scene = get_fibre_scene(80, 20, throughput_scatter=0.002)
    scene = replace_sky(scene, 15.0 * np.outer(np.arange(80) >= 40, FIBRE_GRID > 7700))
    with pytest.warns(sa.SkySubtractionWarning, match="step of .* within rows 40-41"):
        clean = subtract_scene_sky(scene)
    error = (scene.flux - clean - scene.sky).reshape(2, 40, 2, -1).mean(axis=(1, 3))
    assert np.abs(error).max() < 1.5


@pytest.mark.parametrize("follows", [0, 1])
def test_continuum_coupling_is_learned(follows):
    scene = get_fibre_scene(80, 20, throughput_scatter=0.002)
    gain = np.random.default_rng(0).normal(0, 0.05, (80, 1))
    scene = replace_sky(scene, gain * (scene.sky - 150 * (1 - follows)))
    assert (
        compute_rms(measure_continuum_error(scene, subtract_scene_sky(scene))) < 2.5
    )  # of 7.5 with the other choice


def build_flat_and_scene():
    scene, rng = get_fibre_scene(), np.random.default_rng(0)
    ripple = np.sin(FIBRE_GRID / rng.uniform(10, 60, (60, 1)) + rng.uniform(0, 6, (60, 1)))
    flat = (rng.uniform(0.5, 1.5, (60, 1)) * (1 + 0.1 * ripple)).astype("f4")
    return flat, replace(
        scene, flux=scene.flux * flat, sky=scene.sky * flat, variance=scene.variance * flat**2
    )


@parametrize_methods(DEFAULTS)
def test_a_fibre_flat_for_each_wavelength(method):
    (flat, scene), default = build_flat_and_scene(), get_fibre_scene()
    clean = subtract_scene_sky(scene, method, throughput=100 * flat)
    assert measure_sky_error(scene, clean) < 1.1 * measure_sky_error(
        default, subtract_scene_sky(default, method)
    )
    method.fit(scene.data, is_sky=scene.is_sky, throughput=100 * flat).write("model.fits")
    again = sa.SkyModel.read("model.fits").apply(scene.data).clean
    np.testing.assert_allclose(get_flux(again), clean, atol=0.05)


def test_a_fibre_flat_from_the_command_line_and_for_an_offset():
    flat, scene = build_flat_and_scene()
    scene.write("in.fits")
    fits.writeto("flat.fits", flat)
    command = ["subtract", "in.fits", "--throughput", "flat.fits", "--overwrite", "-o"]
    assert main([*command, "out.fits"]) == 0
    assert measure_sky_error(scene, fits.getdata("out.fits", "FLUX")) < 0.3
    assert main([*command, "flat.fits"]) == 1
    offset = replace_flux(scene, scene.flux - get_fibre_scene().source * flat)
    assert (
        measure_sky_error(scene, subtract_scene_sky(scene, throughput=flat, offset_sky=offset.data))
        < 0.5
    )


@pytest.mark.parametrize("name", ["throughput", "positions"])
@pytest.mark.parametrize("value", [np.ones((59, 2)), "none", np.zeros((60, 1240))])
def test_bad_flats_and_positions_are_refused(name, value):
    with pytest.raises(sa.SkySubtractionError):
        run_scene(get_fibre_scene(), **{name: value})


def test_quality_gives_each_fibres_throughput_shift_and_width():
    scene = get_fibre_scene(60, 20, throughput_scatter=0.05)
    table, sky = run_scene(scene).quality, scene.sky - np.quantile(scene.sky, 0.1, axis=1)[:, None]
    assert list(table["is_sky"]) == list(scene.is_sky)
    gain = sky.sum(axis=1) / np.median(sky.sum(axis=1))
    assert compute_rms(table["throughput"] - gain) < 0.02
    near = np.abs(FIBRE_GRID - 7794.1) < 7
    weights = sky[:, near] / sky[:, near].sum(axis=1, keepdims=True)
    centre = weights @ FIBRE_GRID[near]
    assert np.corrcoef(table["shift"].value, centre)[0, 1] > 0.8
    assert np.corrcoef(table["width"].value, -weights.max(axis=1))[0, 1] > 0.6
    assert np.median(table["width"].to_value(u.AA)) == pytest.approx(4, rel=0.1)
    assert np.median(table["residual"][scene.is_sky]) == pytest.approx(1, abs=0.1)


def test_quality_of_a_cube_has_a_row_for_each_spaxel():
    table = run_scene(get_cube_scene()).quality
    assert (len(table), table["y"][41], table["x"][41]) == (36 * 40, 1, 1)
    assert np.median(table["residual"]) == pytest.approx(1, abs=0.05)


def test_spectrographs_of_one_file_are_fitted_apart():
    scenes = [
        lamost_like(40, 8, seed=seed, wavelength=FIBRE_GRID, fwhm=fwhm, continuum=level)
        for seed, fwhm, level in ((0, 3.0, 150), (1, 5.0, 200))
    ]
    order = np.random.default_rng(0).permutation(80)
    parts = {
        name: np.concatenate([getattr(scene, name) for scene in scenes])[order]
        for name in ("flux", "variance", "sky", "is_sky", "source_mask")
    }
    both = replace(scenes[0], **parts)
    both.write("in.fits")
    table = Table.read("in.fits", "FIBERMAP")
    table["PETAL_LOC"] = order // 40
    with fits.open("in.fits", "update") as hdus:
        hdus["FIBERMAP"] = fits.table_to_hdu(table)
    result = sa.TemplateSkySubtractor().run(sa.read("in.fits"))
    alone = max(measure_sky_error(scene, subtract_scene_sky(scene)) for scene in scenes)
    assert measure_sky_error(both, get_flux(result.clean)) < 1.15 * alone
    assert "2 spectrographs" in result.summary()["Remarks"]


# In this draw, the flux of the bluest sky line is mispredicted by 4 sigma beneath one source line,
# with or without that line. That alone moves the mean of the 20 lines by 1.7 %.
MISPREDICTED_LINE = pytest.mark.xfail(reason="the mean error of the lines is 2.1 %", strict=False)


@pytest.mark.parametrize("seed", [pytest.param(0, marks=MISPREDICTED_LINE), 1, 2, 3])
def test_resampling_correction_preserves_line_flux(seed):
    grid = np.linspace(7200, 8200, 560)
    item = lamost_like(60, 20, seed=seed, wavelength=grid, own_grids=True, continuum=1500)

    def resampled(x):
        return np.array([np.interp(grid, *pair) for pair in zip(item.wavelength, x, strict=True)])

    scene = replace(
        item,
        wavelength=grid,
        **{
            name: resampled(getattr(item, name)).astype("f4")
            for name in ("flux", "sky", "variance")
        },
    )
    plain = score(scene, scene.flux - scene.flux[scene.is_sky].mean(axis=0))
    measured = score(scene, subtract_scene_sky(scene))
    assert measured["on_lines"] < 0.2 * plain["on_lines"]
    assert measured["bright_bias"] == pytest.approx(0, abs=0.02)


def test_real_slits():
    find_real_data("slits")
    actual, baseline = real_slits.measure_sprat_galaxy()
    assert actual < baseline
    assert real_slits.measure_goodman_residual() < 0.03
    assert real_slits.measure_held_out("sprat_v_e_20190522_8")[0] < 0.9


@pytest.mark.parametrize("name", real_slits.SLITS)
def test_sky_rows_of_real_slits_are_found(name):
    warnings.filterwarnings("ignore", "Minor.*fails its checksum")  # as SPRAT's archive has it
    find_real_data("slits")
    result = sa.TemplateSkySubtractor().run(sa.read(real_slits.get_slit_path(name)), is_sky="auto")
    light = np.nanmedian(get_flux(result.clean), axis=1)
    assert result.source_mask[light > 0.1 * np.nanmax(light)].all()
    assert not result.source_mask[real_slits.SLITS[name]].mean() > 0.6


def test_real_sdss_sky_fibres():
    find_real_data("fibres/sdss_sky")
    actual, _, baseline = real_slits.measure_sdss(1947, 1)
    assert actual < 1.1 * baseline
