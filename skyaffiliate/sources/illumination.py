"""Telling a spectrum's illumination from its light, before anything is called faint.

The sky lines show how much of the sky a spectrum receives. One that receives little is *dark*: it
is no source, and no measure of the sky either.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from ..numerics import robust
from ..sky import Overview
from ..sky.sample_statistics import UNILLUMINATED_FRACTION
from .survey import Survey

DARK_FRACTION, DARK_SIGMA = 0.1, 6  # a dark spectrum lacks this much of the sky, plus this noise
DARK_THROUGHPUT_SIGMA = 3  # of the throughput's scatter, by which its lines must be weak too
NEIGHBOURHOOD_SIZE = 7  # spectra on a side, against which a bad column or fibre shows
COUPLING_STEPS = 4
INLIER_SIGMA = 2.5  # of the blank spectra, in the regression on the throughput


@dataclass(frozen=True, eq=False)
class WhiteLight:
    """The continuum of each spectrum beyond that of its sky.

    Attributes
    ----------
    values : ndarray, (ny, nx)
        Relative to the median spectrum. NaN without data, and in dark spectra.
    is_dark : ndarray of bool, (ny, nx)
    sky_level : float
        The continuum of the sky; zero if it has been subtracted.
    """

    values: np.ndarray
    is_dark: np.ndarray
    sky_level: float


def _flag_local_deficits(white: np.ndarray, level: float, noise: float) -> np.ndarray:
    """Return the spaxels that are much darker than those around them, such as bad columns."""
    image = np.nan_to_num(white)
    around = ndimage.median_filter(image, NEIGHBOURHOOD_SIZE, mode="mirror")
    around = np.minimum(around, np.nanmedian(white))
    noise = max(noise, float(robust.compute_rms((image - around).ravel())))
    return around - image > DARK_FRACTION * abs(level) + DARK_SIGMA * noise


def _flag_unilluminated(survey: Survey, sky_level: float, noise: float) -> np.ndarray:
    """Return the spectra that lack both the sky's continuum and its lines."""
    white, throughput = survey.colours[0], survey.throughput
    valid = np.isfinite(white)
    if not throughput.is_measured:
        mode = robust.estimate_mode(white[valid], noise).centre
        return white < mode - UNILLUMINATED_FRACTION * (sky_level + mode) - DARK_SIGMA * noise
    mode, scatter = robust.estimate_mode(throughput.values[valid], throughput.error)
    has_weak_lines = throughput.values < mode - max(DARK_FRACTION, DARK_THROUGHPUT_SIGMA * scatter)
    # A cell can straddle the edge of a dark region, and a star's absorption can weaken a line.
    blank_level = np.quantile(white[valid & ~has_weak_lines], robust.LOWER_SIGMA_QUANTILE)
    return has_weak_lines & (white < blank_level - DARK_FRACTION / 2 * sky_level)


def _fit_coupling(white: np.ndarray, expected: np.ndarray, noise: float) -> float:
    """Return the slope of the blank spectra's ``white`` light on what their sky lines imply.

    It is below 1 if the lines are noisy, or if part of the continuum is a bias level.
    """
    slope = 0.5
    for _ in range(COUPLING_STEPS):
        residual = white - slope * expected
        mode, scatter = robust.estimate_mode(residual, noise)
        scores = (residual - mode) / (INLIER_SIGMA * scatter)
        weights = robust.compute_robust_weights(np.square(scores, dtype=float))
        x = expected - np.average(expected, weights=weights)
        slope = float(np.clip(weights * x @ white / (weights @ x**2 + noise**2), 0, 1))
    return slope


def correct_illumination(survey: Survey, overview: Overview, is_cube: bool) -> WhiteLight:
    """Return ``white - coupling * (throughput - 1) * sky_level``, and the dark spectra."""
    white, noise = survey.colours[0], overview.white_noise
    level = overview.average_continuum(overview.median_spectrum)
    sky_level = max(level, 0.0) * (overview.state == "present")
    is_dark = np.zeros(white.shape, bool)
    if is_cube:
        is_dark |= _flag_local_deficits(white, level, noise)
    if sky_level > 0:
        is_dark |= _flag_unilluminated(survey, sky_level, noise)
    # The throughput of a cell with a dark spaxel says nothing about its other spaxels.
    is_measured = ~ndimage.binary_dilation(is_dark, np.ones((3, 3))) if is_cube else ~is_dark
    expected = np.where(is_measured, (survey.throughput.values - 1) * sky_level, 0)
    values = np.where(is_dark, np.nan, white)
    if (is_fitted := is_measured & np.isfinite(white)).any() and expected.any():
        values -= _fit_coupling(white[is_fitted], expected[is_fitted], noise) * expected
    return WhiteLight(values, is_dark, sky_level)
