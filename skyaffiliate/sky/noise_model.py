"""The one noise model of spectra: read noise plus gain times flux.

The scatter between spectra is the noise plus the sky's own variation. Between the sky lines the
two are nearly equal, and the scatter gives the noise. On the lines of a deep exposure the
variation is far larger, and the noise comes from the model.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from ..core import parallel
from ..numerics import robust
from ..numerics.arrays import select_rows
from ..numerics.continuum import estimate_baseline
from ..numerics.grids import fill_gaps
from ..numerics.variance import (
    estimate_variance_baseline,
    fit_variance_components,
    shrink_variance_ratio,
)

# A line of height A raises the variance by a fraction A / (sigma n), where n is the noise in
# electrons. This n is typical. It only sets where a fit starts.
NOISE_ELECTRONS = 7.0
INITIAL_VARIATION = 0.03  # of a line's height, between spectra; where the fit of the gain starts
INITIAL_QUANTILE = 0.4  # of measured over input variance; below the median, which lines raise
LINE_SIGMA, LINE_REACH = 2, 7  # a line of this height may vary, in this many channels around it
BASELINE_WIDTH = 151  # channels; far wider than a blend of sky lines
MIN_SPECTRUM_COUNT = 4  # with fewer, the differences between spectra are not robust to a source
DIFFERENCE_ORDER = 6  # along the spectrum; such differences are nearly blind to a resolved line
DIFFERENCE_GAIN = 924  # the variance of sixth differences of unit white noise: comb(12, 6)
DIFFERENCE_EFFICIENCY = 2 / 3  # degrees of freedom in each difference of adjacent spectra
# Over this range a channel's excess variance begins to count. Below it, two cosmic rays suffice.
EXCESS_DEGREES_OF_FREEDOM = 6, 12
MIN_RELATIVE_NOISE = 0.05  # of the median over channels; less is padding or interpolation


@dataclass(frozen=True, eq=False)
class MeasuredVariance:
    """The ``variance`` of each channel, and the ``degrees_of_freedom`` of each such value."""

    variance: np.ndarray
    degrees_of_freedom: float


def fill_nonpositive(values: np.ndarray, fallback: float) -> np.ndarray:
    """Return ``values`` with zeros and NaNs interpolated, or ``fallback`` if there is no other."""
    return fill_gaps(np.where(values > 0, values, np.nan).astype(np.float32), fallback)


def measure_variance(
    flux: np.ndarray,
    high_pass: np.ndarray,
    is_copy: np.ndarray,
    epsilon: float,
    n_threads: int | None,
) -> MeasuredVariance:
    """Measure the variance from differences, which extended sources and patterns hardly affect.

    Parameters
    ----------
    flux, high_pass : ndarray, (spectra, channels)
        The spectra, and what their median and a continuum leave of them.
    is_copy : ndarray of bool, (spectra - 1,)
        Whether each spectrum equals the next.
    epsilon : float
        The noise to return for data without any.
    n_threads : int or None
    """
    distinct_rows = np.flatnonzero(~is_copy)
    if distinct_rows.size + 1 >= MIN_SPECTRUM_COUNT:
        differences = select_rows(np.diff(high_pass, axis=0), distinct_rows)
        variance = parallel.map_columns(robust.compute_rms, differences, n_threads) ** 2 / 2
        degrees_of_freedom = DIFFERENCE_EFFICIENCY * distinct_rows.size
    else:
        differences = np.diff(flux, DIFFERENCE_ORDER, axis=1)
        differences = np.pad(differences, ((0, 0), (DIFFERENCE_ORDER // 2,) * 2), "edge")
        variance = robust.compute_mean(np.square(differences)) / DIFFERENCE_GAIN
        degrees_of_freedom = distinct_rows.size + 1
    return MeasuredVariance(fill_nonpositive(variance, epsilon**2), degrees_of_freedom)


def _fit_noise_components(
    measured: MeasuredVariance, components: np.ndarray, line_flux: np.ndarray
) -> np.ndarray:
    """Scale the (components, channels) noise to ``measured``, beside the sky's variation.

    That variation has two terms, in the squares of ``line_flux`` and of its slope. They are fitted
    too, but not returned.
    """
    variation = np.square(INITIAL_VARIATION * np.array([line_flux, np.gradient(line_flux)]))
    fitted = fit_variance_components(
        measured.variance, np.vstack([components, variation]), measured.degrees_of_freedom
    )
    return fitted[: len(components)]


def _infer_line_flux(variance: np.ndarray) -> np.ndarray:
    """Return the lines that would give the peaks of ``variance``, at a typical gain."""
    baseline = estimate_baseline(variance, BASELINE_WIDTH).clip(variance.min())
    return NOISE_ELECTRONS * (variance - baseline).clip(0) / np.sqrt(baseline)


def _fit_photon_variance(
    measured: MeasuredVariance, line_flux: np.ndarray, continuum: np.ndarray
) -> np.ndarray:
    """Return ``baseline + gain * line_flux``, for data that has no variance of its own.

    The baseline is the read noise and the photon noise of the ``continuum``.
    """
    baseline = estimate_variance_baseline(
        measured.variance, measured.degrees_of_freedom, BASELINE_WIDTH
    )
    # Dense lines raise that first baseline, so it is rescaled at nodes one width apart.
    position = np.linspace(0, baseline.size // BASELINE_WIDTH, baseline.size)
    hats = (1 - np.abs(position - np.arange(position[-1] + 1)[:, None])).clip(0)
    initial_gain = np.sqrt(baseline) / NOISE_ELECTRONS
    components = np.vstack([initial_gain * line_flux, hats * baseline])
    fitted = _fit_noise_components(measured, components, line_flux)
    line_variance, baseline = fitted[0], fitted[1:].sum(axis=0)
    # Without read noise the gain would be baseline / continuum, so that is its upper bound.
    max_line_variance = baseline * line_flux / np.maximum(continuum, 1e-9 * initial_gain)
    return baseline + np.minimum(line_variance, max_line_variance)


def fit_noise_model(
    measured: MeasuredVariance,
    *,
    input_variance: np.ndarray | None,
    line_flux: np.ndarray,
    continuum: np.ndarray,
) -> np.ndarray:
    """Return the standard deviation of the noise in each channel.

    The model is the input's variance, scaled to the measured one between the lines. Without it,
    the model is ``baseline + gain * line_flux``. A channel keeps its measured variance as far as
    that differs significantly from the model. On a sky line it may only be lower.

    Parameters
    ----------
    measured : MeasuredVariance
    input_variance : ndarray or None
    line_flux, continuum : ndarray
        The sky lines, and the flux between them. ``continuum`` is zero if it has been subtracted.
    """
    if input_variance is None:
        model = _fit_photon_variance(measured, line_flux, continuum)
    elif measured.degrees_of_freedom < DIFFERENCE_EFFICIENCY * (MIN_SPECTRUM_COUNT - 1):
        return np.sqrt(input_variance, dtype=np.float32)
    else:
        model = input_variance * np.quantile(measured.variance / input_variance, INITIAL_QUANTILE)
        line_flux = np.maximum(line_flux, _infer_line_flux(model))
        [model] = _fit_noise_components(measured, model[None], line_flux)
    ratio = shrink_variance_ratio(measured.variance / model, measured.degrees_of_freedom)
    line_power = ndimage.maximum_filter1d(line_flux**2 / model, LINE_REACH)
    excess = (ratio - 1).clip(0) * robust.compute_robust_weights(line_power / LINE_SIGMA**2)
    excess *= np.interp(measured.degrees_of_freedom, EXCESS_DEGREES_OF_FREEDOM, [0, 1])
    noise = np.sqrt(model * (np.minimum(ratio, 1) + excess))
    return np.maximum(noise, MIN_RELATIVE_NOISE * np.median(noise)).astype(np.float32)


def estimate_spectrum_noise(spectrum: np.ndarray) -> np.ndarray:
    """Return the noise model of one complete spectrum that has no variance."""
    flux = spectrum[None]
    measured = measure_variance(flux, flux, np.zeros(0, bool), epsilon=1.0, n_threads=1)
    continuum = estimate_baseline(spectrum, BASELINE_WIDTH)
    line_flux = (spectrum - continuum).clip(0)
    return fit_noise_model(measured, input_variance=None, line_flux=line_flux, continuum=continuum)
