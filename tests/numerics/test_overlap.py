"""Exact overlaps of cells with a grid."""

import numpy as np
import pytest

from skyaffiliate.numerics import overlap


@pytest.mark.parametrize("seed", range(5))
def test_cells_keep_their_area_and_tile_the_pixels(seed):
    rng = np.random.default_rng(seed)
    matrix = rng.normal(0, 0.3, (2, 2)) + rng.choice([-1, 1]) * np.diag(rng.uniform(0.8, 2, 2))
    corners = 30 + np.tensordot(matrix, np.indices((13, 13)) - 6, 1)
    areas = overlap.compute_cell_overlaps(corners, (60, 60))
    np.testing.assert_allclose(areas.sum(axis=0), abs(np.linalg.det(matrix)), rtol=1e-3)
    assert areas.sum(axis=1).reshape(60, 60)[30, 30] == pytest.approx(1, abs=1e-3)
    assert areas.sum(axis=1).max() < 1 + 1e-3


def test_square_turned_by_45_degrees():
    corners = 1 + np.array([[[-1, 0], [0, 1]], [[0, 1], [-1, 0]]])
    areas = overlap.compute_cell_overlaps(corners.astype(float), (3, 3)).toarray().reshape(3, 3)
    np.testing.assert_allclose(areas, [[0, 0.25, 0], [0.25, 1, 0.25], [0, 0.25, 0]], atol=1e-6)


def test_intervals_shifted_by_half_have_a_correlation_factor_of_two():
    fractions = overlap.compute_interval_overlaps(np.arange(4.0) + 0.5, np.arange(5.0))
    np.testing.assert_allclose(fractions.sum(axis=1), [0.5, 1, 1, 0.5])
    assert overlap.compute_correlation_factor(fractions) == pytest.approx(2)
