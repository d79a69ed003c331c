"""The features that the sources have in common, such as telluric bands and stellar lines.

They would pass for changes of the sky lines, because they repeat from one spectrum to the next.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from ..numerics import lines, robust
from ..numerics.arrays import fill_nan, sum_products
from ..numerics.denoise import denoise_spectra
from ..sky import Overview
from .window_selection import WindowSelection

MIN_SOURCE_COUNT = 10  # spectra; a regression on fewer is too noisy to subtract
FEATURE_SCATTER = 0.3  # the fraction by which a common feature differs between sources
DEPTH_PRIOR = 0.5  # of the continuum; features are rarely deeper
DETECTION_SIGMA = 3  # of a feature, after a matched filter
# A difference between adjacent spectra is an outlier beyond this many sigma plus this fraction of
# their continuum. Within that, each source has features of its own of the last fraction.
OUTLIER_SIGMA, OUTLIER_DEPTH, INDIVIDUAL_DEPTH = 3.3, 0.6, 0.05
MIN_CONTRAST_SIGMA = 5  # of a difference in continuum; less may be the sky's throughput
DIFFERENCE_WEIGHT = 0.5  # each spectrum is in two differences
CORRELATED_CHANNEL_COUNT = 3  # the sky's variation has the width of a line, as a feature has


@dataclass(frozen=True, eq=False)
class SourceFeatures:
    """The ``depth`` of the features in each selected channel, per unit of a source's continuum."""

    depth: np.ndarray

    def subtract_from(
        self,
        high_pass: np.ndarray,
        continuum: np.ndarray,
        is_source: np.ndarray,
        *,
        selection: WindowSelection,
        channel_sigma: np.ndarray,
        window_sigma: np.ndarray,
    ) -> np.ndarray | float:
        """Subtract the features from the sources' rows of ``high_pass``, in place.

        Return the (spectra, windows) variance that remains, relative to that of a blank spectrum.
        """
        channels = np.flatnonzero(self.depth)
        if not channels.size:
            return 0.0
        features = continuum[:, channels] * self.depth[channels] * is_source[:, None]
        high_pass[:, channels] -= features
        error = FEATURE_SCATTER * features
        sum_matrix = selection.sum_matrix[:, channels]
        flux_variance = np.square(sum_matrix @ error.T).T / window_sigma**2
        shape_variance = (sum_matrix @ np.square(error / channel_sigma[channels]).T).T / 2
        return np.maximum(flux_variance, shape_variance)


def _shrink_features(values: np.ndarray, error: np.ndarray, line_width: float) -> np.ndarray:
    """Return ``values`` without noise, and zero where no feature is significant."""
    power = np.square(lines.apply_matched_filter(values / error, line_width))
    power /= CORRELATED_CHANNEL_COUNT
    power = ndimage.maximum_filter1d(power, round(2 * line_width) | 1)
    gain = 1 - np.square(DETECTION_SIGMA**2 / np.maximum(power, DETECTION_SIGMA**2))
    return denoise_spectra(values, error, line_width) * gain.astype(np.float32)


def _regress_on_continuum(
    high_pass: np.ndarray, continuum: np.ndarray, weights: np.ndarray, line_width: float
) -> np.ndarray:
    """Fit ``high_pass = intercept + slope * continuum`` in each channel; return the slope."""
    total_weight = weights.sum(axis=0, dtype=float) + 1e-6
    mean_continuum = sum_products(weights, continuum) / total_weight
    continuum = continuum - mean_continuum.astype(continuum.dtype)
    weighted_continuum = weights * continuum
    precision = sum_products(weighted_continuum, continuum).astype(float) + DEPTH_PRIOR**-2
    slope = sum_products(weighted_continuum, high_pass) / precision
    return _shrink_features(slope, precision**-0.5, line_width)


def measure_source_features(
    high_pass: np.ndarray,
    continuum: np.ndarray,
    is_source: np.ndarray,
    *,
    overview: Overview,
    selection: WindowSelection,
) -> SourceFeatures:
    """Measure the features before any fit, which could absorb them.

    Differences of adjacent spectra are regressed on the differences of their continua. Neighbours
    share much of their sky's distortion, and the rest is independent of a source's brightness.
    """
    blank_continuum = continuum[~is_source].mean(axis=1)
    continuum = continuum * is_source[:, None]
    differences = np.diff(high_pass, axis=0)
    contrast = np.diff(continuum, axis=0)
    pair_continuum = np.abs(continuum[1:] + continuum[:-1])
    sigma = np.fmax(robust.compute_rms(differences), overview.noise[selection.channels])

    limit = OUTLIER_SIGMA * sigma + OUTLIER_DEPTH * pair_continuum
    weights = fill_nan(robust.compute_robust_weights(np.square(differences / limit)))
    weights /= 1 + np.square(INDIVIDUAL_DEPTH * pair_continuum / sigma)
    continuum_noise = np.median(overview.noise) / np.sqrt(overview.block_width)
    continuum_noise = max(continuum_noise, blank_continuum.std() if blank_continuum.size else 0)
    contrast_sigma = np.abs(contrast).mean(axis=1, keepdims=True) / continuum_noise
    weights *= 1 - robust.compute_robust_weights(np.square(contrast_sigma / MIN_CONTRAST_SIGMA))
    has_sky_line = selection.window_index < selection.line_window_count
    depth = _regress_on_continuum(
        fill_nan(differences) / sigma * has_sky_line,
        contrast / sigma,
        DIFFERENCE_WEIGHT * weights,
        overview.line_width,
    )
    return SourceFeatures(depth * has_sky_line)
