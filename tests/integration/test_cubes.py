"""Cubes that are incomplete, damaged, unusual or easy to harm."""

from dataclasses import replace
from functools import partial

import astropy.units as u
import numpy as np
import pytest
from astropy.io import fits
from spectral_cube import SpectralCube

import skyaffiliate as sa
from skyaffiliate.diagnostics import score
from skyaffiliate.simulate import Airglow, muse_like

from ..helpers import (
    ALL,
    DEFAULTS,
    RED,
    allow_warnings,
    build_gaussian_image,
    compute_rms,
    evaluate_gaussian,
    get_cube_scene,
    get_filled_scenes,
    get_flux,
    get_small_cube_scene,
    measure_kept_flux,
    measure_line_bias,
    measure_sky_error,
    parametrize_methods,
    replace_flux,
    run_scene,
    subtract_scene_sky,
    with_source,
)

SKY = get_cube_scene().sky.mean(axis=(1, 2))
ON_LINE = int(SKY.argmax())
OFF_LINE = int(np.convolve(SKY, np.ones(21), "same")[50:-50].argmin()) + 50
CHANNEL = np.arange(RED.size)


def assert_error_within(scene, method, flux, selection=..., slack=1.2):
    """Check that damage to ``flux`` leaves the samples ``selection`` as well cleaned as before."""
    clean = subtract_scene_sky(replace_flux(scene, flux), method)
    assert (
        measure_sky_error(scene, clean, selection)
        < slack * measure_sky_error(scene, subtract_scene_sky(scene, method), selection) + 0.02
    )
    return clean


@parametrize_methods()
def test_edge_rows_with_many_nans_are_cleaned(method):
    scene = get_cube_scene((20, 22))
    flux = scene.flux.copy()
    flux[:320, :3] = np.nan
    clean = assert_error_within(scene, method, flux, np.s_[320:, :3], slack=1.7)
    assert np.array_equal(np.isnan(clean), np.isnan(flux))


@parametrize_methods()
@pytest.mark.parametrize("gap", [np.nan, 0.0])
def test_empty_planes_are_unchanged_and_do_not_affect_neighbours(method, gap):
    scene = get_cube_scene((20, 22))
    flux = scene.flux.copy()
    flux[:2] = flux[-2:] = np.nan
    flux[2:5, 4:] = flux[-5:-2, :-4] = np.nan
    flux[300:380] = gap
    clean = assert_error_within(scene, method, flux, np.r_[5:300, 380:795])
    np.testing.assert_array_equal(clean[300:380], flux[300:380])
    assert np.array_equal(np.isnan(clean), np.isnan(flux))


@pytest.mark.parametrize(("unit", "factor"), [("Angstrom", 1), ("nm", 0.1)])
def test_laser_mode_in_header_excludes_no_plane(unit, factor):
    scene = muse_like((20, 20), wavelength=6100 + 1.25 * np.arange(400), density=0)
    scene.write("a.fits")
    with fits.open("a.fits", "update") as hdus:
        hdus[0].header["HIERARCH ESO INS MODE"] = "WFM-AO-N"
        hdus[1].header.update(CUNIT3=unit, CRVAL3=6100 * factor, CD3_3=1.25 * factor)
    for method in ALL["zap"], ALL["zap2"]:
        np.testing.assert_allclose(
            get_flux(method(sa.read("a.fits"))),
            subtract_scene_sky(scene, method, uncertainty=scene.uncertainty),
            atol=1e-3,
        )


@parametrize_methods()
def test_zero_padding_stays_zero(method):
    scene = get_cube_scene()
    flux = scene.flux.copy()
    flux[:, :, :10] = 0
    assert not assert_error_within(scene, method, flux, np.s_[:, :, 10:])[:, :, :10].any()


@parametrize_methods()
@pytest.mark.parametrize("factor", [1e-20, 1e12])
def test_extreme_scales(method, factor):
    scene = get_small_cube_scene()
    clean = subtract_scene_sky(replace_flux(scene, scene.flux * factor), method)
    assert clean.dtype == np.float32
    assert (
        compute_rms(
            (clean / np.float64(factor) - subtract_scene_sky(scene, method))
            / np.sqrt(scene.variance)
        )
        < 0.01
    )


@parametrize_methods()
def test_cosmic_rays_and_infinity_do_not_affect_other_spaxels(method):
    scene, rng = get_cube_scene(), np.random.default_rng(1)
    flux, hit = scene.flux.copy(), np.zeros((36, 40), bool)
    for z, y, x in rng.integers(0, flux.shape, (15, 3)):
        flux[z, y, x] += 1000 * np.sqrt(scene.variance[z, y, x])
        hit[y, x] = True
    flux[ON_LINE, 5, 5], hit[5, 5] = np.inf, True
    assert assert_error_within(scene, method, flux, np.s_[:, ~hit])[ON_LINE, 5, 5] == np.inf


def build_emission(scene, channel, image, height):
    return (
        height
        * np.sqrt(SKY[channel] + 16)
        * evaluate_gaussian(CHANNEL, channel, 1.6)[:, None, None]
        * image
    )


@parametrize_methods(DEFAULTS)
@pytest.mark.parametrize("channel", [ON_LINE, OFF_LINE], ids=["on", "off"])
def test_bright_emitter_without_continuum(method, channel):
    source = build_emission(
        get_cube_scene(), channel, build_gaussian_image((36, 40), (15, 22), 1.8), 100
    )
    assert measure_kept_flux(get_cube_scene(), source, method) == pytest.approx(1, abs=0.01)


@parametrize_methods(["zap", "template"])
@pytest.mark.parametrize("channel", [ON_LINE, OFF_LINE], ids=["on", "off"])
@pytest.mark.parametrize("height", [2, 20])
@pytest.mark.parametrize("edge", ["sharp", "soft"])
@allow_warnings("large source still falls")
def test_gas_over_much_of_the_field(method, channel, height, edge):
    y, x = np.indices((48, 48))
    distance = np.hypot(y - 20, x - 22) / 17
    image = distance < 1 if edge == "sharp" else 1 / (1 + np.exp((distance - 0.9) / 0.08))
    source = build_emission(get_cube_scene((48, 48)), channel, image, height)
    assert 0.97 < measure_kept_flux(get_cube_scene((48, 48)), source, method, mirror=True) < 1.06


@pytest.mark.parametrize("width", [3, 30, 1e4], ids=["narrow", "broad", "continuum"])
@pytest.mark.parametrize("channel", [ON_LINE, OFF_LINE], ids=["on", "off"])
def test_broad_source_below_the_noise(width, channel):
    profile = (
        0.8
        * np.sqrt(SKY[channel] + 16 if width == 3 else 56)
        * evaluate_gaussian(CHANNEL, channel, width)
    )
    source = profile[:, None, None] * build_gaussian_image((64, 64), (30, 30), 7)
    assert 0.97 < measure_kept_flux(get_cube_scene((64, 64)), source, mirror=True) < 1.05


@parametrize_methods(DEFAULTS)
def test_sky_free_data_is_unchanged(method):
    scene = get_cube_scene()
    white = np.random.default_rng(2).normal(size=scene.flux.shape)
    for flux, sigma in [(white, 1), (scene.flux - scene.sky, np.sqrt(scene.variance))]:
        assert (
            compute_rms((subtract_scene_sky(replace_flux(scene, flux), method) - flux) / sigma)
            < 0.1
        )


@parametrize_methods(DEFAULTS)
def test_second_run_changes_little(method):
    scene = get_cube_scene(density=1.0)
    once = subtract_scene_sky(scene, method)
    assert (
        compute_rms(
            (subtract_scene_sky(replace_flux(scene, once), method) - once) / np.sqrt(scene.variance)
        )
        < 0.1
    )


def test_already_subtracted_cube_loses_its_residuals():
    scene = get_cube_scene((48, 48), density=1.0)

    def without_sky(item, **inputs):
        return subtract_scene_sky(replace_flux(item, item.flux - SKY[:, None, None]), **inputs)

    for inputs in {}, {"uncertainty": scene.uncertainty}:
        assert score(scene, without_sky(scene, **inputs))["blank"] < 0.3
        assert abs(measure_line_bias(scene, partial(without_sky, **inputs))) < 0.01


@parametrize_methods(["zap", "zap2", "pca"])
def test_component_count_changes_without_a_refit(method):
    scene = get_cube_scene()
    model = method.fit(scene.data)
    two, ten = (model.apply(scene.data, n_components=n) for n in (2, 10))
    assert (two.model.n_components, ten.model.n_components) == (2, 10)
    assert len(ten.coefficients) == 10
    assert len(two.coefficients) == 2
    assert compute_rms(get_flux(ten.sky) - get_flux(two.sky)) > 0.01 * np.sqrt(
        scene.variance.mean()
    )
    refitted = replace(method, n_components=2)(scene.data)
    np.testing.assert_allclose(get_flux(two.clean), get_flux(refitted), atol=0.05)
    with pytest.raises(sa.SkySubtractionError, match="Fit again"):
        model.with_components(700)


@parametrize_methods()
@allow_warnings("did not converge")
def test_degenerate_cubes(method):
    scene = get_cube_scene()
    with pytest.raises(sa.SkySubtractionError, match="no valid sample"):
        method(scene.data.with_mask(np.zeros(scene.flux.shape, bool)))
    with pytest.raises(sa.SkySubtractionError, match=r"No sky spectrum is left.*source_mask"):
        run_scene(scene, method, source_mask=np.ones((36, 40), bool))
    with pytest.raises(sa.SkySubtractionError, match=r"one spectrum.*offset_sky"):
        method(scene.data[:, :1, :1])
    for shape in (5, 5), (1, 12), (2, 2):
        small = muse_like(shape, wavelength=RED, density=0)
        assert measure_sky_error(small, subtract_scene_sky(small, method)) < 1.3


@parametrize_methods()
@allow_warnings("seems to have no blank sky")
def test_filled_field_raises_without_offset(method):
    galaxy, _ = get_filled_scenes()
    with pytest.raises(sa.SkySubtractionError, match=r"offset_sky.*source_mask"):
        method(galaxy.data)
    mask = np.ones((36, 40), bool)
    mask[:5, :8] = False
    assert np.isfinite(subtract_scene_sky(galaxy, method, source_mask=mask)).all()


GRIDS = {
    "to 11000 A": {"wavelength": 5600 + 2.5 * np.arange(2160), "fwhm": 5.5},
    "K band": {
        "wavelength": 19500 + 2.45 * np.arange(2000),
        "fwhm": 6.0,
        "continuum": 300.0,
        "airglow": Airglow.paranal().stretched(2.6),
    },
    "blue": {"wavelength": 3500 + 0.5 * np.arange(1500), "fwhm": 1.5},
    "no lines": {
        "wavelength": 4300 + np.arange(600.0),
        "airglow": Airglow(np.ones(1), np.ones(1), np.zeros(1, int)),
    },
    "logarithmic": {"wavelength": 6500 * 10 ** (1e-4 * np.arange(1400)), "fwhm": 4.0},
    "R 300": {"wavelength": 4000 + 9.0 * np.arange(600), "fwhm": 23.0, "continuum": 300.0},
    "R 20000": {"wavelength": 7700 + 0.1 * np.arange(6000), "fwhm": 0.39, "continuum": 5.0},
    "50 channels": {"wavelength": 7700 + 1.25 * np.arange(50)},
    "20000 channels": {
        "wavelength": 5000 + 0.25 * np.arange(20000),
        "fwhm": 0.8,
        "shape": (20, 24),
    },
    "14x14": {"wavelength": RED, "shape": (14, 14), "density": 0.0},
    "shallow": {"wavelength": RED, "continuum": 2.0},
    "deep": {"wavelength": RED, "continuum": 4000.0},
    "correlated noise": {"wavelength": RED, "correlated_noise": True},
}


def simulate_other_instrument(name):
    return muse_like(**{"shape": (40, 44), "seed": 5, "density": 0.7} | GRIDS[name])


@pytest.mark.parametrize("name", GRIDS)
def test_other_instruments(name):
    scene = simulate_other_instrument(name)
    clean = subtract_scene_sky(scene)
    median = scene.flux - np.median(scene.flux[:, ~scene.source_mask], axis=1)[:, None, None]
    assert measure_sky_error(scene, clean) < min(0.4, measure_sky_error(scene, median) + 0.02)
    bias = measure_line_bias(
        scene, lambda item: clean if item is scene else subtract_scene_sky(item)
    )
    assert abs(bias) < 0.02  # of one or two lines


@parametrize_methods()
def test_garbage_in_the_outer_planes(method):
    scene, rng = get_cube_scene(), np.random.default_rng(3)
    flux = scene.flux.copy()
    for part in np.s_[:80], np.s_[-80:]:
        flux[part] = 1e4 * rng.standard_cauchy(flux[part].shape)
    assert_error_within(scene, method, flux, np.s_[80:-80], slack=1.3)


def test_masks_that_do_not_fit():
    scene = get_cube_scene()
    with pytest.raises(sa.SkySubtractionError, match=r"\(40, 36\).*\(36, 40\).*transposed"):
        run_scene(scene, source_mask=np.zeros((40, 36)))
    with pytest.raises(sa.SkySubtractionError, match=r"\(3, 3\).*\(36, 40\)"):
        run_scene(scene, source_mask=np.zeros((3, 3)))
    header = scene.data.wcs.celestial.to_header()
    header["CRPIX1"] += 300
    fits.writeto("mask.fits", np.zeros((36, 40), "u1"), header)
    with pytest.raises(sa.SkySubtractionError, match="does not overlap"):
        run_scene(scene, source_mask="mask.fits")


@parametrize_methods(DEFAULTS)
def test_low_counts_are_not_biased(method):
    scene = get_cube_scene(continuum=1.5, read_noise=0.0)
    counts = np.random.default_rng(4).poisson(scene.sky).astype("f4")
    assert np.mean(counts == 0) > 0.05
    clean = subtract_scene_sky(
        replace_flux(scene, counts), method, uncertainty=replace(scene, variance=counts).uncertainty
    )
    assert abs(clean.mean()) < 0.01


def test_descending_axis_in_microns():
    scene = get_cube_scene(density=1.0)
    header = scene.data.header
    header.update(CUNIT3="um", CRVAL3=RED[-1] / 1e4, CDELT3=-1.25e-4, PC3_3=1.0)
    cube = SpectralCube.read(fits.PrimaryHDU(scene.flux[::-1], header))
    clean = sa.subtract_sky(cube)
    assert clean.spectral_axis.unit == u.um
    np.testing.assert_allclose(get_flux(clean)[::-1], subtract_scene_sky(scene), atol=0.02)


def build_disc(peak, scale):
    radius = np.hypot(*(np.indices((36, 40)) - np.array([18, 20])[:, None, None]))
    return with_source(get_cube_scene(), np.ones((RED.size, 1, 1)) * peak * np.exp(-radius / scale))


def test_a_disc_that_reaches_the_edge_is_not_silently_cut():
    with pytest.raises(sa.SkySubtractionError, match="Sources fill the field"):
        run_scene(build_disc(40, 7))
    with pytest.warns(sa.SkySubtractionWarning, match="outskirts"):
        run_scene(build_disc(40, 5))
    assert not run_scene(build_disc(40, 2)).notes


def test_uneven_gas_over_the_whole_field_is_kept():
    gas = (
        evaluate_gaussian(RED, 8130, 1.2)[:, None, None]
        * (100 + 5 * np.arange(40))
        * np.ones((36, 1))
    )
    assert measure_kept_flux(get_cube_scene(), gas) == pytest.approx(1, abs=0.03)
    assert not run_scene(with_source(get_cube_scene(), gas)).notes


def test_uneven_gas_on_a_sky_line_is_not_silently_cut():
    line = evaluate_gaussian(CHANNEL, ON_LINE, 1.2)[:, None, None]
    gas = SKY.max() * line * np.linspace(0, 2, 40) * np.ones((36, 1))
    with pytest.warns(sa.SkySubtractionWarning, match="Line emission near .* covers most"):
        run_scene(with_source(get_cube_scene(), gas))


@pytest.mark.parametrize("centre", [7914, 8130])
@allow_warnings("has no blank sky")
def test_bright_gas_in_a_subtracted_cube_is_not_taken_for_a_sky_line(centre):
    scene = subtract_mean_sky(get_cube_scene())
    gas = (
        evaluate_gaussian(RED, centre, 2)[:, None, None]
        * 1000
        * build_gaussian_image((36, 40), (15, 22), 14)
    )
    assert measure_kept_flux(scene, gas) == pytest.approx(1, abs=0.01)


def test_invalid_input_error_messages():
    cube = get_cube_scene().data
    with pytest.raises(sa.SkySubtractionError, match="A cube has no sky fibres"):
        sa.subtract_sky(cube, is_sky=[1, 2])
    with pytest.raises(TypeError, match=r"subtract_sky.*auto_mask"):
        sa.subtract_sky(cube, auto_mask=False)
    with pytest.raises(sa.SkySubtractionError, match="In the offset sky: Sources fill"):
        sa.subtract_sky(cube, offset_sky=build_disc(100, 10).data)


def subtract_mean_sky(scene):
    return replace_flux(scene, scene.flux - scene.sky.mean(axis=(1, 2), keepdims=True))


TRIPLET_GRID = 8400 + 1.25 * np.arange(320)
TRIPLET = 1 - sum(
    0.5 * evaluate_gaussian(TRIPLET_GRID, centre, 2.5) for centre in (8498, 8542, 8662)
)


def test_absorption_lines_of_a_compact_galaxy_do_not_fill_the_field():
    scene = muse_like((40, 40), wavelength=TRIPLET_GRID, density=0)
    galaxy = 500 * TRIPLET[:, None, None] * build_gaussian_image((40, 40), (20, 20), 3.5)
    assert measure_kept_flux(scene, galaxy) == pytest.approx(1, abs=0.01)
    assert not run_scene(with_source(scene, galaxy)).notes


@pytest.mark.parametrize("seed", range(3))
@allow_warnings("has no blank sky")
def test_a_crowded_star_field_is_refused_with_its_sky_and_kept_without(seed):
    rng, scene = (
        np.random.default_rng(seed),
        muse_like((36, 36), wavelength=TRIPLET_GRID, density=0),
    )
    positions = rng.uniform(0, 36, (150, 2))
    image = sum(
        10 ** rng.uniform(1, 3) * build_gaussian_image((36, 36), at, 1.5) for at in positions
    )
    scene = with_source(scene, TRIPLET[:, None, None] * image)
    with pytest.raises(sa.SkySubtractionError, match="Sources fill the field"):
        run_scene(scene)
    sky = get_flux(run_scene(subtract_mean_sky(scene)).sky).mean(axis=(1, 2))
    assert np.abs(sky[TRIPLET < 0.8]).max() < 0.02 * image.mean()


@pytest.fixture(scope="module")
def nebula():
    """The mean sky that is taken from a subtracted nebula, and the gas's own [O I] 6300."""
    grid = 5500 + 1.25 * np.arange(1500)
    lines = 3000 * evaluate_gaussian(grid, 6562.8, 1.2) + 150 * evaluate_gaussian(grid, 6300.3, 1.2)
    gas = lines[:, None, None] * (0.3 + build_gaussian_image((36, 36), (18, 18), 9))
    scene = subtract_mean_sky(with_source(muse_like((36, 36), wavelength=grid, density=0), gas))
    with pytest.warns(sa.SkySubtractionWarning, match="has no blank sky"):
        result = run_scene(scene)
    sky, oxygen = get_flux(result.sky).mean(axis=(1, 2)), np.abs(grid - 6300.3) < 4
    return sky, sky[oxygen].sum() / gas[oxygen].mean(axis=(1, 2)).sum()


def test_a_subtracted_nebula_keeps_its_weak_lines_on_sky_lines(nebula):
    assert abs(nebula[1]) < 0.02


def test_a_subtracted_nebula_gains_no_line(nebula):
    assert np.abs(nebula[0]).max() < 3


@pytest.mark.parametrize("garbage_fraction", [0.4, 1])
def test_garbage_in_a_varying_number_of_end_planes(garbage_fraction):
    scene, rng = get_cube_scene(), np.random.default_rng(1)
    flux = scene.flux.copy()
    for row in np.flatnonzero(rng.random(flux.shape[1]) < garbage_fraction):
        first, last = rng.integers(5, 40, 2)
        flux[:first, row] = rng.uniform(1e4, 5e4, (first, flux.shape[2]))
        flux[-last:, row] = rng.uniform(1e4, 5e4, (last, flux.shape[2]))
    assert (
        measure_sky_error(scene, subtract_scene_sky(replace_flux(scene, flux)), np.s_[45:-45])
        < 0.25
    )
