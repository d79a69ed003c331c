"""Spatial trends of the sky's continuum, along a slit or over a plate."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ..core.estimate import Table
from ..exceptions import CHECK
from ..numerics import robust, trends
from ..numerics.arrays import smooth_triangular, zero_missing
from ..numerics.continuum import build_binning_matrix
from ..numerics.denoise import denoise_spectra
from ..sky import Overview
from .basis import BasisSpectra
from .field import Field

MAX_SKY_COUNT = 1000  # sky spectra; bounds the cost
BIN_COUNT = 24  # wavelength bins, which resolve an amplifier's range but no sky line
MAX_COMPONENT_COUNT = 8  # principal components of the binned residuals that get a trend
OUTLIER_SIGMA = 4  # at which cosmic rays and lines are clipped from the residuals
MAX_WING_SIGMA = 1  # of a row's white light
PATTERN_LINE_WIDTHS = 60  # over which the sky's features change together
PATTERN_SIGMA = 2.5  # from which such a change counts
MEDIAN_OFFSET_ERROR = 0.76  # sqrt(pi / 2 - 1): of the median less the mean, over that of the mean
OFFSET_SIGMA = 1.5  # from which that difference is taken for stray light
# A step is reported if it is this high in a channel's noise, over a quarter of the spectrum.
MIN_WARNING_STEP_SIGMA, STEP_QUANTILE = 1.0, 0.75
STRAY_LIGHT_SKY_COUNTS = 120, 200  # the offset fades out as one spectrum's share becomes small


def _read_residuals(field: Field, sky: Table, index: np.ndarray) -> np.ndarray:
    """Return the sampled spectra ``index`` minus ``sky``, without outliers in either direction."""
    overview = field.overview
    flux = field.sample.read_flux(index, field.inputs.throughput)
    if field.detection:
        flux[field.detection.emission.voxels.get_indices(index)] = np.nan
    residuals = (flux - sky(index)) * overview.valid_channels
    continuum = overview.continuum(tolerance=OUTLIER_SIGMA)
    missing = zero_missing(residuals)
    nodes = trends.remove_outlier_rows(continuum.compute_nodes(residuals, missing).T)
    smooth = (continuum.interpolation_matrix @ nodes.T).T.astype(np.float32)
    limit = OUTLIER_SIGMA * overview.scatter
    high_pass = (residuals - smooth).clip(-limit, limit)
    return smooth + (high_pass if missing is None else high_pass * ~missing)


def _fit_sky_pattern(overview: Overview, high_pass: np.ndarray, pattern: np.ndarray) -> np.ndarray:
    """Return ``pattern`` times a smooth factor, fitted to each of ``high_pass``."""
    width = round(PATTERN_LINE_WIDTHS * overview.line_width)
    weighted = pattern / overview.noise.astype(float) ** 2
    precision = smooth_triangular(weighted * pattern, width).clip(0) * width + 1e-30
    projection = smooth_triangular(weighted * high_pass, width) * width
    gain = 1 - PATTERN_SIGMA**2 * precision / np.maximum(projection**2, 1e-300)
    return gain.clip(0) * projection / precision * pattern


def _restrict_to_sky(overview: Overview, spectra: np.ndarray) -> np.ndarray:
    """Return the part of ``spectra`` that can be a change of the sky, and not a source's line.

    It is their continuum, the sky's own lines and absorption times smooth factors, and changes of
    the sky lines' profiles that carry no flux.
    """
    windows = overview.windows
    is_usable = ~overview.is_nebular[windows.window_index] & overview.valid_channels
    continuum = overview.continuum(~is_usable, tolerance=OUTLIER_SIGMA)
    result = continuum(spectra)
    patterns = [overview.lines - continuum(overview.lines)]
    if overview.state == "present":
        sky = overview.median_spectrum - overview.lines
        patterns.append((sky - continuum(sky)) * ~overview.on_line)
    for pattern in patterns:
        result += _fit_sky_pattern(overview, spectra - result, pattern * is_usable)
    has_sky_line = (windows.reduce_sum(1.0 * overview.on_line) > 0)[windows.window_index]
    denoised = denoise_spectra(spectra - result, overview.noise, overview.line_width)
    result += BasisSpectra.split(denoised, overview).shape * (has_sky_line & is_usable)
    return result * overview.valid_channels


def _flag_wing_rows(field: Field, index: np.ndarray, white_light: np.ndarray) -> np.ndarray:
    """Return which of the sky spectra ``index`` hold enough of a source's wings to bend a curve."""
    if field.detection is None:
        return np.zeros(index.size, bool)
    source_light = np.nan_to_num(field.detection.colours[0] * field.sources.mask).astype(float)
    wings = trends.fit_wings(white_light, index, source_light)
    noise = robust.compute_rms(np.diff(white_light, prepend=0)) / np.sqrt(2)
    return wings > max(MAX_WING_SIGMA * noise, np.median(wings))


class _ComponentTrends(NamedTuple):
    """The (spectra, components) ``amplitudes`` of ``components``, and the part in ``steps``."""

    amplitudes: np.ndarray
    steps: np.ndarray
    components: np.ndarray


def _fit_component_trends(
    field: Field, index: np.ndarray, residuals: np.ndarray
) -> _ComponentTrends:
    """Return the trends of the principal components of ``residuals``, in spectra ``index``."""
    overview = field.overview
    centred = residuals - residuals.mean(axis=0)
    bin_width = -(-centred.shape[1] // BIN_COUNT)
    binning = build_binning_matrix(overview.continuum_weights, bin_width)
    bin_noise = np.sqrt(binning.power(2) @ overview.noise**2)
    binned = centred @ binning.T / np.where(bin_noise > 0, bin_noise, np.inf)
    scores = np.linalg.svd(binned, full_matrices=False).U.T[:MAX_COMPONENT_COUNT]

    fit_trend = partial(
        trends.fit_trend_parts,
        rows=index,
        row_count=field.spectra.n_spectra,
        positions=field.inputs.positions,
        # Where a source's light reaches the sky spectra, a curve would extrapolate it inwards.
        is_curved=not field.sources.outskirts,
    )
    smooth, steps = np.array([fit_trend(y) for y in scores]).transpose(1, 2, 0)
    return _ComponentTrends(smooth + steps, steps, _restrict_to_sky(overview, scores @ centred))


def _check_unlocated_steps(
    field: Field, index: np.ndarray, fit: _ComponentTrends
) -> tuple[str, ...]:
    """Return a warning if a large step lies among other spectra, between two of ``index``."""
    overview = field.overview
    gaps = np.flatnonzero(np.diff(index) > 1)
    if not gaps.size:
        return ()
    jumps = (fit.steps[index[gaps + 1]] - fit.steps[index[gaps]]) @ fit.components
    continuum = overview.continuum()
    heights = np.quantile(np.abs(continuum(jumps / overview.noise)), STEP_QUANTILE, axis=1)
    if heights.max() < MIN_WARNING_STEP_SIGMA:
        return ()
    listed = ", ".join(
        f"{index[gap] + 1}-{index[gap + 1] - 1}" for gap in gaps[heights >= MIN_WARNING_STEP_SIGMA]
    )
    return (
        f"{CHECK}The background has a step of {heights.max():.1f} times the noise within rows "
        f"{listed}, where no sky spectrum shows it. Their continuum may be off by that much.",
    )


def _estimate_stray_light_offset(overview: Overview, residuals: np.ndarray) -> np.ndarray:
    """Return the spectrum that moves the continuum from the mean sky spectrum's to the median's.

    Stray light only adds to a sky fibre, so it biases the mean more than the median.
    """
    white_light = np.average(residuals, axis=1, weights=overview.continuum_weights)
    offset = np.median(white_light) - white_light.mean()
    noise = MEDIAN_OFFSET_ERROR * robust.compute_rms(white_light - np.median(white_light))
    offset *= max(1 - (OFFSET_SIGMA * noise) ** 2 / (white_light.size * offset**2 + 1e-300), 0)
    continuum = overview.continuum()(overview.median_spectrum).clip(0)
    if overview.has_sky_lines and continuum.any():
        offset = offset * (continuum / overview.average_continuum(continuum))
    gain = np.interp(len(residuals), STRAY_LIGHT_SKY_COUNTS, [1, 0])
    return gain * offset * overview.valid_channels


@dataclass(frozen=True, eq=False)
class ContinuumTrends:
    """The ``trends``, whose mean over the sky spectra is zero, and the ``offset`` of that mean."""

    trends: Table
    offset: Table
    warnings: tuple[str, ...]


def fit_continuum_trends(field: Field, sky: Table) -> ContinuumTrends:
    """Return the residual continuum of ``sky`` in every spectrum, predicted from the sky spectra.

    The result for spectrum ``i`` is ``offset + sum_k t_k(i) * C_k``. The ``C_k`` are principal
    components of the residuals, and each has its own spatial trend ``t_k``, such as moonlight with
    a slope over the plate, or a step in the channels of one amplifier.
    """
    index = field.sample.select_indices(field.sources.sky_index, MAX_SKY_COUNT)
    residuals = _read_residuals(field, sky, index)
    white_light = np.average(residuals, axis=1, weights=field.overview.continuum_weights)
    is_fitted = ~_flag_wing_rows(field, index, white_light)
    fit = _fit_component_trends(field, index[is_fitted], residuals[is_fitted])
    amplitudes, components = fit.amplitudes, fit.components
    detrended = residuals - amplitudes[index] @ components
    offset = _estimate_stray_light_offset(field.overview, detrended)
    return ContinuumTrends(
        Table(amplitudes.astype(np.float32), components.astype(np.float32)),
        Table.of(len(amplitudes), offset),
        _check_unlocated_steps(field, index[is_fitted], fit),
    )
