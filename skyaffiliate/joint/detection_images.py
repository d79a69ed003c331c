"""The stacked images in which sources are sought: narrow-band planes, and white light."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..core.memmaps import copy_to_memmap
from ..fitting import flat_field
from ..numerics import robust
from ..numerics.arrays import subsample
from ..numerics.stripes import filter_high_pass
from ..sources.survey import STEPS_PER_SIGMA
from .exposure_summary import ExposureSummary
from .grid import StackGrid
from .superflat import Superflat, coadd_images

NOISE_SAMPLE_SIZE = 2000  # cells
MIN_PLANE_NOISE = 0.5  # of the expected noise
DEEP_QUANTILE = 0.75  # of the pixels' weights
MIN_DIFFUSE_DEPTH = 0.6  # the signal-to-noise ratio, over the deep part's, for diffuse light
ZERO_LEVEL_ITERATIONS = 5
MAX_INDEPENDENT_PATTERNS = 2  # what is symmetric about the centre of rotation does not average down


def stack_line_planes(summaries: Sequence[ExposureSummary], grid: StackGrid) -> np.ndarray:
    """Return the stacked planes, on cells of 2x2 pixels, as a `LinePlanes` has them."""
    cell_shape = tuple((length + 1) // 2 for length in grid.shape)
    first_sigma = summaries[0].sigma
    unit = float(np.median(first_sigma[first_sigma > 0]))
    total, weight = np.zeros((2, first_sigma.size, cell_shape[0] * cell_shape[1]), np.float32)
    for summary in summaries:
        # Each of the exposure's cells goes whole to one of the grid's, so that none shares noise.
        pixels = summary.pixels.reshape(summary.blank.shape)[::2, ::2].ravel()
        row, column = np.divmod(pixels, grid.shape[1])
        cells = row // 2 * cell_shape[1] + column // 2
        for index in np.flatnonzero(summary.sigma > 0):
            z, sigma = summary.planes[index].ravel(), summary.sigma[index] / unit
            total[index] += np.bincount(cells, np.nan_to_num(z), total.shape[1]) / sigma
            weight[index] += np.bincount(cells, np.isfinite(z), total.shape[1]) / sigma**2
    planes, limit = np.zeros(total.shape, np.int8), np.iinfo(np.int8).max
    for plane, z, plane_weight in zip(planes, total, weight, strict=True):
        z /= np.sqrt(np.maximum(plane_weight, 1e-20))
        sample = subsample(z[plane_weight > 0], NOISE_SAMPLE_SIZE)
        noise = max(float(robust.compute_rms(sample)), MIN_PLANE_NOISE) if sample.size else 1
        plane[:] = np.rint(z * (STEPS_PER_SIGMA / noise)).clip(-limit, limit)
    return planes.reshape(-1, *cell_shape)


class _ExposureImages(NamedTuple):
    """One exposure's part of each attribute of `WhiteLight`, and its spaxels' ``weights``."""

    destriped: np.ndarray
    diffuse: np.ndarray
    weights: np.ndarray
    flat_field_error: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class WhiteLight:
    """White-light images of the stack.

    Attributes
    ----------
    destriped : ndarray, (y, x)
        Without each exposure's own stripes, and scaled to have the same ``noise`` everywhere.
    diffuse : ndarray, (y, x)
        With all diffuse light; NaN where the stack is shallow.
    noise : float
    flat_field_error : ndarray
        See `~skyaffiliate.fitting.flat_field.estimate_flat_field_error`.
    """

    destriped: np.ndarray
    diffuse: np.ndarray
    noise: float
    flat_field_error: np.ndarray


def _prepare_images(summary: ExposureSummary, pattern: np.ndarray | float) -> _ExposureImages:
    white = summary.colours[0] - pattern
    blank = summary.blank if summary.blank.any() else np.isfinite(white)
    white = white - np.median(white[blank])
    stripes, stripe_size = flat_field.estimate_stripes(white[None], blank)
    noise = robust.compute_rms(filter_high_pass(white - stripes[0], blank)[blank])
    return _ExposureImages(
        destriped=np.nan_to_num(white - stripes[0]),
        diffuse=np.nan_to_num(white),
        weights=np.isfinite(white) / (noise**2 + 1e-300),
        flat_field_error=flat_field.estimate_flat_field_error(summary.level, stripe_size),
    )


def stack_white_light(
    summaries: Sequence[ExposureSummary], superflat: Superflat, grid: StackGrid
) -> WhiteLight:
    """Return the coadd of the exposures' continua, without the superflat."""
    images = [
        copy_to_memmap(_prepare_images(summary, scale * superflat.pattern[0] if scale else 0))
        for summary, scale in zip(summaries, superflat.scales, strict=True)
    ]
    pixel_count = grid.shape[0] * grid.shape[1]
    destriped, weight = coadd_images(
        summaries, lambda i: (images[i].destriped, images[i].weights), pixel_count
    )
    # Exposures that see different parts of the diffuse light have different medians.
    zero_levels = np.zeros(len(summaries))
    for _ in range(ZERO_LEVEL_ITERATIONS):
        diffuse, _ = coadd_images(
            summaries,
            lambda i: (images[i].diffuse - zero_levels[i], images[i].weights),
            pixel_count,
        )
        for index, (image, summary) in enumerate(zip(images, summaries, strict=True)):
            difference = image.diffuse.ravel() - diffuse[summary.pixels]
            zero_levels[index] = np.median(difference[image.weights.ravel() > 0])
    deep_weight = np.quantile(weight[weight > 0], DEEP_QUANTILE)
    depth = np.where(weight > 0, np.sqrt(np.minimum(weight / deep_weight, 1)), np.nan)
    exposure_count = deep_weight / np.mean([image.weights.max() for image in images])
    flat_field_error = np.mean([image.flat_field_error for image in images], axis=0)
    flat_field_error /= np.sqrt(min(exposure_count, MAX_INDEPENDENT_PATTERNS))
    return WhiteLight(
        destriped=(destriped * depth).reshape(grid.shape),
        diffuse=np.where(depth > MIN_DIFFUSE_DEPTH, diffuse, np.nan).reshape(grid.shape),
        noise=float(deep_weight**-0.5),
        flat_field_error=np.hypot(flat_field_error, [0, superflat.residual_rms]),
    )
