"""Sky fibres that do not see plain sky."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ..core.spectra import Spectra
from ..numerics import robust, trends
from ..numerics.arrays import select_rows
from ..numerics.grids import fill_gaps
from ..sky import Overview
from .detection import Detection
from .line_throughput import measure_line_throughput
from .user import Inputs

MIN_VALID_FRACTION = 0.1  # of the most complete sky fibre's channels
MAX_THROUGHPUT_ERROR = 0.05  # with a larger one, the sky lines do not show the throughput
COSMIC_RAY_SIGMA = 5
MIN_RELATIVE_SCATTER = 0.01  # of the sky's continuum, between blank fibres
TREND_CLIP_SIGMA = 4  # of the fibres to which the sky's trend is fitted

# Many of the sky fibres are taken to hold light if there are this many, and that is this much
# likelier in the logarithm.
MIN_MIXTURE_COUNT, MIN_MIXTURE_EVIDENCE = 8, 5.0
MIXTURE_SIGMA, MIXTURE_LIMIT_SIGMA = 3, 3.5  # above the blank ones, in the fit and in the result

# A sky fibre holds a source if its light exceeds this many sigma, and this fraction of the sky.
SOURCE_SIGMA, SOURCE_FRACTION = 5, 0.025
THROUGHPUT_SIGMA = 4
# Fewer fibres than this do not show their scatter, so this fraction of the sky stands for it.
MIN_SCATTER_COUNT, DEFAULT_LIMIT_FRACTION = 5, 0.15
MIN_THROUGHPUT, MAX_DEFICIT_FRACTION = 0.5, 0.3  # of a sky fibre's lines, and of its continuum

# An object is darker than the sky fibres if it lacks this much of their light, and of the noise.
DARKER_FRACTION, DARKER_SIGMA = 0.15, 0.5
MIN_DARKER_SHARE, MIN_DARKER_COUNT = 0.1, 3  # of such objects, to refuse the list of sky fibres

type TrendFitter = Callable[[np.ndarray, np.ndarray], np.ndarray]  # see `trends.fit_trend`


class _FibreLight(NamedTuple):
    """Each fibre's ``throughput``, its ``error``, and its continuum beyond its sky's."""

    throughput: np.ndarray
    error: np.ndarray
    excess: np.ndarray


class _SourceLight(NamedTuple):
    """The ``light`` of sources in each sky fibre, and the ``limit`` that a blank one reaches."""

    light: np.ndarray
    limit: float


def _measure_fibre_light(flux: np.ndarray, sky: np.ndarray, overview: Overview) -> _FibreLight:
    """Compare fibres with ``sky``. A throughput that its lines do not show is 1, with no error."""
    deviations = flux - sky
    throughput, error = np.ones(len(flux)), np.zeros(len(flux))
    if overview.has_sky_lines:
        continuum = overview.continuum()
        lines = sky - continuum(sky)
        measured = measure_line_throughput(
            deviations - continuum(deviations) + lines, lines, overview
        )
        is_measured = measured.errors < MAX_THROUGHPUT_ERROR
        throughput[is_measured] = measured.values[is_measured]
        error[is_measured] = measured.errors[is_measured]
    limit = robust.compute_median(deviations.T)[:, None] + COSMIC_RAY_SIGMA * overview.scatter
    white = robust.compute_mean(np.minimum(deviations, limit).T, overview.continuum_weights)
    # Throughput raises the lines with the continuum; a star raises the continuum alone.
    return _FibreLight(
        throughput, error, white - (throughput - 1) * overview.average_continuum(sky)
    )


def _compute_mixture_cost(light: np.ndarray, scatter: float) -> float:
    """Return minus the log likelihood if some fibres are blank, and the rest hold light."""
    z = light / scatter
    has_light = z > MIXTURE_SIGMA
    fraction = has_light.mean()
    mean_light = z[has_light].mean() if has_light.any() else 1
    blank = (1 - fraction) * np.exp(-0.5 * z**2) / np.sqrt(2 * np.pi)
    sources = (z > 0) * fraction * np.exp(-np.abs(z) / mean_light) / mean_light
    return -np.log((blank + sources) / scatter + 1e-30).sum()


def _estimate_source_light(
    excess: np.ndarray, index: np.ndarray, fit_trend: TrendFitter, min_scatter: float
) -> _SourceLight:
    """Return the light in the sky fibres ``index``, under the likelier of two models.

    The fibres scatter about a trend of the sky; or else the faintest agree, to no better than
    ``min_scatter``, and the rest hold light.
    """
    deviations = np.abs(excess - np.median(excess))
    is_inlier = deviations <= TREND_CLIP_SIGMA * robust.SIGMA_PER_MAD * np.median(deviations)
    light = excess - fit_trend(excess[is_inlier], index[is_inlier])[index]
    light -= np.median(light) if light.size > 2 else light.min()
    scatter = robust.SIGMA_PER_MAD * np.median(np.abs(light))
    if light.size >= MIN_MIXTURE_COUNT:
        level, width = map(float, robust.estimate_background(excess, min_scatter))
        trend_cost = _compute_mixture_cost(light, max(scatter, min_scatter))
        if trend_cost - _compute_mixture_cost(excess - level, width) > MIN_MIXTURE_EVIDENCE:
            return _SourceLight(excess - level, MIXTURE_LIMIT_SIGMA * width)
    # The scatter of few fibres is uncertain, which raises the limit.
    return _SourceLight(light, SOURCE_SIGMA * scatter * (1 + MIN_SCATTER_COUNT / light.size))


def _check_spectrograph(
    flux: np.ndarray, index: np.ndarray, overview: Overview, fit_trend: TrendFitter
) -> dict[int, str]:
    """Return the bad ones of one spectrograph's sky fibres ``index``, unless all are."""
    valid_counts = robust.count_valid(flux.T)
    has_data = valid_counts > MIN_VALID_FRACTION * valid_counts.max()
    reasons = dict.fromkeys(index[~has_data].tolist(), "no data")
    if has_data.sum() < 2:
        return reasons
    flux = select_rows(flux, np.flatnonzero(has_data))
    sky = fill_gaps(robust.compute_median(flux))
    sky_level = overview.average_continuum(sky)
    fibres = _measure_fibre_light(flux, sky, overview)
    min_scatter = np.hypot(overview.white_noise, MIN_RELATIVE_SCATTER * sky_level)
    light, limit = _estimate_source_light(fibres.excess, index[has_data], fit_trend, min_scatter)
    if len(flux) < MIN_SCATTER_COUNT:
        limit = DEFAULT_LIMIT_FRACTION * abs(sky_level)
    limit = max(limit, SOURCE_SIGMA * overview.white_noise, SOURCE_FRACTION * abs(sky_level))
    limits = np.maximum(limit, THROUGHPUT_SIGMA * fibres.error * sky_level)
    is_faint = fibres.throughput < MIN_THROUGHPUT
    is_faint |= light < -np.maximum(limits, MAX_DEFICIT_FRACTION * abs(sky_level))
    reasons |= dict.fromkeys(index[has_data][light > limits].tolist(), "holds a source")
    reasons |= dict.fromkeys(index[has_data][is_faint].tolist(), "too faint")
    return reasons if len(reasons) < index.size else {}


def find_bad_sky_fibres(
    spectra: Spectra, index: np.ndarray, overview: Overview, inputs: Inputs
) -> dict[int, str]:
    """Return those of the fibres ``index`` that must not define the sky, each with the reason."""
    fit_trend = partial(trends.fit_trend, row_count=spectra.n_spectra, positions=inputs.positions)
    groups = np.zeros_like(index) if inputs.groups is None else inputs.groups[index]
    reasons: dict[int, str] = {}
    for group_index in (index[groups == group] for group in np.unique(groups)):
        reasons |= _check_spectrograph(spectra.flux(group_index), group_index, overview, fit_trend)
    return dict(sorted(reasons.items()))


def check_sky_fibres(detection: Detection, overview: Overview, is_sky: np.ndarray) -> str:
    """Return an error message if the sky fibres are brighter than many of the objects."""
    is_object = ~is_sky & detection.is_usable
    is_sky = is_sky & detection.is_usable
    if not is_sky.any() or detection.throughput.error > MAX_THROUGHPUT_ERROR:
        return ""
    sky_level = overview.average_continuum(overview.median_spectrum)
    noise = overview.average_continuum(overview.noise)
    margin = max(DARKER_FRACTION * sky_level, DARKER_SIGMA * noise)
    # An object's line on a sky line can pass for throughput, so it must hold without that too.
    white = detection.colours[0]
    light = np.array([white, white - (detection.throughput.values - 1) * sky_level])
    limit = np.median(light[:, is_sky], axis=1, keepdims=True) - margin
    darker_count = np.count_nonzero((light[:, is_object] < limit).all(axis=0))
    if darker_count < max(MIN_DARKER_SHARE * is_object.sum(), MIN_DARKER_COUNT):
        return ""
    return (
        f"{darker_count} of the other fibres are much darker than the sky fibres, so those must "
        "hold objects. Check is_sky (--sky-fibres): it counts from 0."
    )
