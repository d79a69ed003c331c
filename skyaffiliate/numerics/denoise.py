"""A Wiener filter for spectra, with a power spectrum that varies with wavelength."""

from functools import lru_cache

import numpy as np
from scipy import fft, ndimage

BAND_RATIO = 1.4  # between the frequencies of neighbouring bands
MAX_BAND_WIDTH = 15  # FWHM; half the longest period that is filtered
NOISE_MARGIN = 1.3  # the measured power is uncertain, so the gain reaches zero above the noise


@lru_cache(maxsize=4)
def _build_band_filters(mode_count: int, band_count: int) -> np.ndarray:
    """Return (bands, modes) filters that sum to 1. Band b peaks at a period of 2 * ratio**b."""
    half_period = mode_count / np.maximum(np.arange(mode_count), 1e-9)
    band_coordinate = (np.log(half_period) / np.log(BAND_RATIO)).astype(np.float32)
    offset = band_coordinate - np.arange(band_count, dtype=np.float32)[:, None]
    return np.cos(np.pi / 2 * offset.clip(-1, 1)) ** 2


def _compute_local_mean(x: np.ndarray, radius: float) -> np.ndarray:
    """Return each row of ``x``, convolved with a trapezoid of half-width ``radius``."""
    x = ndimage.uniform_filter1d(x, int(2 * radius) | 1, output=np.empty_like(x))
    return ndimage.uniform_filter1d(x, int(radius) | 1, output=x)


def apply_wiener_filter(
    spectra: np.ndarray, error: np.ndarray, width: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Wiener-filtered rows of ``spectra``, and their standard error.

    ``error`` is the noise of each sample, and ``width`` the FWHM of a line in channels. In each
    frequency band, the gain is ``max(1 - noise_power / local_power, 0)``. Structure with a period
    above 30 FWHM is not filtered, so the mean is preserved.
    """
    channel_count = spectra.shape[-1]
    mode_count = fft.next_fast_len(channel_count)
    padding = spectra[..., ::-1][..., : mode_count - channel_count]
    modes = fft.dct(np.concatenate([spectra, padding], axis=-1), norm="ortho")
    variance = np.square(error, dtype=np.float32)

    max_half_period = min(MAX_BAND_WIDTH * width, channel_count / 4)
    band_count = max(int(np.log(max_half_period) / np.log(BAND_RATIO)) + 1, 0)
    filters = _build_band_filters(mode_count, band_count)
    mode_fractions = filters.mean(axis=1)
    power_fractions = np.square(filters).mean(axis=1)

    filtered = np.array(spectra, np.float32)
    variance_fraction = np.ones(spectra.shape, np.float32)
    previous_radius = 0.0
    local_variance = variance
    for band, band_filter in enumerate(filters):
        component = fft.idct(modes * band_filter, norm="ortho", overwrite_x=True)
        component = component[..., :channel_count]
        radius = max(2 * width, 2 * BAND_RATIO**band)
        if radius != previous_radius:
            local_variance = _compute_local_mean(variance, radius)
            previous_radius = radius
        noise_power = NOISE_MARGIN * power_fractions[band] * local_variance
        local_power = _compute_local_mean(component**2, radius)
        total_power = np.maximum(local_power, noise_power + 1e-30)
        attenuation = noise_power / total_power
        filtered -= component * attenuation
        # The error is the noise that passes plus the signal that does not, in units of the noise.
        lost_signal = attenuation * (NOISE_MARGIN * local_power / total_power - attenuation)
        band_error = np.square(1 - attenuation) + lost_signal.clip(0)
        variance_fraction -= (1 - band_error) * mode_fractions[band]
    return filtered, np.sqrt(variance * variance_fraction.clip(0))


def denoise_spectra(spectra: np.ndarray, error: np.ndarray, width: float) -> np.ndarray:
    """Return the filtered rows of `apply_wiener_filter`, without their error."""
    return apply_wiener_filter(spectra, error, width)[0]
