"""Sky lines in one spectrum: their positions, widths, derivatives and shifts."""

import numpy as np
from scipy import ndimage

from . import robust

DEFAULT_LINE_WIDTH = 2.5  # FWHM in channels, if no line is measurable
FWHM_PER_SIGMA = 2.354820045
MAD_PER_SIGMA = 0.6745  # median absolute deviation of a unit Gaussian
WIDTH_PEAK_COUNT = 15  # only the strongest lines have a precise width
WIDTH_QUANTILE = 0.3  # below the median, since blends only broaden a line
LINE_WIDTH_RANGE = 1.5, 40  # channels; narrower peaks are spikes, and broader ones continuum
MIN_SCATTER_SAMPLE_SIZE = 5  # with fewer selected channels, all channels are used
MAX_FREQUENCY = 4.5  # radians per sigma, where a Gaussian's transform has fallen to 4e-5
TAPER_EXPONENT = 12  # steep, so that the passband is flat
SHIFT_ITERATION_COUNT = 4
MIN_AMPLITUDE = 0.3  # bounds the step in the shift when the spectra correlate poorly


def find_peaks(spectrum: np.ndarray, min_height: np.ndarray | float, spacing: float) -> np.ndarray:
    """Return the channels above ``min_height`` that are the highest within ``spacing``."""
    local_maximum = ndimage.maximum_filter1d(spectrum, 2 * int(np.ceil(spacing)) + 1)
    peaks = np.flatnonzero((spectrum == local_maximum) & (spectrum > min_height))
    return peaks[np.diff(peaks, prepend=-2) > 1]


def select_strongest(height: np.ndarray, is_candidate: np.ndarray, max_count: int) -> np.ndarray:
    """Return the sorted indices of the ``max_count`` highest channels in ``is_candidate``."""
    candidates = np.flatnonzero(is_candidate)
    return np.sort(candidates[np.argsort(-height[candidates], kind="stable")[:max_count]])


def measure_line_width(
    lines: np.ndarray, min_height: np.ndarray | float, noise: np.ndarray | float = 1.0
) -> float:
    """Return the FWHM, in channels, of the unblended ``lines`` above ``min_height``.

    Those that stand highest above the ``noise`` count.
    """
    peaks = find_peaks(lines, min_height, 3)
    widths = []
    significance = lines[peaks] / np.broadcast_to(noise, lines.shape)[peaks]
    for peak in peaks[np.argsort(-significance)][:WIDTH_PEAK_COUNT]:
        blue_width = _measure_half_width(lines[peak::-1] / lines[peak])
        red_width = _measure_half_width(lines[peak:] / lines[peak])
        if blue_width is not None and red_width is not None:
            widths.append(blue_width + red_width)
    if not widths:
        return DEFAULT_LINE_WIDTH
    return float(np.clip(np.quantile(widths, WIDTH_QUANTILE), *LINE_WIDTH_RANGE))


def _measure_half_width(profile: np.ndarray) -> float | None:
    """Return where ``profile``, which starts at 1, first falls to a half; None if it never does."""
    half_maximum = 0.5
    index = int(np.argmax(profile < half_maximum))
    if not index:
        return None
    return np.interp(half_maximum, profile[[index, index - 1]], [index, index - 1])


def measure_local_scatter(values: np.ndarray, is_selected: np.ndarray, width: int) -> np.ndarray:
    """Return the robust scatter of the channels ``is_selected`` around each channel."""
    channels = (
        np.flatnonzero(is_selected)
        if is_selected.sum() >= MIN_SCATTER_SAMPLE_SIZE
        else np.arange(values.size)
    )
    deviation = ndimage.median_filter(
        np.abs(values[channels]), min(width, channels.size), mode="reflect"
    )
    return np.interp(np.arange(values.size), channels, deviation / MAD_PER_SIGMA)


def measure_excess_variance(z: np.ndarray, height: np.ndarray) -> np.ndarray:
    """Return by how much the variance of the rows ``z`` exceeds that between the lines.

    Few rows measure that poorly, so it is shrunk towards a multiple of the squared ``height``
    of the lines.
    """
    variance = np.nan_to_num(robust.compute_rms(z) ** 2)
    off_line_variance = variance[(height == 0) & (variance > 0)]
    excess = (variance / (off_line_variance.mean() if off_line_variance.size else 1) - 1) * (
        height > 0
    )
    trend = height**2 * max(excess.sum(), 0) / max(np.square(height).sum(), 1e-30)
    shrinkage_factor = trend**2 / (trend**2 + 4 * (1 + trend) ** 2 / len(z))
    return (trend + shrinkage_factor * (excess - trend)).clip(0)


def build_legendre_basis(n_channels: int, count: int) -> np.ndarray:
    """Return the first ``count`` Legendre polynomials along a spectrum."""
    return np.polynomial.legendre.legvander(np.linspace(-1, 1, n_channels), count - 1).T


def compute_derivatives(spectrum: np.ndarray, width: float) -> np.ndarray:
    """Return the first four derivatives, per standard deviation of a line of this FWHM.

    Detail that is finer than such a line can have is noise, and is cut off.
    """
    frequency = 2 * np.pi * np.fft.rfftfreq(2 * spectrum.size) * width / FWHM_PER_SIGMA
    # The taper at the Nyquist frequency keeps an undersampled line from ringing.
    taper = (1 - np.linspace(0, 1, frequency.size) ** TAPER_EXPONENT) / (
        1 + (frequency / MAX_FREQUENCY) ** TAPER_EXPONENT
    )
    modes = np.fft.rfft(np.r_[spectrum, spectrum[::-1]]) * taper
    return np.fft.irfft(modes * (1j * frequency) ** np.arange(1, 5)[:, None])[:, : spectrum.size]


def compress_dynamic_range(high_pass: np.ndarray, noise: np.ndarray, width: float) -> np.ndarray:
    """Return spectra without continuum, smoothed and compressed so that no line dominates."""
    z = ndimage.gaussian_filter1d(high_pass, width / 4) / noise
    return np.sign(z) * (np.sqrt(np.abs(z) + 1) - 1)


def measure_shift(
    reference: np.ndarray,
    shifted: np.ndarray,
    valid_channels: np.ndarray,
    max_shift: int,
    term_count: int,
) -> tuple[np.ndarray, float]:
    """Return the shift of ``shifted`` from ``reference`` in channels, and their correlation.

    Both spectra come from `compress_dynamic_range`. The shift is a polynomial in wavelength, given
    as ``term_count`` Legendre coefficients. A cross-correlation within ``max_shift`` initialises
    it, and Gauss-Newton steps refine it together with a polynomial amplitude.
    """
    channels = np.arange(reference.size)
    polynomials = build_legendre_basis(reference.size, term_count)
    masked_polynomials = np.multiply(polynomials, valid_channels, order="C")
    observed = shifted * valid_channels
    spline = ndimage.spline_filter1d(reference, mode="nearest")
    shift = np.zeros(term_count)
    shift[0] = max_shift - np.argmax(np.correlate(np.pad(reference, max_shift), observed))
    for _ in range(SHIFT_ITERATION_COUNT):
        positions = channels - shift @ polynomials
        model = ndimage.map_coordinates(spline, [positions], mode="nearest", prefilter=False)
        derivatives = np.array([-np.gradient(model), model])
        jacobian = (derivatives[:, None] * masked_polynomials).reshape(2 * term_count, -1)
        normal = jacobian @ jacobian.T
        damping = (1e-3 * normal[0, 0] + 1e-30) * np.eye(2 * term_count)
        solution = np.linalg.solve(normal + damping, jacobian @ observed)
        amplitude = max(solution[term_count], MIN_AMPLITUDE)
        shift += (solution[:term_count] / amplitude).clip(-1, 1)
    norm = np.linalg.norm(model * valid_channels) * np.linalg.norm(observed)
    return shift, float(model @ observed / (norm + 1e-30))


def apply_matched_filter(z: np.ndarray, width: float) -> np.ndarray:
    """Filter unit-variance rows for lines of the given FWHM; the result has unit variance."""
    sigma = width / FWHM_PER_SIGMA
    return (
        ndimage.gaussian_filter1d(z, sigma, mode="constant") * float(2 * np.pi**0.5 * sigma) ** 0.5
    )
