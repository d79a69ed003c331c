"""ZAP's accuracy and options, and source masks."""

import dataclasses

import astropy.units as u
import numpy as np
import pytest
from astropy.io import fits
from photutils.segmentation import SegmentationImage
from scipy import ndimage

import skyaffiliate as sa
from skyaffiliate import ZAPSkySubtractor as ZAP
from skyaffiliate.diagnostics import score, sky_line_channels
from skyaffiliate.simulate import muse_like

from ..helpers import (
    ALL,
    RED,
    allow_warnings,
    build_gaussian_image,
    compute_rms,
    evaluate_gaussian,
    get_cube_scene,
    get_flux,
    mark_expected_failure,
    measure_sky_error,
    replace_flux,
    run_scene,
    subtract_scene_sky,
    with_source,
)


@pytest.fixture(scope="module")
def whole_range():
    scene = muse_like((60, 75), seed=21)
    return scene, run_scene(scene, uncertainty=scene.uncertainty)


def measure_normalized_error(scene, result, channels):
    error = get_flux(result.clean)[channels] - scene.source[channels]
    return compute_rms(error / np.sqrt(result.uncertainty.array[channels]))


def test_accuracy_and_uncertainty_over_the_whole_range(whole_range):
    scene, result = whole_range
    measured = score(scene, result.clean)
    assert measured["blank"] < 0.17
    assert measured["under_sources"] < 0.18
    assert measured["aperture"] < 0.36
    assert abs(measured["bright_bias"]) < 0.01
    error = get_flux(result.clean) - scene.source
    on, oxygen = (
        sky_line_channels(scene.sky.mean(axis=(1, 2))),
        np.abs(scene.wavelength - 5577.3) < 1.9,
    )
    for channels in on, ~on:
        assert measure_normalized_error(scene, result, channels) == pytest.approx(1, abs=0.05)
    assert measure_normalized_error(scene, result, oxygen) < 1.05
    assert compute_rms(error[oxygen] / np.sqrt(scene.variance[oxygen])) < 0.95


@mark_expected_failure(
    "the error of a lone line's predicted flux comes from priors, which overstate it"
)
def test_uncertainty_at_5577_is_not_too_large(whole_range):
    scene, result = whole_range
    assert measure_normalized_error(scene, result, np.abs(scene.wavelength - 5577.3) < 1.9) > 0.95


@pytest.mark.parametrize(
    ("options", "max_value"),
    [
        ({}, 0.93),
        ({"pattern": "none"}, 1.01),
        ({"pattern": "rotated"}, 1.0),
        ({"pattern": "dithered"}, 1.0),
        ({"correlated_noise": True}, 1.0),
    ],
    ids=str,
)
@allow_warnings("large source still falls")
def test_pooling_is_never_worse_than_fitting_alone(options, max_value):
    scene = get_cube_scene((64, 75), **options)
    pooled, alone = (
        score(scene, subtract_scene_sky(scene, ZAP(pool=pool)))["blank"] for pool in (True, False)
    )
    assert pooled < max_value * alone


def compute_reference_zap(flux, blank, count):
    """The steps of zap 2.2, in double precision and without shortcuts."""
    x = flux.reshape(len(flux), -1).T.astype(float)
    level = np.median(x[blank], axis=0)
    x = x - level
    x -= ndimage.median_filter(ndimage.uniform_filter1d(x, 3, axis=1), (1, 300))
    variance = x.var(axis=1, keepdims=True)
    x /= variance
    mean = x[blank].mean(axis=0)
    axes = np.linalg.svd(x[blank] - mean, full_matrices=False)[2][:count]
    return flux - (level + (mean + (x - mean) @ axes.T @ axes) * variance).T.reshape(flux.shape)


def test_zap2_follows_its_definition():
    scene = get_cube_scene((16, 16), density=1.0)
    clean = subtract_scene_sky(scene, ZAP.zap2(n_components=7), source_mask=scene.continuum_mask)
    assert (
        compute_rms(
            (clean - compute_reference_zap(scene.flux, ~scene.continuum_mask.ravel(), 7))
            / np.sqrt(scene.variance)
        )
        < 1e-3
    )


@pytest.mark.parametrize("base", ["zap", "zap2"])
@pytest.mark.parametrize(
    "options",
    [
        {"zero_level": "median"},
        {"zero_level": "sigclip"},
        {"continuum": "polynomial"},
        {"continuum": "none"},
        {"continuum": "median", "continuum_width": 150},
        {"continuum": "blocks", "continuum_width": 40, "projection_width": 30},
        {
            "continuum": "weighted",
            "segments": [770] * u.nm,
            "continuum_width": (80, 100),
            "projection_width": (30, 50),
        },
        {"segments": (7500, 7700, 9999), "n_components": (3, 0, 5)},
        {"iterations": 2},
        {"fill_nans": False},
    ],
    ids=str,
)
def test_every_option_cleans(base, options):
    scene = get_cube_scene()
    assert (
        measure_sky_error(
            scene, subtract_scene_sky(scene, dataclasses.replace(ALL[base], **options))
        )
        < 0.27
    )


@pytest.mark.parametrize("base", ["zap", "zap2"])
def test_without_a_zero_level_the_continuum_stays(base):
    clean = subtract_scene_sky(get_cube_scene(), dataclasses.replace(ALL[base], zero_level="none"))
    assert 38 < np.median(clean) < 60
    assert clean.mean(axis=(1, 2)).std() < 8


def test_segments_have_their_own_counts():
    model = ZAP.soto2016().fit(get_cube_scene().data)
    assert len(model.segment_counts) == len(model.variance_curves) == 2
    other = model.with_components([2, 5])
    assert other.segment_counts == (2, 5)
    assert not other.components.value[:2, RED > 7700].any()
    with pytest.raises(sa.SkySubtractionError, match=r"3 values.*2 segments"):
        model.with_components([1, 2, 3])


def test_iterating_masks_what_the_white_light_misses():
    scene = get_cube_scene()
    line = (
        400
        * evaluate_gaussian(np.arange(800), 735, 1.6)[:, None, None]
        * build_gaussian_image((36, 40), (15, 22), 1.8)
    )
    scene = with_source(scene, 0.2 * line)
    once, twice = (
        run_scene(scene, ZAP.zap2(iterations=n, n_components=4)).source_mask for n in (1, 2)
    )
    assert not once.any()
    assert twice[13:18, 20:25].all()
    assert twice.mean() < 0.2


@pytest.mark.parametrize(
    "options",
    [{"continuum": "spline"}, {"n_components": -1}, {"n_components": 2.5}, {"n_threads": 0}],
)
def test_bad_options_are_named(options):
    with pytest.raises(sa.SkySubtractionError, match=next(iter(options))):
        ZAP(**options)


def test_settings_are_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        ZAP().pool = False
    assert hash(ZAP(segments=[7000, 8000])) == hash(ZAP(segments=(7000, 8000)))


def test_mask_covers_continuum_and_line_sources():
    scene = muse_like((60, 75), seed=4, wavelength=RED)
    mask = sa.make_source_mask(scene.data)
    assert mask.dtype == bool
    assert mask[scene.continuum_mask].all()
    assert mask[scene.source_mask].mean() > 0.95
    assert mask.mean() < 0.55


def test_mask_of_a_blank_field():
    assert sa.make_source_mask(get_cube_scene().data).mean() < 0.03
    noise = np.random.default_rng(0).normal(size=(800, 36, 40)) * 1e-23
    assert sa.make_source_mask(replace_flux(get_cube_scene(), noise).data).mean() < 0.03


@pytest.mark.parametrize(
    "form", ["bool", "labels", "segments", "fits", "hdu", "pixel regions", "sky regions"]
)
def test_users_mask_in_any_form_joins_the_automatic_one(form):
    scene = with_source(
        get_cube_scene(), 100 * np.ones((800, 1, 1)) * build_gaussian_image((36, 40), (27, 30), 1.5)
    )
    y, x = np.indices((36, 40))
    disc, wcs = np.hypot(y - 8, x - 10) < 3.5, scene.data.wcs.celestial
    hdu, centre = fits.ImageHDU(7 * disc.astype("i2"), wcs.to_header()), wcs.pixel_to_world(10, 8)
    fits.HDUList([fits.PrimaryHDU(), hdu]).writeto("mask.fits.gz")
    with open("pixel.reg", "w") as pixel, open("sky.reg", "w") as sky:
        pixel.write("image\ncircle(11,9,3.5)\n")
        sky.write(f'icrs\ncircle({centre.ra.deg},{centre.dec.deg},0.7")\n')
    mask = {
        "bool": disc,
        "labels": np.where(disc, 2.0, np.nan),
        "segments": SegmentationImage(3 * disc),
        "fits": "mask.fits.gz",
        "hdu": hdu,
        "pixel regions": "pixel.reg",
        "sky regions": "sky.reg",
    }[form]
    np.testing.assert_array_equal(
        run_scene(scene, ZAP(auto_mask=False), source_mask=mask).source_mask, disc
    )
    joined = run_scene(scene, source_mask=mask).source_mask
    assert joined[disc].all()
    assert joined[27, 30]


def test_region_points_and_physical_coordinates(tmp_path):
    path = tmp_path / "mask.reg"
    path.write_text("image\npoint(11.2,9) # point=cross\n")
    mask = run_scene(get_cube_scene(), ZAP(auto_mask=False), source_mask=path).source_mask
    assert np.argwhere(mask).tolist() == [[8, 10]]
    path.write_text("image\ncircle(5,5,2)\nphysical\ncircle(11,9,3)\n")
    with pytest.raises(sa.SkySubtractionError, match="physical coordinates"):
        run_scene(get_cube_scene(), source_mask=path)


def test_mosaic_is_pooled_in_tiles(monkeypatch):
    scene = muse_like((70, 80), seed=5, wavelength=7600 + 1.25 * np.arange(400))
    whole, alone = (
        score(scene, sa.ZAPSkySubtractor(pool=pool)(scene.data))["blank"] for pool in (True, False)
    )
    monkeypatch.setattr("skyaffiliate.fitting.spatial_smoothing.MAX_PANEL_SIZE", 40)
    tiled = score(scene, sa.subtract_sky(scene.data))["blank"]
    assert tiled != whole
    assert tiled < min(1.1 * whole, alone)
