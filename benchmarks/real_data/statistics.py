"""Continuum, sky lines and noise of the input. None depends on the method under test.

Spectra have shape (spectrum_count, channel_count), with NaN in invalid samples.
"""

import numpy as np
from scipy import ndimage, optimize

from ..real_slits import flag_sky_lines

CONTINUUM_BLOCK_LENGTH = 64  # channels; several times the width of a sky line
NOISE_BIN_COUNT = 20  # bins of sky level, to which the two-parameter noise model is fitted
MAD_TO_SIGMA = 1.4826


def compute_median(array, axis):
    """Return `numpy.nanmedian`, by a sort that is several times faster on short axes."""
    ordered = np.sort(array, axis=axis)  # NaN sorts last
    valid_count = np.sum(~np.isnan(ordered), axis=axis, keepdims=True)
    lower = np.take_along_axis(ordered, np.maximum(valid_count - 1, 0) // 2, axis)
    upper = np.take_along_axis(ordered, valid_count // 2, axis)
    return np.squeeze(lower + upper, axis) / 2


def fill_gaps(spectrum):
    """Interpolate linearly over the NaN of one spectrum."""
    channels = np.arange(spectrum.size)
    is_valid = np.isfinite(spectrum)
    if not is_valid.any():
        return spectrum
    return np.interp(channels, channels[is_valid], spectrum[is_valid])


def estimate_continuum(spectra):
    """Interpolate linearly between the medians of blocks of channels."""
    channels = np.arange(spectra.shape[1])
    block_count = max(channels.size // CONTINUUM_BLOCK_LENGTH, 1)
    centres = np.array([block.mean() for block in np.array_split(channels, block_count)])
    blocks = np.array_split(spectra, block_count, axis=1)
    medians = np.transpose([compute_median(block, axis=1) for block in blocks])
    return np.array([np.interp(channels, centres, fill_gaps(row)) for row in medians])


def find_sky_lines(tracer):
    """Return the mask of the sky lines in the spectrum ``tracer``, and their height."""
    tracer = fill_gaps(tracer)
    height = tracer - ndimage.median_filter(tracer, 101)
    return flag_sky_lines(tracer)[0], height


def estimate_noise(blank_spectra):
    """Return each channel's noise, for data without a variance.

    The model ``variance = a + b * sky`` is fitted to the differences of consecutive spectra.
    """
    sky = np.maximum(fill_gaps(compute_median(blank_spectra, axis=0)), 0)
    differences = np.diff(blank_spectra, axis=0) / np.sqrt(2)
    differences -= estimate_continuum(differences)
    bins = np.array_split(np.argsort(sky), NOISE_BIN_COUNT)
    bin_sky = np.array([sky[channels].mean() for channels in bins])
    bin_noise = np.array([estimate_sigma(differences[:, channels]) for channels in bins])
    is_measured = bin_noise > 0
    design = np.column_stack([np.ones(NOISE_BIN_COUNT), bin_sky])[is_measured]
    relative_design = design / bin_noise[is_measured, None] ** 2
    offset, slope = optimize.nnls(relative_design, np.ones(len(design)))[0]
    return np.maximum(np.sqrt(offset + slope * sky), bin_noise[is_measured].min())


def estimate_sigma(values):
    """Return the robust standard deviation of ``values`` about zero."""
    return MAD_TO_SIGMA * np.nanmedian(np.abs(values))
