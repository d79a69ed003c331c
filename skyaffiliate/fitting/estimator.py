"""The sky of every spectrum: the mean sky, the terms, and each window's predicted flux."""

from dataclasses import dataclass, replace

import numpy as np

from ..core.estimate import SkyEstimate, Table
from ..sources.search import compute_detection_threshold
from . import row_smoothing
from .basis import BasisSpectra
from .continuum_trends import fit_continuum_trends
from .field import Field, flag_unfitted_channels
from .fitter import FitSetup, Fitter
from .flat_field import correct_flat_field
from .mean_sky import estimate_mean_sky
from .measurements import Measurements, measure_spectra
from .prediction import predict_from_maps, predict_from_rows
from .resampling_residuals import fit_resampling_residuals
from .residual_variance import ResidualVariance
from .shape_flux import ShapeFluxCorrection
from .training import TrainingSample
from .uncertainty import compute_uncertainty, measure_continuum_error
from .variance_check import measure_residual_variance
from .window_selection import Continuum, WindowSelection

CALIBRATION_SAMPLE_SIZE = 200  # blank spectra, and as many sources
CALIBRATION_STEPS = 2
PROFILE_RIDGE = 1e-4  # of the variance of a window's flux; terms with less have no effect
MIN_MAP_SIZE = 5  # spaxels on a side, for a cube to be smoothed as maps


def _build_calibrated_fitter(
    field: Field, setup: FitSetup, terms: BasisSpectra, mean: np.ndarray
) -> Fitter:
    """Return a fitter whose variance has been checked on this exposure's residuals."""
    sample = TrainingSample.from_field(field, CALIBRATION_SAMPLE_SIZE, CALIBRATION_SAMPLE_SIZE)
    variance = ResidualVariance.from_overview(setup.overview, setup.selection)
    fitter = Fitter(setup, terms, variance, sample.measure_features(setup, mean))
    if setup.selection.is_fitted.any() and sample.index.size > 1:
        for _ in range(CALIBRATION_STEPS):
            fit = sample.fit(fitter, mean)
            variance = measure_residual_variance(sample, fitter, fit)
            fitter = Fitter(setup, terms, variance, fitter.features)
    return fitter


def _build_change_profiles(
    fitter: Fitter, targets: np.ndarray, line_profiles: np.ndarray
) -> np.ndarray:
    """Return the (line windows, channels) change of the sky that adds a unit of flux to a window.

    It is the regression of the flux terms on their flux in the window, and so includes the
    continuum that goes with a line. ``line_profiles`` stand in where the terms have no flux.
    """
    overview, selection = fitter.setup.overview, fitter.selection
    in_window = overview.windows.window_index == selection.windows[: len(line_profiles), None]
    ridge = PROFILE_RIDGE * np.square(fitter.flux_sigma[: len(line_profiles), None])
    covariance = targets.T @ fitter.flux.terms * (in_window & overview.valid_channels)
    variance = np.square(targets).sum(axis=0)[:, None]
    return ((covariance + ridge * line_profiles) / (variance + ridge)).astype(np.float32)


def _build_sky_table(
    level: np.ndarray,
    measurements: Measurements,
    fitter: Fitter,
    *,
    targets: np.ndarray,
    corrected_windows: np.ndarray,
) -> Table:
    """Return the sky at unit throughput, as a sum of products of coefficients and spectra.

    Each line window's flux is replaced by its prediction.
    """
    overview, selection = fitter.setup.overview, fitter.selection
    line_windows = selection.windows[: selection.line_window_count]
    profile = overview.windows.normalize_profiles(overview.lines, overview.valid_channels)
    line_profiles = (overview.windows.window_index == line_windows[:, None]) * profile
    profiles = _build_change_profiles(fitter, targets, line_profiles)
    flux_terms = (fitter.flux.terms - targets @ profiles).astype(np.float32)
    parts = (
        Table(measurements.throughput_change.T, fitter.setup.scalable_sky[None].astype(np.float32)),
        Table(measurements.flux_coefficients.T, flux_terms),
        Table(measurements.shape_coefficients.T, fitter.shape.terms),
        Table(measurements.window_fluxes.T, profiles),
        Table(measurements.shape_flux_changes.T, line_profiles[corrected_windows]),
    )
    return replace(Table.of(measurements.flux_precision.size, level), parts=parts)


@dataclass(frozen=True, eq=False)
class _CorrectedSky:
    """The ``estimate`` with what the blank spectra add, and the error of that."""

    estimate: SkyEstimate
    mean_error: np.ndarray


def _add_blank_corrections(
    field: Field, level: np.ndarray, sky: Table, mean_error: np.ndarray
) -> _CorrectedSky:
    """Add what only the blank spectra show: the continuum in space, and the mean sky."""
    blank_index, throughput = field.sources.sky_index, field.inputs.throughput
    colours = source_mask = None
    warnings: tuple[str, ...] = ()
    if field.spectra.is_cube:
        flat = correct_flat_field(field, sky.scale_rows(throughput))
        source_mask = field.sources.mask.copy()
        source_mask.flat[np.setdiff1d(blank_index, flat.blank, assume_unique=True)] = True
        colours, blank_index, warnings = flat.colours, flat.blank, flat.warnings
        sky = sky.add_table(flat.pattern.scale_rows(None if throughput is None else 1 / throughput))
    continuum = None
    if field.is_fitted_exposure and not field.spectra.is_cube:
        continuum = fit_continuum_trends(field, sky)
        sky, warnings = sky.add_table(continuum.trends), continuum.warnings
    if field.is_fitted_exposure:
        change, mean_error = estimate_mean_sky(field, level, sky, blank_index)
        sky = sky.add_table(change)
    if continuum is not None:
        sky = sky.add_table(continuum.offset)
        if (resampling_residuals := fit_resampling_residuals(field, sky)) is not None:
            sky = sky.add_table(resampling_residuals)
    estimate = SkyEstimate(
        sky.scale_rows(throughput), source_mask=source_mask, colours=colours, warnings=warnings
    )
    continuum_error = measure_continuum_error(field, sky, blank_index)
    return _CorrectedSky(estimate, np.hypot(mean_error, continuum_error))


def _build_coefficient_table(measurements: Measurements, fitter: Fitter) -> Table:
    """Return the coefficients of the given terms: those of flux, then those of shape."""
    flux_rotation, shape_rotation = fitter.flux.rotation, fitter.shape.rotation
    flux_part = np.pad(flux_rotation, ((0, 0), (0, shape_rotation.shape[1])))
    shape_part = np.pad(shape_rotation, ((0, 0), (flux_rotation.shape[1], 0)))
    return Table(measurements.flux_coefficients.T, flux_part.astype(np.float32)).add_table(
        Table(measurements.shape_coefficients.T, shape_part.astype(np.float32))
    )


def estimate_sky(
    field: Field,
    level: np.ndarray,
    terms: BasisSpectra,
    *,
    error: np.ndarray,
    unsubtracted_mean: np.ndarray | None = None,
    continuum: Continuum | None = None,
    pool: bool = True,
    refine: bool = True,
) -> SkyEstimate:
    """Return each spectrum's sky.

    Parameters
    ----------
    field : Field
    level, error : ndarray
        The sky that all spectra share, and its noise.
    terms : BasisSpectra
    unsubtracted_mean : ndarray, optional
        What all spectra share besides, which is not sky.
    continuum : callable, optional
        The filter that removes the sources' continuum.
    pool : bool
        Let spaxels, rows or fibres borrow from their neighbours.
    refine : bool
        Measure the level again on the blank spectra, if this exposure gave it and has any.

    Returns
    -------
    SkyEstimate
        Its coefficients are those of the flux terms, then those of the shape terms.
    """
    spectra, overview = field.spectra, field.overview
    mean = level if unsubtracted_mean is None else level + unsubtracted_mean
    selection = WindowSelection.from_overview(overview, flag_unfitted_channels(field), continuum)
    setup = FitSetup(
        overview=overview,
        selection=selection,
        scalable_sky=level * (overview.state == "present"),
        outlier_sigma=compute_detection_threshold(
            field.inputs.false_alarm_rate, len(overview.windows)
        ),
        removed_light=max(overview.average_continuum(mean - level), 0.0),
    )
    fitter = _build_calibrated_fitter(field, setup, terms, mean)
    targets = overview.windows.reduce_sum(fitter.flux.terms * overview.valid_channels)
    targets = targets[:, selection.windows[: selection.line_window_count]]
    correction = ShapeFluxCorrection.from_fitter(fitter, targets)

    pool &= bool(fitter.flux.snr.size and fitter.shape.snr.size)
    as_maps = pool and spectra.is_cube and min(spectra.shape) >= MIN_MAP_SIZE
    measurements = measure_spectra(field, mean, fitter, correction, as_maps=as_maps)
    if as_maps:
        errors = predict_from_maps(measurements, fitter, targets, field)
    else:
        pool &= not spectra.is_cube and spectra.n_spectra >= row_smoothing.MIN_ROW_COUNT
        errors = predict_from_rows(measurements, fitter, targets, field, smooth=pool)
    errors = replace(errors, flux_variance=errors.flux_variance + correction.variance)
    sky = _build_sky_table(
        level, measurements, fitter, targets=targets, corrected_windows=correction.windows
    )

    corrected = _CorrectedSky(SkyEstimate(sky.scale_rows(field.inputs.throughput)), error)
    if field.is_fitted_exposure and field.sources.filled:
        # No mean spectrum is subtracted, but a fit to one.
        corrected = replace(corrected, mean_error=np.zeros_like(error))
    elif refine and not (field.sources.filled or field.inputs.lines_only):
        corrected = _add_blank_corrections(field, level, sky, error)
    precision = measurements.shape_precision[0]
    uncertainty = compute_uncertainty(fitter, errors, corrected.mean_error, precision)
    return replace(
        corrected.estimate,
        variance_ratio=uncertainty.variance_ratio,
        error=uncertainty.sky_variance,
        left_out=field.detection.emission.voxels if field.detection else None,
        coefficients=_build_coefficient_table(measurements, fitter),
    )
