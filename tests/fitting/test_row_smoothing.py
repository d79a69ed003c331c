"""Smoothing of coefficients along a slit."""

import numpy as np

from skyaffiliate.fitting.row_smoothing import smooth_along_rows
from skyaffiliate.fitting.tiling import build_row_tiling, build_single_tile

from ..helpers import compute_rms

TRUTH = 2**0.5 * np.sin(np.arange(100) / 20 + np.arange(3)[:, None])
MEASURED = (TRUTH + np.random.default_rng(0).normal(size=TRUTH.shape)) / 2
SINGLE_TILE = build_single_tile(100)


def smooth_rows(coefficients, tiling=SINGLE_TILE):
    return smooth_along_rows(coefficients, np.ones(3), np.ones(100), np.ones(100, bool), tiling)


def test_smoothing_lowers_the_error_of_a_smooth_function():
    assert compute_rms(smooth_rows(MEASURED).coefficients - TRUTH) < 0.5 * compute_rms(
        MEASURED - TRUTH
    )


def test_guarded_smooth_part_ignores_the_rows_around_it():
    tiling = build_row_tiling(100, np.arange(100))
    source = 0.3 * (np.abs(np.arange(100) - 50) <= 2)
    changes = [
        (
            smooth_rows(MEASURED + source, item).smooth_part
            - smooth_rows(MEASURED, item).smooth_part
        )[:, 50]
        for item in (SINGLE_TILE, tiling)
    ]
    assert compute_rms(changes[1]) < 0.2 * compute_rms(changes[0])


def test_smoothing_is_continuous():
    perturbation = 1e-3 * np.random.default_rng(1).normal(size=TRUTH.shape)
    change = smooth_rows(MEASURED + perturbation).coefficients - smooth_rows(MEASURED).coefficients
    assert compute_rms(change) < compute_rms(perturbation)
