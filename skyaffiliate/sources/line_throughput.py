"""The throughput of single spectra, from the strength of their sky lines."""

from typing import NamedTuple

import numpy as np

from ..numerics import robust
from ..numerics.arrays import convolve_binomial, fill_nan
from ..sky import Overview

SMOOTHING_PASS_RANGE = 2, 60  # of the binomial filter, which broadens the lines by their width
GROUP_COUNT = 12  # of lines, so that a source's line spoils only one
MIN_VALID_FRACTION = 0.3  # of a group's flux, for it to be measured
MIN_GROUP_SCATTER = 0.01  # the airglow's own, between groups
OUTLIER_SIGMA = 3


class LineThroughput(NamedTuple):
    """The ``values`` for some spectra, and their ``errors``; infinite without sky lines."""

    values: np.ndarray
    errors: np.ndarray


def measure_line_throughput(
    high_pass: np.ndarray, lines: np.ndarray, overview: Overview
) -> LineThroughput:
    """Return the height of the sky ``lines`` in each continuum-free spectrum ``high_pass``.

    Fluxes are compared in groups of lines, which a change of width or wavelength leaves
    alone. The groups are then averaged with a source line's group left out.
    """
    pass_count = int(np.clip(overview.line_width**2, *SMOOTHING_PASS_RANGE))
    kernel = convolve_binomial(lines.clip(0) / 4.0**pass_count, pass_count) * overview.on_line
    if not kernel @ lines.clip(0):
        return LineThroughput(np.ones(len(high_pass), np.float32), np.full(len(high_pass), np.inf))
    kernel = np.sqrt(kernel)
    cumulative_weight = np.cumsum(kernel * lines.clip(0))
    # Groups of equal weight, parted only between lines.
    group = (GROUP_COUNT * cumulative_weight / cumulative_weight[-1]).astype(int)
    group = np.maximum.accumulate(np.where(overview.on_line, 0, group))
    weights = (kernel * (group == np.unique(group[kernel > 0])[:, None])).astype(np.float32)
    group_flux = weights @ lines
    expected = (weights * lines) @ np.isfinite(high_pass).T.astype(np.float32)
    with np.errstate(invalid="ignore", divide="ignore"):
        is_usable = expected > MIN_VALID_FRACTION * group_flux[:, None]
        ratios = np.where(is_usable, weights @ fill_nan(high_pass).T / expected, np.nan)

    noise = np.linalg.norm(weights.sum(axis=0) * overview.noise) / group_flux.sum()
    median = robust.compute_median(ratios)
    scatter = np.fmax(
        robust.SIGMA_PER_MAD * robust.compute_median(np.abs(ratios - median)),
        np.hypot(noise * np.sqrt(len(ratios)), MIN_GROUP_SCATTER),
    )
    ratios[np.abs(ratios - median) > OUTLIER_SIGMA * scatter] = np.nan
    mean = robust.compute_mean(ratios, group_flux)
    errors = np.maximum(noise, scatter / np.sqrt(len(ratios)))
    return LineThroughput(
        values=np.where(np.isnan(mean), np.nan_to_num(median, nan=1), mean),
        errors=np.where(np.isnan(median), np.inf, errors),
    )
