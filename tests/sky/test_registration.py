"""Registration of the catalogue to spectra of known shift and width."""

import numpy as np
import pytest

from skyaffiliate.numerics.grids import convert_air_to_vacuum
from skyaffiliate.sky.registration import register_catalogue

from ..helpers import RED, compute_rms, get_cube_scene
from .helpers import render_catalogue


@pytest.mark.parametrize(("shift", "width"), [(0, 2.0), (-1.7, 2.5), (4.3, 3.0), (-8.5, 4.5)])
def test_registration_recovers_shift_and_width(shift, width):
    truth = render_catalogue(shift, width) * np.linspace(0.7, 1.3, RED.size)
    noise = np.random.default_rng(0).normal(size=RED.size)
    registration = register_catalogue(RED, truth + noise, np.ones(RED.size))
    assert registration.shift == pytest.approx(shift, abs=0.05)
    assert registration.width == pytest.approx(width, rel=0.04)
    assert registration.correlation > 0.9
    assert compute_rms(registration.model - truth) < 0.1 * compute_rms(truth)


def test_registration_ignores_channels_without_data():
    height, noise = render_catalogue(1.4, 2.5), np.ones(RED.size)
    height[300:400], noise[300:400] = 0, np.nan
    registration = register_catalogue(RED, height, noise)
    assert registration.shift == pytest.approx(1.4, abs=0.05)
    assert not registration.model[300:400].any()


def test_registration_recovers_the_air_shift_of_a_measured_sky():
    scene = get_cube_scene((20, 22), seed=0)
    sky = scene.sky.mean(axis=(1, 2))
    registration = register_catalogue(RED, sky - np.quantile(sky, 0.2), np.ones(RED.size))
    assert registration.shift == pytest.approx(
        np.mean(RED - convert_air_to_vacuum(RED)) / 1.25, abs=0.15
    )
    assert registration.width == pytest.approx(2.5 / 1.25, rel=0.1)


@pytest.mark.parametrize("n", [200, 800])
def test_registration_does_not_match_noise(n):
    noise = np.random.default_rng(0).normal(size=(10, n))
    assert [register_catalogue(RED[:n], row, np.ones(n)) for row in noise] == [None] * 10


def test_registration_does_not_match_other_lines():
    assert register_catalogue(RED, render_catalogue(0, 2.5)[::-1], np.ones(RED.size)) is None
    assert register_catalogue(RED, np.zeros(RED.size), np.ones(RED.size)) is None
    assert register_catalogue(RED + 30000, render_catalogue(0, 2.5), np.ones(RED.size)) is None
