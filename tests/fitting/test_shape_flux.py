"""The flux that shape terms move between windows, against refits without each guard."""

import numpy as np

from skyaffiliate.fitting.shape_flux import ShapeFluxCorrection

from .helpers import train_on_fibres


def test_correction_equals_a_refit_without_the_guard():
    fitter = train_on_fibres()[2].fitter
    selection, design = fitter.selection, fitter.shape.design.astype(float)
    line_count = selection.line_window_count
    # With no flux in the flux terms, they take back none of the moved flux.
    targets = np.zeros((fitter.flux.snr.size, line_count))
    correction = ShapeFluxCorrection.from_fitter(fitter, targets)
    y = np.random.default_rng(0).normal(size=design.shape[1])

    def solve_coefficients(is_used):
        used = design[:, is_used]
        return np.linalg.solve(np.eye(len(used)) + used @ used.T, used @ y[is_used])

    coefficients = solve_coefficients(np.ones(y.size, bool))
    expected = []
    for window in correction.windows:
        held_out = solve_coefficients(~np.isin(selection.window_index, selection.guard[window]))
        expected.append((held_out - coefficients) @ fitter.shape_flux[:, window])
    changes = (
        correction.matrix
        @ (y - coefficients @ design)[correction.channels]
        * fitter.whitener.inflation
    )
    assert correction.windows.size > 0
    np.testing.assert_allclose(changes, expected, atol=0.01 * np.abs(expected).max())
