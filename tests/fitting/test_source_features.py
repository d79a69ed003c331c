"""The features that sources share, in simulated spectra."""

import numpy as np
import pytest

from skyaffiliate.fitting.source_features import measure_source_features

from .helpers import train_on_fibres


@pytest.mark.parametrize("depth", [0, -0.3])
def test_depth_of_a_shared_absorption_line_is_measured(depth):
    _, field, result = train_on_fibres()
    overview, selection = field.overview, result.fitter.selection
    channels, random = selection.channels, np.random.default_rng(0)
    centre = np.argmax(overview.lines[channels])
    profile = np.exp(-0.5 * ((channels - channels[centre]) / 2) ** 2)
    sigma = overview.noise[channels]
    continuum = np.outer(random.uniform(0, 30 * sigma[centre], 200), np.ones(channels.size))
    high_pass = depth * profile * continuum + sigma * random.normal(size=continuum.shape)
    features = measure_source_features(
        high_pass, continuum, np.ones(200, bool), overview=overview, selection=selection
    )
    np.testing.assert_allclose(features.depth, depth * profile, atol=0.05)
