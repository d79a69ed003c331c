"""Telling what is fixed to the instrument from what is on the sky.

The continuum of exposure e at spaxel p is modelled as D(pixel of p) + c_e F(p) + z_e. The sky
image D is free. The superflat F has a prior for each slice and each spaxel, so what the dither
cannot tell apart stays on the sky.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from ..numerics.stripes import SLICES_PER_GROUP, Slices, filter_high_pass
from .exposure_summary import ExposureSummary

PATTERN_SIGMA = 4.0  # by which the exposures must share a pattern
SLICE_VARIANCE_RATIO = 5.0  # the variance of the slices, over that of its high-pass part
GROUP_FRACTION = 0.5  # of that variance, which the slices of one group share
MIN_NOISE_FRACTION = 0.05  # of an image's variance, which is not attributed to the pattern
MIN_BLANK_FRACTION = 0.1  # of an exposure, for it to show the pattern
MAX_ITERATIONS, TOLERANCE = 50, 1e-3  # of the conjugate gradients


class Superflat(NamedTuple):
    """F as a (colours, ny, nx) ``pattern``, and each exposure's c; that is 0 unless it has F.

    ``residual_rms`` is that of the broad bands which the dither leaves in the white light of D.
    """

    pattern: np.ndarray
    scales: np.ndarray
    residual_rms: float = 0.0


def coadd_images(
    summaries: Sequence[ExposureSummary],
    get_image: Callable[[int], tuple[np.ndarray, np.ndarray]],
    pixel_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted mean and the weight in each pixel; ``get_image`` gives an exposure's."""
    total, weight = np.zeros((2, pixel_count))
    for index, summary in enumerate(summaries):
        values, weights = (array.ravel() for array in get_image(index))
        total += np.bincount(summary.pixels, values * weights, pixel_count)
        weight += np.bincount(summary.pixels, weights, pixel_count)
    return total / np.where(weight > 0, weight, np.inf), weight


def _label_slices(summaries: Sequence[ExposureSummary]) -> np.ndarray:
    """Return the slice of each spaxel, as the mean of the images shows them."""
    count = sum(summary.blank * 1.0 for summary in summaries)
    total = sum(filter_high_pass(summary.colours[0], summary.blank) for summary in summaries)
    mean = total / np.maximum(count, 1)
    slices = Slices.find(mean, np.greater(count, len(summaries) / 3))
    return np.zeros(mean.size, int) if slices is None else slices.compute_labels().ravel()


def _estimate_variances(
    summaries: Sequence[ExposureSummary], scales: np.ndarray, colour: int, slices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the variances of F in single spaxels and in whole slices, and of each image's noise.

    Those of F are the covariances between successive exposures.
    """
    covariance, variances, pair_count, previous = np.zeros(2), [], 0, None
    for summary, scale in zip(summaries, scales, strict=True):
        high_pass = filter_high_pass(summary.colours[colour], summary.blank).ravel() / scale
        blank = summary.blank.ravel()
        slice_means = np.bincount(slices, high_pass) / np.bincount(slices, blank).clip(1)
        slice_part = slice_means[slices] * blank
        parts = np.array([high_pass - slice_part, slice_part])
        variances.append(np.mean(parts[0, blank] ** 2) * scale**2 + 1e-300)
        if previous is not None:
            covariance += np.vecdot(parts, previous[0])
            pair_count += np.sum(blank & previous[1])
        previous = parts, blank
    # Correlated noise halves the number of independent spaxels.
    counts = np.array([pair_count, slices.max() * len(summaries)])
    errors = np.mean(variances / scales**2) * np.sqrt(2 * counts)
    covariance *= (covariance > PATTERN_SIGMA * errors) / max(pair_count, 1)
    noise_variances = np.maximum(
        variances - covariance[0] * scales**2, MIN_NOISE_FRACTION * np.array(variances)
    )
    return covariance * [1, SLICE_VARIANCE_RATIO], noise_variances


def _solve_pattern(
    summaries: Sequence[ExposureSummary],
    scales: np.ndarray,
    *,
    images: Sequence[np.ndarray],
    variances: tuple[np.ndarray, np.ndarray],
    slices: np.ndarray,
    pixel_count: int,
) -> np.ndarray:
    """Return the F of ``images``. The unknowns are its two parts over their priors, and z."""
    priors, noise_variances = variances
    if not priors.any():
        return np.zeros(slices.size)
    spaxel_prior, slice_prior = np.sqrt(priors)
    spaxel_count = slices.size
    term_count = spaxel_count + slices.max() + 1

    def get_weights(index: int) -> np.ndarray:
        return summaries[index].blank.ravel() / noise_variances[index]

    def build_pattern(x: np.ndarray) -> np.ndarray:
        return spaxel_prior * x[:spaxel_count] + slice_prior * x[spaxel_count:term_count][slices]

    def apply_adjoint(get_values: Callable[[int], np.ndarray]) -> np.ndarray:
        """Return the transposed design matrix times the weighted residuals that D leaves."""
        sky = coadd_images(summaries, lambda i: (get_values(i), get_weights(i)), pixel_count)[0]
        total, sums = np.zeros(spaxel_count), []
        for index, summary in enumerate(summaries):
            residual = get_weights(index) * (get_values(index) - sky[summary.pixels])
            total += scales[index] * residual
            sums.append(residual.sum())
        return np.r_[spaxel_prior * total, slice_prior * np.bincount(slices, total), sums]

    def apply_normal_matrix(x: np.ndarray) -> np.ndarray:
        pattern, zero_levels = build_pattern(x), x[term_count:]
        prior_term = np.r_[x[:term_count], 0 * zero_levels]
        return apply_adjoint(lambda i: scales[i] * pattern + zero_levels[i]) + prior_term

    indices = range(len(summaries))
    information = sum(scales[index] ** 2 * get_weights(index) for index in indices)
    diagonal = np.r_[
        1 + priors[0] * information,
        1 + priors[1] * np.bincount(slices, information),
        [get_weights(index).sum() for index in indices],
    ]
    # In units in which each unknown is equally well measured, one tolerance serves for all.
    unit = diagonal**-0.5
    right_side = unit * apply_adjoint(lambda i: np.nan_to_num(images[i].ravel()))
    matrix = LinearOperator(
        (right_side.size,) * 2, lambda x: unit * apply_normal_matrix(unit * x), dtype=float
    )
    return build_pattern(unit * cg(matrix, right_side, rtol=TOLERANCE, maxiter=MAX_ITERATIONS)[0])


def fit_superflat(summaries: Sequence[ExposureSummary], pixel_count: int) -> Superflat:
    """Fit F to the exposures of the commonest shape. The grid has ``pixel_count`` pixels."""
    shapes = [
        summary.blank.shape if summary.blank.mean() > MIN_BLANK_FRACTION else None
        for summary in summaries
    ]
    shape = Counter(list(filter(None, shapes)) or [summaries[0].blank.shape]).most_common(1)[0][0]
    is_member = np.array([item == shape for item in shapes])
    levels, colour_count = np.array([x.level for x in summaries]), len(summaries[0].colours)
    if is_member.sum() < 2:
        return Superflat(np.zeros((colour_count, *shape)), 0 * levels)
    has_sky = np.all(levels[is_member] > 0)
    scales = is_member * (levels / levels[is_member].mean() if has_sky else 1.0)
    members = [summaries[index] for index in np.flatnonzero(is_member).tolist()]
    slices = _label_slices(members)
    member_scales = scales[is_member]
    solve = partial(_solve_pattern, members, member_scales, slices=slices, pixel_count=pixel_count)
    variances = [
        _estimate_variances(members, member_scales, colour, slices)
        for colour in range(colour_count)
    ]
    patterns = [
        solve(images=[member.colours[colour] for member in members], variances=variances[colour])
        for colour in range(colour_count)
    ]

    # Bands of alternating sign, one for each group of slices, show how much of such errors stays.
    bands = (-1.0) ** (slices // SLICES_PER_GROUP) * np.sqrt(GROUP_FRACTION * variances[0][0][1])
    residual = bands - solve(
        images=[scale * bands for scale in member_scales], variances=variances[0]
    )
    image, weight = coadd_images(members, lambda i: (residual, members[i].blank), pixel_count)
    residual_rms = float(np.sqrt(np.cov(image, aweights=weight)))
    return Superflat(np.reshape(patterns, (colour_count, *shape)), scales, residual_rms)
