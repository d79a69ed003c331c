"""The robust fit of the sky's terms to each spectrum.

Each window gives two independent measurements. Its sum measures the flux terms. What is left of it
once a line of the sky's profile has been fitted measures the shape terms.
"""

from dataclasses import dataclass, fields

import numpy as np

from ..numerics import robust
from ..numerics.arrays import multiply_fortran, select_rows, zero_missing
from ..sky import Overview
from .basis import BasisSpectra
from .residual_variance import ResidualVariance, ShapeWhitener
from .source_features import SourceFeatures
from .whitened_basis import WhitenedBasis
from .window_selection import WindowSelection
from .window_weights import WindowStatistic, compute_weight_factors, limit_neighbour_weights

FLAGGED_SHAPE_WEIGHT = 0.1  # near a detected line, whose wings are about as bright as the noise
REWEIGHTING_STEPS = 2
WEIGHT_TOLERANCE = 0.02  # relative; a spectrum whose weights all change by less has converged
GAUSSIAN_SQUARE_SCATTER = np.float32(2**0.5)
# A throughput is an outlier if it is beyond these bounds, which the prior of the terms covers.
THROUGHPUT_SIGMA, MIN_THROUGHPUT_CHANGE = 4, 0.1
THROUGHPUT_LINE_COUNT = 15  # the strongest windows, on which that is measured
MIN_THROUGHPUT_LINES = 3  # fewer could all be hit by cosmic rays or a source's lines
MIN_THROUGHPUT_LINE_SIGMA = 3  # of a window's flux over its prior scatter
MAX_FEATURE_DEPTH = 0.5  # of a source's continuum; such features could pass for a throughput


@dataclass(frozen=True, eq=False)
class WindowWeights:
    """(spectra, windows) factors on the inverse variances of each window's flux and shape."""

    flux: np.ndarray
    shape: np.ndarray

    def select_rows(self, rows: np.ndarray) -> WindowWeights:
        """Return the weights of some spectra."""
        return WindowWeights(select_rows(self.flux, rows), select_rows(self.shape, rows))


@dataclass(frozen=True, eq=False)
class _Expectations:
    """The ``weights`` that hold before any fit, and the (spectra, 1) squared source brightness."""

    weights: WindowWeights
    source_power: np.ndarray

    def select_rows(self, rows: np.ndarray) -> _Expectations:
        return _Expectations(self.weights.select_rows(rows), self.source_power[rows])


@dataclass(frozen=True, eq=False)
class Solution:
    """The posterior mean for given weights. Each array has one row for each spectrum.

    Attributes
    ----------
    flux_coefficients, shape_coefficients : ndarray, (spectra, terms)
        Those of the `Fitter`'s two bases, from all windows.
    window_sums : ndarray, (spectra, windows)
        The flux in each window, less that of the shape terms.
    residual : ndarray, (spectra, channels)
        What the fit leaves, in units of its standard deviation.
    flux_weights, shape_weights : ndarray, (spectra, windows)
        The weights of the fit.
    """

    flux_coefficients: np.ndarray
    shape_coefficients: np.ndarray
    window_sums: np.ndarray
    residual: np.ndarray
    flux_weights: np.ndarray
    shape_weights: np.ndarray


@dataclass(frozen=True, eq=False)
class FitResult(Solution):
    """The solution for the final weights, and the throughput that was removed before it.

    Attributes
    ----------
    throughput_change : ndarray, (spectra,)
        The throughput less 1, as far as it is beyond the prior of the terms.
    throughput_weights : ndarray, (spectra,)
        1 for a spectrum of ordinary throughput, falling to 0 for an outlier.
    source_power : ndarray, (spectra,)
        The squared white light of each source; zero in a blank spectrum.
    """

    throughput_change: np.ndarray
    throughput_weights: np.ndarray
    source_power: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class FitSetup:
    """What all fits of one exposure share.

    Attributes
    ----------
    overview : Overview
    selection : WindowSelection
    scalable_sky : ndarray
        The sky that is proportional to a spectrum's throughput; zero if it has been subtracted.
    outlier_sigma : float
        The residual above which a window is taken to hold a source's line.
    removed_light : float
        The sources' white light that has been subtracted with the mean spectrum.
    """

    overview: Overview
    selection: WindowSelection
    scalable_sky: np.ndarray
    outlier_sigma: float
    removed_light: float = 0.0


def _flag_changed_rows(weights: np.ndarray, previous: np.ndarray) -> np.ndarray:
    return np.any(np.abs(weights - previous) > WEIGHT_TOLERANCE * previous, axis=1)


class Fitter:
    """Fits `BasisSpectra` to spectra from which the mean sky has been subtracted.

    Attributes
    ----------
    flux, shape : WhitenedBasis
    flux_sigma : ndarray, (windows,)
        The standard deviation of each window's sum about the terms.
    whitener : ShapeWhitener
    flux_model, shape_model : ndarray, (terms, channels)
        The high-pass terms in the selected channels, in units of the channels' sigma.
    shape_flux : ndarray, (shape terms, windows)
        The flux that each shape term moves into each window.
    """

    def __init__(
        self,
        setup: FitSetup,
        terms: BasisSpectra,
        variance: ResidualVariance,
        features: SourceFeatures,
    ) -> None:
        selection, overview = setup.selection, setup.overview
        self.setup = setup
        self.selection = selection
        self.variance = variance
        self.features = features
        self.whitener = ShapeWhitener(selection, variance)
        self.flux_sigma = np.sqrt(variance.window_variance + selection.broad_line_error**2)

        flux_sums = selection.sum_windows(selection.filter_high_pass(terms.flux))
        flux_design = flux_sums * selection.is_fitted / self.flux_sigma
        self.flux = WhitenedBasis(terms.flux, flux_design, np.ones(selection.windows.size, int))
        shape_design = self.whitener.whiten_terms(terms.shape)
        self.shape = WhitenedBasis(terms.shape, shape_design, selection.channel_counts)

        self._model = selection.filter_high_pass(np.vstack([self.flux.terms, self.shape.terms]))
        self._model = self._model * (selection.is_fitted_channel / self.whitener.sigma)
        self._model = np.ascontiguousarray(self._model)
        self.flux_model, self.shape_model = np.split(self._model, [self.flux.snr.size])
        self.shape_flux = selection.sum_windows(self.shape_model * self.whitener.sigma)

        # The variance of a window's sum before any fit.
        self._prior_variance = self.flux_sigma**2 * (1 + np.square(self.flux.design).sum(axis=0))
        self._prior_variance += np.square(self.shape_flux).sum(axis=0)
        self._channel_counts = selection.channel_counts.astype(np.float32)
        self._white_weights = overview.continuum_weights / overview.continuum_weights.sum()
        self._white_sky = float(self._white_weights @ setup.scalable_sky)
        self._white_noise = overview.white_noise
        # With the sky present no sample is far below zero, so a cold pixel is raised to that.
        min_deviation = -np.abs(setup.scalable_sky) - selection.clipping_level
        self._min_deviation = np.where(self._white_sky > 0, min_deviation, -np.inf).astype(
            np.float32
        )
        self._sky_high_pass = selection.filter_high_pass(setup.scalable_sky[None])[0]

    def _describe_sums(self, variance: np.ndarray) -> WindowStatistic:
        """Return the distribution of a squared window sum over its ``variance``."""
        return WindowStatistic(
            sensitivity=self._channel_counts / variance,
            scatter=GAUSSIAN_SQUARE_SCATTER,
            limit=self.setup.outlier_sigma**2,
        )

    def _estimate_outlier_throughput(
        self, window_sums: np.ndarray, has_data: np.ndarray, white_light: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the throughput less 1 of broken fibres and bad columns, and a weight.

        The weight is the robust weight of the change that three quarters of the strongest lines
        show, so that a source's line on one of them has no effect. The change is the median over
        those lines, times 1 less the weight.
        """
        sky_sums = self.selection.sum_windows(self._sky_high_pass) * self.selection.is_fitted
        # One line can span adjacent windows, so only the highest of them counts.
        guard = self.selection.guard
        is_peak = sky_sums[: len(guard)] >= np.where(guard < 0, -np.inf, sky_sums[guard]).max(
            axis=1
        )
        sky_sums[: len(guard)] *= is_peak
        prior_sigma = np.sqrt(self._prior_variance)
        strong = np.argsort(-sky_sums / self.flux_sigma)[:THROUGHPUT_LINE_COUNT]
        strong = strong[sky_sums[strong] > MIN_THROUGHPUT_LINE_SIGMA * prior_sigma[strong]]
        changes = np.where(has_data[:, strong], window_sums[:, strong] / sky_sums[strong], np.nan).T
        features = MAX_FEATURE_DEPTH * np.outer(self._channel_counts[strong], white_light.clip(0))
        limits = (THROUGHPUT_SIGMA * prior_sigma[strong, None] + features) / sky_sums[strong, None]
        scores = changes / np.maximum(limits, MIN_THROUGHPUT_CHANGE)
        count = robust.count_valid(scores)
        ordered = np.sort(np.vstack([scores, np.full(count.size, np.nan)]), axis=0)
        quartile_ranks = np.array([count // 4, count - 1 - count // 4])
        lower, upper = np.take_along_axis(ordered, quartile_ranks, axis=0)
        common_score = np.where(count >= MIN_THROUGHPUT_LINES, np.clip(0, lower, upper), 0)
        weights = robust.compute_robust_weights(common_score**2) ** 2
        change = (1 - weights) * np.nan_to_num(robust.compute_median(changes))

        # Without such lines the continuum shows a loss, since no source has negative light.
        white_sky = self._white_sky
        if white_sky > self._white_noise:
            limit = MIN_THROUGHPUT_CHANGE * white_sky + THROUGHPUT_SIGMA * self._white_noise
            deficit = white_light.clip(max=0) * (count < MIN_THROUGHPUT_LINES)
            continuum_weights = robust.compute_robust_weights(np.square(deficit / limit)) ** 2
            change += weights * (1 - continuum_weights) * deficit / white_sky
            weights *= continuum_weights
        return change.clip(-1).astype(np.float32), weights.astype(np.float32)

    def _solve(
        self, whitened: np.ndarray, window_sums: np.ndarray, weights: WindowWeights
    ) -> Solution:
        """Fit the flux terms, then the shape terms to their residual, then the flux terms again."""
        solve_flux = self.flux.build_solver(weights.flux)
        flux_coefficients = solve_flux(window_sums / self.flux_sigma)
        residual = multiply_fortran(-flux_coefficients, self.flux_model)
        residual += whitened
        shape_coefficients = self.shape.build_solver(weights.shape)(residual)
        shape_coefficients /= np.float32(self.whitener.inflation)
        window_sums = window_sums - multiply_fortran(shape_coefficients, self.shape_flux)
        flux_coefficients = solve_flux(window_sums / self.flux_sigma)
        coefficients = np.hstack([flux_coefficients, shape_coefficients])
        np.matmul(self._model.T, -coefficients.T, out=residual.T)
        residual += whitened
        return Solution(
            flux_coefficients=flux_coefficients,
            shape_coefficients=shape_coefficients,
            window_sums=window_sums,
            residual=residual,
            flux_weights=weights.flux,
            shape_weights=weights.shape,
        )

    def _apply_factors(
        self, prior: WindowWeights, flux_factor: np.ndarray, shape_factor: np.ndarray
    ) -> WindowWeights:
        """Return the products, with 1 in the windows whose weight has no effect on the fit."""
        weights = WindowWeights(prior.flux * flux_factor, prior.shape * shape_factor)
        weights.flux[:, ~self.selection.is_fitted] = 1
        weights.shape[:, ~self.selection.is_fitted] = 1
        return weights

    def _initialize_weights(self, window_sums: np.ndarray, prior: _Expectations) -> WindowWeights:
        """Return the weights before any fit, when a source's line shows against the prior."""
        factors = compute_weight_factors(
            np.square(window_sums) / self._prior_variance,
            prior.weights.flux,
            self._describe_sums(self._prior_variance),
            self.variance.flux_feature_power * prior.source_power,
        )
        factor = factors.source * limit_neighbour_weights(factors.outlier, self.selection.guard)
        return self._apply_factors(prior.weights, factor, factor)

    def _update_weights(self, solution: Solution, prior: _Expectations) -> WindowWeights:
        """Return the weights for the residuals of ``solution``.

        A window that is an outlier in its flux or in its shape loses both weights.
        """
        selection = self.selection
        flux_residual = solution.window_sums / self.flux_sigma
        flux_residual -= multiply_fortran(solution.flux_coefficients, self.flux.design)
        flux_factors = compute_weight_factors(
            np.square(flux_residual),
            prior.weights.flux,
            self._describe_sums(self.flux_sigma**2),
            self.variance.flux_feature_power * prior.source_power,
        )
        degrees_of_freedom = np.maximum(self._channel_counts - 1, 1)
        scatter = np.sqrt(2 / degrees_of_freedom) * self.whitener.inflation
        shape_statistic = WindowStatistic(
            sensitivity=self._channel_counts / selection.sum_windows(self.whitener.sigma**2),
            scatter=scatter,
            # The chi-square that is as unlikely as outlier_sigma (Wilson & Hilferty 1931).
            limit=(1 + self.setup.outlier_sigma * scatter / 3) ** 3,
        )
        chi_square = self.whitener.compute_chi_square(solution.residual) / degrees_of_freedom
        shape_factors = compute_weight_factors(
            chi_square,
            prior.weights.shape,
            shape_statistic,
            self.variance.shape_feature_power * prior.source_power,
        )
        outlier_factor = limit_neighbour_weights(
            np.minimum(flux_factors.outlier, shape_factors.outlier), selection.guard
        )
        return self._apply_factors(
            prior.weights,
            outlier_factor * flux_factors.source,
            outlier_factor * shape_factors.source,
        )

    def _solve_robustly(
        self, whitened: np.ndarray, window_sums: np.ndarray, prior: _Expectations
    ) -> Solution:
        """Run iteratively reweighted least squares on the spectra whose weights still change."""
        solution = self._solve(whitened, window_sums, self._initialize_weights(window_sums, prior))
        latest, rows = solution, np.arange(len(whitened))
        for _ in range(REWEIGHTING_STEPS):
            weights = self._update_weights(latest, prior.select_rows(rows))
            has_changed = _flag_changed_rows(weights.flux, latest.flux_weights)
            has_changed |= _flag_changed_rows(weights.shape, latest.shape_weights)
            rows = rows[has_changed]
            if not rows.size:
                break
            latest = self._solve(
                select_rows(whitened, rows),
                select_rows(window_sums, rows),
                weights.select_rows(np.flatnonzero(has_changed)),
            )
            for field in fields(Solution):
                getattr(solution, field.name)[rows] = getattr(latest, field.name)
        return solution

    def fit(
        self, spectra: np.ndarray, is_source: np.ndarray, has_line: np.ndarray | None = None
    ) -> FitResult:
        """Fit each row of ``spectra``.

        Parameters
        ----------
        spectra : ndarray, (spectra, channels)
            The data less the mean sky, with NaN for no data. It is overwritten.
        is_source : ndarray of bool, (spectra,)
        has_line : ndarray of bool, (spectra, windows), optional
            The windows in or near which the search has found a source's line.
        """
        selection = self.selection
        missing = zero_missing(spectra)
        continuum = selection.estimate_continuum(spectra, missing)
        high_pass = spectra[:, selection.channels]
        high_pass -= continuum
        white_light = np.maximum(spectra, self._min_deviation, out=spectra) @ self._white_weights

        weights = np.empty((len(spectra), selection.windows.size), np.float32, order="F")
        weights[:] = selection.is_usable
        if is_source.any():
            feature_variance = self.features.subtract_from(
                high_pass,
                continuum,
                is_source,
                selection=selection,
                channel_sigma=self.whitener.sigma,
                window_sigma=self.flux_sigma,
            )
            weights /= 1 + feature_variance
            weights[is_source] *= self.variance.source_weights
        if missing is not None:
            weights *= selection.sum_windows(missing[:, selection.channels].view(np.uint8)) == 0
            white_light /= np.maximum(1 - missing.astype(np.float32) @ self._white_weights, 1e-3)
        prior_weights = WindowWeights(weights, weights.copy(order="F"))
        if has_line is not None:
            prior_weights.flux[has_line] = 0
            prior_weights.shape[has_line] *= FLAGGED_SHAPE_WEIGHT

        window_sums = selection.sum_windows(high_pass)
        throughput_change, throughput_weights = self._estimate_outlier_throughput(
            window_sums, prior_weights.flux > 0, white_light + self.setup.removed_light
        )
        if (rows := np.flatnonzero(throughput_change)).size:
            high_pass[rows] -= np.outer(throughput_change[rows], self._sky_high_pass)
            window_sums[rows] = selection.sum_windows(high_pass[rows])
        high_pass /= self.whitener.sigma
        brightness = white_light + self.setup.removed_light - throughput_change * self._white_sky
        source_power = np.square(brightness * is_source, dtype=np.float32)
        prior = _Expectations(prior_weights, source_power[:, None])
        solution = self._solve_robustly(high_pass, window_sums, prior)
        return FitResult(
            **vars(solution),
            throughput_change=throughput_change,
            throughput_weights=throughput_weights,
            source_power=source_power,
        )
