"""The spectrum of an aperture, and its errors."""

from functools import cache

import astropy.units as u
import numpy as np
import pytest
from photutils.aperture import CircularAperture
from regions import CirclePixelRegion, PixCoord
from scipy import ndimage

import skyaffiliate as sa
from benchmarks import errors, stack
from skyaffiliate.diagnostics import sky_line_channels

from ..helpers import (
    allow_warnings,
    build_spectrum,
    compute_rms,
    get_cube_scene,
    get_fibre_scene,
    get_filled_scenes,
    get_flux,
    replace_flux,
    run_scene,
)

SCENE = get_cube_scene(wavelength=tuple(errors.WAVELENGTH), density=1.0)


@cache
def get_result():
    return run_scene(SCENE, uncertainty=SCENE.uncertainty)


def build_box(size, shape=(36, 40)):
    weights = np.zeros(shape)
    weights[2 : 2 + size, 3 : 3 + size] = 1
    return weights


def test_every_kind_of_aperture_gives_the_weighted_sum():
    result, circle = get_result(), CircularAperture((12.3, 20), 4)
    weights, wcs = circle.to_mask().to_image((36, 40)), SCENE.data.wcs.celestial
    region = CirclePixelRegion(PixCoord(12.3, 20), 4)
    expected = np.tensordot(get_flux(result.clean), weights)
    for aperture in (
        weights,
        circle,
        circle.to_sky(wcs),
        circle.to_mask(),
        region,
        region.to_sky(wcs),
    ):
        actual = result.extract_spectrum(aperture)
        assert compute_rms((actual.flux.value - expected) / actual.uncertainty.array) < 0.02
    assert actual.unit == u.ct
    np.testing.assert_allclose(actual.spectral_axis.to_value(u.AA), SCENE.wavelength)


@pytest.mark.parametrize("size", [1, 5, 25])
def test_errors_match_the_scatter(size):
    is_on_line = sky_line_channels(SCENE.sky.mean(axis=(1, 2)))
    kinds = errors.measure_aperture_deviations(
        get_result(), SCENE.source, is_on_line, build_box(size)
    )
    assert compute_rms(np.r_[kinds["lines on OH"], kinds["other lines"]]) == pytest.approx(
        1, abs=0.15
    )
    assert compute_rms(kinds["bands"]) < 2  # of six bands, whose errors are correlated


@pytest.mark.parametrize("is_filled", [False, True])
@allow_warnings("has no blank sky")
def test_errors_include_the_covariance_of_a_resampled_cube(is_filled):
    scene = get_filled_scenes()[0] if is_filled else SCENE
    kernel = np.outer(*[[0.4, 1, 0.4]] * 2) / 1.32
    noise = np.random.default_rng(0).standard_normal(scene.flux.shape)
    noise = ndimage.convolve(noise, kernel[None], mode="wrap") * np.sqrt(scene.variance)
    data = replace_flux(scene, scene.source + noise + (0 if is_filled else scene.sky))
    extracted = run_scene(data, uncertainty=scene.uncertainty).extract_spectrum(build_box(8))
    deviation = extracted.flux.value - np.tensordot(scene.source, build_box(8))
    assert compute_rms(deviation / np.sqrt(np.tensordot(scene.variance, build_box(8)))) > 2
    assert compute_rms(deviation / extracted.uncertainty.array) == pytest.approx(1, abs=0.1)


def test_fibres_share_the_noise_of_the_sky_fibres():
    scene = get_fibre_scene(60, 5)
    result = run_scene(scene, sa.MedianSkySubtractor(), uncertainty=scene.uncertainty)
    extracted = result.extract_spectrum(~scene.is_sky)
    deviation = extracted.flux.value - scene.source.sum(axis=0)
    is_quiet = scene.sky[0] < np.median(scene.sky[0])
    deviation = (deviation - ndimage.median_filter(deviation, 51))[is_quiet]
    assert compute_rms(deviation / np.sqrt(result.uncertainty.array.sum(axis=0))[is_quiet]) > 2
    assert compute_rms(deviation / extracted.uncertainty.array[is_quiet]) == pytest.approx(
        1, abs=0.3
    )


def test_order_scale_and_missing_samples():
    scene = get_fibre_scene()
    flux, weights = 1e-20 * scene.flux[:, ::-1].astype(float), np.zeros(60)
    weights[[3, 4, 5]] = 1
    flux[3, 100] = flux[3:5, 200] = np.nan
    data = build_spectrum(flux, scene.wavelength[::-1])
    result = sa.subtract_sky(data, is_sky=scene.is_sky, full_output=True)
    extracted, expected = result.extract_spectrum(weights), get_flux(result.clean)[3:6].sum(axis=0)
    is_complete = np.isfinite(expected)
    np.testing.assert_allclose(extracted.flux.value[is_complete], expected[is_complete], atol=1e-22)
    assert np.flatnonzero(extracted.mask).tolist() == [200]
    true_error = 1e-20 * np.sqrt(scene.variance[3:6, ::-1].sum(axis=0))
    assert np.median(extracted.uncertainty.array / true_error) == pytest.approx(1.1, abs=0.15)


def test_stack_gives_the_spectrum_of_an_aperture():
    paths = [stack.write_star_exposure(f"{seed}.fits", seed) for seed in range(2)]
    joint = sa.subtract_jointly(paths)
    weights = build_box(6, joint.source_mask.shape)
    extracted = joint.extract_spectrum(weights)
    expected = np.tensordot(get_flux(joint.stack), weights)
    np.testing.assert_allclose(extracted.flux.value, expected, atol=1e-3)
    assert compute_rms(expected / extracted.uncertainty.array) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("aperture", "bin_size", "message"),
    [
        (np.ones((40, 36)), 1, r"\(36, 40\); got shape \(40, 36\)"),
        (CircularAperture((200, 200), 3), 1, "covers no spectrum"),
        (CircularAperture([(5, 5), (9, 9)], 3), 1, "one position; got 2"),
        (np.full((36, 40), np.nan), 1, "finite"),
        ("circle", 1, "Cannot lay aperture"),
        (build_box(2), 0, "bin_size must be a whole number from 1 to 1200; got 0"),
    ],
)
def test_invalid_arguments_are_named(aperture, bin_size, message):
    with pytest.raises(sa.SkySubtractionError, match=message):
        get_result().extract_spectrum(aperture, bin_size=bin_size)
