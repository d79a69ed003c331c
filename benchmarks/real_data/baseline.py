"""Simple sky models from spectra that are known to be blank.

Spectra have shape (spectrum_count, channel_count), with NaN in invalid samples.
"""

import numpy as np
from scipy import ndimage

from ..real_slits import subtract_quadratic
from .statistics import compute_median, estimate_continuum, fill_gaps

LINE_MARGIN = 2  # channels added to either side of a line, so that a shift does not change its flux
MINIMUM_POLYNOMIAL_ROW_COUNT = 6  # twice the parabola's coefficients, so that clipping can work
MINIMUM_POLYNOMIAL_SPAN = 0.5  # of the slit; a parabola diverges far from its sky rows
MINIMUM_RELATIVE_THROUGHPUT = 0.05  # below it a fibre is dead, and dividing by it amplifies noise


def estimate_line_throughput(flux, is_sky, line_mask):
    """Return the median over sky lines of each spectrum's line flux over the sky spectra's.

    The weight of a line is its squared flux.
    """
    labels, line_count = ndimage.label(ndimage.binary_dilation(line_mask, iterations=LINE_MARGIN))
    emission = flux - estimate_continuum(flux)
    sky_emission = fill_gaps(compute_median(emission[is_sky], axis=0))
    membership = (labels[:, None] == np.arange(1, line_count + 1)).astype(float)
    sky_line_flux = sky_emission @ membership
    line_flux = np.where(np.isfinite(emission), emission, sky_emission) @ membership
    is_emission = sky_line_flux > 0
    return np.quantile(
        line_flux[:, is_emission] / sky_line_flux[is_emission],
        0.5,
        axis=1,
        weights=sky_line_flux[is_emission] ** 2,
        method="inverted_cdf",
    )


def compute_median_sky(flux, is_sky, throughput):
    """Return ``throughput * median(flux / throughput)``, with the median over the sky spectra."""
    is_usable = is_sky & (throughput > MINIMUM_RELATIVE_THROUGHPUT * np.nanmedian(throughput))
    sky = compute_median(flux[is_usable] / throughput[is_usable, None], axis=0)
    return np.nan_to_num(throughput)[:, None] * fill_gaps(sky)


def compute_polynomial_sky(flux, is_sky):
    """Return a clipped parabola along the slit in each channel."""
    # Invalid samples take the median, since less_quadratic counts NaN as a zero residual.
    median_sky = compute_median_sky(flux, is_sky, np.ones(len(flux)))
    filled_flux = np.where(np.isfinite(flux), flux, median_sky)
    return filled_flux - subtract_quadratic(filled_flux, is_sky)


def generate_baseline_skies(flux, is_sky, *, is_cube, line_mask=None, throughput=None):
    """Yield the name and the sky of each baseline method that applies.

    ``line_mask`` marks sky lines that are in ``flux``; ``throughput`` is from a flat field.
    """
    yield "median", compute_median_sky(flux, is_sky, np.ones(len(flux)))
    if throughput is not None:
        yield "flat median", compute_median_sky(flux, is_sky, throughput)
    if line_mask is not None:
        line_throughput = estimate_line_throughput(flux, is_sky, line_mask)
        yield "line median", compute_median_sky(flux, is_sky, line_throughput)
    is_constrained = is_sky.sum() >= MINIMUM_POLYNOMIAL_ROW_COUNT and np.ptp(
        np.flatnonzero(is_sky)
    ) > MINIMUM_POLYNOMIAL_SPAN * len(flux)
    if is_constrained and not is_cube:
        yield "polynomial", compute_polynomial_sky(flux, is_sky)
