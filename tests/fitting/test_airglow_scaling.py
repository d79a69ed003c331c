"""The change of the airglow between two exposures."""

import numpy as np

from skyaffiliate.fitting.airglow_scaling import fit_airglow_change
from skyaffiliate.sky.decomposition import decompose_sky

from ..helpers import RED, compute_rms, evaluate_gaussian
from .fields import BLANK_SKY


def test_change_is_recovered_without_a_source_line_on_the_strongest_sky_line():
    noise = np.full(RED.size, 0.5, np.float32)
    valid = np.ones(RED.size, bool)
    reference = decompose_sky(BLANK_SKY, noise, valid, RED)
    expected = np.linspace(1.1, 1.15, RED.size) * reference.lines
    source = 300 * evaluate_gaussian(np.arange(RED.size), np.argmax(expected), 1)
    mean = 10 + expected + source + np.random.default_rng(0).normal(0, noise)
    scaled = fit_airglow_change(reference, factor=1.0, mean=mean, noise=noise, valid=valid)
    assert compute_rms(scaled.lines - expected) < 0.03 * compute_rms(reference.lines - expected)
    assert abs((scaled.lines - expected)[source > 1].sum()) < 0.02 * source.sum()
