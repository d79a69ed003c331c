"""The error of the subtracted sky, and its effect on the variance of the cleaned data."""

from dataclasses import dataclass

import numpy as np

from ..core.estimate import Table
from ..numerics import robust
from .field import Field
from .fitter import Fitter
from .prediction import PredictionErrors

CONTINUUM_SAMPLE_SIZE = 100  # blank spectra; they measure a scatter to 7 %


@dataclass(frozen=True, eq=False)
class SkyUncertainty:
    """Variances, in units of the noise's.

    Attributes
    ----------
    variance_ratio : Table
        That of the cleaned data.
    sky_variance : ndarray
        That of the sky of a faint spectrum.
    """

    variance_ratio: Table
    sky_variance: np.ndarray


def measure_continuum_error(field: Field, sky: Table, blank_index: np.ndarray) -> float:
    """Return the rms error of the sky's continuum, which stripes and spatial trends have left.

    It is the scatter of the blank spectra's white light, less their noise.
    """
    overview = field.overview
    index = field.sample.select_indices(blank_index, CONTINUUM_SAMPLE_SIZE)
    residuals = field.sample.read_flux(index, field.inputs.throughput) - sky(index)
    level = robust.compute_mean(overview.continuum()(residuals).T, overview.continuum_weights)
    scatter = robust.compute_rms(level - robust.compute_median(level))
    return float(np.sqrt(np.fmax(scatter**2 - overview.white_noise**2, 0)))


def compute_uncertainty(
    fitter: Fitter, errors: PredictionErrors, mean_error: np.ndarray, precision: np.ndarray
) -> SkyUncertainty:
    """Return ``(noise + V_shape + V_flux + V_missed + V_mean - 2 K) / noise`` in each channel.

    ``K`` is the covariance of the fitted shapes with the noise: ``V_shape`` in the fitted channels,
    and zero in the others. ``V_missed`` and ``V_mean`` are the same in all spectra, so they are
    weighted by each one's ``precision``: they matter less beside the noise of a bright source.
    """
    selection, variance = fitter.selection, fitter.variance
    channels, window_index = selection.channels, selection.window_index
    noise_variance = fitter.setup.overview.noise**2
    # The residuals show the noise better than the raw spectra, which also hold the sky's variation.
    noise_scale = (
        np.median(variance.channel_noise / noise_variance[channels]) if channels.size else 1
    )
    noise_variance = noise_scale * noise_variance

    shape_variance = (errors.absorbed_noise / fitter.shape.snr**2) @ np.square(fitter.shape.terms)
    covariance = np.zeros_like(shape_variance)
    fitted_channels = channels[selection.is_fitted_channel]
    # The fit absorbs noise and missed variation alike, but only the first lowers the variance.
    noise_share = variance.channel_noise / (variance.channel_noise + variance.channel_missed)
    covariance[fitted_channels] = (shape_variance[channels] * noise_share)[
        selection.is_fitted_channel
    ]

    term_variance = shape_variance + fitter.flux.dropped_variance + fitter.shape.dropped_variance
    flux_variance = np.zeros(selection.windows.size)
    flux_variance[: selection.line_window_count] = errors.flux_variance
    term_variance[channels] += flux_variance[window_index] * selection.profile**2

    common_variance = noise_scale * np.square(mean_error, dtype=float)
    missed = variance.channel_missed + variance.window_missed[window_index] * selection.profile**2
    common_variance[channels] += missed * selection.is_fitted_channel
    ratio = Table.of(
        precision.size,
        1 + (term_variance - 2 * covariance) / noise_variance,
        (precision[:, None], common_variance / noise_variance),
    )
    return SkyUncertainty(ratio, (term_variance + common_variance) / noise_variance)
