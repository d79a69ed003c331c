"""Adapting a mean sky to another exposure, whose airglow, flexure and continuum differ."""

from dataclasses import dataclass

import numpy as np

from ..numerics import lines, robust
from ..numerics.arrays import subsample
from ..numerics.grids import fill_gaps, resample_spectra
from ..sky import Overview
from ..sky.decomposition import SkyDecomposition, decompose_sky
from ..sky.sample import RUN_LENGTH
from . import continuum_scaling, isolated_lines
from .airglow_scaling import fit_airglow_change
from .field import BlockReader, Field, flag_source_channels
from .pipeline_residuals import estimate_pipeline_residuals
from .window_selection import CONTINUUM_TOLERANCE, MIN_LINE_SIGNIFICANCE

MAX_FLEXURE = 2  # line widths; bounds the search, which could otherwise match another line
FLEXURE_TERM_COUNT = 2  # the shift is linear in wavelength
MEAN_SAMPLE_SIZE = 4000  # spectra; trades the noise of the mean against the cost
CONTINUUM_SAMPLE_SIZE = 200  # spectra; their continua have far less noise than their channels
CLIPPING_SIGMA = 5  # at which cosmic rays and compact sources are clipped from the mean
STRONG_LINE_FRACTION = 0.1  # of the 99th percentile of significance; weaker ratios are noisy
FEATURE_SIGMA = 3  # by which a sky line must exceed the sources' features to be measured
MIN_EMITTER_FRACTION = 0.6  # of a window's flux, for it to count as another emitter's than OH


@dataclass(frozen=True, eq=False)
class TransferredSky:
    """Another exposure's sky, adapted to this one.

    Attributes
    ----------
    level, error : ndarray
        The mean sky and its error.
    unsubtracted_mean : ndarray
        The data's mean spectrum minus ``level``.
    continuum_factor, line_factor : float
        The scale of its continuum, and the median scale of its lines.
    shift : ndarray
        The flexure, in channels.
    warnings, log_messages : tuple of str
    """

    level: np.ndarray
    error: np.ndarray
    unsubtracted_mean: np.ndarray
    continuum_factor: float
    line_factor: float
    shift: np.ndarray
    warnings: tuple[str, ...]
    log_messages: tuple[str, ...]


def _compute_mean_spectrum(field: Field) -> tuple[np.ndarray, np.ndarray]:
    """Return the clipped mean of the data's sky fibres, or else of all spectra, and its noise."""
    overview = field.overview
    is_sky = field.inputs.is_sky
    index = np.arange(field.spectra.n_spectra)
    if is_sky is not None and is_sky.any():
        index = np.flatnonzero(is_sky)
    # The noise of this mean enters every spectrum, so it has more spectra than the shared sample.
    index = subsample(index, MEAN_SAMPLE_SIZE, RUN_LENGTH)
    flux = field.spectra.gather(BlockReader(field, overview.median_spectrum), index)

    # The clipping rejects different spectra in each channel, so their continua are removed first.
    smooth = overview.continuum(tolerance=CONTINUUM_TOLERANCE)(flux)
    mean_high_pass = fill_gaps(robust.compute_clipped_mean(flux - smooth, CLIPPING_SIGMA))
    stride = len(flux) // CONTINUUM_SAMPLE_SIZE + 1
    mean_continuum = np.nan_to_num(robust.compute_clipped_mean(smooth[::stride], CLIPPING_SIGMA))
    mean = overview.median_spectrum + mean_high_pass + mean_continuum
    return mean, overview.noise / np.sqrt(len(flux))


def _measure_flexure(
    level: np.ndarray, mean: np.ndarray, overview: Overview, valid: np.ndarray
) -> np.ndarray:
    """Return the shift of the lines of ``mean`` from those of ``level``, in channels."""
    continuum = overview.continuum()
    width = overview.line_width
    coefficients, _ = lines.measure_shift(
        reference=lines.compress_dynamic_range(level - continuum(level), overview.noise, width),
        shifted=lines.compress_dynamic_range(mean - continuum(mean), overview.noise, width),
        valid_channels=valid,
        max_shift=int(MAX_FLEXURE * width) + 1,
        term_count=FLEXURE_TERM_COUNT,
    )
    return coefficients @ lines.build_legendre_basis(level.size, FLEXURE_TERM_COUNT)


def shift_spectra(curves: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Return spectra with their features moved by ``shift`` channels."""
    channels = np.arange(shift.size, dtype=float)
    return resample_spectra(curves, channels, (channels - shift).clip(0, channels[-1]))


def _find_measurable_windows(
    level: np.ndarray, mean: np.ndarray, overview: Overview, valid: np.ndarray
) -> np.ndarray:
    """Return the windows whose line in ``level`` stands out from the features of ``mean``.

    A bright star's absorption lines can exceed the sky lines, which then give no shift or scale.
    """
    windows, continuum = overview.windows, overview.continuum(~valid)
    noise = np.sqrt(windows.reduce_sum(overview.noise**2))
    sky_z, data_z = (windows.reduce_sum((x - continuum(x)) * valid) / noise for x in (level, mean))
    feature_rms = robust.compute_rms(data_z[sky_z <= np.median(sky_z)])
    return sky_z > FEATURE_SIGMA * np.sqrt(max(feature_rms**2 - 1, 0))


def _measure_line_ratios(
    sky: SkyDecomposition, mean: np.ndarray, overview: Overview, valid: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return ``log(flux in mean / flux in sky)`` of each strong line, and its emitter's label.

    The label of OH is 0. Each isolated line and each band of O2 has a label of its own.
    """
    windows = overview.windows
    continuum = overview.continuum(~valid)
    offset_flux = windows.reduce_sum((sky.lines - continuum(sky.lines)) * valid)
    data_flux = windows.reduce_sum((mean - continuum(mean)) * valid)
    is_complete = ~windows.reduce_max(overview.valid_channels & ~valid)
    significance = offset_flux / np.sqrt(windows.reduce_sum(overview.noise**2)) * is_complete
    threshold = max(STRONG_LINE_FRACTION * np.quantile(significance, 0.99), MIN_LINE_SIGNIFICANCE)
    is_strong = (significance > threshold) & (data_flux > 0)
    is_strong &= _find_measurable_windows(sky.lines, mean, overview, valid)

    emitter_spectra = [MIN_EMITTER_FRACTION * sky.lines, *sky.isolated_lines.values()]
    if "O2" in sky.group_fractions:
        emitter_spectra.extend(sky.group_fractions["O2"] * sky.lines)
    emitters = np.argmax(windows.reduce_sum(np.array(emitter_spectra)), axis=0)
    return np.log(data_flux[is_strong] / offset_flux[is_strong]), emitters[is_strong]


def transfer_mean_sky(
    level: np.ndarray,
    error: np.ndarray,
    has_lines: bool,
    scale_prior: continuum_scaling.ScalePrior,
    field: Field,
) -> TransferredSky:
    """Adapt another exposure's mean sky ``level``, which has the noise ``error``, to ``field``.

    The sky is shifted by the flexure and split into lines and continuum. The result is
    ``factor * continuum + fitted lines + thermal change``. Without ``has_lines``, it is the scaled
    ``level``, plus the pipeline residuals of data whose sky has been subtracted.
    """
    overview = field.overview
    wavelength = field.spectra.wavelength
    valid = overview.valid_channels & ~field.protected() & ~flag_source_channels(field)
    mean, noise = _compute_mean_spectrum(field)
    if has_lines:
        shift = np.zeros(level.size)
        if _find_measurable_windows(level, mean, overview, valid).sum() >= FLEXURE_TERM_COUNT:
            shift = _measure_flexure(level, mean, overview, valid)
        error = np.abs(shift_spectra(error, shift)).clip(error.min())
        sky = decompose_sky(shift_spectra(level, shift), error, overview.valid_channels, wavelength)
        ratios, emitters = _measure_line_ratios(sky, mean, overview, valid)
    else:
        shift = np.zeros(level.size)
        sky = SkyDecomposition.from_unmatched(0 * level, level, overview.line_width)
        ratios = np.zeros(0)
        emitters = np.zeros(0, int)

    scale = continuum_scaling.ContinuumScale(1.0)
    if not field.inputs.lines_only:
        scale = continuum_scaling.estimate_continuum_scale(
            scale_prior, ratios=ratios, emitters=emitters, sky=sky, error=error, field=field
        )
    continuum = scale.factor * sky.continuum * (not field.inputs.lines_only)
    line_factor = float(np.exp(np.median(ratios))) if ratios.size else scale.factor

    report = isolated_lines.IsolatedLineReport()
    uncatalogued = isolated_lines.describe_uncatalogued_lines(sky, error, wavelength)
    if sky.lines.any():
        error = line_factor * error
        airglow = fit_airglow_change(
            sky,
            factor=line_factor,
            mean=mean - continuum,
            noise=np.hypot(noise, error),
            valid=valid,
        )
        error = np.hypot(error, airglow.error)
        level = continuum + airglow.lines
        level += continuum_scaling.fit_thermal_change(continuum, mean - level, wavelength, overview)
        report = isolated_lines.check_isolated_lines(
            field,
            sky=sky,
            fitted_names=airglow.isolated_lines,
            residual=mean - level,
            noise=np.hypot(noise, error),
        )
    else:
        error = scale.factor * error
        level = continuum
        if overview.state != "present":
            pipeline_residuals = estimate_pipeline_residuals(
                (mean - level)[None],
                error=np.hypot(noise, error),
                overview=overview,
                ignore=~valid,
                has_blank=False,
            )
            level = level + pipeline_residuals[0]

    residual = mean - level
    continuum_warnings = continuum_scaling.check_continuum_uncertainty(continuum, residual, field)
    return TransferredSky(
        level=level,
        error=error,
        unsubtracted_mean=residual,
        continuum_factor=scale.factor,
        line_factor=line_factor,
        shift=shift,
        warnings=scale.warnings + report.warnings + continuum_warnings,
        log_messages=scale.log_messages + report.log_messages + uncatalogued,
    )
