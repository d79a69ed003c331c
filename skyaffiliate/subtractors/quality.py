"""The table of a result's spectra, and the rows of its summary."""

import astropy.units as u
import numpy as np
lazy from astropy.table import QTable

from ..assessment import Assessment
from ..assessment.sky_residuals import select_strong_line_channels
from ..assessment.verdict import RESIDUAL_ERROR_SIGMA
from ..core.estimate import SkyEstimate, Table
from ..fitting import Field
from ..numerics import lines, robust
from ..numerics.arrays import fill_nan
from ..sky import Overview

MIN_THROUGHPUT = 0.02  # below it, a spectrum's lines have no measurable profile
COLUMN_FORMATS = {"residual": ".2f", "throughput": ".3f", "shift": ".3f", "width": ".3f"}


def _measure_line_profiles(overview: Overview, sky: Table) -> np.ndarray:
    """Return the throughput, shift and FWHM, in channels, of each spectrum's sky lines."""
    if not overview.has_sky_lines:
        return np.full((3, len(sky.rows)), np.nan)
    width, continuum = overview.line_width, overview.continuum()
    basis = np.vstack([overview.lines, lines.compute_derivatives(overview.lines, width)])
    weights = overview.valid_channels / overview.scatter
    solver = np.linalg.pinv((basis - continuum.filter_linear(basis)) * weights) * weights[:, None]
    coefficients = sky.map_channels(
        lambda rows: (rows - continuum.filter_linear(rows)) @ solver
    )().T
    throughput = coefficients[0]
    slope, curvature = coefficients[1:3] / np.where(throughput > MIN_THROUGHPUT, throughput, np.nan)
    # The cumulants of the profile that turns the mean sky into this one.
    variance = (1 + 2 * curvature - slope**2).clip(0)
    return np.array([throughput, -slope * width / lines.FWHM_PER_SIGMA, width * np.sqrt(variance)])


def build_quality_table(
    field: Field, sky: Table, assessment: Assessment, source_mask: np.ndarray
) -> QTable:
    """Return the table `~skyaffiliate.SkyResult.quality`."""
    native, grid, overview = field.native, field.spectra.wavelength, field.overview
    index = np.arange(native.n_spectra)
    if native.wavelength.ndim > 1:
        sky = Table(fill_nan(assessment._subtraction.read_sky(index)))
    throughput, shift, width = _measure_line_profiles(overview, sky)
    line_power = overview.lines**2
    centre = np.argmax(np.cumsum(line_power) >= line_power.sum() / 2)
    step = np.gradient(grid)[centre]
    shift = shift * step
    if native.stated is not None:
        channel = np.abs(native.stated - grid[centre]).argmin()
        shift += native.stated[channel] - native.wavelength[:, channel]
    if native.encoding.flat is not None:
        throughput *= robust.compute_median(native.encoding.flat.T)

    *coordinates, residual, is_bad = assessment.quality.itercols()
    table = QTable(coordinates)
    table["is_sky"] = np.isin(index, field.sources.sky_index) & ~source_mask.ravel()
    table["residual"] = residual
    table["throughput"] = throughput / robust.compute_median(throughput)
    table["shift"] = (shift - robust.compute_median(shift)) * u.AA
    table["width"] = width * step * u.AA
    table["is_bad"] = is_bad
    for name, number_format in COLUMN_FORMATS.items():
        table[name].info.format = number_format
    return table


def estimate_sky_error(field: Field, estimate: SkyEstimate, assessment: Assessment) -> float:
    """Return `~skyaffiliate.SkyResult.sky_error`."""
    residual = assessment.metrics["residual_sigma"]
    sky_count = max(field.sources.sky_index.size, 1)
    predicted = (field.is_fitted_exposure / sky_count) ** 0.5
    if estimate.error is not None:
        predicted = np.sqrt(estimate.error[select_strong_line_channels(field.overview)].mean())
    # A residual below the noise mostly reflects the noise model, and the noise that a fit absorbs.
    measured = residual.value if residual.exceeds(1, RESIDUAL_ERROR_SIGMA) else 0
    return float(max(predicted, measured))


def describe_spectra(field: Field, source_mask: np.ndarray, noun: str) -> str:
    """Return the numbers of spectra in each role, which add up to the total."""
    blank_count = np.count_nonzero(~source_mask.ravel()[field.sources.sky_index])
    source_count = np.count_nonzero(source_mask)
    other_count = source_mask.size - blank_count - source_count
    shape = " x ".join(map(str, source_mask.shape))
    text = f"{shape} {noun}{'s' * (source_mask.size > 1)}: {blank_count} blank, "
    text += (
        f"{source_count} not used as sky"
        if field.sources.declared
        else f"{source_count} with sources"
    )
    return text + f", {other_count} rejected or without data" * bool(other_count)
