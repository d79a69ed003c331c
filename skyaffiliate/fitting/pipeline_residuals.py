"""The sky lines that an earlier subtraction leaves in a mean spectrum that has sources too.

The residual sky is estimated in three steps: a cross-fit of the terms, the changes of the line
profiles that the terms miss, and, in blank spectra only, whatever else is not a source's emission.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from ..numerics import crossfit, gaussian, lines, robust
from ..numerics.continuum import BlockContinuum
from ..sky import Overview
from ..sky.statistics import BLANK_THRESHOLD_SIGMA
from .basis import AIRGLOW_IN_TIME, build_flux_basis, build_shape_basis
from .mean_spectrum_fit import SCATTER_BLOCKS, estimate_fractional_error
from .window_selection import WindowSelection

# The noise model.
EXCESS_NOISE_PRIOR = (1.5, 1.5, 1.5)  # sigma; pseudo-observations, for data with few empty windows
FEATURE_FRACTION = 0.02  # of their continuum: the flux of the sources' features in a window
MAX_FEATURE_FACTOR = 15  # bounds the growth of that fraction with the distance to a continuum node
PROFILE_ERROR = 0.3  # of its peak, by which a source's line may differ from the sky's profile

# The fit of the terms.
ITERATION_COUNT = 4
SHAPE_PRIOR_SCALE = 5  # a subtraction's error, over the sky's variation within one exposure
CONTINUUM_ERROR_BLOCKS = 8  # the correlation length of the continuum's error
INITIAL_NOISE_FACTOR = 2  # the first residual sums absolute values, whose noise does not cancel
DATA_WEIGHT = 5  # of the one spectrum in the marginal likelihood, where the hyperprior has 1
HEAVY_TAIL_FACTOR = 4  # on the variance of the profile residuals, whose tails are not Gaussian

# The knees of the robust weights, in sigma. Each trades sky residuals against source flux.
INLIER_SIGMA = 2.25  # of a window's flux, about its prediction
SHAPE_INLIER_SIGMA = 2.5  # of the shape that the terms leave in a window
EMISSION_INLIER_SIGMA = 3.0  # of a window's flux in blank spectra, about zero
DARK_FRACTION = 0.6  # the same knee for a smooth level, over the threshold of a blank spectrum

# Blank spectra. The widths trade the removal of continuum ripples against diffuse light.
MIN_RESIDUAL_FRACTION = 0.01 * SHAPE_PRIOR_SCALE  # of a sky line; a smaller excess is no emission
BROAD_LEVEL_BLOCKS = 9  # in the running median that separates a broad level from ripples
RESIDUAL_LEVEL_BLOCKS = 3  # in the running mean of the absolute line residuals
BRIGHTNESS_BLOCKS = 5  # in the running maximum that extends a bright range

TINY = 1e-30  # prevents a division by zero


@dataclass(frozen=True, eq=False)
class _ResidualStatistics:
    """The means minus a sky and their continuum, and the noise of that residual.

    Attributes
    ----------
    high_pass : ndarray, (means, channels)
    channel_noise, window_noise : ndarray
        Its standard deviation without any sky: in a channel, and in a window's sum.
    """

    high_pass: np.ndarray
    channel_noise: np.ndarray
    window_noise: np.ndarray

    @classmethod
    def measure(
        cls, spectra: np.ndarray, error: np.ndarray, overview: Overview, continuum: BlockContinuum
    ) -> _ResidualStatistics:
        """Measure ``spectra``, with ``window_noise**2 = (excess * white)**2 + features**2``.

        ``white`` is the channel noise summed in quadrature, ``excess`` is measured in the windows
        without sky lines, and ``features`` is a fraction of the sources' continuum.
        """
        windows = overview.windows
        valid = overview.valid_channels
        smooth = continuum(spectra)
        high_pass = (spectra - smooth) * valid
        mean = high_pass.mean(axis=0)
        local_scatter = lines.measure_local_scatter(
            mean, valid & ~overview.on_line, SCATTER_BLOCKS * overview.block_width
        )
        channel_noise = np.maximum(local_scatter, error)

        white_noise = np.sqrt(windows.reduce_sum(channel_noise**2))
        is_empty = ~windows.reduce_max(overview.on_line)
        empty_z = (windows.reduce_sum(mean) / white_noise)[is_empty]
        excess_factor = max(float(robust.compute_rms(np.r_[empty_z, EXCESS_NOISE_PRIOR])), 1)

        # The continuum's error grows with the distance to the nearest block that measures it.
        node_distance = 2 * continuum.get_node_distance() / overview.block_width
        feature_fraction = FEATURE_FRACTION * np.square(node_distance).clip(1, MAX_FEATURE_FACTOR)
        feature_flux = windows.reduce_sum(feature_fraction * smooth.mean(axis=0).clip(0) * valid)
        return cls(high_pass, channel_noise, np.hypot(excess_factor * white_noise, feature_flux))


@dataclass(frozen=True, eq=False)
class _WindowFit:
    """A (means, channels) ``sky``, and the robust weight of each window in its fit."""

    sky: np.ndarray
    window_weights: np.ndarray


@dataclass(frozen=True, eq=False)
class _TermEstimate:
    """A (means, channels) ``sky``, and its error as a fraction of the sky lines."""

    sky: np.ndarray
    fractional_error: float


def _compute_inlier_weights(z: np.ndarray, knee: float = INLIER_SIGMA) -> np.ndarray:
    """Return the robust weight of residuals ``z``; it is 1 up to ``knee``."""
    return robust.compute_robust_weights(np.square(z / knee))


def _remove_window_flux(high_pass: np.ndarray, overview: Overview) -> tuple[np.ndarray, np.ndarray]:
    """Return ``high_pass - window_flux * profile``, and its error if that flux is a source's."""
    windows = overview.windows
    profile = windows.normalize_profiles(overview.lines, overview.valid_channels)
    window_flux = windows.reduce_sum(high_pass)
    shapes = high_pass - window_flux[:, windows.window_index] * profile
    profile_error = PROFILE_ERROR * np.abs(window_flux.mean(axis=0)) * windows.reduce_max(profile)
    return shapes, profile_error[windows.window_index]


class _FluxModel:
    """The flux of the line windows, as a sum of the flux terms and of errors of the continuum.

    Attributes
    ----------
    line_windows, is_fitted, line_flux : ndarray, (line windows,)
        Their indices, whether each is fitted, and the flux of its sky lines.
    terms : ndarray, (terms, channels)
    family : ndarray of int, (terms,)
    filtered_sums, total_sums : ndarray, (terms, line windows)
        The window sums of ``terms``, with and without the high-pass filter.
    """

    def __init__(
        self, overview: Overview, selection: WindowSelection, window_noise: np.ndarray
    ) -> None:
        windows = overview.windows
        self.selection = selection
        self.windows = windows
        self.profile = windows.normalize_profiles(overview.lines, overview.valid_channels)
        self.line_windows = selection.windows[: selection.line_window_count]
        self.is_fitted = selection.is_fitted[: selection.line_window_count]
        self.line_flux = windows.reduce_sum(overview.lines)[self.line_windows]

        # An error of the continuum is common to adjacent windows. Its terms, Gaussians with the
        # amplitude of the noise, are fitted to the data but add nothing to the sky.
        correlation_length = CONTINUUM_ERROR_BLOCKS * overview.block_width
        position = windows.starts[self.line_windows] / correlation_length
        centres = np.arange(int(position.max()) + 2)[:, None]
        continuum_errors = np.exp(-np.square(position - centres)) * window_noise[self.line_windows]
        padding = ((0, len(centres)), (0, 0))

        basis = build_flux_basis(overview, airglow=AIRGLOW_IN_TIME)
        filtered_sums = self._sum_line_windows(selection.filter_high_pass(basis.terms))
        self.terms = np.pad(basis.terms, padding)
        self.family = np.r_[basis.family, np.full(len(centres), basis.family.max() + 1)]
        self.filtered_sums = np.vstack([filtered_sums, continuum_errors])
        self.total_sums = np.pad(windows.reduce_sum(basis.terms)[:, self.line_windows], padding)

    def _sum_line_windows(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of (rows, selected channels) ``values`` over each line window."""
        return self.selection.sum_windows(values)[:, : self.line_windows.size]

    def initialize(self, residual: _ResidualStatistics) -> tuple[_TermEstimate, np.ndarray]:
        """Return a sky of zero, and the robust weight of each line window before any fit.

        The weight is that of ``z = sum(abs(residual)) / hypot(2 * noise, f * line_flux)``, so a
        source's feature is compared with the fraction ``f`` that remains of the other lines.
        """
        absolute_residual = np.abs(residual.high_pass.mean(axis=0))
        amplitude = self.windows.reduce_sum(absolute_residual)[self.line_windows]
        noise = residual.window_noise[self.line_windows]
        fraction = estimate_fractional_error(amplitude**2, noise, self.line_flux, self.is_fitted)
        z = amplitude / np.hypot(INITIAL_NOISE_FACTOR * noise, fraction * self.line_flux)
        sky = np.zeros(residual.high_pass.shape, np.float32)
        return _TermEstimate(sky, fraction), _compute_inlier_weights(z)

    def fit(
        self, residual: _ResidualStatistics, previous: _TermEstimate, robust_weights: np.ndarray
    ) -> tuple[_TermEstimate, np.ndarray]:
        """Predict each window's flux from the other windows, and update its robust weight.

        ``residual`` is that of the ``previous`` estimate, which has the fractional error ``f``.
        A window has the weight ``robust_weight / (noise**2 + (f * line_flux)**2)``.
        """
        selection = self.selection
        observed = self._sum_line_windows(
            residual.high_pass[:, selection.channels] + selection.filter_high_pass(previous.sky)
        )
        mean_observed = observed.mean(axis=0)
        noise = residual.window_noise[self.line_windows]
        variance = noise**2 + (previous.fractional_error * self.line_flux) ** 2
        weights = self.is_fitted * robust_weights / variance

        prior_scales = gaussian.estimate_prior_scales(
            self.filtered_sums, mean_observed, weights, family=self.family, data_weight=DATA_WEIGHT
        )[:, None]
        basis = prior_scales * self.filtered_sums
        (filtered_flux, total_flux), (prediction_variance, _) = crossfit.predict_held_out(
            basis,
            targets=prior_scales * np.array([self.filtered_sums, self.total_sums]),
            weights=weights[None],
            y=observed.T,
            guard=selection.guard,
        )
        coefficients = gaussian.solve_posterior_mean(
            basis, observed, np.broadcast_to(weights, observed.shape)
        )
        sky = self._replace_line_windows(
            coefficients @ (prior_scales * self.terms),
            _shrink_predictions(total_flux, prediction_variance),
        )
        fraction, robust_weights = self._evaluate_predictions(
            mean_observed - filtered_flux.mean(axis=1), noise, prediction_variance
        )
        return _TermEstimate(sky, fraction), robust_weights

    def _evaluate_predictions(
        self, residual: np.ndarray, noise: np.ndarray, prediction_variance: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Return the predictions' fractional error ``f``, and the robust weight of each.

        It is that of ``z**2 = residual**2 / (noise**2 + prediction_variance + (f * flux)**2)``.
        """
        fraction = estimate_fractional_error(
            residual**2,
            noise=np.sqrt(noise**2 + prediction_variance / 2),
            height=self.line_flux,
            use=self.is_fitted,
        )
        variance = noise**2 + prediction_variance + (fraction * self.line_flux) ** 2
        return fraction, _compute_inlier_weights(residual / np.sqrt(variance))

    def _replace_line_windows(self, sky: np.ndarray, window_flux: np.ndarray) -> np.ndarray:
        """Set the line windows of ``sky`` to ``window_flux * profile``, in place, and return it.

        ``window_flux`` is (line windows, means). The fainter lines keep the fit of the terms.
        """
        window_index = self.windows.window_index
        is_line_channel = np.isin(window_index, self.line_windows)
        columns = np.searchsorted(self.line_windows, window_index[is_line_channel])
        sky[:, is_line_channel] = window_flux.T[:, columns] * self.profile[is_line_channel]
        return sky


def _shrink_predictions(flux: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return the (windows, means) ``flux`` times ``max(1 - variance / mean(flux)**2, 0)``.

    The priors are learned from one spectrum, so a prediction within its error is set to zero.
    """
    power = np.square(flux.mean(axis=1))
    return flux * (1 - variance / (power + TINY)).clip(0)[:, None]


class _ShapeModel:
    """The changes of the line profiles, as a sum of the shape terms."""

    def __init__(self, overview: Overview, selection: WindowSelection) -> None:
        self.overview = overview
        self.selection = selection
        self.terms = SHAPE_PRIOR_SCALE * build_shape_basis(overview).terms
        self.filtered_terms = selection.filter_high_pass(self.terms)

    def fit(
        self,
        high_pass: np.ndarray,
        *,
        channel_noise: np.ndarray,
        line_weights: np.ndarray,
        fractional_error: float,
    ) -> _TermEstimate:
        """Return the posterior mean of the terms, given ``high_pass`` without each window's flux.

        A channel has its line window's entry of ``line_weights``, divided by the variance
        ``channel_noise**2 + profile_error**2 + (fractional_error * line_height)**2``.
        """
        selection = self.selection
        channels = selection.channels
        shapes, profile_error = _remove_window_flux(high_pass, self.overview)
        observed = shapes[:, channels]
        noise = np.hypot(channel_noise[channels], profile_error[channels])
        line_height = self.overview.line_envelope[channels]
        empty_count = selection.windows.size - selection.line_window_count
        channel_weights = np.r_[line_weights, np.zeros(empty_count)][selection.window_index]

        variance = noise**2 + (fractional_error * line_height) ** 2
        weighted_terms = self.filtered_terms * channel_weights / variance
        covariance = gaussian.compute_posterior_covariance(weighted_terms @ self.filtered_terms.T)
        sky = observed @ weighted_terms.T @ covariance @ self.terms

        residual = (observed - selection.filter_high_pass(sky)).mean(axis=0)
        fraction = estimate_fractional_error(residual**2, noise, line_height, channel_weights > 0)
        return _TermEstimate(sky, fraction)


def _fit_window_terms(
    means: np.ndarray,
    error: np.ndarray,
    *,
    overview: Overview,
    selection: WindowSelection,
    continuum: BlockContinuum,
) -> _WindowFit:
    """Fit the flux terms and the shape terms to each of the ``means``, in alternation."""

    def measure_residual(spectra: np.ndarray) -> _ResidualStatistics:
        return _ResidualStatistics.measure(spectra, error, overview, continuum)

    residual = measure_residual(means)
    flux_model = _FluxModel(overview, selection, residual.window_noise)
    shape_model = _ShapeModel(overview, selection)
    flux, robust_weights = flux_model.initialize(residual)
    shape = flux  # zero, with the same fractional error
    for _ in range(ITERATION_COUNT):
        flux, robust_weights = flux_model.fit(residual, flux, robust_weights)
        shape = shape_model.fit(
            measure_residual(means - flux.sky).high_pass,
            channel_noise=residual.channel_noise,
            line_weights=flux_model.is_fitted * robust_weights,
            fractional_error=shape.fractional_error,
        )
        residual = measure_residual(means - flux.sky - shape.sky)
    window_weights = np.ones(len(overview.windows))
    window_weights[flux_model.line_windows] = robust_weights
    return _WindowFit(flux.sky + shape.sky, window_weights)


def _estimate_unmodelled_shapes(
    residual: _ResidualStatistics, overview: Overview, window_weights: np.ndarray
) -> np.ndarray:
    """Return the remaining changes of the profiles, where they are typical of the sky lines.

    They pass a Wiener filter, ``gain = signal / (signal + noise**2 + profile_error**2)``. The
    signal variance is ``(f * line_height)**2``, with one fraction ``f`` for all lines.
    """
    windows = overview.windows
    noise = residual.channel_noise
    shapes, profile_error = _remove_window_flux(residual.high_pass, overview)
    power = shapes.mean(axis=0) ** 2
    is_included = window_weights[windows.window_index] > 0
    fraction = estimate_fractional_error(power, noise, overview.line_envelope, is_included)
    sky_variance = np.square(fraction * overview.line_envelope)

    z = np.sqrt(windows.reduce_sum(power) / windows.reduce_sum(sky_variance + noise**2))
    window_weights = window_weights * _compute_inlier_weights(z, SHAPE_INLIER_SIGMA)
    signal_variance = HEAVY_TAIL_FACTOR * sky_variance
    gain = signal_variance / (signal_variance + noise**2 + profile_error**2)
    gain *= window_weights[windows.window_index]
    return _remove_window_flux(shapes * gain, overview)[0]


def _extract_broad_level(smooth: np.ndarray, block_width: int) -> np.ndarray:
    """Return the positive part of a running median of the continua ``smooth``."""
    channels = np.arange(smooth.shape[1])
    centres = channels[block_width // 2 :: block_width]
    nodes = ndimage.median_filter(smooth[:, centres], (1, BROAD_LEVEL_BLOCKS), mode="mirror")
    return np.array([np.interp(channels, centres, row) for row in nodes.clip(0)])


def _compute_dark_weights(
    broad_level: np.ndarray, high_pass: np.ndarray, overview: Overview, continuum: BlockContinuum
) -> np.ndarray:
    """Return a weight for each channel, which falls from 1 to 0 where there may be diffuse light.

    It is the robust weight of ``broad_level`` over the threshold of a blank spectrum, which rises
    with the scatter and with the line residuals ``high_pass``.
    """
    block_width = overview.block_width
    line_residual = ndimage.uniform_filter1d(np.abs(high_pass), RESIDUAL_LEVEL_BLOCKS * block_width)
    threshold = BLANK_THRESHOLD_SIGMA * np.maximum(continuum(overview.scatter), line_residual)
    brightness = ndimage.maximum_filter1d(
        broad_level / (threshold + TINY), BRIGHTNESS_BLOCKS * block_width
    )
    return _compute_inlier_weights(brightness, DARK_FRACTION)


def _compute_window_gains(
    high_pass: np.ndarray, window_noise: np.ndarray, overview: Overview, is_included: np.ndarray
) -> np.ndarray:
    """Return the fraction of each window's residual that is sky, in the blank mean ``high_pass``.

    It is ``expected**2 / (expected**2 + window_noise**2)``, where ``expected`` is the typical
    residual of the sky lines in or beside the window. A robust weight excludes a source's
    emission line, which far exceeds that residual.
    """
    windows = overview.windows
    line_flux = windows.reduce_sum(overview.lines)
    amplitude = windows.reduce_sum(np.abs(high_pass))
    fraction = estimate_fractional_error(amplitude**2, window_noise, line_flux, is_included)
    expected = max(fraction, MIN_RESIDUAL_FRACTION) * ndimage.maximum_filter1d(line_flux, 3)
    emission_z = windows.reduce_sum(high_pass).clip(0) / np.hypot(window_noise, expected)
    gain = expected**2 / (expected**2 + window_noise**2 + TINY)
    return gain * is_included * _compute_inlier_weights(emission_z, EMISSION_INLIER_SIGMA)


def estimate_pipeline_residuals(
    means: np.ndarray, error: np.ndarray, overview: Overview, ignore: np.ndarray, has_blank: bool
) -> np.ndarray:
    """Return the residual sky in each row of ``means``.

    Each window's flux is predicted from the others, as in a single spectrum.

    Parameters
    ----------
    means : ndarray, (means, channels)
    error : ndarray, (channels,)
        Their noise.
    overview : Overview
    ignore : ndarray of bool, (channels,)
        The channels that stay out of the fit.
    has_blank : bool
        The means are of spectra without sources. Where they have no diffuse light, all narrow
        features except emission lines then count as sky, and so do ripples of the continuum.
    """
    windows = overview.windows
    selection = WindowSelection.from_overview(overview, ignore)
    continuum = selection.block_continuum
    is_included = ~overview.is_nebular & ~windows.reduce_max(ignore)

    fit = _WindowFit(np.zeros(means.shape), np.ones(len(windows)))
    if selection.is_fitted.any():
        fit = _fit_window_terms(
            means, error, overview=overview, selection=selection, continuum=continuum
        )
    residual = _ResidualStatistics.measure(means - fit.sky, error, overview, continuum)
    shapes = _estimate_unmodelled_shapes(residual, overview, fit.window_weights * is_included)
    if not has_blank:
        return fit.sky + shapes

    mean = means.mean(axis=0)
    high_pass = (mean - continuum(mean)) * overview.valid_channels
    smooth = continuum(means - fit.sky)
    broad_level = _extract_broad_level(smooth, overview.block_width)
    dark_weights = _compute_dark_weights(broad_level.mean(axis=0), high_pass, overview, continuum)

    # Diffuse light may have narrow features too, so a window has its lowest dark weight.
    gains = _compute_window_gains(high_pass, residual.window_noise, overview, is_included)
    gains *= -windows.reduce_max(-dark_weights)
    narrow_sky = shapes + gains[windows.window_index] * (residual.high_pass - shapes)
    # A negative continuum is never light.
    smooth_sky = dark_weights * (smooth - broad_level) + (1 - dark_weights) * smooth.clip(max=0)
    return fit.sky + narrow_sky + smooth_sky
