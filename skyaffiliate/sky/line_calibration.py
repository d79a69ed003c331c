"""The wavelength offset and the line width along a spectrum, from its airglow lines.

Each segment is fitted by the catalogue's lines, with one shift and one Gaussian width. Every line's
strength has a prior about that of the registration, so a wrong strength does not pass for a shift.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..numerics import robust
from ..numerics.grids import convert_vacuum_to_air
from ..numerics.lines import FWHM_PER_SIGMA, build_legendre_basis
from .registration import Registration, build_profiles

SEGMENT_WIDTH, MAX_SEGMENT_COUNT = 100, 20  # FWHM; a segment needs several lines
MIN_LINE_SIGMA = 5  # of a segment's highest line
MIN_LINE_FRACTION = 0.003  # of a segment's strongest line; weaker ones get no term
CONTINUUM_TERM_COUNT = 6
STRENGTH_PRIOR = 0.5  # relative
PROFILE_ERROR = 0.03  # of a line's height, by which a real profile is not Gaussian
CONTINUUM_ERROR = 0.05  # of the continuum; it has absorption lines, and unlisted emission lines
INLIER_SIGMA = 3
ITERATION_COUNT = 6
MAX_STEP = 0.5  # in standard deviations of a line, and in the logarithm of its width
MAX_SHIFT_ERROR = 0.1  # FWHM; a segment that is measured worse is left out
CATALOGUE_ERROR = 0.02  # Angstrom
WIDTH_ERROR = 0.01  # relative; what the choice of a profile leaves open

MIN_NOTED_OFFSET = 0.5  # channels
SPEED_OF_LIGHT, MAX_BARYCENTRIC_SPEED = 299_792.458, 31  # km/s
EXPLANATION_TOLERANCE = 0.25  # channels, by which a cause may miss the offset


@dataclass(frozen=True, eq=False, kw_only=True)
class LineCalibration:
    """Each array has a value for each segment, in Angstrom.

    ``offset`` is the stated less the true wavelength in ``medium``, and ``step`` a channel's width.
    """

    wavelength: np.ndarray
    offset: np.ndarray
    offset_error: np.ndarray
    fwhm: np.ndarray
    fwhm_error: np.ndarray
    step: np.ndarray
    medium: str


class _SegmentFit(NamedTuple):
    """The ``shift`` from the registration and the FWHM ``width``, measured at ``centre``.

    All are in channels. ``vacuum_offset`` is the registration's there, in Angstrom.
    """

    centre: float
    vacuum_offset: float
    shift: float
    shift_error: float
    width: float
    width_error: float


def _fit_segment(
    spectrum: np.ndarray,
    error: np.ndarray,
    *,
    centres: np.ndarray,
    strengths: np.ndarray,
    offsets: np.ndarray,
    width: float,
) -> _SegmentFit:
    """Refine the lines' ``centres`` and ``width`` by Gauss-Newton steps. Bad channels are NaN."""
    count = spectrum.size
    is_valid, spectrum = np.isfinite(spectrum), np.nan_to_num(spectrum)
    polynomials = build_legendre_basis(count, CONTINUUM_TERM_COUNT)
    continuum = np.full(count, np.median(spectrum[is_valid]))
    precision = np.r_[0, 0, np.zeros(CONTINUUM_TERM_COUNT), np.ones(strengths.size)]
    shift, fitted_strengths, robust_weights = 0.0, strengths, is_valid.astype(float)
    for _ in range(ITERATION_COUNT):
        profiles, slopes, curvatures = (
            build_profiles(centres + shift, width, count, order=order) for order in range(3)
        )
        shape_terms = [-fitted_strengths @ slopes, fitted_strengths @ curvatures]
        line_terms = STRENGTH_PRIOR * strengths[:, None] * profiles.toarray()
        basis = np.vstack([shape_terms, polynomials, line_terms])
        variance = error**2 + np.square(PROFILE_ERROR * fitted_strengths @ profiles)
        variance += np.square(CONTINUUM_ERROR * continuum)
        weighted_basis, data = basis * robust_weights / variance, spectrum - strengths @ profiles
        covariance = np.linalg.pinv(weighted_basis @ basis.T + np.diag(precision), hermitian=True)
        coefficients = covariance @ (weighted_basis @ data)

        z = (data - coefficients @ basis) / np.sqrt(variance)
        scatter = max(float(robust.compute_rms(z[is_valid])), 1)
        robust_weights = is_valid * robust.compute_robust_weights((z / scatter / INLIER_SIGMA) ** 2)
        shift_step, width_step = coefficients[:2].clip(-MAX_STEP, MAX_STEP)
        shift += shift_step * width / FWHM_PER_SIGMA
        width *= np.exp(width_step)
        continuum = coefficients[2 : 2 + CONTINUUM_TERM_COUNT] @ polynomials
        fitted_strengths = strengths * (1 + STRENGTH_PRIOR * coefficients[-strengths.size :])
    shift_error, width_error = scatter * np.sqrt(np.diag(covariance)[:2])
    information = fitted_strengths**2 * (slopes.power(2) @ (robust_weights / variance))
    return _SegmentFit(
        centre=np.average(centres + shift, weights=information),
        vacuum_offset=np.average(offsets, weights=information),
        shift=shift,
        shift_error=shift_error * width / FWHM_PER_SIGMA,
        width=width,
        width_error=width * np.hypot(width_error, WIDTH_ERROR),
    )


def _fit_segments(
    spectrum: np.ndarray, error: np.ndarray, wavelength: np.ndarray, registration: Registration
) -> list[_SegmentFit]:
    count, width, centres = spectrum.size, registration.width, registration.centres
    offsets = np.interp(centres, np.arange(count), wavelength) - registration.lines["wavelength"]
    strengths = registration.profiles.sum(axis=1) * ((centres >= 0) & (centres <= count - 1))
    # In units of the noise, the normal matrix is well conditioned for any unit of flux.
    unit = float(np.median(error[np.isfinite(spectrum)]))
    segment_count = int(np.clip(count / (SEGMENT_WIDTH * width), 1, MAX_SEGMENT_COUNT))
    fits = []
    for channels in np.array_split(np.arange(count), segment_count):
        if not np.any(registration.model[channels] > MIN_LINE_SIGMA * error[channels]):
            continue
        is_near = (centres > channels[0] - width) & (centres < channels[-1] + width)
        is_used = is_near & (strengths > MIN_LINE_FRACTION * strengths[is_near].max(initial=0))
        if is_used.any():
            fit = _fit_segment(
                spectrum[channels] / unit,
                error[channels] / unit,
                centres=centres[is_used] - channels[0],
                strengths=strengths[is_used] / unit,
                offsets=offsets[is_used],
                width=width,
            )
            fits.append(fit._replace(centre=fit.centre + channels[0]))
    return [fit for fit in fits if fit.shift_error < MAX_SHIFT_ERROR * width]


def measure_line_calibration(
    spectrum: np.ndarray,
    error: np.ndarray,
    *,
    wavelength: np.ndarray,
    registration: Registration | None,
    medium: str,
) -> LineCalibration:
    """Measure the lines of a sky ``spectrum``, which is NaN in bad channels.

    If ``medium`` is empty, it is taken to be the one that gives the smaller offset.
    """
    fits = [] if registration is None else _fit_segments(spectrum, error, wavelength, registration)
    columns = np.reshape(fits, (-1, len(_SegmentFit._fields))).T
    centre, offset, shift, shift_error, width, width_error = columns
    channels = np.arange(wavelength.size)
    stated, step = (np.interp(centre, channels, x) for x in (wavelength, np.gradient(wavelength)))
    offset = offset + shift * step
    air_offset = offset + stated - convert_vacuum_to_air(stated)
    if not medium and fits:
        medium = "air" if abs(np.median(air_offset)) < abs(np.median(offset)) else "vacuum"
    return LineCalibration(
        wavelength=stated,
        offset=air_offset if medium == "air" else offset,
        offset_error=np.hypot(shift_error * step, CATALOGUE_ERROR),
        fwhm=width * step,
        fwhm_error=width_error * step,
        step=step,
        medium=medium,
    )


def describe_offset(calibration: LineCalibration) -> str:
    """Return the size and the likely cause of an offset over half a channel; else ``""``."""
    offset, step, wavelength = calibration.offset, calibration.step, calibration.wavelength
    if not offset.size or abs(np.median(offset / step)) < MIN_NOTED_OFFSET:
        return ""
    other_medium = "vacuum" if calibration.medium == "air" else "air"
    refraction = wavelength - convert_vacuum_to_air(wavelength)
    remainder = offset - refraction * (1 if other_medium == "vacuum" else -1)
    speed, remaining_speed = (
        SPEED_OF_LIGHT * np.median(x / wavelength) for x in (offset, remainder)
    )
    if abs(np.median(remainder / step)) < EXPLANATION_TOLERANCE:
        cause = f"That fits wavelengths in {other_medium}, and not in {calibration.medium}."
    elif abs(speed) < MAX_BARYCENTRIC_SPEED:
        cause = "A barycentric correction would explain that."
    elif abs(remaining_speed) < MAX_BARYCENTRIC_SPEED:
        cause = f"Wavelengths in {other_medium} with a barycentric correction would explain that."
    else:
        cause = "Neither air and vacuum nor a barycentric correction explains that."
    return (
        f"The sky lines are {np.median(offset):+.2f} Angstrom ({np.median(offset / step):+.2f} "
        f"channels, {speed:+.0f} km/s) off their wavelengths in {calibration.medium}. {cause}"
    )
