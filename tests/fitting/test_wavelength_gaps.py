"""Wavelengths that no sky spectrum covers."""

from dataclasses import replace

import numpy as np

from skyaffiliate.core.estimate import SkyEstimate, Table
from skyaffiliate.fitting.wavelength_gaps import (
    _estimate_sky_variance,
    _format_ranges,
    inflate_gap_variance,
)
from skyaffiliate.sky.sample import SpectrumSample

from ..helpers import FIBRE_GRID, RED, get_fibre_scene, replace_flux
from .fields import prepare_blank_cube, prepare_scene


def test_three_widest_gaps_are_listed_in_ascending_order():
    is_gap = np.zeros(100, bool)
    is_gap[np.r_[0:5, 20:22, 40:60, 90:100]] = True
    assert _format_ranges(is_gap, 7000.0 + np.arange(100)) == "7000-7004, 7040-7059, 7090-7099"


def test_variance_includes_only_the_line_that_all_objects_have():
    overview = prepare_blank_cube().overview
    common_channel = np.argmax(overview.lines)
    residual = np.zeros((9, RED.size), np.float32)
    residual[:, common_channel] = 30
    residual[0, 100] = 500
    expected = np.full(RED.size, 2.0**2)
    expected[common_channel - 1 : common_channel + 2] += 30**2 / 3
    variance = _estimate_sky_variance(residual, np.full_like(residual, 20), overview)
    np.testing.assert_allclose(variance, expected, rtol=0.02)


def test_gap_is_found_if_the_sample_has_no_object():
    scene = get_fibre_scene(40, 14)
    is_gap = (FIBRE_GRID > 7700) & (FIBRE_GRID < 7800)
    flux = np.where(np.outer(scene.is_sky, is_gap), np.nan, scene.flux)
    field = prepare_scene(replace_flux(scene, flux))
    field = replace(field, sample=SpectrumSample(field.spectra, field.sources.sky_index))
    estimate = SkyEstimate(Table.of(40, field.overview.median_spectrum))
    correction = inflate_gap_variance(field, estimate)
    assert "No sky spectrum covers 7700-7800" in correction.warnings[0]
    np.testing.assert_array_equal(correction.estimate.variance_ratio()[0] > 1, is_gap)
