"""Checking the noise model on a fit's residuals, and measuring what the terms miss.

The variance of each residual is divided by 1 less its leverage. These variances are regressed on
the noise model and the squared line flux. A window keeps its own excess where that is significant.
"""

from dataclasses import dataclass

import numpy as np

from ..numerics import robust
from ..numerics.arrays import select_rows
from ..numerics.variance import fit_variance_components, shrink_variance_ratio
from .fitter import FitResult, Fitter
from .residual_variance import INITIAL_FEATURE_DEPTH, ResidualVariance
from .training import TrainingSample

MIN_RESIDUAL_FRACTION = 0.1  # of a sample's variance that a fit leaves; bounds 1 / (1 - leverage)
WINSORIZING_SIGMA = 5  # of a channel's residual, beyond which it is a cosmic ray
MIN_INLIER_WEIGHT = 0.3  # of the spectrum's median weight; a lower window holds a source's line
# The sources share a line if their median flux in its window exceeds this many sigma. It is far
# below the threshold of one spectrum, and above the noise of a mean sky from one fibre.
SHARED_LINE_SIGMA = 2
MIN_NOISE_SCALE = 0.1  # of the noise model's variance; noiseless data would otherwise give zero
MIN_WINDOW_NOISE = 0.7  # of that of independent channels; the continuum filter removes the rest
MIN_INITIAL_MISSED = 0.1  # of the noise; a component that starts at zero would stay there
# The correlation of adjacent channels is raised by this factor for that of more distant ones.
CORRELATION_FACTOR, MAX_CORRELATION = 1.3, 0.7


@dataclass(frozen=True, eq=False)
class _VarianceSplit:
    """The variance of the ``noise``, and that which the terms have ``missed``."""

    noise: np.ndarray
    missed: np.ndarray


def _fit_with_line_power(
    measured: np.ndarray, degrees_of_freedom: np.ndarray, noise: np.ndarray, line_flux: np.ndarray
) -> np.ndarray:
    """Scale the (components, samples) ``noise``, and ``line_flux**2``, to ``measured`` variances.

    Return the scaled components, with that of the lines last.
    """
    has_data = degrees_of_freedom > 0
    line_power = np.square(line_flux, dtype=float)
    total_noise = noise.sum(axis=0)
    excess = np.maximum(measured - total_noise, MIN_INITIAL_MISSED * total_noise)
    line_power *= excess[has_data].sum() / (line_power[has_data].sum() + 1e-30)
    return fit_variance_components(measured, np.vstack([noise, line_power]), degrees_of_freedom)


def _check_channels(
    fitter: Fitter, residual: np.ndarray, spectrum_counts: np.ndarray
) -> _VarianceSplit:
    """Return the variance of each channel, from the whitened ``residual`` without its lines.

    ``spectrum_counts`` is the effective number of spectra in each window.
    """
    selection, overview, whitener = fitter.selection, fitter.setup.overview, fitter.whitener
    channels, window_index = selection.channels, selection.window_index
    free_fraction = (1 - whitener.line_axis**2 - fitter.shape.leverage).clip(MIN_RESIDUAL_FRACTION)
    degrees_of_freedom = spectrum_counts[window_index] * free_fraction
    measured = np.square(residual).sum(axis=0) * whitener.sigma**2
    measured = measured / np.maximum(degrees_of_freedom, 1e-9)
    noise = overview.noise**2
    continuum_noise = overview.continuum()(noise).clip(noise.min(), noise)
    model = np.array([continuum_noise, noise - continuum_noise])[:, channels]
    fitted = _fit_with_line_power(
        measured, degrees_of_freedom, model, overview.line_envelope[channels]
    )
    # The photon noise of the lines cannot grow by more than that of the continuum does.
    scale = max(fitted[0].sum() / model[0].sum(), MIN_NOISE_SCALE)
    noise = scale * model[0] + np.minimum(fitted[1], scale * model[1])
    total = np.maximum(fitted.sum(axis=0), noise)
    window_freedom = selection.sum_windows(degrees_of_freedom)
    ratio = selection.sum_windows(degrees_of_freedom * measured / total)
    ratio /= np.maximum(window_freedom, 1e-9)
    total *= shrink_variance_ratio(ratio, window_freedom)[window_index]
    return _VarianceSplit(noise, (total - noise).clip(0))


def _check_windows(
    fitter: Fitter, residual: np.ndarray, spectrum_counts: np.ndarray, channel_noise: np.ndarray
) -> _VarianceSplit:
    """Return the variance of each window's sum, from whitened residuals."""
    selection = fitter.selection
    free_fraction = (1 - fitter.flux.leverage).clip(MIN_RESIDUAL_FRACTION)
    degrees_of_freedom = spectrum_counts * free_fraction
    sum_of_squares = np.nan_to_num(robust.compute_rms(residual)) ** 2 * robust.count_valid(residual)
    measured = sum_of_squares * fitter.flux_sigma**2 / np.maximum(degrees_of_freedom, 1e-9)
    overview = fitter.setup.overview
    noise_scale = selection.sum_windows(channel_noise)
    noise_scale /= selection.sum_windows(overview.noise[selection.channels] ** 2) + 1e-30
    model = noise_scale * selection.sum_noise_variance + 1e-30
    noise, missed = _fit_with_line_power(
        measured,
        degrees_of_freedom,
        model[None],
        selection.sum_windows(overview.lines[selection.channels]),
    )
    noise = np.maximum(noise, MIN_WINDOW_NOISE * selection.sum_windows(channel_noise))
    total = noise + missed
    total *= shrink_variance_ratio(measured / total, degrees_of_freedom)
    return _VarianceSplit(noise, (total - noise).clip(0))


def _measure_correlation(fitter: Fitter, residual: np.ndarray, counts: np.ndarray) -> float:
    """Return the correlation of adjacent channels of a whitened ``residual`` without its lines.

    ``counts`` is the number of spectra with data in each window.
    """
    window_index, line_axis = fitter.selection.window_index, fitter.whitener.line_axis
    counts = counts[window_index[1:]]
    is_inside = window_index[1:] == window_index[:-1]
    products = np.sum(residual[:, 1:] * residual[:, :-1], axis=0)
    # Removing the lines makes white noise anticorrelated by this much.
    products += counts * line_axis[1:] * line_axis[:-1]
    correlation = products[is_inside].sum() / max(counts[is_inside].sum(), 1)
    return float(np.clip(CORRELATION_FACTOR * correlation, 0, MAX_CORRELATION))


def _fit_feature_power(
    chi_square: np.ndarray, degrees_of_freedom: np.ndarray, sensitivity: np.ndarray
) -> float:
    """Return ``p`` in ``E[chi_square] = 1 + p * sensitivity``, for (sources, windows) arrays."""
    if not (sensitivity * degrees_of_freedom).any():
        return INITIAL_FEATURE_DEPTH**2
    initial = INITIAL_FEATURE_DEPTH**2 * sensitivity.ravel()
    components = np.array([np.ones_like(initial), initial])
    fitted = fit_variance_components(chi_square.ravel(), components, degrees_of_freedom.ravel())

    return float(fitted[1].sum() / sensitivity.sum())


def _compute_source_weights(flux_residual: np.ndarray, outlier_sigma: float) -> np.ndarray:
    """Return each window's robust weight for the median of the sources' whitened residuals.

    A line that all sources have can be too faint to be an outlier in any one of them. Above
    ``outlier_sigma`` it is one, and so lowers the weight only in the spectra that have it.
    """
    shared_flux = np.fmax(robust.compute_median(flux_residual.clip(max=outlier_sigma)), 0)
    return robust.compute_robust_weights(np.square(shared_flux / SHARED_LINE_SIGMA, dtype="f4"))


def _measure_feature_powers(
    sample: TrainingSample,
    fitter: Fitter,
    fit: FitResult,
    *,
    flux_residual: np.ndarray,
    data_weights: np.ndarray,
) -> tuple[float, float]:
    """Return the variance of the sources' features in flux and in shape, over their power.

    ``flux_residual`` and ``data_weights`` are (sources, windows) arrays.
    """
    selection, rows = fitter.selection, np.flatnonzero(sample.is_source)
    counts = selection.channel_counts
    source_power = fit.source_power[rows, None].astype(float)
    free_fraction = (1 - fitter.flux.leverage).clip(MIN_RESIDUAL_FRACTION)
    flux_power = _fit_feature_power(
        np.square(flux_residual) / free_fraction,
        data_weights * free_fraction,
        source_power * counts / fitter.flux_sigma**2,
    )
    degrees_of_freedom = np.maximum(counts - 1, 1)
    shape_power = _fit_feature_power(
        fitter.whitener.compute_chi_square(select_rows(fit.residual, rows)) / degrees_of_freedom,
        data_weights * degrees_of_freedom,
        source_power * counts / selection.sum_windows(fitter.whitener.sigma**2),
    )
    return flux_power, shape_power


def measure_residual_variance(
    sample: TrainingSample, fitter: Fitter, fit: FitResult
) -> ResidualVariance:
    """Return the variance of a blank spectrum about the terms, from the faint rows of ``fit``."""
    selection, rows = fitter.selection, np.flatnonzero(sample.is_faint)

    def scale_to_blank(residual: np.ndarray, precision: np.ndarray) -> np.ndarray:
        """Remove the variance that the sources add to their own spectra."""
        return residual * np.sqrt(np.where(sample.is_source[rows], precision, 1))[:, None]

    missing = np.isnan(sample.flux)[:, selection.channels].view(np.uint8)
    has_data = (selection.sum_windows(missing) == 0) & selection.is_usable
    all_residuals = fit.window_sums / fitter.flux_sigma - fit.flux_coefficients @ fitter.flux.design
    source_residuals = all_residuals[sample.is_source]
    source_weights = _compute_source_weights(
        np.where(has_data[sample.is_source], source_residuals, np.nan), fitter.setup.outlier_sigma
    )
    flux_feature_power, shape_feature_power = _measure_feature_powers(
        sample,
        fitter,
        fit,
        flux_residual=source_residuals,
        data_weights=has_data[sample.is_source] * source_weights,
    )

    flux_weights = fit.flux_weights[rows]
    flux_residual = scale_to_blank(all_residuals[rows], flux_weights @ fitter.flux.window_shares)
    # A source's emission line is no sign that the sky varies. A deficit may be, so that counts.
    flux_weights = np.minimum(
        flux_weights, np.where(sample.is_source[rows, None], source_weights, 1)
    )
    is_inlier = flux_weights > MIN_INLIER_WEIGHT * np.median(flux_weights, axis=1, keepdims=True)
    is_usable = has_data[rows] & ((flux_residual < 0) | is_inlier)
    counts = is_usable.sum(axis=0)
    # The mean sky has absorbed one degree of freedom.
    effective_counts = counts * max(1 - sample.is_sky[rows].any() / rows.size, 0.5)

    residual = fitter.whitener.project_out_lines(select_rows(fit.residual, rows))
    residual = scale_to_blank(residual, fit.shape_weights[rows] @ fitter.shape.window_shares)
    is_unusable = selection.expand_windows(~is_usable)
    np.copyto(residual, np.nan, where=is_unusable)
    limit = WINSORIZING_SIGMA * np.fmax(robust.compute_rms(residual), 1)
    np.copyto(residual, 0, where=is_unusable)
    residual.clip(-limit, limit, out=residual)

    channels = _check_channels(fitter, residual, effective_counts)
    windows = _check_windows(
        fitter, np.where(is_usable, flux_residual, np.nan), effective_counts, channels.noise
    )
    residual *= (fitter.whitener.sigma / np.sqrt(channels.noise + channels.missed)).astype("f4")
    return ResidualVariance(
        flux_feature_power=flux_feature_power,
        shape_feature_power=shape_feature_power,
        source_weights=source_weights,
        channel_noise=channels.noise.astype(np.float32),
        channel_missed=channels.missed.astype(np.float32),
        window_noise=windows.noise.astype(np.float32),
        window_missed=windows.missed.astype(np.float32),
        correlation=_measure_correlation(fitter, residual, counts),
    )
