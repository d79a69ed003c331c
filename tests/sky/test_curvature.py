"""Correction of a known curvature of the sky lines."""

import numpy as np
import pytest

from skyaffiliate.containers import open_container
from skyaffiliate.core.validation import validate_spectra
from skyaffiliate.sky.curvature import correct_line_curvature

from ..helpers import RED, build_spectrum
from .helpers import render_catalogue

POSITIONS = np.linspace(-1, 1, 49)


def make_frame(shifts):
    flux = 50 + np.array([render_catalogue(shift, 3.0) for shift in shifts])
    flux += np.random.default_rng(0).normal(size=flux.shape)
    return validate_spectra(open_container(build_spectrum(flux, RED), None).spectra)


@pytest.mark.parametrize("outlier_shift", [0, 4])
def test_curvature_is_recovered(outlier_shift):
    expected = 2 * POSITIONS**2 + POSITIONS
    shifts = expected.copy()
    shifts[13:16] += outlier_shift
    corrected = correct_line_curvature(make_frame(shifts), None)
    assert np.abs((RED - corrected.wavelength) / 1.25 - expected[:, None]).max() < 0.1


def test_rectified_frame_is_unchanged():
    frame = make_frame(np.zeros(16))
    assert correct_line_curvature(frame, None) is frame
