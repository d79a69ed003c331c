"""Eigenspectra: their computation, the choice of their number, and their denoising."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from . import robust
from .arrays import fill_nan

MAX_EIGENVALUE_COUNT = 120  # eigenvalues that are searched for the noise edge
MIN_EIGENVALUE_COUNT = 6  # half are candidates, and the others determine a line
EDGE_MARGIN = 2.5  # in units of the fitted slope; allows for the scatter of the largest noise value
PLATEAU_SIGMA = 5  # scatter within which both ZAP criteria consider the curve flat
MIN_DIFFERENCE_COUNT = 3  # fewer differences do not determine that scatter
MIN_SPECTRUM_COUNT = 3  # for a factor analysis
MIN_VALID_FRACTION = 0.2  # of the spectra; bounds the loadings in channels with few data
SINGULAR_VALUE_MARGIN = 1.05  # over the asymptotic edge of the noise, which finite tiles exceed


def compute_principal_axes(
    x: np.ndarray, n_vectors: int, n_values: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the largest variances of the centred rows of ``x``, and their axes as rows."""
    is_wide = x.shape[0] < x.shape[1]
    gram = x @ x.T if is_wide else x.T @ x
    dimension = len(gram)
    value_count = min(max(n_values, n_vectors), dimension)
    # Beyond a quarter of the eigenvectors, it is faster to compute them all.
    options = (
        {"driver": "evd"}
        if 4 * value_count > dimension
        else {"subset_by_index": (dimension - value_count, dimension - 1)}
    )
    values, vectors = linalg.eigh(gram, overwrite_a=True, check_finite=False, **options)
    values = values[::-1][:value_count].astype(float).clip(0) / max(len(x) - 1, 1)
    vectors = vectors.T[::-1][:n_vectors]
    if is_wide:
        vectors = vectors @ x
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
    # The sign of an axis is arbitrary; fixing it makes results comparable.
    largest = np.take_along_axis(vectors, np.abs(vectors).argmax(axis=1)[:, None], 1)
    return values, vectors * np.sign(largest)


def count_above_noise(values: np.ndarray) -> int:
    """Count the eigenvalues above the edge of the noise, found from the values alone.

    Near its edge the noise falls as rank^(2/3), whatever its correlations (Onatski 2010),
    so the edge is extrapolated from the eigenvalues behind the candidates.
    """
    values = values[:MAX_EIGENVALUE_COUNT]
    if values.size < MIN_EIGENVALUE_COUNT:
        return 0
    count = values.size // 2
    for _ in range(10):
        tail = values[count : count + max(values.size // 3, 4)]
        slope, edge = np.polyfit((np.arange(tail.size) + 0.5) ** (2 / 3), tail, 1)
        updated_count = min(int((values > edge - EDGE_MARGIN * slope).sum()), values.size // 2)
        if updated_count == count:
            break
        count = updated_count
    return count


def count_soto2016(values: np.ndarray) -> int:
    """Count components until the second derivative of the variance curve reaches zero.

    Each component lowers the variance by its eigenvalue, so that derivative is the
    difference of neighbouring eigenvalues. The tolerance is its scatter at higher ranks.
    """
    curvature = -np.diff(values[: max(values.size // 4, 4)])
    if curvature.size < MIN_DIFFERENCE_COUNT:
        return 0
    plateau = curvature[curvature.size // 2 :]
    is_flat = curvature <= plateau.mean() + PLATEAU_SIGMA * plateau.std()
    return int(np.argmax(is_flat[:-1] & is_flat[1:]))


def count_zap2(values: np.ndarray) -> int:
    """Count components as zap 2.2 does, from the top quarter of the eigenvalues."""
    differences = np.diff(values[: values.size // 4])
    if not differences.size:
        return min(values.size, 1)
    plateau = differences[int(0.15 * differences.size) :]
    return int(np.argmax(differences >= plateau.mean() - PLATEAU_SIGMA * plateau.std())) + 1


@dataclass(frozen=True)
class Factors:
    """Spectra as ``scores @ loadings`` plus noise.

    The scores have unit variance, and the loadings and noise are in the units of the data.
    """

    scores: np.ndarray
    loadings: np.ndarray
    variances: np.ndarray
    noise: np.ndarray


def fit_factors(
    x: np.ndarray, noise: np.ndarray, channel_indices: np.ndarray, n_factors: int
) -> Factors:
    """Return the principal components of the rows of ``x``, whitened by ``noise``.

    The scores are computed from the channels ``channel_indices``, and the loadings of all channels
    by regression on them. So a source in another channel cannot become a component.
    """
    if not channel_indices.size or len(x) < MIN_SPECTRUM_COUNT:
        no_loadings = np.zeros((0, x.shape[1]), np.float32)
        return Factors(np.zeros((len(x), 0), np.float32), no_loadings, np.zeros(0), noise)
    whitened = fill_nan(x[:, channel_indices]) / noise[channel_indices]
    rank = min(len(x) - 1, channel_indices.size)
    variances, axes = compute_principal_axes(
        whitened, min(n_factors, rank), min(MAX_EIGENVALUE_COUNT, rank)
    )
    scores = whitened @ axes.T
    scores /= np.maximum(scores.std(axis=0), 1e-20)
    valid_counts = np.maximum(robust.count_valid(x), max(MIN_VALID_FRACTION * len(x), 1)).astype(
        np.float32
    )
    return Factors(scores, scores.T @ fill_nan(x) / valid_counts, variances, noise)


def denoise_loadings(loadings: np.ndarray, error: np.ndarray, window: int) -> np.ndarray:
    """Suppress the noise of ``loadings``, which have the given error in each channel.

    Within a short window all components are mixtures of a few shapes: a line and its
    derivatives. Each window's singular values are shrunk optimally (Gavish & Donoho 2017),
    and then each channel by its own signal-to-noise ratio.
    """
    component_count, channel_count = loadings.shape
    if not component_count:
        return loadings
    step = max(window // 4, 1)
    window = 4 * step
    padded = np.pad(loadings / error, ((0, 0), (window, window + -channel_count % step)))
    tiles = np.lib.stride_tricks.sliding_window_view(padded, window, axis=1)[:, ::step]
    tiles = np.ascontiguousarray(tiles.transpose(1, 0, 2), float)
    # The Gram matrices are small, and give the left singular vectors faster than the SVD does.
    eigenvalues, u = np.linalg.eigh(tiles @ tiles.mT)
    singular_values = np.sqrt(eigenvalues.clip(0))
    aspect_ratio = min(component_count, window) / max(component_count, window)
    scaled_values = np.maximum(singular_values, 1e-6) / np.sqrt(max(component_count, window))
    gain = (
        np.sqrt(((scaled_values**2 - aspect_ratio - 1) ** 2 - 4 * aspect_ratio).clip(0))
        / scaled_values**2
    )
    gain *= scaled_values > SINGULAR_VALUE_MARGIN * (1 + np.sqrt(aspect_ratio))
    # Each retained singular vector contributes gain**2 to the noise variance of a channel.
    shrunk = (u * gain[:, None]).mT @ tiles
    power = np.square(shrunk).sum(axis=1, keepdims=True)
    noise_power = np.square(gain).sum(axis=1)[:, None, None]
    tiles = u @ (shrunk * (1 - noise_power / np.maximum(power, 1e-12)).clip(0))
    denoised = np.zeros_like(padded)
    taper = np.sin(np.pi * (np.arange(window) + 0.5) / window) ** 2 / 2
    for i, tile in enumerate(tiles):
        denoised[:, i * step : i * step + window] += tile * taper
    return denoised[:, window : window + channel_count] * error
