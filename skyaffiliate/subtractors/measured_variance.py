"""The variance of data that has none: a faint spectrum's, plus the photon noise of further light.

    variance = noise**2 + gain * (source + sky - typical sky)

The source is a model without noise. With the flux itself, a sample that is low by chance would have
a larger weight, and a weighted extraction would lose flux.
"""

from dataclasses import dataclass

import numpy as np

from ..assessment.subtraction import Decomposition, Sample, Subtraction, read_sample
from ..core.blocks import Block
from ..numerics import robust
from ..numerics.arrays import convolve_binomial, fill_nan
from ..numerics.grids import fill_gaps, resample_spectra
from ..numerics.variance import fit_variance_components
from ..sky import Overview
from ..sky.common_grid import resample_rows
from ..sky.noise_model import DIFFERENCE_GAIN, DIFFERENCE_ORDER, NOISE_ELECTRONS

FEATURE_SIGMA = 3  # after smoothing; weaker features are taken for noise
SMOOTHED_NOISE = 6**0.5 / 4  # of white noise, after the kernel (1, 2, 1) / 4
BRIGHT_COUNT, FAINT_COUNT = 32, 16  # spectra on which the gain is measured
GAIN_PRIOR = 0.2  # the relative error of a gain that does not come from the sources
SEGMENT_WIDTH = 400  # channels with one gain; it varies along a flux-calibrated spectrum
MIN_VARIANCE_FRACTION = 0.1  # of a faint spectrum's, which a dark one keeps as read noise


def _build_source_model(clean: Decomposition, overview: Overview) -> np.ndarray:
    """Return the continuum and the significant features; a nod's negative ones have noise too."""
    features = fill_nan(clean.features)
    significance = convolve_binomial(features) / (4 * SMOOTHED_NOISE * overview.noise)
    source = clean.continuum + features * (np.abs(significance) > FEATURE_SIGMA)
    return np.abs(source) if overview.is_nodded else source


def _estimate_gain_from_sky(overview: Overview) -> float:
    """Return the slope of the variance in the sky lines' flux; without any, a typical gain."""
    variance = overview.noise.astype(float) ** 2
    slope = 0.0
    if overview.has_sky_lines:
        slope = np.polyfit(overview.lines, variance, 1, w=overview.valid_channels / variance)[0]
    return float(slope if slope > 0 else np.median(overview.noise) / NOISE_ELECTRONS)


def _fit_gain(power: np.ndarray, source: np.ndarray, noise: np.ndarray, gain: float) -> float:
    """Fit ``power = factor * (noise**2 + gain * source)``, starting from ``gain``."""
    is_valid = np.isfinite(power)
    if not (is_valid & (source > 0)).any():
        return gain
    noise_variance = np.broadcast_to(noise**2, power.shape)
    components = np.array([noise_variance[is_valid], gain * source[is_valid].clip(0)], float)
    power = power[is_valid]
    # The factor is below 1 if adjacent channels are correlated.
    factor = np.median(power / components.sum(axis=0)) / robust.CHI_SQUARE_MEDIAN
    fitted = fit_variance_components(power / max(factor, 1e-9), components, 1.0)
    noise_scale, source_scale = fitted.sum(axis=1) / components.sum(axis=1)
    # Faint sources hardly measure the gain, so it stays near its start.
    precision = np.square(fitted[1] / fitted.sum(axis=0)).sum() / 2 * GAIN_PRIOR**2
    return float(gain * (source_scale / noise_scale) ** (precision / (precision + 1)))


def _measure_noise_power(subtraction: Subtraction, index: np.ndarray) -> np.ndarray:
    """Return squared differences along spectra ``index``, which no resampling has smoothed."""
    native = subtraction.native
    clean = native.flux(index) - subtraction.read_native_sky(index)
    differences = np.diff(clean.astype(float), DIFFERENCE_ORDER, axis=1)
    power = np.full(clean.shape, np.nan)
    power[:, DIFFERENCE_ORDER // 2 : -DIFFERENCE_ORDER // 2] = differences**2 / DIFFERENCE_GAIN
    if native.wavelength.ndim == 1:
        return power
    return resample_spectra(power, native.wavelength[index], subtraction.spectra.wavelength, 0)


def _measure_gain(subtraction: Subtraction, sample: Sample) -> np.ndarray:
    """Return the variance per unit of flux in each channel, from the scatter of bright spectra."""
    overview = subtraction.overview
    order = np.argsort(np.abs(sample.clean.compute_level(overview)))
    rows = np.union1d(order[:FAINT_COUNT], order[-BRIGHT_COUNT:])
    power = _measure_noise_power(subtraction, sample.index[rows])
    # Features would select on the noise that is being measured.
    source = np.abs(sample.clean.continuum[rows])
    source *= source > overview.noise
    mean_gain = _fit_gain(power, source, overview.noise, _estimate_gain_from_sky(overview))

    channels = np.arange(overview.noise.size)
    segments = np.array_split(channels, max(channels.size // SEGMENT_WIDTH, 1))
    gains = [_fit_gain(power[:, x], source[:, x], overview.noise[x], mean_gain) for x in segments]
    return np.interp(channels, [x.mean() for x in segments], gains).astype(np.float32)


@dataclass(frozen=True, eq=False)
class VarianceModel:
    """The variance of a subtraction's input.

    Attributes
    ----------
    subtraction : Subtraction
    gain : ndarray, (channels,)
        The variance per unit of flux.
    typical_sky : ndarray, (channels,)
        The sky of a spectrum that has the measured noise.
    """

    subtraction: Subtraction
    gain: np.ndarray
    typical_sky: np.ndarray

    @classmethod
    def from_subtraction(cls, subtraction: Subtraction) -> VarianceModel:
        """Measure the gain."""
        sample = read_sample(subtraction)
        sky = (sample.sky.continuum + sample.sky.features)[sample.faint_rows]
        typical_sky = fill_gaps(robust.compute_median(sky))
        return cls(subtraction, _measure_gain(subtraction, sample), typical_sky)

    def _evaluate_block(self, block: Block) -> np.ndarray:
        overview, sky = self.subtraction.overview, self.subtraction.read_sky(block.index)
        light = _build_source_model(Decomposition.from_flux(block.read() - sky, overview), overview)
        if overview.state == "present":
            light += fill_nan(sky - self.typical_sky)
        variance = overview.noise**2
        return np.maximum(variance + self.gain * light, MIN_VARIANCE_FRACTION * variance)

    def evaluate(self, index: np.ndarray | None = None) -> np.ndarray:
        """Return the variance of the spectra ``index`` on their own grids; by default of all."""
        native, spectra = self.subtraction.native, self.subtraction.spectra
        variance = spectra.gather(self._evaluate_block, index)
        if native.wavelength.ndim == 1:
            return variance
        grids = native.wavelength if index is None else native.wavelength[index]
        rows = resample_rows(variance, spectra.wavelength, grids, 1, native.n_threads)
        return np.array([fill_gaps(row) for row in rows])

    def evaluate_stored(self) -> np.ndarray:
        """Return the variance in the shape, order and unit of the user's flux."""
        native, variance = self.subtraction.native, self.evaluate()
        encoding = native.encoding
        variance = variance[:, ::-1] if encoding.descending else variance
        if encoding.flat is not None:
            variance = variance * np.nan_to_num(encoding.flat, nan=1) ** 2
        if encoding.scale != 1:  # the square of such a flux may not fit single precision
            variance = variance * np.float64(encoding.scale) ** 2
        return variance.reshape(native.stored.flux.shape)
