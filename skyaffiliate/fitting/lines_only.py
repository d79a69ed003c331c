"""The airglow lines in a mean spectrum that contains sources too, without any blank sky."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, sparse

from ..exceptions import CHECK
from ..numerics import lines, robust
from ..numerics.arrays import smooth_triangular
from ..sky import Overview
from ..sky.decomposition import decompose_sky
from .field import Field
from .isolated_lines import flag_galactic_lines
from .mean_spectrum_fit import (
    FitSettings,
    MeanSpectrumFit,
    Terms,
    compute_line_height,
    fit_mean_spectrum,
)
from .source_components import compute_source_components

STRENGTH_PRIOR = 0.7  # by which a line's strength may differ from the catalogue's
UNLISTED_FRACTION = 0.01  # the height of uncatalogued lines, over the mean of those around them
UNLISTED_LINE_WIDTHS = 30  # the range of that mean
CATALOGUE_MARGIN = 1.5  # times the catalogue's model; any excess may be an uncatalogued line
MAX_UNIFORM_VARIATION = 0.1  # relative; a line that varies more across the field is a source's
PATTERN_PRIOR = 3  # the mean amplitude of a source's pattern, over its scatter across the field
# The priors of the shift, width, skew and kurtosis of the catalogue's profiles.
SHAPE_PRIORS = np.array([0.35, 0.15, 0.04, 0.01])
MIN_LINE_SIGMA = 0.1  # weaker lines of the catalogue get no term, which saves time
GAS_SIGMA = 3  # of the fitted patterns, from which a channel is taken to contain a line of gas
GAS_RADIUS = 2  # line widths around such a channel, which include the line's wings
SHAPE_POLYNOMIAL_COUNT = 4  # each change of the profiles is a cubic in wavelength
SETTINGS = FitSettings(
    is_cross_fitted=False,  # each line has a term of its own, so no other line predicts it
    iteration_count=6,
    continuum_error=0.2,
    height_exponent=1.0,
    inlier_sigma=3.1,
    absorption_weight=0.0,  # a deficit is an error of the catalogue, and must be fitted
)


@dataclass(frozen=True, eq=False)
class ExtractedAirglow:
    """The airglow ``lines`` of a mean spectrum, and the messages about their limits."""

    lines: np.ndarray
    warnings: tuple[str, ...] = ()
    log_messages: tuple[str, ...] = ()


def _find_uniform_lines(field: Field, patterns: np.ndarray) -> np.ndarray:
    """Return the height of uncatalogued lines that are absent from the sources' ``patterns``.

    Without any pattern the sources are uniform too, and the result is zero.
    """
    overview = field.overview
    filter_width = 2 * round(overview.line_width) + 1
    excess = (overview.lines - CATALOGUE_MARGIN * overview.catalogue_model).clip(0)
    height = ndimage.maximum_filter1d(excess, 3)
    peak_height = ndimage.maximum_filter1d(height, filter_width)
    variation = ndimage.maximum_filter1d(np.linalg.norm(patterns, axis=0), filter_width)
    # Gas of the Galaxy can be as uniform as the sky, but its wavelengths are known.
    is_uniform = (variation < MAX_UNIFORM_VARIATION * peak_height) & ~flag_galactic_lines(field)
    return height * is_uniform * (len(patterns) > 0)


def _select_line_profiles(overview: Overview, error: np.ndarray) -> sparse.csr_array:
    """Return the (lines, channels) profiles of the catalogue that matter at the noise ``error``."""
    assert overview.registration is not None
    profiles = overview.registration.profiles
    profiles = profiles * (overview.catalogue_model.sum() / profiles.sum())
    peaks = profiles.max(axis=1).toarray()
    return profiles[np.flatnonzero(peaks > MIN_LINE_SIGMA * np.median(error))]


def _build_source_terms(
    patterns: np.ndarray, significance: np.ndarray, line_width: float
) -> np.ndarray:
    """Return the sources' terms: the ``patterns``, and then their emission lines alone.

    Gas and stars may vary almost alike, and still differ in their uniform part. ``significance``
    is the current fit of the sources, over the noise.
    """
    filter_width = 2 * round(GAS_RADIUS * line_width) + 1
    emission = ndimage.maximum_filter1d(significance.clip(0), filter_width)
    gas_weights = 1 - robust.compute_robust_weights(np.square(emission / GAS_SIGMA))
    return np.vstack([PATTERN_PRIOR * patterns, patterns * gas_weights])


def _flag_remaining_emission(
    field: Field, fit: MeanSpectrumFit, error: np.ndarray, valid: np.ndarray
) -> np.ndarray:
    """Return the channels in which the mean without the sources has a line that is not Galactic."""
    spectrum = (fit.lines + fit.residual).astype(np.float32)
    noise = np.hypot(error, fit.local_noise).astype(np.float32)
    sky = decompose_sky(spectrum, noise, valid, field.spectra.wavelength)
    return (sky.lines != 0) & valid & ~flag_galactic_lines(field)


def _fit_lines_with_sources(
    field: Field, mean: np.ndarray, error: np.ndarray, patterns: np.ndarray
) -> np.ndarray:
    """Fit each catalogued line, the profile of all, and the sources' ``patterns`` to ``mean``.

    The result is ``fitted lines + gain * residual``, with the Wiener gain
    ``sky_variance / (sky_variance + local_noise**2)`` times the fit's robust weight.
    """
    overview = field.overview
    width = overview.line_width
    valid = overview.valid_channels & ~field.protected()
    profiles = _select_line_profiles(overview, error)
    template = profiles.sum(axis=0)
    polynomials = lines.build_legendre_basis(mean.size, SHAPE_POLYNOMIAL_COUNT)
    shape_priors = SHAPE_PRIORS[:, None, None] * polynomials
    unlisted_height = np.maximum(
        UNLISTED_FRACTION * smooth_triangular(template, UNLISTED_LINE_WIDTHS * width),
        _find_uniform_lines(field, patterns),
    )

    def build_terms(sky: np.ndarray, source: np.ndarray) -> Terms:
        shape_terms = lines.compute_derivatives(sky, width)[:, None] * shape_priors
        source_terms = _build_source_terms(patterns, source / error, width)
        dense_terms = np.vstack([shape_terms.reshape(-1, mean.size), source_terms])
        basis = sparse.vstack([STRENGTH_PRIOR * profiles, sparse.csr_array(dense_terms)]).tocsr()
        return Terms(basis, source_count=len(source_terms))

    fit = fit_mean_spectrum(
        mean,
        template=template,
        build_terms=build_terms,
        noise=error,
        valid=valid,
        quiet=valid & ~overview.on_line,
        line_width=width,
        settings=SETTINGS,
        unmodelled_error=unlisted_height,
    )
    if fit is None:
        return template
    line_error = fit.relative_error * compute_line_height(fit.lines, width)
    sky_variance = line_error**2 + unlisted_height**2
    gain = fit.robust_weights * sky_variance / (sky_variance + fit.local_noise**2)
    if len(patterns):
        # The patterns account for the sources, so any remaining emission line is the sky's.
        gain = np.maximum(gain, _flag_remaining_emission(field, fit, error, valid))
    return fit.lines + gain * fit.residual


def extract_airglow(field: Field, mean: np.ndarray, error: np.ndarray) -> ExtractedAirglow:
    """Return the airglow lines of ``mean``, which has the noise ``error``."""
    overview = field.overview
    if not field.sources.filled:
        sky = decompose_sky(mean, error, overview.valid_channels, field.spectra.wavelength)
        return ExtractedAirglow(sky.lines)
    if overview.registration is None:
        warning = (
            f"{CHECK}No airglow line was recognised, so none is removed. Are the wavelengths right?"
        )
        return ExtractedAirglow(np.zeros_like(mean), warnings=(warning,))
    components = compute_source_components(field)
    has_patterns = len(components.patterns) > 0
    if has_patterns:
        mean = components.mean
    airglow = _fit_lines_with_sources(field, mean.astype(float), error, components.patterns)
    airglow = airglow.astype(np.float32)
    if not has_patterns:
        warning = (
            f"{CHECK}The sources do not change across the data, so a line of theirs that lies on "
            "a sky line is taken for sky. Keep it with protect= (--protect), or give offset_sky."
        )
        return ExtractedAirglow(airglow, warnings=(warning,))
    message = (
        "A source's line on a sky line is kept as far as it follows the source's other lines "
        "and continuum across the field."
    )
    return ExtractedAirglow(airglow, log_messages=(message,))
