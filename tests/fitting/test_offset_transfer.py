"""Adapting a mean sky to another exposure."""

import numpy as np
import pytest
from scipy import ndimage

import skyaffiliate as sa
from skyaffiliate.fitting.continuum_scaling import ScalePrior
from skyaffiliate.fitting.offset_transfer import _measure_flexure, shift_spectra, transfer_mean_sky

from ..helpers import RED, build_spectrum, compute_rms, evaluate_gaussian, get_flux
from .fields import BLANK_SKY, prepare_blank_cube


def test_shift_moves_a_line_to_higher_channels():
    channels = np.arange(60)
    shifted = shift_spectra(evaluate_gaussian(channels, 30, 2), np.full(60, 0.4))
    np.testing.assert_allclose(shifted, evaluate_gaussian(channels, 30.4, 2), atol=1e-3)


def test_sky_is_recovered_from_a_shifted_and_scaled_offset():
    offset = shift_spectra(BLANK_SKY / 2, np.full(RED.size, -0.2))
    error = np.full(RED.size, 0.1, np.float32)
    transferred = transfer_mean_sky(offset, error, True, ScalePrior(2.0), prepare_blank_cube())
    assert transferred.line_factor == pytest.approx(2, rel=0.03)
    assert compute_rms(transferred.level - BLANK_SKY) < 0.1 * compute_rms(2 * offset - BLANK_SKY)


@pytest.mark.xfail(
    reason="Both spectra are divided by the noise of the data, which peaks on its unshifted lines.",
    raises=AssertionError,
    strict=True,
)
def test_flexure_of_one_channel_is_measured():
    overview = prepare_blank_cube().overview
    shift = _measure_flexure(np.roll(BLANK_SKY, -1), BLANK_SKY, overview, overview.valid_channels)
    np.testing.assert_allclose(shift, 1, atol=0.05)


def test_bright_star_gives_no_false_shift_or_scale():
    rng = np.random.default_rng(0)
    star = 1e6 * np.exp(-ndimage.gaussian_filter1d(3.0 * (rng.random(RED.size) < 0.05), 1.5))
    data, offset = (build_spectrum(x, RED, x) for x in (BLANK_SKY + star, BLANK_SKY.astype(float)))
    result = sa.TemplateSkySubtractor().run(
        data, offset_sky=offset, offset_scale=1, sky_state="present"
    )
    assert compute_rms(get_flux(result.sky) - BLANK_SKY) < 0.5 * np.std(BLANK_SKY)
