"""The correction of terms on differences of adjacent spectra."""

from dataclasses import replace

import numpy as np

from skyaffiliate.fitting import fit_priors
from skyaffiliate.fitting.term_correction import correct_terms, find_adjacent_pairs

from ..helpers import get_fibre_scene
from .helpers import prepare_scene


def test_pairs_are_adjacent_along_both_axes_of_a_cube():
    pairs = find_adjacent_pairs(np.array([0, 1, 3, 5, 7]), (3, 4))
    assert sorted(map(tuple, pairs.T.tolist())) == [(0, 1), (1, 3), (2, 4)]


def test_an_error_of_a_term_is_learned_but_a_smooth_source_is_not():
    result = fit_priors(prepare_scene(get_fibre_scene(100, 80, seed=0, continuum=3000.0)))
    fitter, fit, sample = result.fitter, result.fit, result.training
    overview = fitter.setup.overview
    channel = int(np.argmax(overview.lines))
    line = 10 * overview.noise[channel] * np.exp(-0.5 * ((np.arange(1240) - channel) / 2) ** 2)

    def measure_subtracted_fraction(amplitudes):
        flux = np.asfortranarray(sample.flux + np.outer(amplitudes, line), "f4")
        options = {"mean": result.mean, "field_shape": (100,)}
        before = correct_terms(sample, fitter, fit, **options)
        after = correct_terms(replace(sample, flux=flux), fitter, fit, **options)
        change = fit.flux_coefficients @ (after.flux - before.flux)
        change += fit.shape_coefficients @ (after.shape - before.shape)
        return amplitudes @ change @ line / (amplitudes @ amplitudes * (line @ line))

    # One step removes most of the error. The denoising leaves the rest for the next steps.
    assert 0.5 < measure_subtracted_fraction(fit.shape_coefficients[:, 0]) < 1
    assert abs(measure_subtracted_fraction(np.linspace(-1, 1, 100))) < 0.05
