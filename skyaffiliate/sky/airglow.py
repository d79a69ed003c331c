"""The sky lines of an exposure, measured from its median spectrum and from its variance.

The thresholds are empirical, unless their comment derives them.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from ..numerics import lines, robust
from ..numerics.arrays import dilate_mask
from ..numerics.continuum import estimate_baseline
from ..numerics.denoise import denoise_spectra
from .noise_model import NOISE_ELECTRONS
from .registration import Registration, fit_response, register_catalogue
from .sample_statistics import SampleStatistics

# The baseline between the lines.
BASELINE_WIDTH = 60  # FWHM; wide enough to contain line-free channels within a band of OH
MIN_BASELINE_CHANNELS = 101  # limits the noise of the running quantiles
INITIAL_BASELINE_CHANNELS = 151  # `BASELINE_WIDTH` at the default FWHM, until that is measured
MAX_TREND_DEGREE = 8  # a higher degree would follow the bands
TREND_PERCENTILE = 25  # low enough to lie between the lines
TREND_CLIP_LIMIT = 2  # median absolute residuals; higher points are attributed to blends
TREND_ITERATION_COUNT = 6

# Detection of emission lines.
ABSORPTION_PERCENTILE = 4  # low enough to lie in the cores of absorption lines
DETECTION_SIGMA = 5  # after a matched filter; noise is unlikely to reach it in any channel
MIN_HEIGHT_OVER_ABSORPTION = 2.5  # peaks between absorption lines are no higher than those are deep
WIDTH_RATIO_RANGE = 0.85, 1.15  # of the measured FWHM, which blends bias, to the registration's
MAX_MODEL_GAIN = 2  # keeps a source's line from inflating the catalogue's model
MAX_CATALOGUE_RATIO = 3  # of a measured line to the model, whose strengths are approximate
MEDIAN_ERROR_FACTOR = 1.25  # sqrt(pi / 2), the standard error of a median over that of a mean

# Conversion of a variance to line heights.
PHOTON_NOISE_EXPONENT = 1  # the variance is linear in the height
SKY_VARIATION_EXPONENT = 0.5  # the variance is quadratic in the height
MIN_VARIANCE_FRACTION = 0.01  # of the median; keeps the logarithm finite
MIN_LOG_VARIANCE_ERROR = 0.005  # for a variance without any scatter
MAX_LOG_VARIANCE_ERROR = 1.7  # over sqrt(spectra); a little above the sampling error, sqrt(2)
MIN_VARIANCE_LINE_SIGMA = 4  # height of the lines from which the FWHM is measured
PEAK_QUANTILE = 0.99  # a robust maximum; lines above half of it count as strong
MIN_SCATTER_RATIO = 0.5  # empirical over input variance on strong lines, relative to its median


@dataclass(frozen=True, eq=False)
class SkyLineTemplate:
    """Emission lines, in flux units, and the catalogue's fit to them.

    Attributes
    ----------
    height : ndarray, (channels,)
        The spectrum minus its baseline, including noise.
    lines : ndarray, (channels,)
        The denoised ``height``; zero where there is no line.
    width : float
        FWHM in channels.
    registration : Registration or None
        None if the catalogue does not match.
    """

    height: np.ndarray
    lines: np.ndarray
    width: float
    registration: Registration | None

    @property
    def catalogued_lines(self) -> np.ndarray:
        """The part of `lines` that is within `MAX_CATALOGUE_RATIO` of the catalogue's model."""
        if self.registration is None:
            return np.zeros_like(self.lines)
        envelope = ndimage.maximum_filter1d(self.registration.model, 2 * round(self.width / 2) + 1)
        return np.minimum(self.lines, MAX_CATALOGUE_RATIO * envelope)


def get_baseline_width(line_width: float) -> int:
    """Return the width of the baseline filter, in channels, for lines of this FWHM."""
    return int(max(BASELINE_WIDTH * line_width, MIN_BASELINE_CHANNELS))


def _subtract_baseline(
    spectrum: np.ndarray, valid_channels: np.ndarray, filter_width: int
) -> np.ndarray:
    """Return ``spectrum`` minus the level between its lines; zero in invalid channels.

    A running quantile is biased on a slope, especially at the ends. So a polynomial trend is
    removed first. It is fitted to a running low percentile, with iterative upper clipping.
    """
    channels = np.flatnonzero(valid_channels)
    values = spectrum[channels]
    degree = min(channels.size // filter_width + 1, MAX_TREND_DEGREE, channels.size - 1)
    polynomials = np.polynomial.legendre.legvander(2 * channels / spectrum.size - 1, degree)
    orthonormal_basis = np.linalg.qr(polynomials)[0]

    envelope_width = min(filter_width // 4, values.size)
    lower_envelope = ndimage.percentile_filter(values, TREND_PERCENTILE, envelope_width)
    for _ in range(TREND_ITERATION_COUNT):
        trend = orthonormal_basis @ (lower_envelope @ orthonormal_basis)
        deviation = np.median(np.abs(lower_envelope - trend))
        lower_envelope = np.minimum(lower_envelope, trend + TREND_CLIP_LIMIT * deviation)

    detrended = values - trend
    height = np.zeros(spectrum.size, np.float32)
    height[channels] = detrended - estimate_baseline(detrended, filter_width)
    return height


def _measure_absorption_depth(height: np.ndarray, line_width: float) -> np.ndarray:
    """Return the depth below zero of a running low percentile of ``height``."""
    filter_width = min(get_baseline_width(line_width), height.size)
    return -ndimage.percentile_filter(height, ABSORPTION_PERCENTILE, filter_width)


def _identify_sky_lines(
    height: np.ndarray,
    *,
    error: np.ndarray,
    wavelength: np.ndarray,
    valid_channels: np.ndarray,
    line_width: float,
) -> SkyLineTemplate:
    """Return the emission lines of ``height``, a spectrum without its baseline.

    A channel belongs to a line if it is significant and exceeds the peaks between absorption
    lines, such as the Sun's, or if the registered catalogue predicts a line above the noise there.
    """
    absorption_depth = _measure_absorption_depth(height, line_width)
    is_significant = lines.apply_matched_filter(height / error, line_width) > DETECTION_SIGMA
    is_line = is_significant & (height > MIN_HEIGHT_OVER_ABSORPTION * absorption_depth)

    noise_floor = np.where(valid_channels, np.maximum(absorption_depth / 2, error), np.nan)
    denoised = denoise_spectra(height, error, line_width)
    registration = register_catalogue(wavelength, denoised, noise_floor)
    if registration is not None:
        min_width, max_width = (ratio * registration.width for ratio in WIDTH_RATIO_RANGE)
        line_width = float(np.clip(line_width, min_width, max_width))

        # The baseline absorbs part of blended lines. The same filter on the model measures how
        # much, and that part is added back.
        filter_width = get_baseline_width(line_width)
        model_height = _subtract_baseline(registration.model, valid_channels, filter_width)
        gain = fit_response(height, model_height, filter_width).clip(max=MAX_MODEL_GAIN)
        blended_flux = gain * (registration.model - model_height)
        height = height + blended_flux.clip(0).astype(np.float32)

        scaled_model = gain * registration.model
        registration = replace(registration, model=scaled_model.astype(np.float32))
        absorption_depth = _measure_absorption_depth(height, line_width)
        is_line |= scaled_model > np.maximum(absorption_depth / 2, error)

    denoised = denoise_spectra(height, error, line_width).clip(0)
    is_near_line = dilate_mask(is_line, round(2 * line_width))
    return SkyLineTemplate(
        height=height,
        lines=denoised * is_near_line * valid_channels,
        width=line_width,
        registration=registration,
    )


def find_lines_in_spectrum(
    spectrum: np.ndarray,
    *,
    error: np.ndarray,
    min_height: np.ndarray,
    valid_channels: np.ndarray,
    wavelength: np.ndarray,
) -> SkyLineTemplate:
    """Return the emission lines of one ``spectrum``, whose standard error is ``error``.

    The FWHM is measured on the lines above ``min_height``. All arrays are (channels,).
    """
    initial_height = _subtract_baseline(spectrum, valid_channels, INITIAL_BASELINE_CHANNELS)
    line_width = lines.measure_line_width(initial_height, min_height, error)
    return _identify_sky_lines(
        _subtract_baseline(spectrum, valid_channels, get_baseline_width(line_width)),
        error=error,
        wavelength=wavelength,
        valid_channels=valid_channels,
        line_width=line_width,
    )


def find_lines_in_median(sample: SampleStatistics, wavelength: np.ndarray) -> SkyLineTemplate:
    """Return the emission lines of the median spectrum of ``sample``."""
    root_count = np.sqrt(len(sample.flux))
    return find_lines_in_spectrum(
        sample.median_spectrum,
        error=MEDIAN_ERROR_FACTOR * sample.scatter / root_count,
        # 2 sigma of a single spectrum, plus 3 sigma of the sample's mean.
        min_height=(2 + 3 / root_count) * sample.noise,
        valid_channels=sample.valid_channels,
        wavelength=wavelength,
    )


def _convert_variance_to_lines(
    sample: SampleStatistics, variance: np.ndarray, *, exponent: float, wavelength: np.ndarray
) -> SkyLineTemplate:
    """Return the lines whose height is linear in ``variance**exponent``.

    With ``r`` the ratio of the variance to its baseline, and ``sigma`` the noise between the lines,

        height = NOISE_ELECTRONS * sigma * (r**exponent - 1) / exponent.
    """
    valid_channels = sample.valid_channels
    filter_width = get_baseline_width(lines.DEFAULT_LINE_WIDTH)
    min_variance = MIN_VARIANCE_FRACTION * np.median(variance[valid_channels])
    log_variance = np.log(np.maximum(variance, min_variance))
    log_ratio = _subtract_baseline(log_variance, valid_channels, filter_width)
    # The negative values contain no lines, so they measure the error.
    log_ratio_error = np.clip(
        robust.compute_rms(log_ratio[log_ratio <= 0]),
        MIN_LOG_VARIANCE_ERROR,
        MAX_LOG_VARIANCE_ERROR / np.sqrt(len(sample.flux)),
    )

    log_noise = np.log(sample.noise)
    log_baseline_noise = log_noise - _subtract_baseline(log_noise, valid_channels, filter_width)
    flux_scale = NOISE_ELECTRONS * np.exp(log_baseline_noise)
    height = (flux_scale * np.expm1(exponent * log_ratio) / exponent).astype(np.float32)
    error = (log_ratio_error * (flux_scale + exponent * height.clip(0))).astype(np.float32)
    return _identify_sky_lines(
        height,
        error=error,
        wavelength=wavelength,
        valid_channels=valid_channels,
        line_width=lines.measure_line_width(height, MIN_VARIANCE_LINE_SIGMA * error),
    )


def _find_lines_in_scatter(
    samples: list[SampleStatistics], wavelength: np.ndarray
) -> SkyLineTemplate:
    """Return the lines of the empirical variance.

    Each sample is converted with both exponents, and the candidate that correlates best with the
    catalogue is returned. If none matches the catalogue, the first candidate is.
    """
    candidates = [
        _convert_variance_to_lines(
            sample, sample.empirical_noise**2, exponent=exponent, wavelength=wavelength
        )
        for sample in samples
        for exponent in (SKY_VARIATION_EXPONENT, PHOTON_NOISE_EXPONENT)
    ]
    best_template = candidates[0]
    best_correlation = 0.0
    for candidate in candidates:
        if candidate.registration is None or not candidate.lines.any():
            continue
        model = candidate.registration.model + 1e-3 * candidate.lines.mean()
        observed = ndimage.gaussian_filter1d(candidate.lines, candidate.width)
        expected = ndimage.gaussian_filter1d(model, candidate.width)
        correlation = np.corrcoef(observed, expected)[0, 1]
        if correlation > best_correlation:
            # Shifts and broadening distort a line's profile in the variance. So the profile is
            # the catalogue's, scaled to the observed flux.
            best_template = replace(candidate, lines=model * observed / (expected + 1e-30))
            best_correlation = correlation
    return best_template


def _find_lines_in_input_variance(
    sample: SampleStatistics, wavelength: np.ndarray
) -> SkyLineTemplate | None:
    """Return the lines of the variance supplied with the data, or None without either."""
    variance = sample.input_variance
    if variance is None:
        return None
    template = _convert_variance_to_lines(
        sample, variance, exponent=PHOTON_NOISE_EXPONENT, wavelength=wavelength
    )
    is_strong = template.lines > np.quantile(template.lines, PEAK_QUANTILE) / 2
    if not is_strong.any():
        return None
    # A variance that overstates the scatter on its lines includes the variation of the sky.
    scatter_ratio = sample.empirical_noise**2 / variance
    if np.median(scatter_ratio[is_strong]) < MIN_SCATTER_RATIO * np.median(scatter_ratio):
        return _convert_variance_to_lines(
            sample, variance, exponent=SKY_VARIATION_EXPONENT, wavelength=wavelength
        )
    return template


def find_lines_in_variance(
    sample: SampleStatistics, full_sample: SampleStatistics, wavelength: np.ndarray
) -> SkyLineTemplate:
    """Return the sky lines that the variance shows, whether or not they have been subtracted.

    The input variance is preferred, unless only the empirical variance matches the catalogue.
    ``full_sample`` is ``sample``, or a larger sample that includes objects.
    """
    input_lines = _find_lines_in_input_variance(sample, wavelength)
    if input_lines and input_lines.registration:
        return input_lines
    if len(full_sample.flux) == 1:  # a single spectrum has no empirical variance
        zeros = np.zeros_like(sample.median_spectrum)
        return input_lines or SkyLineTemplate(
            height=zeros, lines=zeros, width=lines.DEFAULT_LINE_WIDTH, registration=None
        )
    samples = [sample] if full_sample is sample else [sample, full_sample]
    empirical_lines = _find_lines_in_scatter(samples, wavelength)
    if empirical_lines.registration or input_lines is None:
        return empirical_lines
    return input_lines
