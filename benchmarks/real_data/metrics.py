"""The figures of one run, and the criteria that it must meet.

Spectra have shape (spectrum_count, channel_count). ``noise`` is NaN in samples to ignore.
"""

import numpy as np
from scipy import ndimage

from .sources import CONTINUUM
from .statistics import estimate_continuum, estimate_sigma

ERROR_FIGURES = ("line_residual", "continuum_error")
KEPT_FIGURES = ("kept_faint_line", "kept_bright_line", "kept_continuum")
MAXIMUM_ERROR_RATIO = 1.05  # over the baseline's
MINIMUM_KEPT_FRACTION = 0.95

CONTINUUM_BAND_COUNT = 8  # resolves a tilt or a curvature, and still averages the noise down
FEATURE_WIDTH = 3  # channels; about the width of an unresolved line
FEATURE_THRESHOLD = 5  # sigma; noise exceeds it once in 3.5 million samples
OUTLIER_THRESHOLD = 8  # sigma above the sky's envelope
ENVELOPE_FACTOR = 1.5  # times the highest sky nearby; exceeds any error of throughput or shift
ENVELOPE_WIDTH = 7  # channels; covers lines that curve by 3 channels along the slit


def find_outliers(flux, sky, noise):
    """Return the samples that no error of ``sky`` can explain, such as cosmic rays."""
    envelope = ENVELOPE_FACTOR * ndimage.maximum_filter1d(np.abs(sky), ENVELOPE_WIDTH, axis=-1)
    return flux > envelope + OUTLIER_THRESHOLD * noise


def extract_residuals(residual, noise, sources):
    """Return the profile-weighted sum of ``residual`` under each source, and its noise."""
    sums = []
    sum_noise = []
    for source in sources:
        weights = source.profile[:, None] * np.isfinite(noise[source.indices])
        sums.append(np.nansum(weights * residual[source.indices], axis=0))
        sum_noise.append(np.sqrt(np.nansum((weights * noise[source.indices]) ** 2, axis=0)))
    is_measured = np.array(sum_noise) > 0
    return np.where(is_measured, sums, np.nan), np.where(is_measured, sum_noise, np.nan)


def measure_sky_errors(residual, *, noise, sources, line_mask):
    """Return the errors under the continuum sources, in units of the noise of one channel.

    ``residual`` is the output less the added sources. ``line_residual`` is its rms on the sky
    lines, about its own continuum, so it includes the noise. ``continuum_error`` is the rms of
    its mean between the lines in several bands. Without a ``line_mask`` both use all channels.
    """
    continuum_sources = [source for source in sources if source.kind == CONTINUUM]
    spectra, spectra_noise = extract_residuals(residual, noise, continuum_sources)
    line_chi = (spectra - estimate_continuum(spectra)) / spectra_noise
    continuum_chi = spectra / spectra_noise
    if line_mask is not None:
        line_chi = line_chi[:, line_mask]
        continuum_chi = continuum_chi[:, ~line_mask]
    bands = np.array_split(continuum_chi, CONTINUUM_BAND_COUNT, axis=1)
    band_means = np.array([np.nanmean(band, axis=1) for band in bands])
    return {
        "line_residual": float(np.sqrt(np.nanmean(line_chi**2))),
        "continuum_error": float(np.sqrt(np.nanmean(band_means**2))),
    }


def smooth_chi(chi):
    """Return the sum of ``chi`` over the width of a feature, scaled to keep its variance."""
    mean_chi = ndimage.uniform_filter1d(np.nan_to_num(chi), FEATURE_WIDTH, axis=1)
    return np.sqrt(FEATURE_WIDTH) * mean_chi


def estimate_feature_noise_scale(blank_residual, noise):
    """Return the factor by which features scatter more than ``noise`` says, as when resampled."""
    chi = (blank_residual - estimate_continuum(blank_residual)) / noise
    return estimate_sigma(smooth_chi(chi)[np.isfinite(chi)])


def count_negative_features(clean, noise):
    """Count the runs of channels that are significantly below both zero and the continuum.

    An object's true absorption line stays above zero, and a negative continuum is no feature.
    """
    floor = np.minimum(estimate_continuum(clean), 0)
    is_negative = smooth_chi((clean - floor) / noise) < -FEATURE_THRESHOLD
    run_start_count = np.count_nonzero(is_negative[:, 1:] & ~is_negative[:, :-1])
    return int(run_start_count + np.count_nonzero(is_negative[:, 0]))


def measure_kept_fraction(difference, source):
    """Return the least-squares amplitude of ``source`` in ``difference``.

    ``difference`` is the output with the source less the output without it. A line is measured
    above the continuum of ``difference``, relative to what that filter leaves of the intact line.
    """
    recovered = difference[source.indices]
    expected = np.where(np.isfinite(recovered), source.flux, np.nan)
    intact = expected
    if source.kind != CONTINUUM:
        recovered = recovered - estimate_continuum(recovered)
        intact = expected - estimate_continuum(expected)
    return float(np.nansum(recovered * expected) / np.nansum(intact * expected))


def measure_kept_flux(difference, sources):
    """Return the mean kept fraction of each kind of source."""
    fractions = {}
    for source in sources:
        fraction = measure_kept_fraction(difference, source)
        fractions.setdefault(f"kept_{source.kind}", []).append(fraction)
    return {name: float(np.mean(values)) for name, values in fractions.items()}


def list_failures(result):
    """Return the names of the criteria that a run's ``result`` fails. NaN fails."""
    if result["refusal"] is not None:
        return ["refused"]
    figures = result["figures"]
    baseline = result["baseline"]
    limits = {
        name: MAXIMUM_ERROR_RATIO * baseline[name] for name in baseline.keys() & ERROR_FIGURES
    }
    limits["negative_count"] = baseline["negative_count"]
    failures = [name for name in sorted(limits) if not figures[name] <= limits[name]]
    return failures + [name for name in KEPT_FIGURES if not figures[name] >= MINIMUM_KEPT_FRACTION]
