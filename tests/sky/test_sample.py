"""The shared sample."""

import numpy as np

from skyaffiliate.core.blocks import Stored
from skyaffiliate.core.spectra import Spectra
from skyaffiliate.sky.sample import SAMPLE_SIZE, sample_spectra

FLUX = np.random.default_rng(0).normal(10, 1, (70, 60, 12)).astype("f4")
SPECTRA = Spectra(Stored(FLUX), 7000.0 + np.arange(12))
ALL_INDICES = np.arange(SPECTRA.n_spectra)


def test_sample_is_bounded_and_holds_candidates_and_others():
    sample = sample_spectra(SPECTRA, ALL_INDICES[:3000])
    assert 0.75 * SAMPLE_SIZE < np.count_nonzero(sample.index < 3000) <= SAMPLE_SIZE
    assert 200 < np.count_nonzero(sample.index >= 3000) <= 300
    np.testing.assert_array_equal(sample.flux, FLUX.reshape(-1, 12)[sample.index])


def test_rows_are_copies():
    sample = sample_spectra(SPECTRA, ALL_INDICES)
    sample.read_flux(sample.index)[:] = 0
    np.testing.assert_array_equal(sample.flux, FLUX.reshape(-1, 12)[sample.index])


def test_masking_one_spectrum_leaves_the_rest_of_a_selection():
    sample = sample_spectra(SPECTRA, ALL_INDICES)
    before = sample.select_indices(ALL_INDICES, 200, 4)
    after = sample.select_indices(np.setdiff1d(ALL_INDICES, before[5]), 200, 4)
    np.testing.assert_array_equal(after, np.delete(before, 5))


def test_sample_is_extended_to_spectra_that_it_lacks():
    sample = sample_spectra(SPECTRA, ALL_INDICES)
    required = np.setdiff1d(ALL_INDICES, sample.index)[:30]
    assert np.isin(required, sample.ensure_count(required, 200).index).all()
    assert sample.ensure_count(ALL_INDICES, 200) is sample
