"""Telling the lines of gas that covers the field from airglow, by how much they vary."""

import numpy as np
from scipy import ndimage

from ..numerics import robust
from ..numerics.arrays import fill_nan
from .airglow import SkyLineTemplate
from .windows import Windows

# The airglow varies between spectra by about this fraction of a line's flux. That value counts as
# three windows beside the measured ones, so that a few lines cannot set their own standard.
DEFAULT_VARIATION, DEFAULT_WINDOW_COUNT = 0.03, 3
MIN_VARIATION = 0.1 * DEFAULT_VARIATION  # the best that flat fields achieve
VARIATION_RATIO = 5  # over the typical sky line's, from which a line is nebular
STRONG_FRACTION, STRONG_QUANTILE = 0.1, 0.98  # a strong line has this fraction of that quantile
# The noise of a window's sum is raised by the first factor for correlated channels, and by the
# second, over the square root of the number of spectra, for the error of a measured scatter.
CORRELATION_MARGIN, SAMPLING_MARGIN = 1.5, 3
NOISE_SHARE = 0.3  # of that noise, which is the least variation that a window can show
MIN_RELATIVE_SCATTER = 0.1  # of the mean flux; a more uniform line is what a pipeline has left


def flag_nebular_windows(
    deviations: np.ndarray,
    mean_high_pass: np.ndarray,
    *,
    noise: np.ndarray,
    template: SkyLineTemplate,
    windows: Windows,
    is_sky_present: bool,
) -> np.ndarray:
    """Return the windows whose line varies far more between spectra than the others do.

    Once the sky has been subtracted, the flux that is left of a line counts as variation too.

    Parameters
    ----------
    deviations : ndarray, (spectra, channels)
        The sample less its median and each spectrum's continuum.
    mean_high_pass : ndarray
        The median less its continuum.
    noise : ndarray
    template : SkyLineTemplate
    windows : Windows
    is_sky_present : bool
    """
    deviations = fill_nan(deviations)
    sampling_margin = SAMPLING_MARGIN / np.sqrt(len(deviations))
    mean_high_pass = mean_high_pass + robust.compute_mean(deviations)
    # What a shifted sky leaves has a negative side, which gas has not.
    mean_flux = windows.reduce_sum(mean_high_pass + 2 * mean_high_pass.clip(max=0))
    error = (CORRELATION_MARGIN + sampling_margin) * np.sqrt(windows.reduce_sum(noise**2))
    flux = windows.reduce_sum(deviations)
    scatter = robust.compute_rms(flux - robust.compute_median(flux))
    scatter = np.sqrt((scatter**2 - error**2).clip(0))
    variation = scatter if is_sky_present else np.hypot(scatter, mean_flux)

    line_flux = windows.reduce_sum(template.lines)
    is_strong = line_flux > max(STRONG_FRACTION * np.quantile(line_flux, STRONG_QUANTILE), 0)
    if template.registration or not is_sky_present:
        # A line of the variance that is not in the catalogue may be the gas's own.
        catalogued_flux = windows.reduce_sum(template.catalogued_lines)
        is_strong &= catalogued_flux > 0.5 * line_flux
        line_flux = line_flux if is_sky_present else catalogued_flux
    fractions = np.hypot(variation, NOISE_SHARE * error)[is_strong] / line_flux[is_strong]
    fractions = np.r_[fractions, [DEFAULT_VARIATION] * DEFAULT_WINDOW_COUNT]
    typical_fraction = max(np.quantile(fractions, 0.5, method="lower"), MIN_VARIATION)
    max_variation = VARIATION_RATIO * typical_fraction * ndimage.maximum_filter1d(line_flux, 3)
    return (
        (variation > max_variation + 0.5 * error)
        & (mean_flux > (0.5 + sampling_margin) * scatter)
        & (scatter > MIN_RELATIVE_SCATTER * mean_flux)
    )
