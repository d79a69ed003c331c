"""Model-averaged regression on spatial trends."""

import numpy as np
import pytest

from skyaffiliate.numerics.trends import fit_trend, fit_wings

from ..helpers import compute_rms, mark_expected_failure

POSITION = np.linspace(-1, 1, 120)
ROWS = np.arange(1, 120, 4)
NOISE = np.random.default_rng(0).normal(size=(100, ROWS.size))


def fit_values(y):
    return fit_trend(y, ROWS, row_count=POSITION.size)


def test_noise_gives_a_trend_below_the_error_of_the_mean():
    assert compute_rms([fit_values(noise) for noise in NOISE]) < 0.5 / np.sqrt(ROWS.size)


STEP = 3 * np.sign(POSITION)
STEP_POSITION = mark_expected_failure("nothing shows where a step lies between two fitted rows")


def compute_errors(truth):
    fits = np.array([fit_values(truth[ROWS] + noise) for noise in NOISE[:20]])
    return fits - truth + truth[ROWS].mean()


@pytest.mark.parametrize(
    "truth", [5 * POSITION, pytest.param(STEP, marks=STEP_POSITION)], ids=["slope", "step"]
)
def test_clear_trend_is_recovered(truth):
    errors = compute_errors(truth)
    assert compute_rms(errors) < 0.3


def test_step_is_recovered_outside_its_gap():
    assert compute_rms(compute_errors(STEP)[:, np.r_[:58, 61:120]]) < 0.3


def test_trend_is_continuous_through_the_detection_limit():
    slopes = np.arange(0, 3, 0.01)
    fits = np.array([fit_values(slope * POSITION[ROWS] + NOISE[0]) for slope in slopes])
    assert np.abs(np.diff(fits, axis=0)).max() < 0.05


def test_constant_values_and_too_few_rows_give_zero():
    assert not fit_values(np.ones(ROWS.size)).any()
    assert not fit_trend(np.arange(4.0), ROWS[:4], row_count=POSITION.size).any()


@pytest.mark.parametrize("edges", [(37, 120), (90, 120), (50, 81)], ids=["early", "late", "two"])
def test_steps_are_found_at_any_row(edges):
    rows = np.arange(120)
    truth = 8.0 * ((rows >= edges[0]) & (rows < edges[1]))
    y = truth + np.random.default_rng(1).normal(size=rows.size)
    assert np.abs(fit_trend(y, rows, row_count=120) - truth + truth.mean()).max() < 1


def test_an_outlier_beside_a_gap_bends_no_curve():
    rows = np.r_[0:11, 48:53]
    y = NOISE[0, : rows.size] - 100 * (rows == 10)
    assert np.abs(fit_trend(y, rows, row_count=53)).max() < 1


def test_trend_levels_off_far_from_the_fitted_rows():
    rows = np.arange(20)
    trend = fit_trend(5.0 * rows + NOISE[0, :20], rows, row_count=200, is_curved=False)
    assert trend[19] - trend[0] == pytest.approx(95, abs=2)
    assert np.ptp(trend[40:]) < 1e-9


def test_a_curve_does_not_diverge_beyond_the_fitted_rows():
    rows = np.arange(120)
    trend = fit_trend(50 * np.sin(rows / 15) + np.resize(NOISE, 120), rows, row_count=200)
    assert np.abs(trend).max() < 60


def test_a_deficit_around_a_source_is_no_wing():
    rows = np.r_[:60, 80:200]
    deficit = -1000 / (1 + np.square((rows - 70) / 3))
    assert not fit_wings(
        deficit + np.resize(NOISE, rows.size), rows, 1.0 * (np.arange(200) == 70)
    ).any()


def test_wings_are_told_from_a_slope():
    all_rows = np.arange(200)
    star = 1000 / (1 + np.square((all_rows - 70) / 3))
    is_masked = np.abs(all_rows - 70) < 15
    rows = all_rows[~is_masked]
    y = (star + 0.1 * all_rows)[rows] + np.random.default_rng(0).normal(size=rows.size)
    assert compute_rms(fit_wings(y, rows, star * is_masked) - star[rows]) < 0.15 * compute_rms(
        star[rows]
    )


@pytest.mark.parametrize("seed", range(3))
def test_slopes_beside_a_wide_gap_make_no_bump_in_it(seed):
    rows = np.r_[0:135, 500:1000]
    wings = np.exp(-np.abs(rows - np.where(rows < 300, 135, 500)) / 40)
    y = wings + 0.1 * np.random.default_rng(seed).standard_normal(rows.size)
    trend = fit_trend(y, rows, row_count=1000, has_steps=False)
    assert trend[135:500].max() < trend[rows].max() + 0.2
