"""The median, the scatter and a first noise of the faint spectra in the sample."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from ..core import parallel
from ..exceptions import SkySubtractionError
from ..numerics import robust
from ..numerics.arrays import dilate_mask, gather_rows, subsample
from ..numerics.continuum import BlockContinuum, estimate_baseline
from ..numerics.grids import fill_gaps
from ..numerics.lines import DEFAULT_LINE_WIDTH
from .noise_model import (
    BASELINE_WIDTH,
    MeasuredVariance,
    fill_nonpositive,
    fit_noise_model,
    measure_variance,
)
from .sample import RUN_LENGTH, SpectrumSample

MIN_NOISE_SAMPLE_SIZE = 40  # spectra, from which the scatter of single channels shows sky lines
BLOCK_LINE_WIDTHS = 14  # in one block of the continuum; several times a broad source line
MIN_BLOCK_WIDTH, MIN_BLOCK_COUNT = 8, 5
MIN_VALID_FRACTION = 0.3  # of the most complete spectrum's channels
FAINT_FRACTION = 0.8  # of the candidates; the brightest of them may hold sources
MAX_PLATEAU_SCATTER = 0.15  # relative, for spectra to share one level; fibres without a flat do
UNILLUMINATED_FRACTION = 0.3  # of that level, which a dark spectrum lacks
MIN_RANKED_COUNT = 9  # spectra; of fewer, none is left out
RANKING_CHANNELS, RANKING_CLIP_SIGMA = 300, 5  # on which the brightness is measured
WEIGHT_SAMPLE_SIZE = 200  # spectra whose scatter gives the first weights of the continuum
VARIANCE_SAMPLE_SIZE = 200  # spectra whose input variance is read
VARIANCE_QUANTILE = 0.35  # below the median, since sources only add variance
RELATIVE_EPSILON = 1e-5  # of the typical flux: about a hundred times single precision
# A channel is an outlier if it scatters this many times more than the median channel, and by more
# than this fraction of its flux. A run of such channels at an end is invalid if it is this long.
OUTLIER_SCATTER_RATIO, OUTLIER_FLUX_FRACTION, INVALID_RUN_LENGTH = 10, 0.3, 31
# A run of any length is invalid if this fraction of its samples is garbage: off by this many times
# the scatter of sky lines, and of their own spectrum's typical deviation.
MIN_GARBAGE_FRACTION, GARBAGE_RATIO, LINE_QUANTILE = 0.02, 100, 0.9
MIN_OUTLIER_SAMPLE_SIZE = 5  # spectra


@dataclass(frozen=True, eq=False)
class SampleStatistics:
    """The faint spectra, before their sky lines are known. 1-D arrays run along the channels.

    Attributes
    ----------
    index : ndarray of int
    flux, high_pass : ndarray, (spectra, channels)
        The spectra, and what ``median_spectrum`` and a continuum leave of them.
    median_spectrum, scatter : ndarray
        The median, and the robust rms of ``high_pass``.
    valid_channels : ndarray of bool
        Channels that hold data. Long runs of outlier channels at the ends do not count.
    outlier_channels : ndarray of bool
        Channels at the ends with ten times the usual scatter: bad data, or else a sky line.
    measured_variance : MeasuredVariance
    noise : ndarray
        The noise of one spectrum. On sky lines it includes some of the sky's own variation.
    empirical_noise : ndarray
        The same from the flux alone, however few the spectra are.
    input_variance : ndarray or None
        The variance that the data gives for a faint spectrum.
    epsilon : float
        A flux too small to matter.
    is_duplicated : bool
        Most spectra are copies of their neighbours, as in a binned cube.
    """

    index: np.ndarray
    flux: np.ndarray
    high_pass: np.ndarray
    median_spectrum: np.ndarray
    scatter: np.ndarray
    valid_channels: np.ndarray
    outlier_channels: np.ndarray
    measured_variance: MeasuredVariance
    noise: np.ndarray
    empirical_noise: np.ndarray
    input_variance: np.ndarray | None
    epsilon: float
    is_duplicated: bool


def get_block_width(line_width: float, channel_count: int) -> int:
    """Return the number of channels in one block of the continuum."""
    max_width = max(channel_count // MIN_BLOCK_COUNT, MIN_BLOCK_WIDTH)
    return int(np.clip(BLOCK_LINE_WIDTHS * line_width, MIN_BLOCK_WIDTH, max_width))


def _flag_unilluminated(levels: np.ndarray) -> np.ndarray:
    """Return the spectra that are far below a positive level which most of them share."""
    centre, scatter = robust.estimate_mode(levels, 0)
    # A spectrum far below zero is no dark one, but the negative object of a nod.
    is_dark = (levels < (1 - UNILLUMINATED_FRACTION) * centre) & (levels > -centre)
    is_shared = np.mean(np.abs(levels - centre) < UNILLUMINATED_FRACTION * centre) > 0.5
    return is_dark & is_shared & (scatter < MAX_PLATEAU_SCATTER * centre)


def _select_faint_spectra(sample: SpectrumSample, candidates: np.ndarray) -> np.ndarray:
    """Return the sampled ``candidates`` without the least complete, the dark and the brightest."""
    valid_counts = robust.count_valid(sample.flux.T) * np.isin(sample.index, candidates)
    if not valid_counts.any():
        raise SkySubtractionError("No spectrum outside the source mask holds valid data.")
    rows = np.flatnonzero(valid_counts >= MIN_VALID_FRACTION * valid_counts.max())
    if rows.size < MIN_RANKED_COUNT:
        return sample.index[rows]
    step = max(sample.flux.shape[1] // RANKING_CHANNELS, 1)
    deviations = gather_rows(sample.flux[:, ::step], rows)
    is_lit = ~_flag_unilluminated(np.nan_to_num(robust.compute_median(deviations.T)))
    rows, deviations = rows[is_lit], deviations[is_lit]
    deviations -= robust.compute_median(deviations)
    deviations /= fill_nonpositive(robust.compute_rms(deviations), 1.0)
    deviations = deviations.clip(-RANKING_CLIP_SIGMA, RANKING_CLIP_SIGMA)
    brightness = np.nan_to_num(robust.compute_mean(deviations.T))
    return sample.index[rows[brightness <= np.quantile(brightness, FAINT_FRACTION)]]


def _select_edge_runs(seeds: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """Return the runs of ``flags`` that reach an end of the spectrum, and hold one of ``seeds``."""
    labels = ndimage.label(dilate_mask(flags, 2))[0]
    return np.isin(labels, np.intersect1d(labels[[0, -1]], labels[seeds & flags]))


def _flag_garbage_channels(flux: np.ndarray, median: np.ndarray, scatter: np.ndarray) -> np.ndarray:
    """Return the channels in which some spectra have values that no sky or source explains."""
    step = max(median.size // RANKING_CHANNELS, 1)
    typical_deviation = robust.compute_median(np.abs(flux[:, ::step] - median[::step]).T)
    limit = GARBAGE_RATIO * np.fmax(typical_deviation, np.quantile(scatter, LINE_QUANTILE))
    # A bright sky line that shifts can change a channel by as much as its own height.
    height = ndimage.maximum_filter1d(np.abs(np.nan_to_num(median)), 3)
    counts = np.count_nonzero(np.abs(flux - median) > np.fmax.outer(height, limit).T, axis=0)
    return counts > max(MIN_GARBAGE_FRACTION * len(flux), 1)


def _read_input_variance(sample: SpectrumSample, index: np.ndarray) -> np.ndarray | None:
    """Return the variance that the data gives for a faint one of the spectra ``index``."""
    variance = sample.spectra.variance(subsample(index, VARIANCE_SAMPLE_SIZE, RUN_LENGTH))
    if variance is None:
        return None
    variance = robust.compute_quantile(variance, VARIANCE_QUANTILE)
    return None if np.isnan(variance).all() else fill_gaps(variance)


def measure_sample_statistics(
    sample: SpectrumSample,
    candidates: np.ndarray,
    throughput: np.ndarray | None,
    input_variance: np.ndarray | None,
) -> SampleStatistics:
    """Measure the faint ones of the spectra ``candidates``.

    ``input_variance`` replaces the variance of the data, if it is given.
    """
    index = _select_faint_spectra(sample, candidates)
    flux = sample.read_flux(index, throughput)
    spectrum_count, channel_count = flux.shape
    n_threads = sample.spectra.n_threads
    median = parallel.map_columns(robust.compute_median, flux, n_threads)
    valid_channels = np.isfinite(median)
    median = fill_gaps(median)
    typical_sample = np.nanmedian(np.abs(flux[:: spectrum_count // 10 + 1]))
    epsilon = RELATIVE_EPSILON * float(
        max(np.quantile(np.abs(median), 0.75), typical_sample, 1e-20)
    )

    def measure_scatter(values: np.ndarray) -> np.ndarray:
        rms = parallel.map_columns(robust.compute_rms, values, n_threads)
        return fill_nonpositive(robust.limit_rms(rms, values), epsilon)

    high_pass = flux - median
    continuum_weights = (
        valid_channels
        / measure_scatter(high_pass[:: spectrum_count // WEIGHT_SAMPLE_SIZE + 1]) ** 2
    )
    block_width = get_block_width(DEFAULT_LINE_WIDTH, channel_count)
    high_pass -= BlockContinuum(continuum_weights, block_width)(high_pass)
    scatter = measure_scatter(high_pass)
    limit = np.maximum(
        OUTLIER_SCATTER_RATIO * np.median(scatter), OUTLIER_FLUX_FRACTION * np.abs(median)
    )
    is_outlier = (scatter > limit) & (spectrum_count >= MIN_OUTLIER_SAMPLE_SIZE)
    in_long_run = ndimage.median_filter(is_outlier, 2 * INVALID_RUN_LENGTH - 1, mode="constant")
    is_garbage = _flag_garbage_channels(flux, median, scatter)
    is_invalid = _select_edge_runs(in_long_run | is_garbage, is_outlier | is_garbage)
    valid_channels &= dilate_mask(~is_invalid, 2)

    def fill_invalid(values: np.ndarray) -> np.ndarray:
        return fill_gaps(np.where(valid_channels, values, np.nan))

    is_copy = ~np.any((flux[1:] > flux[:-1]) | (flux[1:] < flux[:-1]), axis=1)
    measured = measure_variance(flux, high_pass, is_copy, epsilon, n_threads)
    empirical_noise = np.minimum(np.sqrt(measured.variance), scatter)
    measured = MeasuredVariance(fill_invalid(measured.variance), measured.degrees_of_freedom)

    if input_variance is None:
        input_variance = _read_input_variance(sample, index)
    median = fill_invalid(median)
    continuum = estimate_baseline(median, BASELINE_WIDTH)
    noise = fit_noise_model(
        measured,
        input_variance=input_variance,
        line_flux=(median - continuum).clip(0),
        continuum=continuum,
    )
    noise = np.maximum(noise, epsilon)
    if spectrum_count < MIN_NOISE_SAMPLE_SIZE:
        scatter = np.maximum(scatter, noise)
    return SampleStatistics(
        index=index,
        flux=flux,
        high_pass=high_pass,
        median_spectrum=median,
        scatter=fill_invalid(scatter),
        valid_channels=valid_channels,
        outlier_channels=_select_edge_runs(is_outlier, is_outlier),
        measured_variance=measured,
        noise=noise,
        empirical_noise=empirical_noise,
        input_variance=input_variance,
        epsilon=epsilon,
        is_duplicated=bool(is_copy.size and is_copy.mean() > 0.5),
    )
