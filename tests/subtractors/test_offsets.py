"""Learning the sky from another exposure."""

from dataclasses import replace

import astropy.units as u
import numpy as np
import pytest
from astropy.io import fits
from spectral_cube import SpectralCube

import skyaffiliate as sa
from benchmarks import filled, pairs
from skyaffiliate.cli import main
from skyaffiliate.diagnostics import score
from skyaffiliate.numerics.grids import convert_air_to_vacuum
from skyaffiliate.simulate import filled_field

from ..helpers import (
    ALL,
    allow_warnings,
    build_spectrum,
    compute_rms,
    evaluate_gaussian,
    find_real_data,
    get_cube_scene,
    get_fibre_scene,
    get_filled_scenes,
    get_flux,
    mark_expected_failure,
    measure_sky_error,
    parametrize_methods,
    replace_flux,
    run_scene,
    subtract_scene_sky,
)

GRID = 6500 + 1.25 * np.arange(1400)


def compute_scores(galaxy, offset, method=None, **inputs):
    return score(galaxy, subtract_scene_sky(galaxy, method, offset_sky=offset, **inputs))


def assert_offset_accuracy(galaxy, offset, max_value=0.3, **inputs):
    measured = compute_scores(galaxy, offset, **inputs)
    assert measured["under_sources"] < max_value
    assert abs(measured["bright_bias"]) < 0.025
    return measured


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_galaxy_keeps_its_line_and_continuum(seed):
    galaxy, offset = get_filled_scenes(seed=seed)
    assert_offset_accuracy(galaxy, offset.data)
    clean = subtract_scene_sky(galaxy, offset_sky=offset.data)
    assert clean.sum() / galaxy.source.sum() == pytest.approx(1, abs=0.01)


@parametrize_methods(
    [name for name in ALL if name != "soto2016"]
)  # whose 11 segments need a deeper offset
def test_every_method_follows_the_airglow(method):
    galaxy, offset = get_filled_scenes()
    naive = score(galaxy, galaxy.flux - offset.flux.mean(axis=(1, 2))[:, None, None])
    assert compute_scores(galaxy, offset.data, method)["under_sources"] < naive["under_sources"]


def test_offset_is_fit_then_apply():
    galaxy, offset = get_filled_scenes()
    two_steps = ALL["zap"].fit(offset.data).apply(galaxy.data).clean
    np.testing.assert_array_equal(
        get_flux(two_steps), subtract_scene_sky(galaxy, offset_sky=offset.data)
    )


def test_other_level_size_and_unit():
    galaxy, offset = get_filled_scenes(offset_shape=(60, 90))
    equal = assert_offset_accuracy(galaxy, offset.data)
    cube = offset.data
    other = SpectralCube(0.7e-3 * offset.flux * u.Unit("1000 count"), cube.wcs)
    scaled = assert_offset_accuracy(galaxy, other, offset_scale=1 / 0.7)
    assert scaled["under_sources"] < 1.1 * equal["under_sources"]
    assert scaled["between_lines"] < equal["between_lines"] + 0.1
    with pytest.raises(sa.SkySubtractionError, match="cannot be converted"):
        run_scene(galaxy, offset_sky=SpectralCube(offset.flux * u.Jy, cube.wcs))


def test_brighter_oh_is_not_taken_out_of_the_continuum():
    galaxy, offset = filled_field((30, 30), airglow_change=0)
    grid = galaxy.wavelength
    oh = (galaxy.sky - 40).clip(0) * (grid > 6400)[:, None, None] * 0.25
    galaxy = replace(
        galaxy, flux=galaxy.flux + oh, sky=galaxy.sky + oh, variance=galaxy.variance + oh
    )
    clean = subtract_scene_sky(galaxy, offset_sky=offset.data)
    assert clean.sum() / galaxy.source.sum() == pytest.approx(1, abs=0.02)


def test_other_grid():
    other = tuple(6480.4 + 1.1 * np.arange(1650))
    galaxy, offset = get_filled_scenes(offset_wavelength=other)
    assert_offset_accuracy(galaxy, offset.data, max_value=0.4)


@pytest.mark.parametrize("labelled", [True, False])
def test_vacuum_against_air(labelled):
    galaxy, offset = get_filled_scenes()
    vacuum = convert_air_to_vacuum(GRID)
    if labelled:
        header = offset.data.header
        header.update(
            CTYPE3="WAVE", CRVAL3=vacuum[0], CDELT3=(vacuum[-1] - vacuum[0]) / 1399, PC3_3=1.0
        )
        other = SpectralCube.read(fits.PrimaryHDU(offset.flux, header))
    else:
        other = build_spectrum(offset.flux, vacuum, spectral_axis_index=0)
    assert_offset_accuracy(galaxy, other)


def test_offsets_that_do_not_fit_are_refused():
    galaxy, offset = get_filled_scenes()
    with pytest.raises(sa.SkySubtractionError, match=r"covers 6500.0-7748.8.*needs 6500.0-8248.8"):
        run_scene(
            galaxy,
            offset_sky=build_spectrum(offset.flux[:1000], GRID[:1000], spectral_axis_index=0),
        )
    with pytest.raises(sa.SkySubtractionError, match="not in the data"):
        run_scene(replace_flux(galaxy, galaxy.flux - galaxy.sky), offset_sky=offset.data)
    with pytest.raises(sa.SkySubtractionError, match="has none"):
        run_scene(galaxy, offset_sky=replace_flux(offset, offset.flux - offset.sky).data)


def test_two_offsets_reduce_sky_error():
    galaxy, first, second = get_filled_scenes(n_offsets=2)
    both = assert_offset_accuracy(
        galaxy, [first.data, replace_flux(second, 0.5 * second.flux).data]
    )
    assert both["between_lines"] < compute_scores(galaxy, first.data)["between_lines"]


@parametrize_methods(["template", "pca", "bspline", "median"])
def test_fibres_with_an_offset_frame(method):
    scene, blank = get_fibre_scene(), get_fibre_scene(60, 60, seed=7)
    clean = get_flux(method(scene.data, offset_sky=blank.data))
    assert measure_sky_error(scene, clean) < (
        0.4 if method in (ALL["template"], ALL["pca"]) else 1.1
    )


@allow_warnings("continuum comes from the offset")
def test_one_spectrum_with_an_offset_frame():
    scene, blank = get_fibre_scene(), get_fibre_scene(60, 60, seed=7)
    row = int(np.flatnonzero(~scene.is_sky)[0])
    clean = sa.subtract_sky(scene.data[row], offset_sky=blank.data)
    assert clean.shape == scene.flux[row].shape
    assert (
        compute_rms(
            (scene.flux[row] - get_flux(clean) - scene.sky[row]) / np.sqrt(scene.variance[row])
        )
        < 0.6
    )


@pytest.mark.parametrize(
    "seed",
    [0, pytest.param(1, marks=mark_expected_failure("a line of 2 % of its OH line keeps 0.9498"))],
)
def test_faint_lines_of_the_galaxy_keep_their_flux_on_oh(seed):
    galaxy, offset = filled_field(
        (48, 48), seed=seed, wavelength=7200 + 1.25 * np.arange(1500), offset_depth=0.5
    )
    sky = filled.get_sky(galaxy, offset_sky=offset.data)
    kept = filled.measure_kept_lines(galaxy, sky, seed, offset_sky=offset.data)
    assert kept[0] == pytest.approx(1, abs=0.05)
    assert kept[1:] == pytest.approx([1] * 3, abs=0.03)


@pytest.mark.parametrize(
    ("start", "step"), [(11_000, 2.0), (14_900, 2.0), (19_800, 3.0)], ids=["J", "H", "K"]
)
@allow_warnings("continuum comes from the offset")
def test_infrared_skies(start, step):
    grid = start + step * np.arange(1400)
    galaxy, offset = filled_field(
        (24, 24), wavelength=grid, fwhm=2.5 * step, offset_depth=1, airglow_change=0.15
    )
    clean = subtract_scene_sky(galaxy, offset_sky=offset.data)
    naive = galaxy.flux - offset.flux.mean(axis=(1, 2), keepdims=True)
    assert measure_sky_error(galaxy, clean) < 0.2 * measure_sky_error(galaxy, naive)
    assert clean.sum() / galaxy.source.sum() == pytest.approx(1, abs=0.1)


def test_flexure_of_a_line_width():
    galaxy, offset = get_filled_scenes(offset_wavelength=tuple(GRID + 2.5))
    shifted = build_spectrum(offset.flux[:-3], GRID[:-3], spectral_axis_index=0)
    clean = sa.subtract_sky(galaxy.data[4:-4], offset_sky=shifted)
    error = (galaxy.flux - galaxy.sky)[4:-4] - get_flux(clean)
    assert compute_rms(error / np.sqrt(galaxy.variance[4:-4])) < 0.3


def add_time_cards(scene, factor=1.0, unit="count", **cards):
    header = scene._build_header()
    header.update(cards, BUNIT=unit)
    return SpectralCube.read(fits.PrimaryHDU(factor * scene.flux, header))


def measure_continuum_error(galaxy, result):
    """Return the sky continuum that stays, over the whole of it."""
    return np.median((galaxy.sky - get_flux(result.sky)).mean(axis=(1, 2))) / 40


@pytest.mark.parametrize(
    ("unit", "factor", "inputs"),
    [
        ("count", 0.9, {}),
        ("count", 0.25, {}),
        ("count / s", 1, {}),
        ("count / s", 0.9, {"offset_scale": 1 / 0.9}),
    ],
)
def test_scale_of_the_continuum(unit, factor, inputs):
    galaxy, offset = get_filled_scenes()
    short = add_time_cards(offset, factor, unit, EXPTIME=900 * factor if unit == "count" else 100)
    result = ALL["zap"].run(
        add_time_cards(galaxy, 1, unit, EXPTIME=900), offset_sky=short, **inputs
    )
    assert measure_continuum_error(galaxy, result) == pytest.approx(0, abs=0.01)
    assert result.notes == ()


@pytest.mark.parametrize("factor", [0.4, 0.8, 3])
@allow_warnings("The sky lines are")
def test_a_change_of_oh_alone_never_scales_the_continuum(factor):
    galaxy, offset = get_filled_scenes()
    result = ALL["zap"].run(
        galaxy.data,
        offset_sky=replace_flux(
            offset, offset.flux + (factor - 1) * (offset.sky - 40).clip(0)
        ).data,
    )
    assert measure_continuum_error(galaxy, result) == pytest.approx(0, abs=0.03)
    assert any("not scaled" in note for note in result.notes) == (factor != 0.8)


@pytest.mark.parametrize("factor", [0.25, 0.7])
@allow_warnings("All sky lines are about")
def test_emitters_that_agree_scale_the_continuum(factor):
    galaxy, offset = filled_field((30, 30))
    result = run_scene(galaxy, offset_sky=replace_flux(offset, factor * offset.flux).data)
    assert measure_continuum_error(galaxy, result) == pytest.approx(0, abs=0.04)
    assert "scaled too" in result.notes[0]


@allow_warnings("The solar lines are", "continuum comes from the offset")
def test_continuum_scale_from_solar_lines():
    galaxy, offset = get_filled_scenes()
    lines = sum(
        evaluate_gaussian(GRID, centre, 2)
        for centre in (6560, 6680, 6740, 7030, 7110, 7190, 8120, 8200)
    )
    moon = (400 * (1 - 0.5 * lines))[:, None, None]
    data = replace_flux(galaxy, galaxy.flux + 1.2 * moon).data
    result = ALL["zap"].run(data, offset_sky=replace_flux(offset, offset.flux + moon).data)
    assert "solar lines are 1.2" in result.notes[0] or "solar lines are 1.19" in result.notes[0]
    assert np.median(get_flux(result.sky) - galaxy.sky - 1.2 * moon) == pytest.approx(
        0, abs=0.2 * 80
    )


@allow_warnings("continuum comes from the offset")
def test_continuum_warning_states_effect_on_faint_source():
    galaxy, offset = get_filled_scenes()
    faint = replace_flux(galaxy, galaxy.flux - 0.8 * galaxy.source)
    share = 100 * 0.05 * 40 / (0.2 * np.median(galaxy.source.mean(axis=(1, 2))))
    [note] = run_scene(faint, offset_sky=offset.data).notes
    assert float(note.split("that is ")[1].split("%")[0]) == pytest.approx(share, rel=0.25)


def test_offsets_before_and_after_are_interpolated_in_time():
    galaxy, first, second = get_filled_scenes(n_offsets=2)
    offsets = [
        add_time_cards(
            replace_flux(scene, scene.flux + moon), EXPTIME=600, **{"MJD-OBS": 60_000 + hours / 24}
        )
        for scene, moon, hours in [(second, 40, 1.0), (first, 0, 0.0)]
    ]
    data = add_time_cards(
        replace_flux(galaxy, galaxy.flux + 10), EXPTIME=600, **{"DATE-OBS": "2023-02-25T00:15:00"}
    )
    ALL["zap"].fit(offsets).write("model.fits")
    for result in (
        ALL["zap"].run(data, offset_sky=offsets),
        sa.SkyModel.read("model.fits").apply(data),
    ):
        assert measure_continuum_error(galaxy, result) == pytest.approx(-10 / 40, abs=0.015)
        assert "0.75, 0.25" in result.summary()["Remarks"]


@allow_warnings("source seems to emit")
def test_a_source_on_a_lone_line_is_reported():
    grid = 6200 + 1.25 * np.arange(1400)
    galaxy, offset = filled_field((30, 30), wavelength=grid)
    plain = run_scene(galaxy, offset_sky=offset.data)
    assert plain.notes == ()
    assert "[O I] 6300" in plain.summary()["Remarks"]
    # The weaker line is taken for a change of the sky, with a warning. The stronger one is kept.
    for strength, max_loss, warning_count in (3, 1, 1), (10, 0.1, 0):
        line = strength * galaxy.source[100] * evaluate_gaussian(grid, 6300.3, 1.1)[:, None, None]
        result = run_scene(replace_flux(galaxy, galaxy.flux + line), offset_sky=offset.data)
        lost = (get_flux(result.sky) - galaxy.sky)[76:85].sum() / line.sum()
        assert abs(lost) < max_loss
        assert sum("[O I] 6300" in note for note in result.notes) == warning_count


@pytest.mark.parametrize("scale", [0, -1, np.nan, "much"])
def test_offset_scale_must_be_positive_and_have_an_offset(scale):
    galaxy, offset = get_filled_scenes()
    with pytest.raises(sa.SkySubtractionError, match="offset_scale"):
        run_scene(galaxy, offset_sky=offset.data, offset_scale=scale)
    with pytest.raises(sa.SkySubtractionError, match="needs an offset_sky"):
        run_scene(galaxy, offset_scale=2)


@pytest.mark.parametrize("name", list(pairs.PAIRS)[:3])
@allow_warnings(
    "All sky lines are about",
    "The sky lines are",
    "continuum comes from the offset",
    "source seems to emit",
)
def test_real_pairs_of_skies(name):
    find_real_data("sky_pairs")
    residual, kept = pairs.measure_pair(pairs.read_pair(name))
    assert residual < pairs.PAIRS[name][3]
    assert kept.min() > 0.94
    assert pairs.measure_kept_absorption(name)[0] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", pairs.PAIRS)
@allow_warnings(
    "fails its checksum", "continuum comes from the offset", "sky lines are", "source seems to emit"
)
def test_one_real_spectrum_and_its_reference_from_files(name):
    science, reference = (
        str(find_real_data(f"sky_pairs/{item}.fits")[0]) for item in pairs.PAIRS[name][:2]
    )
    assert main(["subtract", science, "--offset-sky", reference, "-o", "out.fits"]) == 0
    before, after = (
        np.nan_to_num(get_flux(sa.read(path)))[1000:] for path in (science, "out.fits")
    )
    assert np.abs(after - np.median(after)).mean() < 0.4 * np.abs(before - np.median(before)).mean()


def run_with_extra_sky_line(centre):
    """Return the result for a sky with a line that is 40 % fainter in the offset, and the line."""
    wavelength = centre - 400 + 1.25 * np.arange(700)
    line = 300 * evaluate_gaussian(wavelength, centre, 1.06)
    sky = get_cube_scene((16, 16), wavelength=tuple(wavelength)).sky.mean(axis=(1, 2))
    rng = np.random.default_rng(0)
    data, offset = (
        build_spectrum(rng.normal(light, np.sqrt(light / 500)), wavelength)
        for light in (sky + line + 100, sky + 0.6 * line)
    )
    return sa.TemplateSkySubtractor().run(data, offset_sky=offset, offset_scale=1), line


@pytest.mark.parametrize("centre", [6484.39, 6827.17, 9265.94, 10830.3, 11286.9])
def test_change_of_a_laser_or_atomic_line_is_removed(centre):
    result, line = run_with_extra_sky_line(centre)
    assert abs((get_flux(result.clean) - 100) @ line / (line @ line)) < 0.25 * 0.4


def test_offset_line_that_the_catalogue_lacks_is_listed():
    remarks = run_with_extra_sky_line(7130)[0].summary()["Remarks"]
    assert "7130.0" in remarks.partition("the catalogue lacks")[2]
