"""The airglow lines of a mean spectrum that contains sources."""

import numpy as np

from skyaffiliate.fitting.lines_only import _fit_lines_with_sources

from ..helpers import RED, evaluate_gaussian
from .fields import BLANK_SKY, prepare_blank_cube


def test_source_line_on_a_sky_line_is_kept_if_it_is_part_of_a_pattern():
    field = prepare_blank_cube()
    channels = np.arange(RED.size)
    blended_line = evaluate_gaussian(channels, np.argmax(BLANK_SKY), 1)
    free_line = evaluate_gaussian(channels, 20 + np.argmin(BLANK_SKY[20:-20]), 1)
    source = 200 * (blended_line + free_line)
    error = np.full(RED.size, 0.5)
    mean = BLANK_SKY + np.random.default_rng(0).normal(0, error)
    patterns = source[None] / 2
    expected = _fit_lines_with_sources(field, mean, error, patterns)
    airglow = _fit_lines_with_sources(field, mean + source, error, patterns)
    assert abs((airglow - expected)[source > 1].sum()) < 0.05 * source.sum()
