"""The principal components of the sources across a field (Kolganov et al. 2023).

The sky is nearly uniform, so the variation that its terms do not explain is the sources'.
"""

from dataclasses import dataclass

import numpy as np

from ..numerics import gaussian, lines, robust
from ..numerics.arrays import dilate_mask, fill_nan, subsample
from ..numerics.continuum import PenalizedSplineContinuum
from ..sky import Overview
from .basis import build_flux_basis, build_shape_basis
from .field import BlockReader, Field
from .window_selection import CONTINUUM_TOLERANCE

MAX_TILE_COUNT = 12  # along each axis of a cube; trades spatial resolution against noise
TILE_WIDTH = 3  # spaxels; about the smallest, so that a cosmic ray can be clipped
MAX_CUBE_SPECTRA = 4000  # bounds the cost
MAX_FRAME_SPECTRA = 300  # each is a part of its own, and the cost is cubic in their number
MAX_PATTERN_COUNT = 20  # bounds the number of terms in the fit of the mean spectrum
MIN_COVERAGE = 0.5  # of the most complete spectrum; larger gaps would become patterns
CLIPPING_SIGMA = 6  # at which cosmic rays are clipped from a tile's mean
SKY_PRIOR_SCALE = 5  # times the typical variation of the sky, which must not pass for a source's
SKY_MODEL_ERROR = 0.001  # of a line's height; bounds the weight of the strongest lines
ITERATION_COUNT = 4
MIN_MEDIAN_PARTS = 9  # with fewer, the median eigenvalue may be a source's and not the noise
EIGENVALUE_MARGIN = 1.3  # over the largest of pure noise; trades missed against false patterns
FEATURE_SIGMA = 5  # from which a feature of a pattern is kept
FEATURE_RADIUS = 1.5  # line widths around such a feature, which include its wings


@dataclass(frozen=True, eq=False)
class SourceComponents:
    """How the sources differ between the parts of a field, without their continuum.

    Attributes
    ----------
    mean : ndarray
        The mean of the parts.
    patterns : ndarray, (patterns, channels)
        The parts differ from it by these, times amplitudes of unit variance.
    """

    mean: np.ndarray
    patterns: np.ndarray


def _assign_tiles(index: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a tile label for each flat ``index`` into a field of ``shape``."""
    lengths = np.array(shape)[:, None]
    tile_counts = np.minimum(MAX_TILE_COUNT, lengths // TILE_WIDTH + 1)
    row, column = np.array(np.unravel_index(index, shape)) * tile_counts // lengths
    return row * MAX_TILE_COUNT + column


def _compute_part_spectra(field: Field) -> tuple[np.ndarray, float]:
    """Return the parts minus the median spectrum, and the mean number of spectra in a part.

    A part is a tile of a cube, or one spectrum of a frame.
    """
    spectra = field.spectra
    overview = field.overview
    if spectra.is_cube:
        # Every tile needs spectra, and the shared sample has few where the user has masked sources.
        index = subsample(np.arange(spectra.n_spectra), MAX_CUBE_SPECTRA)
        flux = spectra.gather(BlockReader(field, overview.median_spectrum), index)
    else:
        index = field.sample.select_indices(field.sample.index, MAX_FRAME_SPECTRA)
        flux = field.sample.read_flux(index, field.inputs.throughput)
        flux -= overview.median_spectrum
    valid_counts = robust.count_valid(flux.T)
    is_complete = valid_counts > MIN_COVERAGE * valid_counts.max()
    flux = flux[is_complete]
    smooth = overview.continuum(tolerance=CONTINUUM_TOLERANCE)(flux)
    if not spectra.is_cube:
        return smooth + fill_nan(flux - smooth), 1

    tiles = _assign_tiles(index[is_complete], spectra.shape)
    means = []
    for tile in np.unique(tiles):
        in_tile = tiles == tile
        # Cosmic rays are clipped without the continua, which differ far more than the noise.
        high_pass = robust.compute_clipped_mean(flux[in_tile] - smooth[in_tile], CLIPPING_SIGMA)
        means.append(smooth[in_tile].mean(axis=0) + fill_nan(high_pass))
    return np.array(means), len(flux) / len(means)


def _remove_sky_variation(parts: np.ndarray, noise: np.ndarray, overview: Overview) -> np.ndarray:
    """Return the high-pass filtered ``parts`` minus the posterior mean of the sky's terms.

    A channel has the weight ``1 / max(mean(residual**2), noise**2)``, which is low where a
    source's line varies between the parts.
    """
    terms = np.vstack([build_flux_basis(overview).terms, build_shape_basis(overview).terms])
    terms *= SKY_PRIOR_SCALE
    terms -= overview.continuum().filter_linear(terms)
    residual = parts
    for _ in range(ITERATION_COUNT):
        weights = 1 / np.maximum(np.mean(np.square(residual), axis=0), noise**2)
        coefficients = gaussian.solve_posterior_mean(terms, parts, weights)
        residual = parts - coefficients.astype(np.float32) @ terms
    return residual


def _find_significant_amplitudes(whitened: np.ndarray, channel_count: int) -> np.ndarray:
    """Return the (parts, patterns) amplitudes of the principal components above the noise.

    The amplitudes have unit variance. The largest eigenvalue of pure noise is the edge of the
    Marchenko-Pastur distribution, ``noise_power * (1 + sqrt(part_count / channel_count))**2``.
    """
    part_count = len(whitened)
    eigenvalues, eigenvectors = np.linalg.eigh(whitened @ whitened.T)
    noise_power = float(channel_count)
    if part_count >= MIN_MEDIAN_PARTS:
        noise_power = max(float(np.median(eigenvalues)), noise_power)
    noise_edge = noise_power * (1 + np.sqrt(part_count / channel_count)) ** 2
    descending = np.flatnonzero(eigenvalues > EIGENVALUE_MARGIN * noise_edge)[::-1]
    return eigenvectors[:, descending[:MAX_PATTERN_COUNT]] * np.sqrt(part_count)


def _flag_features(whitened_patterns: np.ndarray, line_width: float) -> np.ndarray:
    """Return the channels around the significant lines of any of the patterns."""
    significance = np.abs(lines.apply_matched_filter(whitened_patterns, line_width))
    is_significant = np.any(significance > FEATURE_SIGMA, axis=0)
    return dilate_mask(is_significant, round(FEATURE_RADIUS * line_width))


def compute_source_components(field: Field) -> SourceComponents:
    """Return the principal components of the field, once the sky's own variation is fitted."""
    overview = field.overview
    valid = overview.valid_channels
    parts, spectra_per_part = _compute_part_spectra(field)
    part_count = len(parts)
    mean = parts.mean(axis=0)
    smooth = overview.continuum(tolerance=CONTINUUM_TOLERANCE)(parts - mean)
    noise = overview.noise / np.sqrt(spectra_per_part) + SKY_MODEL_ERROR * overview.line_envelope
    residual = _remove_sky_variation((parts - mean - smooth) * valid, noise, overview)

    amplitudes = _find_significant_amplitudes((residual / noise).astype(float), int(valid.sum()))
    patterns = amplitudes.T @ residual / part_count
    # Noise in a pattern biases its fitted amplitude low, and smoothing its lines biases it high.
    # So the significant features are kept as they are, and all other channels are set to zero.
    pattern_error = noise / np.sqrt(part_count)
    has_feature = _flag_features(patterns / pattern_error, overview.line_width)

    # The continuum is measured again without the features.
    patterns = patterns + amplitudes.T @ smooth / part_count
    continuum_noise = np.where(has_feature | ~valid, np.inf, noise)
    patterns -= PenalizedSplineContinuum(continuum_noise, overview.block_width)(patterns)
    return SourceComponents(overview.median_spectrum + mean, patterns * has_feature)
