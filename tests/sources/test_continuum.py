"""Sources in the white light of a frame, above a background that is not flat."""

import numpy as np
import pytest

from skyaffiliate.sources.continuum import find_row_sources

from ..helpers import evaluate_gaussian

ROWS = np.arange(200)
BACKGROUNDS = {"flat": 0 * ROWS, "slope": 0.3 * ROWS, "step": 80.0 * (ROWS > 123)}


def find_sources(light, seed=0, has_sky=True):
    white = light + np.random.default_rng(seed).normal(size=ROWS.size)
    return find_row_sources(white[:, None], 1.0, 3.0, positions=None, has_sky=has_sky)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("background", BACKGROUNDS)
def test_a_star_is_found_and_the_background_is_not(background, seed):
    sources = find_sources(BACKGROUNDS[background] + 30 * evaluate_gaussian(ROWS, 50, 2), seed)
    is_masked = sources.distance[:, 0] < 1
    assert is_masked[46:55].all()
    assert is_masked.mean() < 0.3
    assert sources.has_blank_sky


def test_a_broad_galaxy_is_no_background():
    sources = find_sources(15 * evaluate_gaussian(ROWS, 100, 15))
    assert (sources.distance[75:126] < 1).all()


def test_a_galaxy_that_fills_a_subtracted_slit_leaves_no_blank_sky():
    assert not find_sources(800 * evaluate_gaussian(ROWS, 80, 60), has_sky=False).has_blank_sky
