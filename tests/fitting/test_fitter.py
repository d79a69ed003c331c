"""The robust fit of single spectra."""

import numpy as np

from skyaffiliate.fitting import fit_priors

from ..helpers import get_fibre_scene
from .helpers import prepare_scene


def test_fit_is_continuous_from_an_ordinary_to_a_broken_fibre():
    result = fit_priors(prepare_scene(get_fibre_scene(seed=0)))
    fitter, throughput = result.fitter, np.linspace(0.3, 1, 701, dtype="f4")[:, None]
    spectra = np.asfortranarray((throughput - 1) * result.mean)
    fit = fitter.fit(spectra.copy(order="F"), np.zeros(len(spectra), bool))
    sky = np.outer(fit.throughput_change, fitter.setup.scalable_sky)
    sky += fit.flux_coefficients @ fitter.flux.terms
    fitted_throughput = 1 + sky @ result.mean / (result.mean @ result.mean)
    assert np.abs(np.diff(fitted_throughput)).max() < 0.01
    np.testing.assert_allclose(fitted_throughput, throughput[:, 0], atol=0.02)
    assert fit.throughput_weights[0] < 0.01
    assert fit.throughput_weights[-1] == 1
