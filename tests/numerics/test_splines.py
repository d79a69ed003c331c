"""The spline fit against SciPy."""

import numpy as np
from scipy import interpolate

from skyaffiliate.numerics import splines


def test_spline_matches_scipy_and_recovers_a_slit_term():
    rng = np.random.default_rng(0)
    wavelength = np.arange(100.0) + rng.uniform(0, 1, (8, 1))
    knots, flux = np.linspace(0, 100, 41), np.sin(wavelength / 5) + rng.normal(0, 0.1, (8, 100))
    fit = splines.SplineFit(wavelength, knots, np.ones((8, 1)))
    values, model = fit.solve(flux, np.ones_like(flux))
    order = np.argsort(wavelength.ravel())
    expected = interpolate.make_lsq_spline(
        wavelength.ravel()[order], flux.ravel()[order], fit.knot_vector
    )(wavelength)
    np.testing.assert_allclose(model, expected, atol=1e-3)
    np.testing.assert_allclose(
        splines.evaluate_splines(knots, values, wavelength)[0], expected, atol=1e-3
    )
    position = np.linspace(-1, 1, 8)[:, None]
    fit = splines.SplineFit(wavelength, knots, np.hstack([position**0, position]))
    values, _ = fit.solve(
        np.sin(wavelength / 5) + position * np.cos(wavelength / 9), np.ones_like(flux)
    )
    np.testing.assert_allclose(values[1], np.cos(knots / 9), atol=5e-3)
