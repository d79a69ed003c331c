"""Fitting a model to measured variances."""

import numpy as np

from .continuum import estimate_baseline
from .gaussian import solve_posterior_mean

ITERATION_COUNT = 8
MAX_STEP = 10  # the factor by which one iteration may change a component; keeps it positive
# A measured variance counts as at most this many times its model, besides its sampling error, so
# that a few bad channels do not set the model of the others.
MAX_VARIANCE_RATIO = 2.0
SIGNIFICANCE = 3.0  # sigma, from which a measured variance departs from its model


def estimate_variance_baseline(
    variance: np.ndarray, degrees_of_freedom: float, width: int
) -> np.ndarray:
    """Return the level of a measured ``variance`` between its peaks, over ``width`` channels.

    The cube root of a chi-square is nearly Gaussian, with a mean of ``1 - 2 / (9 dof)`` (Wilson &
    Hilferty 1931), so the baseline is taken there.
    """
    cube_root = np.cbrt(variance)
    baseline = np.maximum(estimate_baseline(cube_root, width), cube_root.min())
    return (baseline / (1 - 2 / (9 * degrees_of_freedom))) ** 3


def fit_variance_components(
    variance: np.ndarray, components: np.ndarray, degrees_of_freedom: np.ndarray | float
) -> np.ndarray:
    """Return the (components, samples) ``components``, scaled so that their sum fits ``variance``.

    Each measured variance is its model times a chi-square over its ``degrees_of_freedom``. With
    ``share`` the part of the model that each component gives, a step of Fisher scoring is the
    weighted least-squares solution of

        step @ share = variance / model - 1,

    and multiplies each component by ``1 + step``. A unit ridge holds those that the data cannot
    measure.
    """
    components = components.astype(float)
    sampling_error = np.sqrt(2 / np.maximum(degrees_of_freedom, 1))
    max_ratio = MAX_VARIANCE_RATIO * (1 + SIGNIFICANCE * sampling_error)
    weights = np.broadcast_to(degrees_of_freedom / 2, variance.shape)
    for _ in range(ITERATION_COUNT):
        model = components.sum(axis=0)
        ratio = np.minimum(variance / model, max_ratio)
        step = solve_posterior_mean(components / model, ratio - 1, weights)
        components *= (1 + step).clip(1 / MAX_STEP, MAX_STEP)[:, None]
    return components


def shrink_variance_ratio(ratio: np.ndarray, degrees_of_freedom: np.ndarray | float) -> np.ndarray:
    """Return the ``ratio`` of a measured variance to its model, or 1 where it is not significant.

    The departure ``z`` of the cube root is multiplied by ``max(1 - (SIGNIFICANCE / z)**2, 0)``,
    which is continuous and leaves a large departure as it is (Breiman's non-negative garrote).
    """
    sampling_variance = 2 / (9 * np.maximum(degrees_of_freedom, 1e-9))
    departure = np.cbrt(ratio) - 1
    threshold = SIGNIFICANCE**2 * sampling_variance
    return (1 + departure * (1 - threshold / np.maximum(departure**2, threshold))) ** 3
