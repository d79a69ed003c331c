"""Decomposition of a sky with known lines and continuum."""

import numpy as np
import pytest

from skyaffiliate.sky.decomposition import decompose_sky

from ..helpers import RED, compute_rms
from .helpers import render_catalogue


def test_lines_continuum_and_species_are_recovered():
    lines = render_catalogue(0, 3.0)
    continuum = np.linspace(50, 60, RED.size)
    sky = decompose_sky(lines + continuum, np.full(RED.size, 0.3), np.ones(RED.size, bool), RED)
    np.testing.assert_allclose(sky.lines + sky.continuum, lines + continuum, rtol=1e-5)
    assert compute_rms(sky.lines - lines) < 0.05 * compute_rms(lines)
    # The Q1(1) line of OH 5-1, in vacuum.
    channel = np.argmin(np.abs(RED - 7915.9))
    assert sky.group_fractions["OH"][0, channel] == pytest.approx(1, abs=0.02)
    np.testing.assert_allclose(
        sky.group_fractions["band"].sum(axis=0), sky.group_fractions["OH"][0], atol=1e-4
    )


def test_unmatched_sky_has_only_the_thermal_mode():
    wavelength = RED + 15000
    error = np.ones(RED.size)
    sky = decompose_sky(np.random.default_rng(0).normal(50, error), error, error > 0, wavelength)
    assert list(sky.group_fractions) == ["thermal"]
    np.testing.assert_array_equal(sky.group_fractions["thermal"][0], wavelength > 22700)
