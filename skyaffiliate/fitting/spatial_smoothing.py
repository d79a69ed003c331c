"""Wiener filters for the coefficient maps of a cube.

Mode ``m`` of a map's cosine transform is multiplied by ``P_m / (1 + P_m)``, where ``P`` is the
power of the signal over that of the noise. ``P`` is estimated from the maps in bins of modes of
similar power, so that slices, gradients and maps without a pattern need no separate models.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import fft, ndimage

from ..numerics import crossfit
from ..numerics.evidence import compute_independent_deviance, compute_posterior_weights

MAX_PANEL_SIZE = 350  # spaxels on a side: one pointing of a large spectrograph
MIN_PANEL_AREA = 1000  # spaxels; a smaller panel has too few modes to estimate their power
MIN_PANEL_SIZE = 16  # spaxels on a side, for the same reason
CHI_SQUARE_MEDIAN = 0.455  # for one degree of freedom
MAX_SEAM_JUMP = 9  # squared sigma; keeps a compact source from passing for a seam
SEAM_RATIO = 1.5  # a seam's mean squared jump exceeds this multiple of the median...
SEAM_DEVIATIONS = 8  # ...by this many median absolute deviations (empirical)

NOISE_LAGS = 1, 2  # spaxels; resampling correlates the noise no further
MIN_CORRELATION_SIGMA = 4  # a less significant correlation is shrunk to zero
MIN_NOISE_POWER = 0.1  # along one axis; the truncated series can otherwise become negative

LARGE_SCALE_SIZE = 3  # the first 3 x 3 modes hold gradients, and form a bin of their own
MIN_BIN_SIZE = 40  # modes, which measure a power to about 20 %
NEIGHBOUR_WEIGHT = 0.5  # of the adjacent modes' power, in the ranking of a mode (empirical)
MIN_PRIOR_POWER_FRACTION = 0.1  # of the prior's power, over sqrt(modes): a map's minimum mean
MIN_SIGNAL_POWER = 1e-4  # keeps the shared power pattern positive
IMPUTATION_ITERATIONS = 3  # in which spaxels of low weight are filled in from their neighbours

STRONG_TERM_COUNT = 3  # flux terms from which the flat field's power spectrum is estimated
WHITE_FRACTIONS = 0.05, 0.1, 0.2, 0.35, 0.6, 1.0  # grid of the flat field's uncorrelated part
AIRGLOW_WHITE_FRACTION = 0.2  # fixed, so that a source cannot change it
AIRGLOW_POWER = 0.5  # squared signal-to-noise ratio of a term that is half airglow (empirical)
POWER_STEPS = np.array([[1], [2]])  # octaves between bins, for the flat field and the airglow
# With fewer windows than this, a bin costs less and its prior matters more, so the steps shrink.
COARSE_WINDOW_COUNT, MIN_STEP_FRACTION = 100, 0.1
MODES_PER_PRODUCT = 2000  # keeps a matrix product within the cache

Panel = tuple[slice, slice]


@dataclass(frozen=True, eq=False)
class SmoothedShapeMaps:
    """The result of `smooth_shape_maps`.

    Attributes
    ----------
    coefficients : ndarray, (terms, ny, nx)
    absorbed_noise : ndarray, (terms,)
        The fraction of each term's noise that passes the filter: its mean gain.
    power_pattern : ndarray, (ny, nx)
        The signal's power in each mode, averaged over the terms, with a mean of 1.
    """

    coefficients: np.ndarray
    absorbed_noise: np.ndarray
    power_pattern: np.ndarray


@dataclass(frozen=True, eq=False)
class SmoothedFluxMaps:
    """The result of `smooth_flux_maps`.

    Attributes
    ----------
    coefficients : ndarray, (terms, ny, nx)
    predictions : ndarray, (windows, ny, nx)
        The flux of each window, predicted without that window and its guard in any spaxel.
    variance : ndarray, (windows,)
        The posterior variance of ``predictions``.
    """

    coefficients: np.ndarray
    predictions: np.ndarray
    variance: np.ndarray


def _transform_to_modes(maps: np.ndarray) -> np.ndarray:
    """Return the cosine transform of each of the ``maps``, which are overwritten."""
    return fft.dctn(maps, axes=(1, 2), norm="ortho", overwrite_x=True)


def _transform_to_maps(modes: np.ndarray) -> np.ndarray:
    """Invert `_transform_to_modes`; ``modes`` is overwritten."""
    return fft.idctn(modes, axes=(1, 2), norm="ortho", overwrite_x=True)


def _split_range(start: int, stop: int) -> list[slice]:
    """Split a range into slices of about `MAX_PANEL_SIZE` at most, with a fast FFT length."""
    count = -((start - stop) // MAX_PANEL_SIZE)
    step = fft.next_fast_len(-((start - stop) // count))
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def _find_panel_edges(maps: np.ndarray, axis: int) -> list[int]:
    """Return the ends of an image ``axis``, and the indices on it at which all ``maps`` jump."""
    profiles = []
    for image in maps:
        squared_jumps = np.square(np.diff(image, axis=axis))
        variance = np.median(squared_jumps) / CHI_SQUARE_MEDIAN + 1e-30
        profiles.append(np.minimum(squared_jumps / variance, MAX_SEAM_JUMP).mean(axis=1 - axis))
    energy = np.mean(profiles, axis=0)
    median = np.median(energy)
    threshold = SEAM_RATIO * median + SEAM_DEVIATIONS * np.median(np.abs(energy - median))
    seam_count = np.count_nonzero(energy > threshold)

    image_shape = maps.shape[1:]
    min_distance = max(MIN_PANEL_AREA // image_shape[1 - axis], MIN_PANEL_SIZE)
    edges = [0, image_shape[axis]]
    for seam in np.argsort(-energy, kind="stable")[:seam_count] + 1:
        if min(abs(seam - edge) for edge in edges) >= min_distance:
            edges.append(int(seam))
    return sorted(edges)


def split_at_seams(maps: np.ndarray) -> list[Panel]:
    """Split the field along the straight seams at which all ``maps`` jump, such as slice ends."""
    row_slices, column_slices = (
        [part for ends in pairwise(_find_panel_edges(maps, axis)) for part in _split_range(*ends)]
        for axis in (0, 1)
    )
    return [(rows, columns) for rows in row_slices for columns in column_slices]


def measure_noise_correlations(probes: np.ndarray) -> np.ndarray:
    """Return the (axes, `NOISE_LAGS`) autocorrelation of the noise maps ``probes``."""
    correlations = np.zeros((2, len(NOISE_LAGS)))
    for probe in probes:
        for axis, image in enumerate((probe, probe.T)):
            correlations[axis] += [
                np.vecdot(image[lag:], image[:-lag]).sum(dtype=float) for lag in NOISE_LAGS
            ]
    correlations /= np.vecdot(probes, probes).sum(dtype=float) or 1
    threshold = MIN_CORRELATION_SIGMA / np.sqrt(probes.size)
    return correlations * (1 - threshold**2 / np.maximum(correlations**2, threshold**2))


def compute_noise_spectrum(correlations: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the rms of each mode, for noise of unit variance with these ``correlations``.

    Along each axis of length ``n``, the power is ``1 + 2 * sum(r_lag * cos(pi * lag * m / n))``.
    """
    powers = []
    for axis_correlations, length in zip(correlations, shape, strict=True):
        cosines = np.cos(np.pi * np.outer(NOISE_LAGS, np.arange(length)) / length)
        powers.append((1 + 2 * axis_correlations @ cosines).clip(MIN_NOISE_POWER))
    return np.sqrt(np.outer(*powers), dtype=np.float32)


def _remove_prior_shrinkage(
    coefficients: np.ndarray, signal_to_noise: np.ndarray, weight: np.ndarray | int
) -> np.ndarray:
    """Return ``weight`` times the measurement behind each posterior mean, over its noise."""
    ratio = signal_to_noise[:, None, None]
    return coefficients * ((1 + weight * ratio**2) / ratio)


def _measure_mode_power(
    coefficients: np.ndarray, signal_to_noise: np.ndarray, weight: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """Return the power in each mode of each map, over that of its noise."""
    modes = _transform_to_modes(_remove_prior_shrinkage(coefficients, signal_to_noise, 1))
    modes /= noise * np.sqrt(np.mean(weight))
    return np.square(modes, out=modes)


def _filter_maps(
    coefficients: np.ndarray, signal_to_noise: np.ndarray, weight: np.ndarray, gain: np.ndarray
) -> np.ndarray:
    """Multiply the modes of each measured map ``y`` by ``gain``.

    The input of the filter is ``weight * y + (1 - weight) * estimate``, which is iterated.
    """
    filtered = np.array(coefficients)
    missing_weight = 1 - weight
    iteration_count = IMPUTATION_ITERATIONS if missing_weight.any() else 1
    for index, ratio in enumerate(signal_to_noise):  # one map at a time stays in the cache
        term = slice(index, index + 1)
        measured = _remove_prior_shrinkage(coefficients[term], signal_to_noise[term], weight)
        measured /= ratio
        for _ in range(iteration_count):
            modes = _transform_to_modes(measured + missing_weight * filtered[term])
            filtered[term] = _transform_to_maps(modes * gain[term])
    return filtered


def _rank_modes(power: np.ndarray) -> np.ndarray:
    """Return the rank of each mode: the largest scales first, then by descending ``power``."""
    power = power.copy()
    power[:LARGE_SCALE_SIZE, :LARGE_SCALE_SIZE] = np.inf
    ranks = np.empty(power.size, int)
    ranks[np.argsort(-power, axis=None)] = np.arange(power.size)
    return ranks


def _build_bin_counts(mode_count: int) -> np.ndarray:
    """Return the number of modes in each bin of ranks. The first bin holds the largest scales.

    The number of modes up to the end of a bin grows by a factor of sqrt(2) from bin to bin.
    """
    bin_count = int(2 * np.log2(max(mode_count / MIN_BIN_SIZE, 1)))
    ends = MIN_BIN_SIZE * 2 ** (np.arange(bin_count) / 2)
    ends = ends[np.diff(ends, prepend=0) >= MIN_BIN_SIZE / 2]
    edges = np.ceil(np.r_[0, LARGE_SCALE_SIZE**2, ends, mode_count]).clip(max=mode_count)
    counts = np.diff(edges).astype(int)
    return counts[counts > 0]


def _interpolate_bins(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return a value for each rank, interpolated in the logarithm between the bins' centres.

    Two modes that swap their ranks then hardly change. The largest scales keep their own value.
    """
    by_rank = values.repeat(counts)
    if counts.size > 1:
        centres = np.cumsum(counts) - (counts + 1) / 2
        ranks = np.arange(counts[0], by_rank.size)
        by_rank[counts[0] :] = np.exp(np.interp(ranks, centres[1:], np.log(values[1:])))
    return by_rank


def _estimate_signal_power(power: np.ndarray, bins: np.ndarray, prior_power: float) -> np.ndarray:
    """Return the signal's power in each bin, from the ``power`` of one map with unit noise.

    Each bin's excess over the noise is shrunk toward the map's mean by the factor
    ``max(1 - variance / (excess - mean)**2, 0)``.
    """
    counts = np.bincount(bins)
    excess = np.bincount(bins, power.ravel()) / counts - 1
    min_mean = MIN_PRIOR_POWER_FRACTION * prior_power / counts.sum() ** 0.5
    mean = np.maximum(excess @ counts / counts.sum(), min_mean)
    variance = np.square(1 + np.minimum(excess, mean).clip(0)) * 2 / counts
    shrinkage = (1 - variance / np.maximum(np.square(excess - mean), 1e-30)).clip(0)
    return (mean + shrinkage * (excess - mean)).clip(MIN_SIGNAL_POWER).astype(np.float32)


def smooth_shape_maps(
    coefficients: np.ndarray, *, signal_to_noise: np.ndarray, weight: np.ndarray, noise: np.ndarray
) -> SmoothedShapeMaps:
    """Wiener-filter the maps of the shape terms.

    Parameters
    ----------
    coefficients : ndarray, (terms, ny, nx)
        The posterior means from each spaxel alone, with a unit prior.
    signal_to_noise : ndarray, (terms,)
        Of each term in one spaxel, at a ``weight`` of 1.
    weight : ndarray, (ny, nx)
        Relative inverse variances, above 0 and at most 1.
    noise : ndarray, (ny, nx)
        The rms of each mode, from `compute_noise_spectrum`.
    """
    power = _measure_mode_power(coefficients, signal_to_noise, weight, noise)
    prior_power = signal_to_noise**2
    mean_power = np.maximum(power.mean(axis=(1, 2)), 1e-20)
    term_weights = prior_power / (1 + prior_power) / mean_power
    total_power = np.tensordot(term_weights, power, 1)
    neighbour_power = ndimage.uniform_filter(total_power, 3, mode="constant") - total_power / 9

    bin_counts = _build_bin_counts(noise.size)
    bin_of_rank = np.arange(bin_counts.size).repeat(bin_counts)
    gain = power  # overwritten map by map, to save memory
    pattern = np.zeros(noise.size, np.float32)
    for term, term_power in enumerate(power):
        # A mode is ranked without its own power, or its noise would be selected as signal.
        other_power = total_power - term_weights[term] * term_power
        ranks = _rank_modes(other_power + NEIGHBOUR_WEIGHT * neighbour_power)
        signal = _estimate_signal_power(term_power, bin_of_rank[ranks], prior_power[term])
        signal = _interpolate_bins(signal, bin_counts)[ranks]
        gain[term] = (signal / (1 + signal)).reshape(noise.shape)
        pattern += signal / (1 + prior_power[term])
    return SmoothedShapeMaps(
        coefficients=_filter_maps(coefficients, signal_to_noise, weight, gain),
        absorbed_noise=gain.mean(axis=(1, 2)),
        power_pattern=(pattern / pattern.mean()).reshape(noise.shape),
    )


def _estimate_flat_field_power(
    power: np.ndarray, signal_to_noise: np.ndarray, power_pattern: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """Return the flat field's relative power ``(1 - f) * power_pattern + f / noise**2``.

    Only the white fraction ``f`` is estimated from the ``power`` of the flux terms, so a source's
    line has little influence on the result.
    """
    prior_power = signal_to_noise[:, None, None] ** 2
    mixtures = [(1 - white) * power_pattern + white / noise**2 for white in WHITE_FRACTIONS]
    variances = (1 + prior_power * mixture for mixture in mixtures)
    deviances = [compute_independent_deviance(power, total).sum(dtype=float) for total in variances]
    return np.tensordot(compute_posterior_weights(np.array(deviances)), mixtures, 1)


def _compute_airglow_power(noise: np.ndarray) -> np.ndarray:
    """Return the airglow's relative power: white, plus a part that falls as frequency**-4."""
    y, x = np.ogrid[: noise.shape[0], : noise.shape[1]]
    smooth = (1 + y * y + x * x) ** -2.0
    smooth = (1 - AIRGLOW_WHITE_FRACTION) * smooth / smooth.mean()
    return (AIRGLOW_WHITE_FRACTION + smooth) / noise**2


def _multiply_by_bin(modes: np.ndarray, bins: np.ndarray, matrices: np.ndarray) -> None:
    """Multiply each column of the (windows, modes) ``modes`` by the matrix of its bin, in place."""
    order = np.argsort(bins, kind="stable")
    for row in modes:  # row by row, to avoid a copy of the whole array
        row[:] = row[order]
    groups = np.split(modes, np.cumsum(np.bincount(bins))[:-1], axis=1)
    for group, matrix in zip(groups, matrices, strict=True):
        for start in range(0, group.shape[1], MODES_PER_PRODUCT):
            columns = group[:, start : start + MODES_PER_PRODUCT]
            columns[:] = matrix @ columns
    for row in modes:
        row[order] = row.copy()


def smooth_flux_maps(
    coefficients: np.ndarray,
    sums: np.ndarray,
    *,
    signal_to_noise: np.ndarray,
    design: np.ndarray,
    targets: np.ndarray,
    guard: np.ndarray,
    weight: np.ndarray,
    noise: np.ndarray,
    power_pattern: np.ndarray,
) -> SmoothedFluxMaps:
    """Wiener-filter the maps of the flux terms, and cross-fit each window's flux.

    The prior variance of term ``k`` in mode ``m`` is ``q_k * F_m + (1 - q_k) * A_m``, where ``F``
    and ``A`` are the power spectra of the flat field and of the airglow. Each mode of ``sums`` is
    cross-fitted with that prior by `~skyaffiliate.numerics.crossfit.predict_held_out`.

    Parameters
    ----------
    coefficients, signal_to_noise, weight, noise : ndarray
        As in `smooth_shape_maps`. The terms are in descending order of ``signal_to_noise``.
    sums : ndarray, (windows, ny, nx)
        The flux in each window, over its noise.
    design : ndarray, (terms, windows or more)
        The same for each term. Columns beyond the windows of ``sums`` are ignored.
    targets : ndarray, (terms, windows)
        The flux of each term in each window, in the units of the predictions.
    guard : ndarray of int, (windows, guard size)
        The windows that are held out for each window.
    power_pattern : ndarray, (ny, nx)
        From `smooth_shape_maps`.
    """
    window_count = len(sums)
    design = design[:, :window_count]
    strong = slice(STRONG_TERM_COUNT)
    power = _measure_mode_power(coefficients[strong], signal_to_noise[strong], weight, noise)
    flat_power = _estimate_flat_field_power(power, signal_to_noise[strong], power_pattern, noise)
    power_spectra = np.array([flat_power, _compute_airglow_power(noise)], np.float32)

    # The strong terms are mostly flat field, and the weak ones mostly airglow.
    prior_power = signal_to_noise[:, None] ** 2
    fractions = np.hstack([prior_power, np.full_like(prior_power, AIRGLOW_POWER)])
    fractions /= prior_power + AIRGLOW_POWER
    gain = np.tensordot(prior_power * fractions, power_spectra, 1)
    gain /= 1 + gain
    filtered = _filter_maps(coefficients, signal_to_noise, weight, gain)

    # Where the weight is low, the filtered coefficients supply the missing part of the sums.
    correction = np.subtract(filtered, coefficients, out=gain)
    correction *= 1 - weight
    imputed_sums = np.tensordot(design, correction, (0, 0))
    imputed_sums += sums
    modes = _transform_to_modes(imputed_sums).reshape(window_count, -1)

    steps = POWER_STEPS * np.clip(window_count / COARSE_WINDOW_COUNT, MIN_STEP_FRACTION, 1)
    levels = np.rint(np.log2(power_spectra).reshape(2, -1) / steps)
    octaves = levels * steps
    keys = levels[0] * (np.ptp(levels[1]) + 1) + levels[1]
    _, first_modes, bins = np.unique(keys, return_index=True, return_inverse=True)
    prior_scales = np.sqrt(fractions @ 2.0 ** octaves[:, first_modes]).T[..., None]
    matrices, variances = crossfit.predict_held_out(
        prior_scales * design,
        prior_scales * targets,
        np.ones((len(prior_scales), window_count)),
        np.eye(window_count),
        guard,
    )
    _multiply_by_bin(modes, bins, matrices.astype(np.float32))
    return SmoothedFluxMaps(
        coefficients=filtered,
        predictions=_transform_to_maps(modes.reshape(sums.shape)),
        variance=np.bincount(bins, noise.ravel() ** 2) @ variances / bins.size,
    )
