"""The flux terms and the shape terms."""

import numpy as np
from scipy import ndimage

from skyaffiliate.fitting.basis import BasisSpectra, build_shape_basis
from skyaffiliate.numerics.lines import FWHM_PER_SIGMA

from ..helpers import compute_rms
from .helpers import train_on_fibres


def test_split_is_complete_and_shapes_have_no_window_flux():
    overview = train_on_fibres()[1].overview
    components = np.random.default_rng(0).normal(size=(3, overview.lines.size))
    terms = BasisSpectra.split(components, overview)
    np.testing.assert_allclose(terms.flux + terms.shape, components, atol=1e-5)
    window_sums = overview.windows.reduce_sum(terms.shape * overview.valid_channels)
    assert np.abs(window_sums).max() < 1e-4


def test_shape_terms_span_a_broadening_of_ten_per_cent():
    overview = train_on_fibres()[1].overview
    added_sigma = np.sqrt(1.1**2 - 1) * overview.line_width / FWHM_PER_SIGMA
    change = ndimage.gaussian_filter1d(overview.lines, added_sigma) - overview.lines
    terms = build_shape_basis(overview).terms.astype(float)
    fitted = np.linalg.lstsq(terms.T, change)[0] @ terms
    assert compute_rms(change - fitted) < 0.05 * compute_rms(change)
