"""The variance of residuals against that of a simulated frame."""

import numpy as np
import pytest

from skyaffiliate.fitting import fit_priors
from skyaffiliate.fitting.variance_check import measure_residual_variance

from ..helpers import get_fibre_scene, replace_flux
from .helpers import prepare_scene


@pytest.mark.parametrize("line_error", [0, 0.05])
def test_variation_that_no_term_describes_is_missed_and_not_noise(line_error):
    scene = get_fibre_scene(100, 80, seed=0)
    lines = (scene.sky - np.median(scene.sky)).clip(0)
    variation = line_error * lines * np.random.default_rng(0).normal(size=lines.shape)
    field = prepare_scene(replace_flux(scene, scene.flux + variation))
    result = fit_priors(field)
    variance = measure_residual_variance(result.training, result.fitter, result.fit)
    channels = result.fitter.selection.channels
    scale = field.spectra.encoding.scale**2
    true_noise = np.median(scene.variance[scene.is_sky], axis=0)[channels] / scale
    true_missed = np.mean(variation**2, axis=0)[channels] / scale
    assert np.quantile(np.abs(variance.channel_noise / true_noise - 1), 0.95) < 0.25
    total = (variance.channel_noise + variance.channel_missed).sum()
    assert total == pytest.approx((true_noise + true_missed).sum(), rel=0.3)
