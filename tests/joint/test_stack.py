"""The stack's flux and variance, and the comparison of its exposures."""

import shutil
import warnings

import numpy as np
import pytest
from astropy.io import fits

import skyaffiliate as sa
from benchmarks import stack as cases

from ..helpers import compute_rms, find_real_data, get_flux, mark_expected_failure


def write_exposures(count, **keywords):
    return [cases.write_star_exposure(f"{seed}.fits", seed, **keywords) for seed in range(count)]


@pytest.mark.parametrize("name", cases.GEOMETRIES)
def test_flux_is_conserved_in_any_geometry(name):
    exposures = cases.GEOMETRIES[name]
    joint = cases.stack_star_exposures(exposures, ".")
    assert cases.measure_star_flux(joint, exposures[0]) == pytest.approx((1, 1), abs=0.01)


@pytest.mark.parametrize(
    ("name", "scales", "verdict"),
    [
        ("shutter closed", [1, 1, np.nan], "check"),
        ("cloud in the first", [0.3, 1, 1], "good"),
        ("other unit, not stated", [1, 1e-4], "good"),
        ("900 s and 300 s", [1, 1], "good"),
        ("300 s and 900 s, no unit", [1, 3], "good"),
    ],
)
def test_exposures_are_scaled_to_the_clear_ones(name, scales, verdict):
    with warnings.catch_warnings(action="ignore"):
        joint = cases.stack_star_exposures(cases.SCALES[name], ".")
    assert cases.measure_star_flux(joint, cases.SCALES[name][0]) == pytest.approx((1, 1), abs=0.03)
    np.testing.assert_allclose(joint.exposures["flux_scale"], scales, rtol=0.03)
    assert joint.verdict == verdict


def test_exposure_under_cloud_has_the_weight_of_its_scaled_noise():
    with pytest.warns(sa.SkySubtractionWarning, match="Minor: The sources in 0.fits have 0.3"):
        joint = cases.stack_star_exposures(cases.SCALES["cloud in the first"], ".")
    np.testing.assert_allclose(joint.exposures["weight"], np.divide([0.09, 1, 1], 2.09), rtol=0.1)


def test_repeated_exposure_is_left_out_by_name():
    paths = [*write_exposures(2), shutil.copy("1.fits", "copy.fits")]
    with pytest.warns(sa.SkySubtractionWarning, match=r"copy\.fits is left out .* repeats 1\.fits"):
        joint = sa.subtract_jointly(paths)
    assert joint.exposures["weight"][2] == 0
    normalized = get_flux(joint.stack) / np.sqrt(joint.uncertainty.array)
    assert compute_rms(normalized[:, ~joint.source_mask]) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("shift", [2, 12])
def test_astrometric_offset_is_reported_and_is_not_taken_for_cloud(shift):
    paths = write_exposures(3)
    fits.setval(paths[0], "CRPIX1", value=fits.getval(paths[0], "CRPIX1") + shift)
    with pytest.warns(sa.SkySubtractionWarning, match=r"Check: The sources in 0\.fits lie up to"):
        joint = sa.subtract_jointly(paths)
    np.testing.assert_allclose(joint.exposures["offset"].value, [0.3 * shift, 0, 0], atol=0.06)
    np.testing.assert_allclose(joint.exposures["flux_scale"], 1, atol=0.01)


def test_hot_spaxel_of_a_blank_field_is_no_source_to_compare():
    paths = write_exposures(2, transparency=0)
    with fits.open(paths[0], "update") as hdus:
        hdus[0].data[:, 20, 20] += 1e4
    assert sa.subtract_jointly(paths).exposures["weight"] == pytest.approx(0.5, abs=0.05)


def test_outliers_are_rejected_beside_and_on_a_star():
    paths = write_exposures(3)
    expected = sa.subtract_jointly(paths).stack
    with fits.open(paths[1], "update") as hdus:
        hdus[0].data[30, 5, 5:9] += 500
        hdus[0].data[40, 20, 20] += 3000  # on a continuum of 2200
        hdus[0].data[:, 33, 8] += 300
    difference = get_flux(sa.subtract_jointly(paths).stack) - get_flux(expected)
    assert np.abs(difference / np.sqrt(expected.uncertainty.array)).max() < 4


def test_sample_with_infinite_variance_has_no_weight():
    paths = write_exposures(2)
    with fits.open(paths[1], "update") as hdus:
        hdus[0].data[:, 3, 3], hdus[1].data[:, 3, 3] = 1e5, np.inf
    joint = sa.subtract_jointly(paths)
    np.testing.assert_allclose(
        get_flux(joint.stack)[:, 3, 3], get_flux(joint.results[0].clean)[:, 3, 3], rtol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "is_correlated"),
    [("sub-spaxel dither", False), ("finer spaxels", False), ("rotated by 37 degrees", True)],
)
def test_header_gives_the_factor_on_the_variance_of_an_aperture(name, is_correlated):
    exposures = [keywords | {"transparency": 0} for keywords in cases.GEOMETRIES[name]]
    cases.stack_star_exposures(exposures, ".").write_stack("stack.fits")
    flux, variance, coverage = (fits.getdata("stack.fits", x) for x in ("DATA", "STAT", "EXPMAP"))
    flux = np.nan_to_num(flux / np.sqrt(variance)) * (coverage > 1.9)
    # A smooth window stands for a large aperture. Its sign alternates, to cancel the sky's error.
    y, x = np.indices(coverage.shape)
    windows = [np.sin(0.4 * (y * np.cos(a) + x * np.sin(a))) * (coverage > 1.9) for a in range(6)]
    actual = np.mean([np.square(np.tensordot(flux, w)) / np.square(w).sum() for w in windows])
    factor = fits.getval("stack.fits", "SKYACOVA")
    assert (factor > 1.2) == is_correlated
    assert actual == pytest.approx(factor, rel=0.2)


@pytest.fixture(scope="module")
def blank_stack_figures():
    return cases.measure_blank_stack(0, moonlight=0, channel_count=300)


def test_blank_field_is_not_masked(blank_stack_figures):
    assert blank_stack_figures[1] < 0.02


@mark_expected_failure(
    "the sky's error on its lines is shared by neighbours, which STAT does not describe"
)
def test_matched_filter_has_the_noise_that_the_variance_predicts(blank_stack_figures):
    assert blank_stack_figures[0] == pytest.approx(1, abs=0.05)


def test_real_dithers_keep_their_h_alpha():
    find_real_data("cubes/koala_pox4_grid_*")
    assert cases.measure_koala_ratios() == pytest.approx([1, 1, 1], abs=0.03)
