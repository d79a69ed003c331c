"""The errors of profile that resampling leaves on narrow sky lines.

Each fibre's pixels sample each line at a different phase. On a common wavelength grid, every line
of every fibre therefore has small, independent errors of profile, which sum to zero flux.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ..core.blocks import Block
from ..core.estimate import Table
from ..numerics import evidence, lines, robust
from ..numerics.arrays import convolve_binomial, fill_nan, subsample
from .field import BlockReader, Field

MAX_SKY_COUNT = 100  # sky spectra from which the amplitudes are estimated; bounds the cost
MAX_LINE_COUNT = 150  # the strongest lines; bounds the size of the result
MAX_MODE_COUNT = 8  # for each line; more channels than this rarely lie on its profile
CONSTRAINT_COUNT = 2  # the modes are orthogonal to the line's profile and to its flux
MIN_LINE_POWER = 100  # squared signal-to-noise ratio; a fainter line's errors are below the noise
AMPLITUDES = np.geomspace(1e-4, 0.2, 24)  # grid of the errors, as fractions of a line's height
AMPLITUDE_SCATTER = 0.5  # of the logarithm of a line's amplitude about that of all lines
MAX_SQUARED_SCORE = 16  # a cosmic ray counts as no more than 4 sigma
LOG_PRIOR_ODDS = 12.0  # against errors; large, since an imperfect noise model imitates them
MIN_PROBABILITY = 1e-3  # of errors, below which the correction is zero and its pass is skipped
SOURCE_POWER_THRESHOLD = 4  # a line's squared flux over the blank spectra's: a source from 2 sigma
SOURCE_PROFILE_VARIANCE = 4  # of a source's line in each mode, over its squared flux (empirical)


@dataclass(frozen=True, eq=False)
class _LineModes:
    """Orthonormal vectors on each sky line, for spectra that are divided by their noise.

    Attributes
    ----------
    vectors : sparse array, ((1 + modes) * lines, channels)
        The profiles of all lines, then the first mode of all lines, and so on.
    scales : ndarray, (modes, lines)
        The rms of each mode over the noise, for errors as large as the line.
    """

    vectors: sparse.csr_array
    scales: np.ndarray


@dataclass(frozen=True, eq=False)
class _Scores:
    """Projections of residual spectra on `_LineModes`; zero for a line with a missing channel.

    Attributes
    ----------
    profile : ndarray, (spectra, lines)
    modes : ndarray, (spectra, modes, lines)
    noise_variance : ndarray, (spectra,)
        The variance between the sky lines, over that of the noise model.
    """

    profile: np.ndarray
    modes: np.ndarray
    noise_variance: np.ndarray


def _select_line_channels(field: Field) -> sparse.csr_array:
    """Return the (lines, channels) membership of the strongest unprotected sky lines."""
    overview = field.overview
    windows = overview.windows
    power = windows.reduce_sum(np.square(overview.lines / overview.noise))
    is_protected = windows.reduce_sum(1.0 * field.protected()) > 0
    is_usable = ~overview.is_nebular & ~is_protected & (power > MIN_LINE_POWER)
    selected = lines.select_strongest(power, is_usable, MAX_LINE_COUNT)
    return windows.build_sum_matrix(overview.valid_channels)[selected]


def _build_line_modes(field: Field) -> _LineModes:
    """Return the principal components of errors that are proportional to the sky lines.

    The errors are independent between channels, then projected off the line's profile and flux.
    """
    overview = field.overview
    membership = _select_line_channels(field)
    envelope = convolve_binomial(overview.lines.clip(0), 1) / overview.noise
    widths = np.diff(membership.indptr)
    values = np.zeros((1 + MAX_MODE_COUNT, membership.nnz), np.float32)
    scales = np.zeros((MAX_MODE_COUNT, widths.size))
    for width in np.unique(widths):  # lines of equal width are decomposed as one stack
        line_index = np.flatnonzero(widths == width)
        entries = membership.indptr[line_index, None] + np.arange(width)
        channels = membership.indices[entries]
        noise = overview.noise[channels].astype(float)
        constraints = np.linalg.qr(np.stack([overview.lines[channels] / noise, noise], -1)).Q
        errors = (np.eye(width) - constraints @ constraints.mT) * envelope[channels][:, None]
        eigenvalues, eigenvectors = np.linalg.eigh(errors @ errors.mT)
        mode_count = np.clip(width - CONSTRAINT_COUNT, 0, MAX_MODE_COUNT)
        modes = eigenvectors[..., ::-1][..., :mode_count]
        vectors = np.dstack([constraints[..., :1], modes])
        values[: 1 + mode_count, entries] = vectors.transpose(2, 0, 1)
        scales[:mode_count, line_index] = np.sqrt(eigenvalues[:, ::-1][:, :mode_count].clip(0)).T
    row_starts = np.r_[0, np.tile(widths, len(values)).cumsum()]
    columns = np.tile(membership.indices, len(values))
    shape = (len(values) * widths.size, envelope.size)
    return _LineModes(sparse.csr_array((values.ravel(), columns, row_starts), shape), scales)


def _estimate_mode_variances(scores: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return the (modes, lines) variance of the errors, from the ``scores`` of blank spectra.

    A score has the variance ``1 + (amplitude * scale)**2``. Each line's amplitude has a log-normal
    prior about the amplitude that fits all lines. Both are averaged over `AMPLITUDES` by their
    likelihood, and the result is multiplied by the probability that there are errors at all.
    """
    variance = 1 + np.square(AMPLITUDES[:, None, None] * scales)
    power = np.minimum(np.square(scores), MAX_SQUARED_SCORE * variance[:, None]).mean(axis=1)
    line_deviance = len(scores) * evidence.compute_independent_deviance(power, variance).sum(axis=1)
    total_deviance = line_deviance.sum(axis=1)
    log_amplitudes = np.log(AMPLITUDES)
    common = evidence.compute_posterior_weights(total_deviance) @ log_amplitudes
    prior_deviance = np.square((log_amplitudes - common) / AMPLITUDE_SCATTER)
    line_weights = evidence.compute_posterior_weights(line_deviance + prior_deviance[:, None])
    amplitudes = np.exp(log_amplitudes @ line_weights)

    # The smallest amplitude stands for the hypothesis that there are no errors.
    total_deviance[1:] += 2 * LOG_PRIOR_ODDS
    probability = evidence.compute_posterior_weights(total_deviance)[1:].sum()
    return max(probability - MIN_PROBABILITY, 0) * np.square(amplitudes * scales)


def fit_resampling_residuals(field: Field, sky: Table) -> Table | None:
    """Return the errors of profile that ``sky`` leaves, or None if the blank spectra show none.

    Each mode's score is multiplied by the Wiener gain ``V / (V + noise + source)``. ``V`` is the
    mode's variance in the blank spectra, and ``source`` grows with the excess flux in the line.
    """
    overview = field.overview
    line_modes = _build_line_modes(field)
    line_count = line_modes.scales.shape[1]
    if not line_count:
        return None
    reader = BlockReader(field)
    continuum = overview.continuum()
    line_support = abs(line_modes.vectors[:line_count])

    def measure_scores(block: Block) -> _Scores:
        residuals = reader(block) - sky(block.index)
        whitened = (residuals - continuum(residuals)) / overview.noise
        is_complete = (line_support @ np.isnan(whitened).T).T == 0
        scores = (line_modes.vectors @ fill_nan(whitened).T).T
        scores = scores.reshape(len(whitened), -1, line_count) * is_complete[:, None]
        noise = np.nan_to_num(robust.compute_rms(whitened.T[~overview.on_line]), nan=1)
        return _Scores(profile=scores[:, 0], modes=scores[:, 1:], noise_variance=noise**2)

    index = subsample(field.sources.sky_index, MAX_SKY_COUNT)
    blank_scores = list(field.spectra.map(measure_scores, only=index))
    blank_modes = np.concatenate([scores.modes for scores in blank_scores])
    variance = _estimate_mode_variances(blank_modes, line_modes.scales)
    if not variance.any():
        return None
    blank_profiles = np.concatenate([scores.profile for scores in blank_scores])
    blank_power = np.maximum(robust.compute_rms(blank_profiles), 1) ** 2

    def fit_block(block: Block) -> np.ndarray:
        scores = measure_scores(block)
        noise_variance = np.maximum(scores.noise_variance, 1)[:, None, None]
        source_power = (np.square(scores.profile) - SOURCE_POWER_THRESHOLD * blank_power).clip(0)
        source_variance = SOURCE_PROFILE_VARIANCE * source_power[:, None]
        gain = variance / (variance + noise_variance + source_variance)
        return (gain * scores.modes).reshape(len(gain), -1).astype(np.float32)

    coefficients = np.concatenate(list(field.spectra.map(fit_block)))
    return Table(coefficients @ line_modes.vectors[line_count:] * overview.noise)
