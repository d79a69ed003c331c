"""The changes of the sky lines' shapes that the known terms do not describe."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..numerics import eigen, lines
from ..numerics.arrays import multiply_fortran
from .fitter import FitSetup
from .residual_variance import ShapeWhitener
from .whitened_basis import MIN_SNR

MAX_CHANNELS = 700  # on the strongest lines, from which the scores are found
DENOISING_LINE_WIDTHS = 24  # over which all eigenspectra are mixtures of a few local shapes
# An eigenvalue this many times the largest that white noise gives is significant by any rule.
NOISE_EDGE_MARGIN = 2
GAIN_RAMP = 0.1  # the relative excess over the threshold at which a component counts fully


@dataclass(frozen=True, eq=False)
class Eigenspectra:
    """(components, channels) arrays with no net flux in any window.

    Attributes
    ----------
    significant : ndarray
        Those above the noise, denoised.
    extra : ndarray
        The next ones.
    extra_variances : ndarray
        The eigenvalues from the first of those on, in units of the noise.
    """

    significant: np.ndarray
    extra: np.ndarray
    extra_variances: np.ndarray


def _compute_gains(variances: np.ndarray, rule_count: int, edge: float) -> np.ndarray:
    """Return a gain for each significant eigenvalue, which rises from zero at their threshold.

    They are the first ``rule_count``, and any others above ``edge``. A component thus enters the
    model gradually as its eigenvalue grows.
    """
    threshold = min(edge, variances[rule_count:].max(initial=0))
    significant = variances[variances > threshold]
    return ((significant - threshold) / (GAIN_RAMP * threshold + 1e-30)).clip(max=1)


def find_eigenspectra(
    shapes: np.ndarray,
    precisions: np.ndarray,
    design: np.ndarray,
    *,
    setup: FitSetup,
    whitener: ShapeWhitener,
    count_rule: Callable[[np.ndarray], int],
    max_count: int,
) -> Eigenspectra:
    """Return the principal components of what the known terms leave of the whitened ``shapes``.

    The scores come from the strongest lines. All fitted channels are regressed on them.

    Parameters
    ----------
    shapes : ndarray, (spectra, selected channels)
    precisions : ndarray, (spectra,)
        The weight of each spectrum.
    design : ndarray, (terms, selected channels)
        The known terms, whitened.
    setup : FitSetup
    whitener : ShapeWhitener
    count_rule : callable
        Gives the number of significant components from the eigenvalues.
    max_count : int
    """
    overview, selection = setup.overview, setup.selection
    channels, windows = selection.channels, overview.windows
    power, axes = np.linalg.eigh((design @ design.T).astype(float))
    is_measured = power > max(MIN_SNR**2, 1e-10 * power.max(initial=0))
    axes = ((axes[:, is_measured] / np.sqrt(power[is_measured])).T @ design).astype(np.float32)
    residual = shapes - multiply_fortran(shapes @ axes.T, axes)
    # A bright source's features repeat along its rows, so it counts for less than its noise says.
    residual *= precisions.astype(np.float32)[:, None]
    effective_count = np.sum(precisions**2)
    is_on_line = overview.on_line[channels] & selection.is_fitted_channel
    line_significance = (overview.line_envelope / overview.noise)[channels]
    score_channels = lines.select_strongest(line_significance, is_on_line, MAX_CHANNELS)
    factors = eigen.fit_factors(residual, np.ones(channels.size, "f4"), score_channels, max_count)
    edge = NOISE_EDGE_MARGIN * (1 + np.sqrt(score_channels.size / len(shapes))) ** 2
    gains = _compute_gains(factors.variances, count_rule(factors.variances), edge)
    count = min(gains.size, len(factors.loadings))

    sigma = np.array(overview.noise)
    sigma[channels] = whitener.sigma * whitener.inflation
    components = np.zeros((len(factors.loadings), sigma.size), np.float32)
    components[:, channels] = factors.loadings * is_on_line * sigma[channels]
    components[:count] = eigen.denoise_loadings(
        components[:count],
        sigma * np.sqrt(precisions.mean() / len(shapes)),
        int(DENOISING_LINE_WIDTHS * overview.line_width),
    )
    components[:count] *= gains[:count, None]
    components /= np.float32(np.sqrt(effective_count / len(shapes)))

    profile = windows.normalize_profiles(overview.lines, overview.valid_channels)
    components -= windows.reduce_sum(components)[:, windows.window_index] * profile
    return Eigenspectra(components[:count], components[count:], factors.variances[count:])
