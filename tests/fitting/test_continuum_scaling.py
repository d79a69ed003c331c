"""The scale of an offset sky's continuum."""

import numpy as np
import pytest

from skyaffiliate.fitting.continuum_scaling import (
    _estimate_factor_from_lines,
    _regress_line_depth,
    fit_thermal_change,
)

from ..helpers import RED, compute_rms
from .fields import prepare_blank_cube

EMITTERS = np.r_[np.zeros(30, int), 1, 2]


def test_factor_common_to_all_emitters_is_recovered():
    ratios = np.random.default_rng(0).normal(np.log(2), 0.03, EMITTERS.size)
    assert _estimate_factor_from_lines(ratios, EMITTERS) == pytest.approx(2, rel=0.02)


def test_change_of_oh_alone_gives_no_factor():
    assert _estimate_factor_from_lines(np.log(2) * (EMITTERS == 0), EMITTERS) is None


def test_solar_factor_is_recovered_under_sources_with_absorption_lines():
    rng = np.random.default_rng(0)
    source = rng.uniform(0.5, 3, 200)
    depth = 1.3 + 0.4 * source + rng.normal(0, 0.02, source.size)
    solar = _regress_line_depth(depth, 1.3 + source, 0)
    assert abs(solar.factor - 1.3) < solar.error < 0.03


def test_uniform_brightness_gives_no_solar_factor():
    solar = _regress_line_depth(np.full(50, 1.3), np.full(50, 2.0), 0)
    assert (solar.factor, solar.error) == (1, np.inf)


def test_thermal_change_is_separated_from_a_sloping_source():
    wavelength = np.linspace(19_500, 24_500, RED.size)
    planck = wavelength**-4 / np.expm1(1.4388e8 / 280 / wavelength)
    thermal = 1000 * planck / planck[-1]
    source = np.linspace(6, 4, RED.size)
    expected = 0.04 * thermal
    overview = prepare_blank_cube().overview
    change = fit_thermal_change(20 + thermal, source + expected, wavelength, overview)
    assert compute_rms(change - expected) < 0.1 * compute_rms(expected)
