"""Learning which terms the sky has, and how large they are, by empirical Bayes.

Each iteration fits the training sample, checks the variance on the residuals, and maximises the
marginal likelihood of the priors.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..numerics import eigen, gaussian, robust
from ..numerics.arrays import multiply_fortran, select_rows, sum_products, zero_missing
from ..numerics.denoise import denoise_spectra
from ..sky import Overview
from ..sky.noise_model import NOISE_ELECTRONS
from ..sky.sample import RUN_LENGTH
from ..sources.search import compute_detection_threshold
from .basis import (
    CONSTANT_DISTORTION_ROWS,
    THROUGHPUT_SIZES,
    BasisSpectra,
    TermFamilies,
    build_flux_basis,
    build_shape_basis,
    build_throughput_terms,
)
from .continuum_coupling import fit_continuum_coupling, measure_throughput_scatter
from .eigenspectra import Eigenspectra, find_eigenspectra
from .field import Field, flag_unfitted_channels
from .fitter import FitResult, FitSetup, Fitter
from .observations import Observations, extract_shapes, extract_window_fluxes
from .residual_variance import ResidualVariance, ShapeWhitener
from .term_correction import correct_terms
from .training import TrainingSample
from .variance_check import measure_residual_variance
from .window_selection import CONTINUUM_TOLERANCE, Continuum, WindowSelection

MAX_OBJECT_SPECTRA = 300
WARMUP_SAMPLE_SIZE = 400  # spectra, from which the scales of the known terms are learned
SCALE_ITERATIONS, MAX_EXTRA_REFINEMENTS = 2, 3
# The terms have converged if they miss less than this part of the noise's variance. Below it, a
# further refinement changes the sky's error by a few per cent.
CONVERGED_MISSED_RATIO = 0.25
COMMON_SCALE_STEPS, FAMILY_SCALE_STEPS = 2, 5  # of the fixed point, in each iteration
COVARIANCE_PRIOR_WEIGHT = 3  # spectra that the terms' independent priors count as
INLIER_SIGMA, CONTINUUM_CLIP_SIGMA = 4, 5  # of the scatter, for a sample and a node of the mean
# Of the variance that the terms miss, a refinement takes this part for noise. It tries to explain
# the rest, which would otherwise hide the very patterns that cause it.
UNEXPLAINED_FRACTION = 0.1
MIN_EIGENSPECTRUM_COUNT = 24


@dataclass(frozen=True, eq=False)
class TrainingResult:
    """What the training sample has shown.

    Attributes
    ----------
    mean, error : ndarray
        The mean of the sky spectra, and its noise.
    terms : BasisSpectra
    extra_components : ndarray, (components, channels)
        Further eigenspectra of the lines' shapes, which do not stand above the noise.
    extra_variances : ndarray
        Their eigenvalues, in units of the noise.
    training : TrainingSample
    fitter, fit
        The last fit of the sample.
    """

    mean: np.ndarray
    error: np.ndarray
    terms: BasisSpectra
    extra_components: np.ndarray
    extra_variances: np.ndarray
    training: TrainingSample
    fitter: Fitter
    fit: FitResult


def compute_mean_spectrum(flux: np.ndarray, overview: Overview) -> tuple[np.ndarray, np.ndarray]:
    """Return the robust mean of spectra, and its noise."""
    # Other spectra are missing in each channel, so their continua are averaged apart.
    deviations = flux - overview.median_spectrum
    continuum = overview.continuum(tolerance=CONTINUUM_TOLERANCE)
    missing = zero_missing(deviations)
    nodes = continuum.compute_nodes(deviations, missing)
    deviations -= (continuum.interpolation_matrix @ nodes).T
    if missing is not None:
        np.copyto(deviations, np.nan, where=missing)
    centre = np.nan_to_num(
        robust.compute_median(deviations[:: len(flux) // WARMUP_SAMPLE_SIZE + 1])
    )
    deviations -= centre
    zero_missing(deviations)
    weights = robust.compute_robust_weights(
        np.square(deviations / (INLIER_SIGMA * overview.scatter))
    )
    if missing is not None:
        np.copyto(weights, 0, where=missing)
    total_weight = weights.sum(axis=0)
    mean = overview.median_spectrum + centre
    mean += sum_products(weights, deviations) / np.maximum(total_weight, 1e-30)
    mean += continuum.interpolation_matrix @ robust.compute_clipped_mean(
        nodes.T, CONTINUUM_CLIP_SIGMA
    )
    mean = np.where((total_weight > 0) & overview.valid_channels, mean, overview.median_spectrum)
    return mean, overview.noise / np.sqrt(total_weight.clip(1))


def _fit_family_scales(
    design: np.ndarray, family: np.ndarray, y: np.ndarray, precisions: np.ndarray
) -> np.ndarray:
    """Return the (terms, 1) scales of whitened terms: one for all, times one for each family.

    A family that the data cannot measure thereby follows the others.
    """
    scales = np.ones((len(design), 1))
    stages = (np.zeros_like(family), COMMON_SCALE_STEPS), (family, FAMILY_SCALE_STEPS)
    for stage_family, step_count in stages:
        scales *= gaussian.estimate_prior_scales(
            scales * design,
            y,
            np.ones(y.shape[1]),
            family=stage_family,
            precisions=precisions,
            iteration_count=step_count,
        )[:, None]
    return scales.astype(np.float32)


def _fit_flux_scales(
    candidates: TermFamilies,
    observations: Observations,
    selection: WindowSelection,
    variance: ResidualVariance,
) -> np.ndarray:
    """Return the scale of each flux term.

    Only the scale of each family is learned. A full covariance would let the flux that a spectrum
    has in a window teach how the other windows predict it.
    """
    inverse_sigma = selection.is_fitted / np.sqrt(variance.window_variance)
    design = selection.sum_windows(selection.filter_high_pass(candidates.terms)) * inverse_sigma
    y = observations.values * inverse_sigma
    return _fit_family_scales(design, candidates.family, y, observations.precisions)


def _estimate_sky_continuum(overview: Overview, mean_sky: np.ndarray) -> np.ndarray:
    """Return the sky between its emission lines, with its absorption lines.

    Once the sky has been subtracted, the noise still traces its continuum.
    """
    if overview.state == "present":
        continuum = mean_sky - overview.lines
    else:
        continuum = NOISE_ELECTRONS * overview.continuum()(overview.noise)
    is_nebular = overview.is_nebular[overview.windows.window_index]
    return np.where(is_nebular, overview.continuum(is_nebular)(continuum), continuum)


class _PriorLearner:
    """The terms and the residual variance, as the iterations update them.

    Attributes
    ----------
    terms : BasisSpectra
    eigenspectra : Eigenspectra
        Those of the last refinement.
    fitter, fit
        The last fit.
    """

    def __init__(
        self,
        setup: FitSetup,
        training: TrainingSample,
        *,
        mean: np.ndarray,
        sky_continuum: np.ndarray,
        throughput_scatter: float,
    ) -> None:
        overview = setup.overview
        self.setup = setup
        self.mean = mean
        self.expected_coupling = self.coupling = float(overview.state == "present")
        self.line_terms = build_flux_basis(overview)
        self.continuum_terms = np.zeros_like(self.line_terms.terms)
        throughput_terms = build_throughput_terms(sky_continuum)
        self.continuum_terms[: len(throughput_terms)] = throughput_terms
        self.shape_candidates = build_shape_basis(overview, self.coupling * sky_continuum)
        self.constant_distortions = self.shape_candidates.terms[CONSTANT_DISTORTION_ROWS]
        self.flux_scales = np.ones((len(self.continuum_terms), 1), np.float32)
        self.min_throughput_scale = throughput_scatter / THROUGHPUT_SIZES[0]
        self.flux_scales[0] = max(self.min_throughput_scale, 1)
        self.terms = BasisSpectra(
            self.flux_scales * self._build_flux_candidates().terms, self.shape_candidates.terms
        )
        self.variance = ResidualVariance.from_overview(overview, setup.selection)
        self.features = training.measure_features(setup, mean)
        no_components = self.terms.shape[:0]
        self.eigenspectra = Eigenspectra(no_components, no_components, np.zeros(0))

    def _build_flux_candidates(self) -> TermFamilies:
        terms = self.line_terms.terms + np.float32(self.coupling) * self.continuum_terms
        return replace(self.line_terms, terms=terms)

    def _set_terms(
        self,
        flux_terms: np.ndarray,
        shape_terms: np.ndarray,
        shapes: Observations,
        whitener: ShapeWhitener,
    ) -> None:
        """Store the terms, with one more for the mean of the sources' ``shapes``.

        The objects' lines may be wider or narrower than the sky fibres'. That term has only
        distortions that are constant in wavelength, so a line that the sources share cannot set it.
        """
        if shapes.source_mean.any():
            design = whitener.whiten_terms(self.constant_distortions)
            y = whitener.whiten_spectra(shapes.source_mean[None])
            coefficients = gaussian.solve_posterior_mean(design, y, np.ones(y.shape[1]))
            mean_term = coefficients.astype(np.float32) @ self.constant_distortions
            shape_terms = np.vstack([shape_terms, mean_term])
        self.terms = BasisSpectra(flux_terms, shape_terms)

    def fit_sample(self, sample: TrainingSample) -> None:
        """Fit ``sample`` with the current terms."""
        self.fitter = Fitter(self.setup, self.terms, self.variance, self.features)
        self.fit = sample.fit(self.fitter, self.mean)

    def update_scales(self, sample: TrainingSample, *, is_cube: bool) -> None:
        """Learn the scales of the known terms, and how far the continuum follows the lines."""
        self.fit_sample(sample)
        fitter, fit, selection = self.fitter, self.fit, self.setup.selection
        self.variance = measure_residual_variance(sample, fitter, fit)
        coupling_change = fit_continuum_coupling(
            sample,
            fitter,
            fit,
            mean=self.mean,
            continuum_terms=self.flux_scales * self.continuum_terms,
            expected_change=self.expected_coupling - self.coupling,
            is_cube=is_cube,
        )
        self.coupling = max(self.coupling + coupling_change, 0.0)
        flux_candidates = self._build_flux_candidates()
        fluxes = extract_window_fluxes(fitter, fit, sample)
        self.flux_scales = _fit_flux_scales(flux_candidates, fluxes, selection, self.variance)
        self.flux_scales[0] = self.flux_scales[0].clip(self.min_throughput_scale)

        whitener = ShapeWhitener(selection, self.variance)
        shapes = extract_shapes(fitter, fit, sample)
        shape_scales = _fit_family_scales(
            whitener.whiten_terms(self.shape_candidates.terms),
            self.shape_candidates.family,
            whitener.whiten_spectra(shapes.values),
            shapes.precisions,
        )
        shape_terms = shape_scales * self.shape_candidates.terms
        self._set_terms(self.flux_scales * flux_candidates.terms, shape_terms, shapes, whitener)

    def refine_terms(
        self,
        sample: TrainingSample,
        *,
        field_shape: tuple[int, ...],
        count_rule: Callable[[np.ndarray], int],
        component_count: int,
        with_correction: bool,
    ) -> None:
        """Correct the terms, add the eigenspectra that they leave, and learn their covariance."""
        self.fit_sample(sample)
        fitter, fit = self.fitter, self.fit
        corrected = BasisSpectra(fitter.flux.terms, fitter.shape.terms)
        if with_correction:
            self.variance = measure_residual_variance(sample, fitter, fit)
            corrected = correct_terms(sample, fitter, fit, mean=self.mean, field_shape=field_shape)

        unexplained = np.float32(UNEXPLAINED_FRACTION) * self.variance.channel_missed
        variance = replace(self.variance, channel_missed=unexplained)
        whitener = ShapeWhitener(self.setup.selection, variance)
        shapes = extract_shapes(fitter, fit, sample)
        y = whitener.whiten_spectra(shapes.values)
        design = whitener.whiten_terms(corrected.shape)
        self.eigenspectra = find_eigenspectra(
            y,
            shapes.precisions,
            design,
            setup=self.setup,
            whitener=whitener,
            count_rule=count_rule,
            max_count=component_count,
        )
        added = self.eigenspectra.significant
        mixing = gaussian.estimate_prior_mixing(
            np.vstack([design, whitener.whiten_terms(added)]),
            y,
            np.ones(y.shape[1]),
            prior_weight=COVARIANCE_PRIOR_WEIGHT,
            precisions=shapes.precisions,
        )
        shape_terms = multiply_fortran(mixing.astype("f4"), np.vstack([corrected.shape, added]))
        self._set_terms(corrected.flux, shape_terms, shapes, whitener)


def fit_priors(
    field: Field,
    with_objects: bool = True,
    *,
    ignore: np.ndarray | None = None,
    continuum: Continuum | None = None,
    count_rule: Callable[[np.ndarray], int] = eigen.count_above_noise,
    min_component_count: int = 0,
) -> TrainingResult:
    """Alternate between fitting the sample and learning the priors from the fit.

    Parameters
    ----------
    field : Field
    with_objects : bool
        Let the object fibres show how the sky varies. Only blank spectra ever give its mean.
    ignore : ndarray of bool, optional
        Channels to leave out, besides the protected ones.
    continuum : callable, optional
        The filter that removes the sources' continuum.
    count_rule : callable
        Gives the number of significant eigenspectra from the eigenvalues.
    min_component_count : int
        The number of eigenspectra to compute at least.
    """
    overview = field.overview
    object_count = MAX_OBJECT_SPECTRA if with_objects and not field.spectra.is_cube else 0
    training = TrainingSample.from_field(field, field.sample.index.size, object_count)
    if field.sources.filled:
        # There the search also flags the sky's own residuals, which the mean must not lack.
        blank = field.sample.read_flux(training.index[training.is_sky], field.inputs.throughput)
    else:
        blank = select_rows(training.flux, np.flatnonzero(training.is_sky))
    mean, error = compute_mean_spectrum(blank, overview)

    mean_sky = denoise_spectra(mean, error, overview.line_width)
    sky_continuum = _estimate_sky_continuum(overview, mean_sky)
    if field.inputs.lines_only:
        mean_sky, sky_continuum = overview.lines, np.zeros_like(sky_continuum)
    is_ignored = flag_unfitted_channels(field)
    if ignore is not None:
        is_ignored = is_ignored | ignore
    setup = FitSetup(
        overview=overview,
        selection=WindowSelection.from_overview(overview, is_ignored, continuum),
        scalable_sky=mean_sky * (overview.state == "present"),
        outlier_sigma=compute_detection_threshold(
            field.inputs.false_alarm_rate, len(overview.windows)
        ),
    )
    learner = _PriorLearner(
        setup,
        training,
        mean=mean,
        sky_continuum=sky_continuum,
        throughput_scatter=measure_throughput_scatter(field),
    )
    if setup.selection.is_fitted.any() and training.index.size > 1:
        warmup_index = field.sample.select_indices(training.index, WARMUP_SAMPLE_SIZE, RUN_LENGTH)
        warmup = training.select_subset(warmup_index)
        for _ in range(SCALE_ITERATIONS):
            learner.update_scales(warmup, is_cube=field.spectra.is_cube)
        refine_terms = partial(
            learner.refine_terms, field_shape=field.spectra.shape, count_rule=count_rule
        )
        needs_correction = learner.variance.missed_ratio > CONVERGED_MISSED_RATIO
        for _ in range(MAX_EXTRA_REFINEMENTS):
            if learner.variance.missed_ratio <= CONVERGED_MISSED_RATIO:
                break
            refine_terms(warmup, component_count=MIN_EIGENSPECTRUM_COUNT, with_correction=True)
        component_count = max(min_component_count, MIN_EIGENSPECTRUM_COUNT)
        refine_terms(training, component_count=component_count, with_correction=needs_correction)
    else:
        learner.fit_sample(training)
    return TrainingResult(
        mean=mean,
        error=error,
        terms=learner.terms,
        extra_components=learner.eigenspectra.extra,
        extra_variances=learner.eigenspectra.extra_variances,
        training=training,
        fitter=learner.fitter,
        fit=learner.fit,
    )
