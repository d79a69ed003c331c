"""The scale of an offset sky's continuum in data whose sources have a continuum too."""

from dataclasses import dataclass

import numpy as np

from ..exceptions import CHECK
from ..numerics import gaussian, lines, robust
from ..numerics.arrays import dilate_mask
from ..sky import Overview
from ..sky.decomposition import THERMAL_WAVELENGTH, SkyDecomposition
from .field import Field

CONTINUUM_CHANGE = 0.05  # a typical relative change between two exposures
WARNING_FRACTION = 0.1  # of a source's continuum; a smaller possible error gives no warning
UNCHANGED_FRACTION = 0.1  # of the typical change; a smaller residual in blank spectra rules it out

# The factor from the emission lines. All values are differences of logarithms.
COMMON_CHANGE = 0.25  # the largest by which the airglow changes all emitters together
EMITTER_SCATTER_FLOOR = 0.1  # the emitters can agree by chance
MIN_COMMON_RATIO, COMMON_RATIO_SIGMA = 0.05, 2.5  # trade missed against false scalings
OH_GROUP_COUNT = 10  # the lines of one band change together, so each range counts once
RATIO_CLIPPING_SIGMA = 3  # rejects an emitter that has changed alone

# The factor from the solar absorption lines.
MAX_SOLAR_WAVELENGTH = 10_000  # Angstrom, beyond which the sky's absorption lines are not solar
MAX_AIRGLOW_FRACTION = 0.1  # of the continuum; a stronger emission line would bias the depths
SOLAR_LINE_SIGMA = 20  # weaker lines have lost depth in the denoising of the offset
CONTINUUM_MODEL_ERROR = 0.005  # relative; bounds the significance of a line in a deep offset
MIN_SOLAR_SPECTRA = 16  # for the regression of line depth on brightness to have a usable error
SOLAR_ERROR_FACTOR, MIN_SOLAR_ERROR = 2, 0.01  # allow for sources whose spectra are not all alike
SOLAR_CHANGE_SIGMA = 3  # from which the factor is applied; trades missed against false scalings
MIN_DEPTH_CONTRAST = 1e-6  # prevents a division by zero if the sources have the solar spectrum

# The thermal background.
AIR_PLANCK_WAVELENGTH = 1.4388e8 / 280  # hc / kT, in Angstrom
MIN_THERMAL_BLOCKS = 8  # the thermal fit has five terms
MAX_BLUE_PLANCK = 0.1  # of the last channel's; a flatter curve is degenerate with a source
NON_THERMAL_PLANCK = 0.2  # of the last channel's; below it, the residual measures the sources
MIN_SOURCE_FRACTION = 0.01  # of the sky; keeps the priors of the sources' terms above zero
SLOPE_PRIOR, CURVATURE_PRIOR = 3, 10  # in log wavelength, relative to the prior of a level
SOURCE_PRIOR = 3  # times the sources' level; wide, so that the data sets their terms
SOURCE_MODEL_ERROR = 0.03  # relative deviation of a source from a parabola
SKY_MODEL_ERROR = 0.002  # relative; keeps the weights finite without a source
INDEPENDENT_BLOCK_COUNT = 8  # the errors of adjacent blocks are correlated


@dataclass(frozen=True)
class ScalePrior:
    """The scale according to the user or the headers.

    Attributes
    ----------
    factor : float or None
    is_certain : bool
        If not, the data may also have been scaled to a common exposure time.
    reason : str
    """

    factor: float | None = None
    is_certain: bool = True
    reason: str = ""


@dataclass(frozen=True)
class ContinuumScale:
    """The ``factor`` on the offset's continuum, and the messages that explain it."""

    factor: float
    warnings: tuple[str, ...] = ()
    log_messages: tuple[str, ...] = ()


@dataclass(frozen=True)
class _SolarFactor:
    """The ``factor`` that the solar lines give, and its ``error``; infinite if they give none."""

    factor: float = 1.0
    error: float = np.inf


def _estimate_factor_from_lines(ratios: np.ndarray, emitters: np.ndarray) -> float | None:
    """Return the factor on which independent emitters agree, if it is too large for the airglow.

    ``ratios`` are the log factors on the lines, and ``emitters`` their labels; that of OH is 0.
    """
    emitter_ratios = np.array([np.median(ratios[emitters == i]) for i in np.unique(emitters)])
    if emitter_ratios.size < 2:
        return None
    common_ratio = np.median(emitter_ratios)
    sum_of_squares = np.square(emitter_ratios - common_ratio).sum() + EMITTER_SCATTER_FLOOR**2
    error = np.sqrt(sum_of_squares) / emitter_ratios.size
    threshold = max(COMMON_CHANGE, MIN_COMMON_RATIO + COMMON_RATIO_SIGMA * error)
    has_unchanged_emitter = np.abs(emitter_ratios).min() < COMMON_CHANGE / 2
    if abs(common_ratio) < threshold or has_unchanged_emitter:
        return None
    oh_groups = np.array_split(ratios[emitters == 0], OH_GROUP_COUNT)
    oh_ratios = [np.median(group) for group in oh_groups if group.size]
    independent_ratios = np.r_[oh_ratios, ratios[emitters > 0]]
    return float(np.exp(robust.compute_clipped_mean(independent_ratios, RATIO_CLIPPING_SIGMA)))


def _flag_solar_lines(sky: SkyDecomposition, error: np.ndarray, field: Field) -> np.ndarray:
    """Return the channels of the offset's significant absorption lines, away from the airglow."""
    overview = field.overview
    is_airglow = dilate_mask(sky.lines > MAX_AIRGLOW_FRACTION * sky.continuum, round(2 * sky.width))
    is_usable = overview.valid_channels & ~field.protected() & ~is_airglow
    is_usable &= field.spectra.wavelength < MAX_SOLAR_WAVELENGTH
    absorption = (sky.lines + sky.continuum - overview.continuum()(sky.continuum)) * is_usable
    total_error = np.hypot(error, CONTINUUM_MODEL_ERROR * sky.continuum)
    significance = lines.apply_matched_filter(absorption / total_error, sky.width)
    return dilate_mask(significance < -SOLAR_LINE_SIGMA, round(sky.width)) & is_usable


def _regress_line_depth(
    depth: np.ndarray, brightness: np.ndarray, depth_variance: float
) -> _SolarFactor:
    """Return the factor at which the solar lines' ``depth`` equals the spectra's ``brightness``.

    Both are relative to the offset's, so they are equal where there is no source. With the fit
    ``depth = intercept + slope * brightness``, that is at ``factor = intercept / (1 - slope)``.
    ``depth_variance`` is the error that all depths have in common.
    """
    is_finite = np.isfinite(depth)
    if is_finite.sum() < MIN_SOLAR_SPECTRA or not np.ptp(brightness[is_finite]):
        return _SolarFactor()
    (slope, intercept), covariance = np.polyfit(
        brightness[is_finite], depth[is_finite], 1, cov=True
    )
    contrast = max(1 - slope, MIN_DEPTH_CONTRAST)
    factor = intercept / contrast
    gradient = np.array([factor, 1])
    variance = gradient @ covariance @ gradient + depth_variance
    error = np.hypot(SOLAR_ERROR_FACTOR * np.sqrt(variance) / contrast, MIN_SOLAR_ERROR)
    return _SolarFactor(float(factor), float(error))


def _estimate_factor_from_solar_lines(
    sky: SkyDecomposition, error: np.ndarray, field: Field
) -> _SolarFactor:
    """Return the factor that the absorption lines of the sky's continuum give.

    A source has such lines too. In a cube, their depth is proportional to its brightness.
    """
    spectra = field.spectra
    if not spectra.is_cube or spectra.n_spectra < MIN_SOLAR_SPECTRA:
        return _SolarFactor()
    is_solar = _flag_solar_lines(sky, error, field)
    if not is_solar.any():
        return _SolarFactor()
    continuum = field.overview.continuum()
    offset_spectrum = sky.continuum + sky.lines
    template = (offset_spectrum - continuum(offset_spectrum)) * is_solar
    # With these weights, a weighted sum is the least-squares amplitude of the template.
    weights = template / field.overview.noise**2
    weights /= weights @ template

    flux = field.sample.read_flux(field.sample.index, field.inputs.throughput)
    smooth = continuum(flux)
    depth = (flux - smooth)[:, is_solar] @ weights[is_solar]
    brightness = smooth[:, is_solar].mean(axis=1) / sky.continuum[is_solar].mean()
    return _regress_line_depth(depth, brightness, np.sum(np.square(weights * error)))


def estimate_continuum_scale(
    prior: ScalePrior,
    *,
    ratios: np.ndarray,
    emitters: np.ndarray,
    sky: SkyDecomposition,
    error: np.ndarray,
    field: Field,
) -> ContinuumScale:
    """Return the scale of the continuum: from ``prior``, the emission lines or the solar lines.

    ``ratios`` are the log factors on the strong lines, and ``emitters`` their labels. ``sky`` is
    the offset's, and has the noise ``error``.
    """
    median_ratio = float(np.median(ratios)) if ratios.size else 0.0
    if prior.factor is not None and (
        prior.is_certain or abs(median_ratio - np.log(prior.factor)) < abs(median_ratio)
    ):
        message = f"The offset's continuum is scaled by {prior.factor:.4g}, {prior.reason}."
        return ContinuumScale(prior.factor, log_messages=(message,))
    advice = "If you know better, give offset_scale= (--offset-scale)."
    if (factor := _estimate_factor_from_lines(ratios, emitters)) is not None:
        warning = (
            f"{CHECK}All sky lines are about {factor:.3g} times the offset's, so its continuum is "
            f"scaled too. {advice}"
        )
        return ContinuumScale(factor, warnings=(warning,))
    solar = _estimate_factor_from_solar_lines(sky, error, field)
    if abs(solar.factor - 1) > SOLAR_CHANGE_SIGMA * solar.error and solar.factor > 0:
        warning = (
            f"{CHECK}The solar lines are {solar.factor:.3f} +/- {solar.error:.3f} times as deep as "
            f"in the offset, so its continuum is scaled by that. {advice}"
        )
        return ContinuumScale(solar.factor, warnings=(warning,))
    if abs(median_ratio) > COMMON_CHANGE:
        warning = (
            f"{CHECK}The sky lines are {np.exp(median_ratio):.3g} times the offset's. The airglow "
            f"can change that much, so the continuum is not scaled. {advice}"
        )
        return ContinuumScale(1.0, warnings=(warning,))
    return ContinuumScale(1.0)


def _compute_thermal_fraction(
    planck: np.ndarray, block_planck: np.ndarray, block_sky: np.ndarray
) -> np.ndarray:
    """Return the second term's fraction, by channel, of the fit ``constant + scale * planck``."""
    design = np.column_stack([np.ones_like(block_planck), block_planck])
    constant, scale = np.linalg.lstsq(design, block_sky)[0].clip(0)
    return scale * planck / (constant + scale * planck + 1e-30)


def fit_thermal_change(
    continuum: np.ndarray, residual: np.ndarray, wavelength: np.ndarray, overview: Overview
) -> np.ndarray:
    """Return the change of the thermal background, which rises far more steeply than a source.

    ``residual`` is the data's mean spectrum minus a sky that has this ``continuum``. With
    ``x = log(wavelength)``, its block means are fitted by ``thermal * (a + b * x)``, a change of
    level and of temperature, plus a parabola in ``x`` for the sources.
    """
    averaging_matrix = overview.continuum().averaging_matrix
    block_count = averaging_matrix.shape[0]
    x = np.log(wavelength / wavelength[-1])
    # Wien's approximation, in photons and relative to the last channel.
    planck = np.exp(-4 * x - AIR_PLANCK_WAVELENGTH * (1 / wavelength - 1 / wavelength[-1]))
    has_thermal_rise = wavelength[-1] >= THERMAL_WAVELENGTH and planck[0] <= MAX_BLUE_PLANCK
    if not has_thermal_rise or not continuum.any() or block_count < MIN_THERMAL_BLOCKS:
        return np.zeros_like(residual)
    block_x = averaging_matrix @ x
    block_planck = averaging_matrix @ planck
    block_sky = averaging_matrix @ continuum
    block_residual = averaging_matrix @ residual

    thermal = continuum * _compute_thermal_fraction(planck, block_planck, block_sky)
    thermal_terms = CONTINUUM_CHANGE * np.array([thermal, SLOPE_PRIOR * thermal * x])
    source_level = np.abs(block_residual[block_planck < NON_THERMAL_PLANCK].mean())
    source_level += MIN_SOURCE_FRACTION * np.abs(block_sky.min())
    parabola = np.array([np.ones(block_count), SLOPE_PRIOR * block_x, CURVATURE_PRIOR * block_x**2])
    source_terms = source_level * parabola * SOURCE_PRIOR

    basis = np.vstack([(averaging_matrix @ thermal_terms.T).T, source_terms])
    variance = np.square(SOURCE_MODEL_ERROR * source_level) + np.square(SKY_MODEL_ERROR * block_sky)
    weights = INDEPENDENT_BLOCK_COUNT / block_count / variance
    coefficients = gaussian.solve_posterior_mean(basis, block_residual, weights)
    return coefficients[: len(thermal_terms)] @ thermal_terms


def check_continuum_uncertainty(
    continuum: np.ndarray, residual: np.ndarray, field: Field
) -> tuple[str, ...]:
    """Return a warning if a typical change of the sky's ``continuum`` would bias ``residual``."""
    overview = field.overview
    if overview.state != "present" or field.inputs.offset_scale is not None:
        return ()
    typical_change = CONTINUUM_CHANGE * overview.average_continuum(continuum)
    source_level = overview.average_continuum(residual)
    if typical_change <= WARNING_FRACTION * max(source_level, 0):
        return ()
    sources = field.sources
    has_blank = sources.sky_index.size > 0 and not sources.filled and not sources.refusal
    if has_blank and abs(source_level) < UNCHANGED_FRACTION * typical_change:
        return ()
    comparison = "more than"
    if source_level > typical_change:
        comparison = f"{typical_change / source_level:.0%} of"
    return (
        f"{CHECK}The sky's continuum comes from the offset. If it has changed by "
        f"{CONTINUUM_CHANGE:.0%} since, as it easily can, that is {comparison} the mean continuum "
        "that is left. offset_scale= (--offset-scale) corrects it.",
    )
