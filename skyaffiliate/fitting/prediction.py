"""Smoothing the coefficients in space, and predicting each window's flux from the others.

Both functions update the `Measurements` in place. ``targets`` is the (flux terms, line windows)
flux that each flux term has in each window.
"""

from dataclasses import dataclass

import numpy as np

from ..core import parallel
from ..numerics import crossfit
from . import row_smoothing, spatial_smoothing
from .field import Field
from .fitter import Fitter
from .measurements import Measurements
from .tiling import build_row_tiling, build_single_tile

SEAM_MAP_COUNT = 6  # of the strongest shape terms, in which seams are sought
MIN_PRECISION = 1e-3  # keeps the filters of a map without data finite
# One prior serves all rows in the cross-fit. This quantile of their variances is a wide one.
ROW_VARIANCE_QUANTILE = 0.9
BATCH_SIZE = 64  # spectra with weights of their own that are cross-fitted at a time


@dataclass(frozen=True, eq=False)
class PredictionErrors:
    """The errors of a typical spectrum's prediction.

    Attributes
    ----------
    absorbed_noise : ndarray, (shape terms,)
        The part of the noise along each shape term that its fit has absorbed.
    flux_variance : ndarray, (line windows,)
        The posterior variance of each window's flux.
    """

    absorbed_noise: np.ndarray
    flux_variance: np.ndarray


def predict_from_maps(
    measurements: Measurements, fitter: Fitter, targets: np.ndarray, field: Field
) -> PredictionErrors:
    """Predict the sky of a cube, whose spaxels borrow from their neighbours."""
    maps = Measurements(
        **{
            name: values.reshape(len(values), *field.spectra.shape)
            for name, values in vars(measurements).items()
        }
    )
    correlations = spatial_smoothing.measure_noise_correlations(maps.noise_probes)

    def predict_panel(panel: spatial_smoothing.Panel) -> PredictionErrors:
        region = (slice(None), *panel)
        flux_precision = maps.flux_precision[region][0].clip(MIN_PRECISION, 1)
        shape_precision = maps.shape_precision[region][0].clip(MIN_PRECISION, 1)
        noise = spatial_smoothing.compute_noise_spectrum(correlations, flux_precision.shape)
        shapes = spatial_smoothing.smooth_shape_maps(
            maps.shape_coefficients[region],
            signal_to_noise=fitter.shape.snr,
            weight=shape_precision,
            noise=noise,
        )
        maps.shape_coefficients[region] = shapes.coefficients
        fluxes = spatial_smoothing.smooth_flux_maps(
            maps.flux_coefficients[region],
            maps.window_fluxes[region],
            signal_to_noise=fitter.flux.snr,
            design=fitter.flux.design,
            targets=targets,
            guard=fitter.selection.guard,
            weight=flux_precision,
            noise=noise,
            power_pattern=shapes.power_pattern,
        )
        maps.flux_coefficients[region] = fluxes.coefficients
        maps.window_fluxes[region] = fluxes.predictions
        return PredictionErrors(shapes.absorbed_noise, fluxes.variance)

    panels = spatial_smoothing.split_at_seams(maps.shape_coefficients[:SEAM_MAP_COUNT])
    errors = list(parallel.map_in_threads(predict_panel, panels, field.spectra.n_threads))
    # The maps describe the sky at unit throughput.
    outliers = np.flatnonzero(measurements.throughput_change)
    throughput = 1 + measurements.throughput_change[:, outliers]
    measurements.flux_coefficients[:, outliers] *= throughput
    measurements.shape_coefficients[:, outliers] *= throughput
    measurements.window_fluxes[:, outliers] *= throughput
    return PredictionErrors(
        absorbed_noise=np.mean([panel.absorbed_noise for panel in errors], axis=0),
        flux_variance=np.mean([panel.flux_variance for panel in errors], axis=0),
    )


def _cross_fit_rows(
    measurements: Measurements,
    *,
    design: np.ndarray,
    targets: np.ndarray,
    guard: np.ndarray,
    n_threads: int | None,
) -> np.ndarray:
    """Replace each whitened window flux by its held-out prediction; return the mean variance."""
    fluxes, weights = measurements.window_fluxes, measurements.window_weights.T

    def predict_batch(rows: np.ndarray) -> np.ndarray:
        """Cross-fit (cases, spectra) rows. The spectra of one case have the same weights."""
        case_weights = weights[rows[:, 0]]
        y = fluxes[:, rows].swapaxes(0, 1)
        prediction, variance = crossfit.predict_held_out(design, targets, case_weights, y, guard)
        fluxes[:, rows] = prediction.swapaxes(0, 1)
        return np.sum(variance * case_weights, axis=0) * rows.shape[1]

    has_unit_weights = np.all(weights == 1, axis=1)
    others = np.flatnonzero(~has_unit_weights)[:, None]
    batches = [np.flatnonzero(has_unit_weights)[None]]
    batches += [others[start : start + BATCH_SIZE] for start in range(0, len(others), BATCH_SIZE)]
    variances = parallel.map_in_threads(
        predict_batch, [rows for rows in batches if rows.size], n_threads
    )
    return np.sum(list(variances), axis=0) / len(weights)


def predict_from_rows(
    measurements: Measurements, fitter: Fitter, targets: np.ndarray, field: Field, *, smooth: bool
) -> PredictionErrors:
    """Predict the sky of spectra that form no image. With ``smooth``, adjacent rows are related.

    The flux terms are smoothed from the blank rows alone, so that a line which sources share stays.
    """
    is_typical = measurements.throughput_weights[0] > 0.5
    shape_power = fitter.shape.snr**2
    if smooth:
        shapes = row_smoothing.smooth_along_rows(
            measurements.shape_coefficients,
            fitter.shape.snr,
            measurements.shape_precision[0],
            is_typical,
            build_single_tile(is_typical.size),
        )
        measurements.shape_coefficients[:] = shapes.coefficients
        shape_power = shape_power * np.median(shapes.row_variance, axis=1)

    prior_mean = np.zeros_like(measurements.flux_coefficients)
    prior_sigma = np.ones((len(prior_mean), 1))
    is_blank = is_typical & np.isin(np.arange(is_typical.size), field.sources.sky_index)
    is_blank &= field.is_fitted_exposure and not field.sources.filled
    if smooth and np.count_nonzero(is_blank) >= row_smoothing.MIN_ROW_COUNT:
        fluxes = row_smoothing.smooth_along_rows(
            measurements.flux_coefficients,
            fitter.flux.snr,
            measurements.flux_precision[0],
            is_blank,
            build_row_tiling(is_blank.size, np.flatnonzero(is_blank)),
        )
        measurements.flux_coefficients[:] = fluxes.coefficients
        prior_mean = fluxes.smooth_part * (1 + measurements.throughput_change)
        prior_sigma = np.sqrt(np.quantile(fluxes.row_variance, ROW_VARIANCE_QUANTILE, axis=1))[
            :, None
        ]

    design = fitter.flux.design[:, : targets.shape[1]]
    measurements.window_fluxes[:] -= design.T @ prior_mean
    flux_variance = _cross_fit_rows(
        measurements,
        design=prior_sigma * design,
        targets=prior_sigma * targets,
        guard=fitter.selection.guard,
        n_threads=field.spectra.n_threads,
    )
    measurements.window_fluxes[:] += targets.T @ prior_mean
    return PredictionErrors(shape_power / (1 + shape_power), flux_variance)
