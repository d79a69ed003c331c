"""The simulator does what its documentation says."""

import numpy as np
import pytest

from skyaffiliate.simulate import Airglow, muse_like
from skyaffiliate.simulate.airglow import Spectrograph

from ..helpers import RED, compute_rms, get_cube_scene


def test_a_line_has_its_flux_centre_and_width():
    grid = 7000 + 0.25 * np.arange(200)
    errors = np.zeros((4, 3, 1), "f4")
    errors[:3, 0, 0] = np.array([0.3, 0.1, 0.05]) / 0.873
    line = Spectrograph(Airglow(np.array([7025.0]), np.array([8.0]), np.zeros(1, int)), grid, 2.355)
    profile = line.compute_sky(errors, np.ones((1, 1), "f4"))[:, 0] / 1.05 - 1
    centre = np.average(grid, weights=profile)
    assert profile.sum() * 0.25 == pytest.approx(8, rel=1e-3)
    assert centre == pytest.approx(7025.3, abs=0.005)
    assert np.sqrt(np.average((grid - centre) ** 2, weights=profile)) == pytest.approx(
        1.1, abs=0.01
    )


def test_table_has_the_known_lines_in_air():
    airglow = Airglow.paranal()
    strongest = airglow.wavelength[airglow.width > 100]
    assert all(np.abs(strongest - known).min() < 0.05 for known in (5577.34, 6300.30))


@pytest.mark.parametrize("correlated", [False, True])
def test_noise_matches_the_variance(correlated):
    scene = get_cube_scene(density=1.0, correlated_noise=correlated)
    z = (scene.flux - scene.sky - scene.source) / np.sqrt(scene.variance)
    assert compute_rms(z) == pytest.approx(1, abs=0.01)
    assert np.mean(z[:, 1:] * z[:, :-1]) == pytest.approx(0.37 * correlated, abs=0.01)
    assert all(scene.source[line.region].sum() >= 0.999 * line.flux for line in scene.lines)


def test_seed_fixes_the_scene():
    first, again, other = (muse_like((8, 8), wavelength=RED, seed=seed).flux for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)
