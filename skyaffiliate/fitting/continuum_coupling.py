"""How far the sky's continuum follows the throughput that its lines show."""

import numpy as np

from ..numerics import robust
from .field import Field
from .fitter import FitResult, Fitter
from .training import TrainingSample

PRIOR_SIGMA = 0.5  # of the coupling, about 1 if the sky is present and about 0 if it is subtracted
CLIP_SIGMA = 3  # at which outliers are clipped in a covariance
COVARIANCE_SIGMA = 2  # by which that is lowered, so that noise gives none


def measure_throughput_scatter(field: Field) -> float:
    """Return the scatter of the blank spectra's throughput that lines and continuum agree on.

    It is the square root of their covariance, less its error. The lines alone cannot show it if
    there is only one, since that may as well vary for another reason.
    """
    overview, detection, index = field.overview, field.detection, field.sources.sky_index
    level = overview.average_continuum(overview.median_spectrum)
    if detection is None or field.sources.filled or not overview.has_sky_lines or level <= 0:
        return 0.0
    values = np.column_stack(
        [detection.throughput.values.flat[index], detection.colours[0].flat[index] / level]
    )
    values = values[np.isfinite(values).all(axis=1)]
    if not len(values):
        return 0.0
    values -= robust.compute_median(values)
    scatter = robust.compute_rms(values)
    values = values.clip(-CLIP_SIGMA * scatter, CLIP_SIGMA * scatter)
    error = COVARIANCE_SIGMA * scatter.prod() / np.sqrt(len(values))
    # A continuum that varies more than the lines do has other causes as well.
    return float(np.sqrt(np.clip(values.prod(axis=1).mean() - error, 0, scatter[0] ** 2)))


def fit_continuum_coupling(
    sample: TrainingSample,
    fitter: Fitter,
    fit: FitResult,
    *,
    mean: np.ndarray,
    continuum_terms: np.ndarray,
    expected_change: float,
    is_cube: bool,
) -> float:
    """Return the change of the coupling that the blank spectra call for.

    With ``x`` the white light that full coupling would add to a spectrum, and ``y`` the white
    light that the fit leaves, this is the posterior mean of the slope in ``y = slope * x + noise``.

    Parameters
    ----------
    sample : TrainingSample
    fitter, fit
        The fit of ``sample``.
    mean : ndarray
        The spectrum that was subtracted before it.
    continuum_terms : ndarray, (flux terms, channels)
        The continuum that each flux term has at a coupling of 1.
    expected_change : float
        The mean of the slope's prior.
    is_cube : bool
    """
    overview, selection = fitter.setup.overview, fitter.selection
    white_weights = overview.continuum_weights / overview.continuum_weights.sum()
    white_terms = fitter.flux.rotation @ (continuum_terms @ white_weights)
    is_blank = sample.is_sky & ~sample.is_source
    weights = fit.throughput_weights[is_blank]
    coefficients = fit.flux_coefficients[is_blank]
    x = coefficients @ white_terms
    if not x.any():
        return 0.0
    y = np.nan_to_num(robust.compute_mean((sample.flux - mean).T, white_weights))[is_blank]
    y -= coefficients @ (fitter.flux.terms @ white_weights)
    if not is_cube:
        # The trend along a slit is fitted later, and would only hide the coupling here.
        x, y = (np.diff(values) / np.sqrt(2) for values in (x, y))
        weights = np.minimum(weights[1:], weights[:-1])
    if weights.sum() <= 2:
        return 0.0
    x, y = ((values - np.average(values, weights=weights)) * np.sqrt(weights) for values in (x, y))
    residual = y - x * (x @ y) / (x @ x + 1e-300)
    variance = max(residual @ residual / (weights.sum() - 2), overview.white_noise**2)

    # Noise in the continuum lowers the lines that are measured above it, so x and y covary.
    white_covariance = selection.filter_high_pass((overview.noise**2 * white_weights)[None])
    white_covariance = selection.sum_windows(white_covariance) / fitter.flux_sigma
    solve = fitter.flux.build_solver(np.ones_like(white_covariance))
    covariance = solve(white_covariance)[0] @ white_terms * (1 + 2 * fitter.variance.correlation)
    projection = (x @ y - weights.sum() * covariance) / variance
    precision = x @ x / variance + PRIOR_SIGMA**-2
    return float((projection + expected_change / PRIOR_SIGMA**2) / precision)
