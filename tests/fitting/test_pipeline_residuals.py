"""The residual sky of an earlier subtraction."""

import numpy as np
import pytest

from skyaffiliate.fitting.pipeline_residuals import estimate_pipeline_residuals

from ..helpers import RED, compute_rms, evaluate_gaussian
from .fields import prepare_blank_cube

NOISE = np.full(RED.size, 0.5)
NOT_IGNORED = np.zeros(RED.size, bool)


@pytest.mark.parametrize("has_blank", [False, True])
def test_scaled_and_shifted_lines_are_recovered_without_a_bright_source_line(has_blank):
    overview = prepare_blank_cube().overview
    expected = 0.03 * overview.lines + 0.05 * np.gradient(overview.lines)
    # The source is as bright as the sky line. A much fainter one can pass for a residual.
    source = 1000 * evaluate_gaussian(np.arange(RED.size), np.argmax(overview.lines), 1)
    mean = expected + source + np.random.default_rng(0).normal(0, NOISE)
    sky = estimate_pipeline_residuals(mean[None], NOISE, overview, NOT_IGNORED, has_blank)[0]
    is_source = source > 1
    assert compute_rms((sky - expected)[~is_source]) < 0.2 * compute_rms(expected[~is_source])
    assert abs((sky - expected)[is_source].sum()) < 0.02 * source.sum()


def test_negative_continuum_is_sky_only_in_blank_spectra():
    overview = prepare_blank_cube().overview
    means = np.random.default_rng(0).normal(-3, NOISE)[None]
    for has_blank, expected in (True, -3), (False, 0):
        sky = estimate_pipeline_residuals(means, NOISE, overview, NOT_IGNORED, has_blank)
        assert sky.mean() == pytest.approx(expected, abs=0.15)
