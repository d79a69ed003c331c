"""Classification of an exposure by whether its sky is present or has been subtracted.

The thresholds are empirical. Each trades the two misclassifications against each other.
"""

from typing import Self

import numpy as np

from ..exceptions import SkySubtractionError
from ..numerics import robust
from ..numerics.arrays import fill_nan
from ..numerics.continuum import BlockContinuum
from .airglow import SkyLineTemplate
from .noise_model import NOISE_ELECTRONS
from .sample_statistics import SampleStatistics
from .windows import Windows

# Spatial uniformity, which distinguishes the sky from sources.
REGIONS_PER_AXIS = 4  # of a cube
MAX_REGION_SIZE_RATIO = 3  # regions with fewer spectra than the largest, by this factor, are noisy
SPREAD_QUANTILES = 0.1, 0.55  # the brighter regions can contain sources
MAX_LINE_SPREAD = 0.12  # relative variation of airglow between regions
CATALOGUED_SPREAD_FACTOR = 3  # catalogued lines may vary like fibres that are not flat-fielded
MIN_CATALOGUED_FRACTION = 0.5  # of the line flux, for that factor to apply
LINE_SPREAD_SIGMA = 5  # allowance for the noise of a single line's spread
MAX_CONTINUUM_SPREAD = 0.03  # stricter, since uniformity alone identifies a sky without lines
MIN_CONTINUUM_SIGMA = 3  # mean continuum of fibres, over its scatter between them

# Comparison of the lines in the flux with those in the variance.
MIN_NOISE_ELECTRONS = 1.5  # the lowest plausible noise, which implies the weakest sky lines
MAX_REQUIRED_LINE_SIGMA = 3  # sky variation inflates the variance of deep exposures
MIN_CONFIRMED_FRACTION = 0.5  # of the lines in the variance, weighted by their squared S/N
MIN_POSITIVE_BALANCE = 0.9  # subtraction of a shifted sky gives each line a negative lobe

# Negative objects. Their continuum is below zero by more than each of three limits.
NEGATIVE_OBJECT_SIGMA = 12  # times its noise
NEGATIVE_OBJECT_MEDIAN_RATIO = 3  # times the continuum of the median spectrum
NEGATIVE_OBJECT_PEAK_RATIO = 0.1  # times the brightest; pipelines oversubtract beside that
MIN_NEGATIVE_ROW_COUNT = 2  # a single row can be a defect
MAX_LINE_DEFICIT = 0.5  # midway between an illuminated row (0) and a dead fibre (1)
CONTINUUM_BLOCK_WIDTH = 30  # channels; much wider than a line


class SkyState(str):
    """Equal to ``"present"`` or ``"subtracted"``.

    Attributes
    ----------
    reason : str
        The evidence for the classification.
    """

    reason: str

    def __new__(cls, state: str, reason: str = "") -> Self:
        """Raise `~skyaffiliate.SkySubtractionError` for any other ``state``."""
        if not (isinstance(state, str) and state in ("present", "subtracted")):
            raise SkySubtractionError(f"sky_state is 'present' or 'subtracted', not {state!r}.")
        self = super().__new__(cls, state)
        self.reason = reason
        return self

    def __repr__(self) -> str:
        return f"<{self}: {self.reason}>"


def _compute_region_medians(
    values: np.ndarray, index: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """Return the median of the (spectra, ...) ``values`` in each region of a cube.

    ``index`` holds the flat index of each spectrum within the spatial ``shape``.
    """
    coordinates = np.array(np.unravel_index(index, shape))
    region_y, region_x = coordinates * REGIONS_PER_AXIS // np.array(shape)[:, None]
    region_index = region_y * REGIONS_PER_AXIS + region_x
    counts = np.bincount(region_index)
    regions = np.flatnonzero(MAX_REGION_SIZE_RATIO * counts >= counts.max())
    return np.array([robust.compute_median(values[region_index == region]) for region in regions])


def _compute_relative_spread(region_medians: np.ndarray) -> np.ndarray:
    """Return ``(upper - lower) / upper`` of the `SPREAD_QUANTILES`; infinite if ``upper <= 0``."""
    lower, upper = (robust.compute_quantile(region_medians, q) for q in SPREAD_QUANTILES)
    return np.where(upper > 0, (upper - lower) / np.maximum(upper, 1e-30), np.inf)


def _select_uniform_lines(
    sample: SampleStatistics, template: SkyLineTemplate, shape: tuple[int, ...]
) -> np.ndarray:
    """Return ``template.lines``, with zero in the windows that are not uniform over a cube."""
    if len(shape) == 1:
        return template.lines

    # Least-squares amplitude of the template in each spectrum and window; 1 for the median.
    windows = Windows.from_line_minima(template.lines / sample.noise, template.width)
    weights = template.lines / sample.noise**2
    precision = windows.reduce_sum(weights * template.lines) + 1e-30
    amplitudes = 1 + windows.reduce_sum(fill_nan(sample.high_pass) * weights) / precision
    region_amplitudes = _compute_region_medians(amplitudes, sample.index, shape)
    region_error = np.sqrt(len(region_amplitudes) / len(amplitudes) / precision)

    max_spread = MAX_LINE_SPREAD
    if template.catalogued_lines.sum() > MIN_CATALOGUED_FRACTION * template.lines.sum():
        max_spread *= CATALOGUED_SPREAD_FACTOR

    # Each window is tested with an allowance for its noise, and their weighted mean without one.
    spread = _compute_relative_spread(region_amplitudes)
    is_uniform = spread < max_spread + LINE_SPREAD_SIGMA * region_error
    mean_amplitudes = amplitudes @ (precision * is_uniform) / (precision @ is_uniform or 1)
    region_means = _compute_region_medians(mean_amplitudes, sample.index, shape)
    is_mean_uniform = _compute_relative_spread(region_means) < max_spread
    return template.lines * is_uniform[windows.window_index] * is_mean_uniform


def _has_implied_lines(
    sample: SampleStatistics,
    *,
    height: np.ndarray,
    uniform_lines: np.ndarray,
    implied_lines: np.ndarray,
) -> bool:
    """Return whether the flux contains the ``implied_lines``, which the variance shows.

    ``height`` is the median spectrum without its baseline, and ``uniform_lines`` its spatially
    uniform emission lines.
    """
    min_height = np.minimum(
        MIN_NOISE_ELECTRONS * implied_lines / NOISE_ELECTRONS,
        MAX_REQUIRED_LINE_SIGMA * sample.scatter,
    )
    weights = np.square(implied_lines / sample.noise)
    confirmed_weight = weights @ (uniform_lines > min_height)
    positive_balance = height @ implied_lines / (np.abs(height) @ implied_lines)
    return bool(
        confirmed_weight > MIN_CONFIRMED_FRACTION * weights.sum()
        and positive_balance > MIN_POSITIVE_BALANCE
    )


def _has_uniform_continuum(
    sample: SampleStatistics, shape: tuple[int, ...], continuum_weights: np.ndarray
) -> bool:
    """Return whether the spectra have a common, positive continuum."""
    continuum_flux = robust.compute_mean(sample.flux.T, continuum_weights)
    if len(shape) == 1:
        mean_flux = continuum_flux.mean()
        scatter = robust.compute_rms(continuum_flux - mean_flux)
        return bool(mean_flux > MIN_CONTINUUM_SIGMA * scatter)
    region_medians = _compute_region_medians(continuum_flux, sample.index, shape)
    return bool(_compute_relative_spread(region_medians) < MAX_CONTINUUM_SPREAD)


def _has_distorted_sky(
    sample: SampleStatistics,
    flux_lines: SkyLineTemplate,
    shape: tuple[int, ...],
    continuum_weights: np.ndarray,
) -> bool:
    """Return whether a cube's flux holds a sky whose lines shift over the field, or ring.

    In a Fourier-transform cube they do both. The variance then shows the shifts, not photons.
    """
    if len(shape) == 1 or flux_lines.registration is None:
        return False
    height, lines = flux_lines.height, flux_lines.catalogued_lines
    is_positive = height @ lines > MIN_POSITIVE_BALANCE * np.abs(height) @ lines
    level = np.average(
        sample.median_spectrum - MIN_NOISE_ELECTRONS * sample.scatter, weights=continuum_weights
    )
    return bool(
        is_positive and level > 0 and _has_uniform_continuum(sample, shape, continuum_weights)
    )


def has_negative_objects(
    flux: np.ndarray, sample: SampleStatistics, lines: np.ndarray, weights: np.ndarray
) -> bool:
    """Return whether some rows of ``flux`` are objects of an exposure that has been subtracted.

    Their continuum is far below zero. Unlike a dead fibre, they contain the sky lines.

    Parameters
    ----------
    flux : ndarray, (spectra, channels)
    sample : SampleStatistics
    lines : ndarray, (channels,)
        The emission lines of the sample's median spectrum.
    weights : ndarray, (channels,)
        Weights that average a spectrum between those lines.
    """
    continuum_flux = robust.compute_mean(flux.T, weights)
    continuum_noise = np.linalg.norm(weights * sample.noise) / weights.sum()
    median_continuum = np.average(sample.median_spectrum, weights=weights)
    min_depth = max(
        NEGATIVE_OBJECT_SIGMA * continuum_noise,
        NEGATIVE_OBJECT_MEDIAN_RATIO * abs(median_continuum),
        NEGATIVE_OBJECT_PEAK_RATIO * np.nanmax(continuum_flux),
    )
    negative_rows = flux[continuum_flux < -min_depth]
    if len(negative_rows) < MIN_NEGATIVE_ROW_COUNT:
        return False
    if not lines.any():
        return True

    residual = negative_rows - sample.median_spectrum
    high_pass = fill_nan(residual - BlockContinuum(weights, CONTINUUM_BLOCK_WIDTH)(residual))
    has_sky_lines = high_pass @ lines > -MAX_LINE_DEFICIT * lines @ lines
    return bool(np.count_nonzero(has_sky_lines) >= MIN_NEGATIVE_ROW_COUNT)


def classify_sky_state(
    sample: SampleStatistics,
    flux_lines: SkyLineTemplate,
    variance_lines: SkyLineTemplate,
    shape: tuple[int, ...],
    continuum_weights: np.ndarray,
) -> SkyState:
    """Return whether the sky is present or subtracted, with the evidence.

    Subtraction removes the sky lines from the flux, but not from the variance. If the variance
    shows no airglow, the sky is identified by spatially uniform lines, or else a uniform continuum.

    Parameters
    ----------
    sample : SampleStatistics
    flux_lines, variance_lines : SkyLineTemplate
        The emission lines of the median spectrum, and those inferred from the variance.
    shape : tuple of int
        The spatial shape of the exposure.
    continuum_weights : ndarray, (channels,)
        Weights that average a spectrum between the lines.
    """
    uniform_lines = _select_uniform_lines(sample, flux_lines, shape)
    # Nebular lines raise the variance too. The catalogue excludes them, or else uniformity does.
    if variance_lines.registration:
        implied_lines = variance_lines.catalogued_lines
    else:
        implied_lines = variance_lines.lines * (uniform_lines >= flux_lines.lines)

    if implied_lines.any():
        if _has_implied_lines(
            sample,
            height=flux_lines.height,
            uniform_lines=uniform_lines,
            implied_lines=implied_lines,
        ):
            return SkyState("present", "the sky lines are as strong as the variance implies")
        if _has_distorted_sky(sample, flux_lines, shape, continuum_weights):
            return SkyState("present", "the flux has the sky lines, on a uniform level")
        if variance_lines.registration:
            return SkyState("subtracted", "the sky lines show in the variance, but not in the flux")
    elif uniform_lines.any():
        return SkyState("present", "emission lines have the same strength all over the field")

    if _has_uniform_continuum(sample, shape, continuum_weights):
        return SkyState("present", "no sky line is seen; the only evidence is a uniform level")
    return SkyState(
        "subtracted", "no sky line is seen; the only evidence is that no level is uniform"
    )
