"""Wavelengths at which the objects have data, but no sky spectrum has."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from ..core.estimate import SkyEstimate, Table
from ..exceptions import CHECK
from ..numerics import robust
from ..numerics.arrays import find_runs
from ..sky import Overview
from .field import Field

MAX_SPECTRA = 400  # objects, and as many sky spectra; bounds the cost
MIN_OBJECT_COUNT = 10  # for their median to show the sky lines; the sample is extended to it
MIN_WARNING_WIDTH = 2  # line widths in all gaps together; narrower gaps give no warning
MAX_LISTED_GAPS = 3  # keeps the warning short
INTERPOLATION_ERROR = 0.1  # the assumed relative error of the sky that is interpolated over a gap


@dataclass(frozen=True, eq=False)
class GapCorrection:
    """The ``estimate`` with a larger variance in the gaps, and the ``warnings`` about them."""

    estimate: SkyEstimate
    warnings: tuple[str, ...] = ()


def _format_ranges(is_gap: np.ndarray, wavelength: np.ndarray) -> str:
    """Return the wavelength ranges of the widest gaps, in ascending order."""
    limits = wavelength[find_runs(is_gap)]
    widths = limits[:, 1] - limits[:, 0]
    widest = np.sort(np.argsort(-widths)[:MAX_LISTED_GAPS])
    return ", ".join(f"{low:.0f}-{high:.0f}" for low, high in limits[widest])


def _estimate_sky_variance(residual: np.ndarray, sky: np.ndarray, overview: Overview) -> np.ndarray:
    """Return ``lines**2 + (INTERPOLATION_ERROR * sky)**2``, the variance of an interpolated sky.

    The unsubtracted ``lines`` are the median of the objects' high-pass filtered ``residual``.
    """
    lines = np.nan_to_num(robust.compute_median(residual - overview.continuum()(residual)))
    continuum_error = INTERPOLATION_ERROR * robust.compute_median(sky)
    return ndimage.uniform_filter1d(lines**2, 3) + np.square(continuum_error)


def inflate_gap_variance(field: Field, estimate: SkyEstimate) -> GapCorrection:
    """Raise the uncertainty, and warn, where the sky could only be interpolated."""
    overview = field.overview
    spectra = field.spectra
    object_index = np.flatnonzero(field.sources.mask)
    if overview.valid_channels.all() or not object_index.size or field.sources.filled:
        return GapCorrection(estimate)
    sample = field.sample.ensure_count(object_index, MIN_OBJECT_COUNT)
    index = sample.select_indices(object_index, MAX_SPECTRA)
    sky = estimate.sky(index)
    residual = sample.read_flux(index) - sky
    sky_flux = sample.read_flux(sample.select_indices(field.sources.sky_index, MAX_SPECTRA))
    is_gap = ~overview.valid_channels & (robust.count_valid(residual) > 0)
    is_gap &= robust.count_valid(sky_flux) == 0
    if not is_gap.any():
        return GapCorrection(estimate)

    warnings: tuple[str, ...] = ()
    if is_gap.sum() > MIN_WARNING_WIDTH * overview.line_width:
        ranges = _format_ranges(is_gap, spectra.wavelength)
        warnings = (
            f"{CHECK}No sky spectrum covers {ranges} Angstrom. The sky lines there are still in "
            "the result, and its uncertainty, if it has one, includes them. Leave that range out.",
        )
    if (variance := spectra.variance(index)) is None:
        return GapCorrection(estimate, warnings)
    sky_variance = _estimate_sky_variance(residual, sky, overview)
    added_ratio = np.nan_to_num(is_gap * sky_variance / robust.compute_median(variance))
    ratio = estimate.variance_ratio or Table.of(spectra.n_spectra, np.ones(is_gap.size))
    ratio = ratio.add_table(Table.of(spectra.n_spectra, added_ratio))
    return GapCorrection(replace(estimate, variance_ratio=ratio), warnings)
