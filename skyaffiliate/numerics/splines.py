"""One cubic spline in wavelength, times a polynomial along the slit, through many spectra."""

from itertools import product

import numpy as np
lazy from scipy import interpolate, linalg

from .arrays import fill_nan

DEGREE = 3
ORDER = DEGREE + 1  # the number of B-splines that are non-zero at a wavelength
GAP_PENALTY = 1e-4  # on first differences, relative to a weak knot's weight; matters only in gaps


class SplineFit:
    """Least squares for spectra on the given grids, solved as one banded system.

    Parameters
    ----------
    wavelength : ndarray
        One row for all spectra, or one for each.
    knots : ndarray
        The spline is the not-a-knot one through its values at these wavelengths.
    terms : ndarray, (spectra, terms)
        Each spectrum's multiplier for each of the splines that are fitted together.
    """

    def __init__(self, wavelength: np.ndarray, knots: np.ndarray, terms: np.ndarray) -> None:
        self.wavelength = wavelength
        self.knots = knots
        self.terms = terms
        self.knot_vector = np.r_[[knots[0]] * ORDER, knots[2:-2], [knots[-1]] * ORDER]
        samples = wavelength.ravel().clip(knots[0], knots[-1])
        self.design = interpolate.BSpline.design_matrix(samples, self.knot_vector, DEGREE)
        # The non-zero entries of each row of the design matrix, and the column of the first.
        self._entries = self.design.data.reshape(-1, ORDER).T
        self._first_column = self.design.indices[::ORDER]

    def _reduce_spectra(self, values: np.ndarray, factor: np.ndarray) -> np.ndarray:
        """Multiply each spectrum by its factor, and add up those that share a grid."""
        return factor @ values if self.wavelength.ndim == 1 else (values * factor[:, None]).ravel()

    def _build_normal_bands(self, weights: np.ndarray) -> np.ndarray:
        """Return the lower (diagonals, knots, terms) bands of the normal matrix."""
        knot_count = self.knots.size
        term_count = self.terms.shape[1]
        bands = np.zeros((ORDER * term_count, knot_count, term_count))
        for a, b in product(range(term_count), repeat=2):
            moment = self._reduce_spectra(weights, self.terms[:, a] * self.terms[:, b])
            for i, j in product(range(ORDER), repeat=2):
                diagonal = (j - i) * term_count + b - a
                if diagonal >= 0:
                    products = moment * self._entries[i] * self._entries[j]
                    bands[diagonal, :, a] += np.bincount(
                        self._first_column + i, products, knot_count
                    )

        # A weak penalty on the differences of adjacent coefficients interpolates gaps in the data.
        knot_weights = bands[0, :, 0]
        has_data = knot_weights > 0
        low_weight = np.quantile(knot_weights[has_data], 0.1)
        penalty = GAP_PENALTY * np.minimum(low_weight, np.where(has_data, knot_weights, np.inf))
        min_penalty = 1e-9 * knot_weights[has_data].mean()
        penalty = np.minimum(penalty[1:], penalty[:-1])[:, None] + min_penalty
        bands[0, 1:] += penalty
        bands[0, :-1] += penalty
        bands[term_count, :-1] -= penalty
        return bands

    def solve(self, flux: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (terms, knots) values of the splines, and the model of each spectrum."""
        weighted_flux = weights * fill_nan(flux)
        projection = np.column_stack(
            [self.design.T @ self._reduce_spectra(weighted_flux, term) for term in self.terms.T]
        )
        bands = self._build_normal_bands(weights)
        solution = linalg.solveh_banded(
            bands.reshape(len(bands), -1), projection.ravel(), lower=True
        )
        coefficients = solution.reshape(projection.shape)
        sample_values = (self.design @ coefficients).reshape(*self.wavelength.shape, -1)
        knot_values = interpolate.BSpline(self.knot_vector, coefficients, DEGREE)(self.knots).T
        return knot_values, np.sum(sample_values * self.terms[:, None], axis=-1)


def evaluate_splines(knots: np.ndarray, values: np.ndarray, wavelength: np.ndarray) -> np.ndarray:
    """Return each spline of `SplineFit.solve` at ``wavelength``, as (terms, *wavelength.shape)."""
    spline = interpolate.make_interp_spline(knots, values, DEGREE, axis=1)
    return spline(wavelength.clip(knots[0], knots[-1])).astype(np.float32)
