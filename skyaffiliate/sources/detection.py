"""The sources of a cube or a frame: continuum from the white light, and lines from the search."""

from dataclasses import dataclass, replace

import numpy as np

from ..core.spectra import Spectra
from ..numerics import robust
from ..sky import Overview
from . import continuum, segments
from .illumination import WhiteLight, correct_illumination
from .search import Emission, find_emission
from .survey import Throughput, survey_exposure
from .user import Inputs

FLAT_FIELD_ERROR = 0.015  # how uneven flat-fielding leaves the sky's continuum
MIN_TOLERANCE_SIGMA = 0.04  # of a channel's noise; how uneven a subtracted cube's continuum may be
# By how much of the sky the light of a large source may still fall outside it: without a warning,
# and before the field counts as filled.
OUTSKIRTS_FRACTION, FILLED_FRACTION = 0.006, 0.015
# A field is crowded if its blank part is more uneven than this much of the sky, and of the noise.
CROWDED_FRACTION, CROWDED_SIGMA = 0.1, 0.3
FILLED_LINE_COVERAGE = 0.4  # of a subtracted field; if one line of gas covers it, fainter ones may
NEGATIVE_OBJECT_SIGMA = 3
# Most rows of a real frame have some defect. A line masks its row if it is this much stronger.
ROW_LINE_RATIO = 1.6


@dataclass(frozen=True, eq=False)
class Detection:
    """What was found in an exposure. Images have the shape of its field.

    Attributes
    ----------
    white : ndarray
        The white light, relative to the median spectrum's. NaN where there is no data.
    colours : ndarray
        See `~skyaffiliate.sources.survey.Survey`.
    throughput : `~skyaffiliate.sources.survey.Throughput`
    mask : ndarray of bool
        The sources, wings included.
    is_dark : ndarray of bool
        The spectra that receive little of the sky.
    emission : Emission
    filled : bool
        The sources leave no blank sky.
    outskirts : float
        By what part of the sky the light of a large source still falls outside the mask, or zero.
    """

    white: np.ndarray
    colours: np.ndarray
    throughput: Throughput
    mask: np.ndarray
    is_dark: np.ndarray
    emission: Emission
    filled: bool
    outskirts: float

    @property
    def is_usable(self) -> np.ndarray:
        """The spectra that have data, and are not dark."""
        return np.isfinite(self.white) & ~self.is_dark


def _mask_negative_objects(white: np.ndarray, overview: Overview) -> np.ndarray:
    """Return the objects of the exposure that was subtracted, wings included."""
    values = white[np.isfinite(white)]
    median = np.median(values)
    depth = min(median, -overview.average_continuum(overview.median_spectrum)) - white
    scatter = max(overview.white_noise, float(robust.compute_rms(values - median)))
    distance = segments.compute_source_distance(
        depth / scatter, NEGATIVE_OBJECT_SIGMA, min_pixel_count=continuum.MIN_IMAGE_PIXEL_COUNT
    )
    return distance < 1


@dataclass(frozen=True, eq=False)
class _ContinuumDetection:
    """The ``distance`` from the continuum sources, and ``filled`` and ``outskirts`` for them."""

    distance: np.ndarray
    filled: bool = False
    outskirts: float = 0.0


def _detect_continuum(
    light: WhiteLight, overview: Overview, spectra: Spectra, inputs: Inputs
) -> _ContinuumDetection:
    white = light.values
    level = overview.average_continuum(overview.median_spectrum)
    sigma = overview.average_continuum(overview.noise)
    lower, median = np.quantile(white[np.isfinite(white)], [robust.LOWER_SIGMA_QUANTILE, 0.5])
    # In a subtracted field, blank sky is dark, and its lower half shows how uneven it is.
    has_light = overview.state == "present" or level + lower > overview.blank_threshold
    has_light |= not spectra.is_cube  # the level of a frame's blank rows is subtracted in any case
    unevenness = FLAT_FIELD_ERROR * light.sky_level if has_light else median - lower
    tolerance = max(unevenness, MIN_TOLERANCE_SIGMA * sigma)
    if spectra.is_cube:
        sources = continuum.find_image_sources(white, overview.white_noise, tolerance)
    else:
        sources = continuum.find_row_sources(
            white,
            overview.white_noise,
            tolerance,
            positions=inputs.positions,
            has_sky=overview.state == "present",
        )
    max_unevenness = max(CROWDED_FRACTION * abs(level), CROWDED_SIGMA * sigma, 2 * tolerance)
    fall = sources.fall / tolerance * FLAT_FIELD_ERROR
    is_filled = (
        not sources.has_blank_sky or sources.unevenness > max_unevenness or fall > FILLED_FRACTION
    )
    return _ContinuumDetection(
        sources.distance,
        filled=bool(overview.is_duplicated or (has_light and is_filled)),
        outskirts=fall * (fall > OUTSKIRTS_FRACTION),
    )


def _select_searched_rows(
    light: WhiteLight, overview: Overview, spectra: Spectra, inputs: Inputs
) -> np.ndarray:
    """Return the sky rows, and with ``is_sky="auto"`` also the rows that only a line has masked.

    Where there are few sky lines, the terms would otherwise fit much of that line.
    """
    assert inputs.is_sky is not None
    is_sky = inputs.is_sky.reshape(light.values.shape)
    if not inputs.is_sky_found:
        return is_sky
    return is_sky | (_detect_continuum(light, overview, spectra, inputs).distance > 0)


def detect_sources(spectra: Spectra, overview: Overview, inputs: Inputs) -> Detection:
    """Find the sources in one pass. If the sky spectra are known, seek only lines."""
    survey = survey_exposure(spectra, overview, inputs.throughput)
    light = correct_illumination(survey, overview, spectra.is_cube)
    if inputs.is_sky is not None:  # they may be darker than most objects; `fibres` checks them
        light = replace(light, is_dark=light.is_dark & ~inputs.is_sky.reshape(light.is_dark.shape))
    is_searched = np.isfinite(survey.white) & ~light.is_dark
    is_negative = np.zeros_like(is_searched)
    if inputs.is_sky is not None:
        is_searched &= _select_searched_rows(light, overview, spectra, inputs)
        continuum_detection = _ContinuumDetection(np.full(is_searched.shape, np.inf))
    else:
        if overview.is_nodded:
            is_negative = _mask_negative_objects(survey.colours[0], overview)
            light = replace(light, values=np.where(is_negative, np.nan, light.values))
        continuum_detection = _detect_continuum(light, overview, spectra, inputs)

    emission = find_emission(
        survey.planes,
        overview.windows,
        is_searched=is_searched,
        has_continuum=continuum_detection.distance == 0,
        false_alarm_rate=inputs.false_alarm_rate,
        n_threads=spectra.n_threads,
    )
    if inputs.lines is not None:
        emission = replace(emission, voxels=emission.voxels.compute_union(inputs.lines))
    mask = is_negative
    if inputs.is_sky is None:
        valid = np.isfinite(light.values)
        significance = emission.significance
        if not spectra.is_cube:
            significance = significance / max(ROW_LINE_RATIO * np.median(significance[valid]), 1)
        mask = mask | segments.mask_sources_and_lines(
            continuum_detection.distance, significance, valid
        )
    has_extended_gas = np.any(emission.coverage[overview.is_nebular] > FILLED_LINE_COVERAGE)
    shape = spectra.shape
    return Detection(
        white=survey.white.reshape(shape),
        colours=survey.colours.reshape(-1, *shape),
        throughput=replace(survey.throughput, values=survey.throughput.values.reshape(shape)),
        mask=mask.reshape(shape),
        is_dark=light.is_dark.reshape(shape),
        emission=emission,
        filled=continuum_detection.filled or bool(overview.state != "present" and has_extended_gas),
        outskirts=continuum_detection.outskirts,
    )
