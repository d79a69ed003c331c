"""The windows that a fit uses, and their continuum filter."""

import numpy as np

from skyaffiliate.fitting.window_selection import WindowSelection

from .helpers import train_on_fibres


def test_one_ignored_channel_excludes_its_window_only():
    overview = train_on_fibres()[1].overview
    channel = np.argmax(overview.lines)
    is_ignored = np.arange(overview.lines.size) == channel
    before = WindowSelection.from_overview(overview, np.zeros_like(is_ignored))
    after = WindowSelection.from_overview(overview, is_ignored)
    excluded = np.setdiff1d(before.windows[before.is_fitted], after.windows[after.is_fitted])
    assert excluded.tolist() == [overview.windows.window_index[channel]]


def test_variance_of_window_sums_matches_simulated_noise():
    _, field, result = train_on_fibres()
    selection, sigma = result.fitter.selection, field.overview.noise
    noise = sigma * np.random.default_rng(0).normal(size=(4000, sigma.size))
    sums = selection.sum_windows(selection.filter_high_pass(noise))
    np.testing.assert_allclose(sums.var(axis=0), selection.sum_noise_variance, rtol=0.12)
