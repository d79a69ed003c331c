"""The mean spectrum and the learned priors, against the simulated sky."""

import numpy as np

from skyaffiliate.fitting.priors import compute_mean_spectrum

from ..helpers import compute_rms
from .helpers import train_on_fibres


def test_mean_spectrum_ignores_cosmic_rays_and_gaps():
    overview = train_on_fibres()[1].overview
    random = np.random.default_rng(0)
    flux = overview.median_spectrum + overview.noise * random.normal(size=(100, 1240))
    flux += 100 * overview.scatter * (random.random(flux.shape) < 0.001)
    flux[random.random(flux.shape) < 0.05] = np.nan
    mean, error = compute_mean_spectrum(np.asfortranarray(flux, "f4"), overview)
    assert 0.9 < compute_rms((mean - overview.median_spectrum) / error) < 1.3


def test_priors_have_the_variance_of_the_true_sky():
    scene, field, result = train_on_fibres()
    selection = result.fitter.selection
    sigma = field.overview.noise[selection.channels]
    terms = selection.filter_high_pass(np.vstack([result.terms.flux, result.terms.shape]))
    deviations = selection.filter_high_pass(scene.sky - scene.sky.mean(axis=0))
    ratio = np.sum(np.square(terms / sigma)) / np.sum(np.square(deviations / sigma).mean(axis=0))
    assert 0.6 < ratio < 1.6
