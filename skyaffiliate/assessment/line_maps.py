"""The lines in the output and in what was removed, after a matched filter.

What was removed from a spectrum differs from the typical sky by its throughput and its line
profile. The maps show what differs in any other way.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..numerics import lines, robust
from ..numerics.arrays import dilate_mask, fill_nan, gather_rows
from .sky_residuals import measure_noise_ratio
from .subtraction import Sample, Subtraction

AIRGLOW_SCATTER = 0.03  # of a sky line's height; the most that it varies beyond the fitted terms
DERIVATIVE_COUNT = 2  # shift and broadening
COEFFICIENT_PRIOR = 0.3  # rms of the terms, which matters where the sky has no strong feature
AIRGLOW_MARGIN = 2  # a line that exceeds the airglow by this factor may be a source's
CONTINUUM_FEATURE_DEPTH = 0.1  # of the sky's continuum, which varies as a line of that height does
FILTER_WIDTH = 1.5  # line widths; a wider filter responds less to a shifted sky line
SPIKE_RATIO = 10  # over both the noise and the neighbouring channels


@dataclass(frozen=True, eq=False)
class LineMaps:
    """Filtered (spectra, channels) features, in units of a faint spectrum's filtered noise.

    Attributes
    ----------
    clean : ndarray
        Those of the output.
    removed : ndarray
        Those that were removed, less the typical sky in each spectrum's throughput and profile.
    is_valid : ndarray of bool
        No sample is missing or a spike within a line width.
    typical, airglow : ndarray, (channels,)
        Those of the typical sky, and its catalogued lines.
    sky_scatter : ndarray, (channels,)
        The most that the sky's own lines can contribute to ``removed``.
    noise_ratio, throughput : ndarray, (spectra,)
        Relative to a faint, typical spectrum's.
    gain : float
        The filter's response to a constant.
    """

    clean: np.ndarray
    removed: np.ndarray
    is_valid: np.ndarray
    typical: np.ndarray
    airglow: np.ndarray
    sky_scatter: np.ndarray
    noise_ratio: np.ndarray
    throughput: np.ndarray
    gain: float


def _compute_median_of_three(values: np.ndarray) -> np.ndarray:
    """Return the running median along the channels, which removes spikes; NaN counts as zero."""
    padded = np.pad(fill_nan(values).T, ((1, 1), (0, 0)))
    low, high = np.minimum(padded[:-2], padded[2:]), np.maximum(padded[:-2], padded[2:])
    return padded[1:-1].clip(low, high).T


class TypicalSkyFit(NamedTuple):
    """The ``typical`` features, each spectrum's ``throughput``, and its further ``deviations``."""

    typical: np.ndarray
    throughput: np.ndarray
    deviations: np.ndarray


def fit_typical_sky(
    subtraction: Subtraction, features: np.ndarray, rows: np.ndarray
) -> TypicalSkyFit:
    """Fit the median of the ``rows`` of the removed ``features``, and its derivatives, to each."""
    noise, line_width = subtraction.overview.noise, subtraction.overview.line_width
    typical = np.nan_to_num(robust.compute_median(gather_rows(features, rows)))
    derivatives = lines.compute_derivatives(typical, line_width)[:DERIVATIVE_COUNT]
    basis = np.vstack([typical, derivatives]).astype(np.float32)
    airglow = subtraction.dilate_lines(subtraction.airglow)
    is_sky_feature = subtraction.dilate_lines(typical) < noise + AIRGLOW_MARGIN * airglow
    # The weight of a sky line is bounded, so that a source's line on it changes the fit little.
    weights = is_sky_feature / np.hypot(noise, AIRGLOW_SCATTER * airglow)
    design = basis * weights
    normal = design @ design.T + np.eye(len(basis)) / COEFFICIENT_PRIOR**2
    solver = (np.linalg.solve(normal, design) * weights).T.astype(np.float32)
    deviations = fill_nan(features - typical)
    coefficients = deviations @ solver
    deviations -= (basis.T @ coefficients.T).T
    return TypicalSkyFit(typical, 1 + coefficients[:, 0], deviations)


def compute_line_maps(subtraction: Subtraction, sample: Sample) -> LineMaps:
    """Filter the output's features, and those that were removed beyond the typical sky."""
    overview = subtraction.overview
    noise, line_width = overview.noise, overview.line_width
    typical, throughput, deviations = fit_typical_sky(
        subtraction, sample.sky.features, sample.random_rows
    )
    filter_width = FILTER_WIDTH * line_width
    gain = float(np.sqrt(2 * np.sqrt(np.pi) * filter_width / lines.FWHM_PER_SIGMA))
    height = subtraction.dilate_lines(np.maximum(subtraction.airglow, np.abs(typical)))
    height += CONTINUUM_FEATURE_DEPTH * np.abs(sample.sky.continuum[sample.faint_rows].mean(axis=0))
    clean = sample.clean.features / noise
    despiked = _compute_median_of_three(clean)
    is_unusable = ~(np.abs(clean) < SPIKE_RATIO * (np.abs(despiked) + 1))
    is_unusable[:, [0, -1]] = True
    return LineMaps(
        clean=lines.apply_matched_filter(despiked, filter_width),
        removed=lines.apply_matched_filter(
            _compute_median_of_three(deviations / noise), filter_width
        ),
        is_valid=~dilate_mask(is_unusable, round(line_width)),
        typical=lines.apply_matched_filter(typical / noise, filter_width),
        airglow=lines.apply_matched_filter(subtraction.airglow / noise, filter_width),
        sky_scatter=(AIRGLOW_SCATTER * gain * height / noise).astype(np.float32),
        noise_ratio=measure_noise_ratio(sample.clean, overview),
        throughput=throughput,
        gain=gain,
    )
