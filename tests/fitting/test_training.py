"""The sample from which the priors are learned."""

import numpy as np

from skyaffiliate.fitting.training import MIN_FAINT_COUNT, TrainingSample

from .helpers import train_on_fibres


def test_sample_without_sources_holds_the_sky_fibres():
    scene, field, _ = train_on_fibres()
    sample = TrainingSample.from_field(field, 1000, 0)
    np.testing.assert_array_equal(sample.index, np.flatnonzero(scene.is_sky))
    np.testing.assert_allclose(sample.flux, scene.flux[scene.is_sky], rtol=1e-6)


def test_subset_of_objects_gains_sky_spectra():
    scene, _, result = train_on_fibres()
    subset = result.training.select_subset(np.flatnonzero(~scene.is_sky)[:5])
    assert np.count_nonzero(subset.is_source) == 5
    assert np.count_nonzero(subset.is_sky) == MIN_FAINT_COUNT
