"""The skies of the training spectra, without what their sources add."""

from dataclasses import dataclass

import numpy as np

from ..numerics.arrays import multiply_fortran
from .fitter import FitResult, Fitter
from .training import TrainingSample

MAX_WEIGHT_RATIO = 1.5  # of a window over its spectrum; bounds the noise that a rescaling adds


@dataclass(frozen=True, eq=False)
class Observations:
    """The skies of the training spectra, with the model in place of their outliers.

    Attributes
    ----------
    values : ndarray, (spectra, samples)
        In flux units.
    precisions : ndarray, (spectra,)
        The weight of each spectrum as a whole.
    source_mean : ndarray, (samples,)
        The mean of the sources' rows, which has been removed from them.
    """

    values: np.ndarray
    precisions: np.ndarray
    source_mean: np.ndarray


def _remove_source_trends(
    values: np.ndarray, precisions: np.ndarray, sample: TrainingSample
) -> Observations:
    """Remove from the sources' rows their mean, and what is proportional to their brightness.

    The first holds the noise of the mean sky and any line that the sources share. The second is
    their own features. Neither is variation of the sky, so neither may teach the priors.
    """
    rows = np.flatnonzero(sample.is_source)
    if not rows.size:
        return Observations(values, precisions, np.zeros(values.shape[1], np.float32))
    weights = precisions[rows] / precisions[rows].sum()
    mean = weights @ values[rows]
    brightness = sample.brightness[rows] - weights @ sample.brightness[rows]
    slope = (weights * brightness) @ values[rows] / (weights @ brightness**2 or 1)
    values[rows] -= mean + np.outer(brightness, slope)
    return Observations(values, precisions, mean)


def extract_window_fluxes(fitter: Fitter, fit: FitResult, sample: TrainingSample) -> Observations:
    """Return the window sums of the sample's skies."""
    precisions = np.maximum(fit.flux_weights @ fitter.flux.window_shares, 1e-12)
    model = fit.flux_coefficients @ fitter.flux.design * fitter.flux_sigma
    gain = np.minimum(fit.flux_weights / precisions[:, None], MAX_WEIGHT_RATIO)
    values = model + gain * (fit.window_sums - model)
    return _remove_source_trends(values, precisions, sample)


def extract_shapes(fitter: Fitter, fit: FitResult, sample: TrainingSample) -> Observations:
    """Return the sample's skies in the selected channels, without the flux terms."""
    precisions = np.maximum(fit.shape_weights @ fitter.shape.window_shares, 1e-12)
    gain = np.minimum(fit.shape_weights / precisions[:, None], MAX_WEIGHT_RATIO)
    values = fitter.selection.expand_windows(gain) * fit.residual
    values += multiply_fortran(fit.shape_coefficients, fitter.shape_model)
    values *= fitter.whitener.sigma
    return _remove_source_trends(values, precisions, sample)
