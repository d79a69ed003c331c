"""What the priors are learned from."""

from dataclasses import replace

import numpy as np

from skyaffiliate.fitting.observations import extract_window_fluxes

from .helpers import train_on_fibres


def test_lines_that_sources_share_do_not_reach_the_priors():
    result = train_on_fibres()[2]
    fitter, sample = result.fitter, result.training
    fit = replace(result.fit, flux_weights=np.ones_like(result.fit.flux_weights))
    line_flux = sample.is_source * (1 + sample.brightness / sample.brightness.max())
    with_lines = replace(fit, window_sums=fit.window_sums + np.outer(line_flux, fitter.flux_sigma))
    before, after = (extract_window_fluxes(fitter, x, sample).values for x in (fit, with_lines))
    assert np.abs((after - before) / fitter.flux_sigma).max() < 1e-3
