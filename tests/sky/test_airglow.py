"""Detection of sky lines against known spectra."""

import numpy as np
import pytest

from skyaffiliate.sky.airglow import find_lines_in_spectrum

from ..helpers import RED, compute_rms
from .helpers import render_catalogue


def find_lines(flux):
    error = np.ones(RED.size)
    noisy = flux + np.random.default_rng(0).normal(size=RED.size)
    return find_lines_in_spectrum(
        noisy, error=error, min_height=5 * error, valid_channels=error > 0, wavelength=RED
    )


def test_lines_are_recovered_on_a_sloped_continuum():
    expected = render_catalogue(0, 3.0)
    template = find_lines(expected + np.linspace(50, 90, RED.size))
    assert template.width == pytest.approx(3.0, rel=0.1)
    assert compute_rms(template.lines - expected) < 0.05 * compute_rms(expected)
    assert template.catalogued_lines.sum() > 0.95 * template.lines.sum()


def test_continuum_has_no_lines():
    template = find_lines(np.linspace(50, 90, RED.size))
    assert template.registration is None
    assert not template.lines.any()
