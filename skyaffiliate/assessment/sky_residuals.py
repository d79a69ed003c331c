"""What is left of the sky lines, in the whole field and in each spectrum."""

from dataclasses import dataclass

import numpy as np

from ..numerics import robust
from ..numerics.arrays import fill_nan, subsample
from ..sky import Overview
from .metrics import Measurement
from .subtraction import Decomposition, Sample, select_airglow

STRONG_LINE_CONTRAST = 2  # over the continuum, so that the line dominates the sky's error
STRONG_LINE_SIGMA = 0.5  # a fainter line cannot leave a measurable residual
QUIET_QUANTILE = 0.3  # of the line envelope, below which a channel is between the lines
MAX_QUIET_CHANNEL_COUNT = 300  # they measure the noise to 7 %
FEATURE_DEPTH = 0.1  # rms of a source's own features on the sky lines, over its continuum

# A source's lines or a cosmic ray spoil few sky lines, and a wrong sky spoils all. So the power in
# the worst windows of a spectrum, or the worst channels of a field, is limited by the next one's.
SOURCE_WINDOW_COUNT, SOURCE_WINDOW_FRACTION, WINDOW_POWER_RATIO = 2, 0.03, 4
SPIKE_POWER_RATIO = 9  # limits a cosmic ray by the noise and the neighbouring channels
SOURCE_CHANNEL_FRACTION, CHANNEL_POWER_RATIO = 0.1, 4

BAD_RESIDUAL_RATIO = 1.7  # of a bad spectrum's rms, over both the noise and the better spectra's
BAD_RESIDUAL_SIGMA = 4  # significance of that excess
BETTER_SPECTRA_QUANTILE = 0.25


def select_strong_line_channels(overview: Overview) -> np.ndarray:
    """Return the channels of the strong sky lines; else of any sky line; else all valid ones."""
    continuum = overview.continuum()(overview.median_spectrum) * (overview.state == "present")
    threshold = np.maximum(STRONG_LINE_CONTRAST * continuum, STRONG_LINE_SIGMA * overview.noise)
    # A line that is mostly not catalogued may be a source's.
    airglow = select_airglow(overview)
    is_airglow = overview.on_line & (2 * airglow >= overview.lines)
    for is_selected in is_airglow & (airglow > threshold), is_airglow, overview.on_line:
        if is_selected.any():
            return np.flatnonzero(is_selected)
    return np.flatnonzero(overview.valid_channels)


def measure_noise_ratio(clean: Decomposition, overview: Overview) -> np.ndarray:
    """Return each spectrum's rms between the sky lines over a faint one's noise; at least 1."""
    envelope = overview.line_envelope
    limit = np.quantile(envelope[overview.valid_channels], QUIET_QUANTILE)
    channels = np.flatnonzero(overview.valid_channels & (envelope <= limit))
    channels = subsample(channels, MAX_QUIET_CHANNEL_COUNT)
    deviations = np.abs(clean.features.T[channels] / overview.noise[channels, None])
    # Less its standard error, so that chance does not raise the noise of faint spectra.
    rms = robust.SIGMA_PER_MAD * robust.compute_median(deviations)
    return np.fmax(rms / (1 + channels.size**-0.5), 1)


@dataclass(frozen=True, eq=False)
class LineResiduals:
    """The output on the strong sky lines.

    Attributes
    ----------
    channels : ndarray of int
    noise : ndarray, (channels, spectra)
        The rms after a perfect subtraction: each spectrum's own noise and its source's features.
    normalized : ndarray, (channels, spectra)
        The output's features over ``noise``.
    """

    channels: np.ndarray
    noise: np.ndarray
    normalized: np.ndarray

    @classmethod
    def from_output(cls, clean: Decomposition, overview: Overview) -> LineResiduals:
        """Select and normalize the samples of ``clean``."""
        channels = select_strong_line_channels(overview)
        noise = overview.noise[channels, None] * measure_noise_ratio(clean, overview)
        noise = np.hypot(noise, FEATURE_DEPTH * clean.continuum.T[channels])
        return cls(channels, noise, clean.features.T[channels] / noise)


@dataclass(frozen=True, eq=False)
class SpectrumResiduals:
    """Each spectrum's ``rms`` on the sky lines over its noise, and the ``error`` of that."""

    rms: np.ndarray
    error: np.ndarray

    def compute_reference_rms(self, rows: np.ndarray) -> float:
        """Return the rms of the better ones among the spectra ``rows``; at least 1."""
        return float(np.fmax(robust.compute_quantile(self.rms[rows], BETTER_SPECTRA_QUANTILE), 1))

    def flag_bad_spectra(self, reference_rms: float) -> np.ndarray:
        """Return which spectra are far worse than ``reference_rms``."""
        limit = np.maximum(BAD_RESIDUAL_RATIO, 1 + BAD_RESIDUAL_SIGMA * self.error)
        return self.rms > limit * reference_rms


def measure_spectrum_residuals(residuals: LineResiduals, overview: Overview) -> SpectrumResiduals:
    """Return the residual of each spectrum. With too few lines to spare, its error is infinite."""
    window_index = overview.windows.window_index[residuals.channels]
    starts = np.flatnonzero(np.diff(window_index, prepend=-1))
    power = np.square(residuals.normalized)
    neighbours = np.pad(fill_nan(power), ((1, 1), (0, 0)))
    np.minimum(
        power, SPIKE_POWER_RATIO * (np.maximum(neighbours[:-2], neighbours[2:]) + 1), out=power
    )
    counts = np.add.reduceat(~np.isnan(power), starts, dtype=np.float32)
    window_power = np.add.reduceat(fill_nan(power), starts) / counts.clip(1)
    limited_count = SOURCE_WINDOW_COUNT + int(SOURCE_WINDOW_FRACTION * starts.size)
    channel_count = np.where(counts.any(axis=0), counts.sum(axis=0), np.nan)
    error = np.full(channel_count.shape, np.inf)
    if starts.size > limited_count:
        limit = WINDOW_POWER_RATIO * np.sort(window_power, axis=0)[-1 - limited_count]
        window_power = np.minimum(window_power, limit)
        error = 1 / np.sqrt(channel_count)  # adjacent channels count as one
    return SpectrumResiduals(np.sqrt((window_power * counts).sum(axis=0) / channel_count), error)


def _measure_channel_power(values: np.ndarray) -> np.ndarray:
    """Return the mean square of each column, without the outliers that sources cause."""
    return np.nan_to_num(robust.limit_rms(robust.compute_rms(values), values), nan=1) ** 2


def measure_field_residual(
    sample: Sample, residuals: LineResiduals
) -> tuple[Measurement, Measurement]:
    """Return the faint spectra's rms beyond the noise: in sigma, and over the input's."""
    rows = sample.faint_rows
    after = residuals.normalized.T[rows]
    removed = sample.sky.features[np.ix_(rows, residuals.channels)] / residuals.noise.T[rows]
    power = _measure_channel_power(after)
    limit = CHANNEL_POWER_RATIO * np.quantile(power, 1 - SOURCE_CHANNEL_FRACTION)
    power, input_power = np.minimum(power, limit), _measure_channel_power(after + removed)

    excess = max(power.mean() - 1, 0)
    excess_error = max(power.std(), np.sqrt(2 / rows.size)) * np.sqrt(2 / power.size)
    sigma = Measurement(float(excess**0.5), float((excess + excess_error) ** 0.5 - excess**0.5))
    input_sigma = float(max(input_power.mean() - 1, excess_error) ** 0.5)
    return sigma, Measurement(sigma.value / input_sigma, sigma.error / input_sigma)
