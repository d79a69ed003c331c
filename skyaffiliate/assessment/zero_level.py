"""Negative flux that the input did not have, and a continuum that is left in all spectra."""

import numpy as np

from ..numerics.arrays import gather_rows
from ..sky import Overview
from .line_maps import LineMaps
from .metrics import Finding, Measurement, measure_fraction
from .subtraction import Sample, Subtraction

NEGATIVE_LINE_SIGMA = 5  # after the matched filter
SKY_LINE_TOLERANCE = 3  # of the sky's scatter; residuals of sky lines have their own figure
NEGATIVE_CONTINUUM_SIGMA = 1  # of the noise in one channel
FAINT_QUANTILES = 0.05, 0.25, 0.5
FAINT_QUANTILE_RANGE = 1.645  # standard deviations of a Gaussian between the outer two


def _is_caused_by_subtraction(clean: np.ndarray, removed: np.ndarray) -> np.ndarray:
    """Return where the input lacks at least half of the output's negative flux ``clean``."""
    return removed > -clean / 2


def measure_negative_lines(subtraction: Subtraction, sample: Sample, maps: LineMaps) -> Finding:
    """Return the largest fraction of the spectra that have a negative line at one wavelength."""
    rows, scale = sample.random_rows, maps.gain / subtraction.overview.noise
    # An absorption line is no fault while it stays above zero.
    flux = gather_rows(maps.clean, rows) + scale * gather_rows(sample.clean.continuum, rows).clip(0)
    channels = np.flatnonzero(flux.min(axis=0) < -NEGATIVE_LINE_SIGMA)
    samples, flux = np.ix_(rows, channels), flux[:, channels]
    is_on_line = subtraction.dilate_lines(subtraction.airglow) > subtraction.overview.noise
    tolerance = maps.sky_scatter * np.where(is_on_line, SKY_LINE_TOLERANCE, 1)
    error = np.hypot(maps.noise_ratio[rows, None], tolerance[channels])
    removed = (sample.sky.features[samples] + sample.sky.continuum[samples]) * scale[channels]
    is_negative = (flux < -NEGATIVE_LINE_SIGMA * error) & _is_caused_by_subtraction(flux, removed)
    counts = np.zeros(scale.size, int)
    counts[channels] = np.count_nonzero(is_negative & maps.is_valid[samples], axis=0)
    channel = int(counts.argmax())
    fraction = measure_fraction(counts[channel], rows.size)
    return Finding(fraction, f"at {subtraction.describe_channel(channel)}")


def measure_negative_continuum(overview: Overview, sample: Sample, maps: LineMaps) -> Measurement:
    """Return the fraction of the spectra whose continuum is below zero by more than the noise."""
    clean, removed = sample.clean.compute_level(overview), sample.sky.compute_level(overview)
    noise = overview.average_continuum(overview.noise) * maps.noise_ratio
    limit = np.hypot(NEGATIVE_CONTINUUM_SIGMA * noise, NEGATIVE_LINE_SIGMA * overview.white_noise)
    is_negative = (clean < -limit) & _is_caused_by_subtraction(clean, removed)
    rows = sample.random_rows
    return measure_fraction(np.count_nonzero(is_negative[rows]), rows.size)


def measure_continuum_left(overview: Overview, sample: Sample) -> Measurement:
    """Return the level of the fainter spectra over the noise. Its error is their scatter.

    Sources differ from each other, so only a uniform level is significant.
    """
    level = sample.clean.compute_level(overview)[sample.random_rows]
    low, centre, high = np.quantile(level, FAINT_QUANTILES)
    scatter = np.hypot((high - low) / FAINT_QUANTILE_RANGE, overview.white_noise)
    noise = overview.average_continuum(overview.noise)
    return Measurement(float(centre / noise), float(scatter / noise))
