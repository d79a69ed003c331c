"""Comparing the exposures of a field: their flux scales, weights, astrometry, and fitness."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..exceptions import CHECK, MINOR
from .exposure_summary import ExposureSummary
from .grid import StackGrid, join_names
from .photometry import FluxRatio, ReferenceImages, measure_flux_ratio, measure_offset

MIN_SIGNATURE_AGREEMENT = 0.98  # the fraction of equal signs, at which the noise is the same
MAX_RELATIVE_ERROR = 1 / 3  # of a flux ratio that counts as measured
MAX_ZERO_ERROR = 0.1  # of a flux ratio of zero, for it to show that the sources are absent
SCALE_SIGMA = 3  # from which a flux scale differs from that of the header
CLEAR_FRACTION = 0.95  # of the best transparency, which still counts as clear
MAX_NOISE_RATIO = 20  # beyond what the night or the exposure time can change; the unit differs
MAX_SKY_FRACTION = 0.02  # of the others' sky, in an exposure whose shutter was closed
MAX_DARK_NOISE_RATIO = 0.8  # of the others' noise, which a subtracted exposure exceeds
# Counts have a noise that grows with the exposure time, by a power between 0 and 0.5. Calibrated
# flux has one that falls, by a power between -1 and -0.5.
MIN_COUNT_NOISE_POWER = -0.25
MAX_OFFSET = 1.0  # pixels, along their longer side
NOTED_SCALE_RATIO = 1.25


@dataclass(frozen=True, eq=False, kw_only=True)
class ExposureComparison:
    """One value for each exposure. See `~skyaffiliate.joint.JointResult.exposures`."""

    flux_scale: np.ndarray
    flux_scale_error: np.ndarray
    weight: np.ndarray
    offset: np.ndarray
    exclusion_reasons: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def is_used(self) -> np.ndarray:
        """Which exposures go into the stack."""
        return np.array([not reason for reason in self.exclusion_reasons])


def _find_repeats(summaries: Sequence[ExposureSummary], names: Sequence[str]) -> list[str]:
    """Return why each exposure is left out for having the noise of an earlier one, or ``""``."""
    signs = np.array([summary.signature for summary in summaries], np.float32)
    agreement = (1 + signs @ signs.T / np.abs(signs).sum(axis=1).clip(1)) / 2
    is_repeat = np.tril(agreement > MIN_SIGNATURE_AGREEMENT, -1)
    return [f"it repeats {names[row.argmax()]}" if row.any() else "" for row in is_repeat]


def _infer_time_scales(summaries: Sequence[ExposureSummary], noise: np.ndarray) -> np.ndarray:
    """Return the ratio of exposure times where data without a unit behave as counts, else 1."""
    time_ratios = np.array([summary.unapplied_time_ratio for summary in summaries])
    with np.errstate(divide="ignore", invalid="ignore"):
        power = np.log(noise / noise[0]) / np.log(time_ratios)
    return np.where(power > MIN_COUNT_NOISE_POWER, time_ratios, 1.0)


def _measure_sources(
    summaries: Sequence[ExposureSummary], indices: list[int], grid: StackGrid
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each exposure's flux ratio, its error, and its (y, x) offset; NaN if unknown.

    The first reference is the exposure with the most significant sources. Each one that has been
    measured joins it, which carries the scale across a mosaic.
    """
    ratios = [FluxRatio()] * len(summaries)
    offsets = np.full((len(summaries), 2), np.nan)
    first, *pending = sorted(indices, key=lambda index: -summaries[index].source_significance)
    reference = ReferenceImages((len(summaries[first].bands.flux), *grid.shape))
    reference.add(summaries[first].bands, 1)
    measured_count = -1
    measured: list[int] = []
    while len(measured) > measured_count:
        measured_count = len(measured)
        for index in [index for index in pending if index not in measured]:
            images = summaries[index].bands
            reference_images = reference.cut_box(images.box)
            offsets[index] = measure_offset(images, reference_images)
            if np.hypot(*offsets[index]) > MAX_OFFSET:
                images = images.shift(offsets[index])
            ratios[index] = ratio = measure_flux_ratio(images, reference_images)
            if ratio.error < MAX_RELATIVE_ERROR * ratio.value:
                reference.add(images, ratio.value)
                measured.append(index)
    if measured:
        ratios[first] = FluxRatio(1, min(ratios[i].error / ratios[i].value for i in measured))
    if np.isfinite(offsets).any():
        offsets[first] = 0
    values, errors = np.transpose(ratios)
    return values, errors, offsets


def _flag_dark_exposures(levels: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Return the exposures that lack both the others' sky, and its photon noise."""
    has_sky = levels > MAX_SKY_FRACTION * levels.max()
    if not has_sky.any():
        return has_sky
    return ~has_sky & (noise < MAX_DARK_NOISE_RATIO * np.median(noise[has_sky]))


def _flag_common_unit(noise: np.ndarray, is_used: np.ndarray) -> np.ndarray:
    """Return the largest group of exposures with comparable noise; in a tie, the first one's."""
    is_comparable = np.abs(np.log(noise[:, None] / noise)) < np.log(MAX_NOISE_RATIO)
    is_comparable &= is_used & is_used[:, None]
    return is_comparable[is_comparable.sum(axis=1).argmax()]


def _scale_to_clear_exposures(
    ratios: np.ndarray, relative_errors: np.ndarray, is_candidate: np.ndarray
) -> np.ndarray:
    """Return ``ratios`` over those of the clearest candidates; 1 where they may be equal."""
    best = np.max((ratios * (1 - 2 * relative_errors))[is_candidate])
    is_clear = is_candidate & (ratios * (1 + 2 * relative_errors) >= CLEAR_FRACTION * best)
    level = np.average(ratios[is_clear], weights=relative_errors[is_clear] ** -2)
    logarithm = np.log(ratios / level)
    with np.errstate(divide="ignore"):
        shrinkage = (1 - np.square(SCALE_SIGMA * relative_errors / logarithm)).clip(0)
    return np.exp(shrinkage * logarithm)


def _compute_offset_sizes(offsets: np.ndarray, grid: StackGrid) -> np.ndarray:
    """Return the arcseconds from the exposure that agrees best with all others; NaN if unknown."""
    offsets = offsets * grid.pixel_sizes
    distances = np.linalg.norm(offsets[:, None] - offsets, axis=-1)
    total = np.where(np.isfinite(offsets[:, 0]), np.nansum(distances, axis=1), np.inf)
    return distances[total.argmin()]


def _build_notes(
    names: Sequence[str],
    grid: StackGrid,
    *,
    reasons: list[str],
    scales: np.ndarray,
    offsets: np.ndarray,
    lacks_sources: np.ndarray,
) -> tuple[str, ...]:
    notes = [
        f"{CHECK}{name} is left out of the stack, since {reason}."
        for name, reason in zip(names, reasons, strict=True)
        if reason
    ]
    if (is_offset := offsets > MAX_OFFSET * grid.pixel_sizes.max()).any():
        notes.append(
            f"{CHECK}The sources in {join_names(names, is_offset)} lie up to "
            f"{np.nanmax(offsets):.2g} arcsec from those in the other exposures. The stack takes "
            "each WCS as it is, so align them first."
        )
    if lacks_sources.any():
        notes.append(
            f"{CHECK}The sources of another exposure do not show in "
            f"{join_names(names, lacks_sources)}. Is there cloud, or is a WCS wrong?"
        )
    if (is_scaled := np.abs(np.log(scales)) > np.log(NOTED_SCALE_RATIO)).any():
        notes.append(
            f"{MINOR}The sources in {join_names(names, is_scaled)} have "
            f"{', '.join(f'{scale:.3g}' for scale in scales[is_scaled])} of their flux in the "
            "clear exposures. The stack scales and weights them accordingly."
        )
    return tuple(notes)


def compare_exposures(
    summaries: Sequence[ExposureSummary], names: Sequence[str], grid: StackGrid
) -> ExposureComparison:
    """Decide which exposures go into the stack, on which flux scale, and with which weight."""
    reasons = _find_repeats(summaries, names)
    noise = np.array([summary.noise for summary in summaries])
    time_scales = _infer_time_scales(summaries, noise)
    noise /= time_scales
    indices = [index for index, reason in enumerate(reasons) if not reason]
    ratios, errors, offsets = _measure_sources(summaries, indices, grid)
    ratios, errors = ratios / time_scales, errors / time_scales
    is_measured = errors < MAX_RELATIVE_ERROR * ratios

    # Sources that only one exposure shows may be its own defects.
    expected_ratio = np.median(ratios[is_measured]) if is_measured.any() else 1
    lacks_sources = ~is_measured & (errors < MAX_ZERO_ERROR * expected_ratio)
    levels = np.array([summary.level for summary in summaries]) / time_scales
    is_empty = (lacks_sources & is_measured.any()) | (
        _flag_dark_exposures(levels, noise) & ~is_measured
    )
    for index in np.flatnonzero(is_empty):
        reasons[index] = reasons[index] or "it holds no signal"
    has_common_unit = _flag_common_unit(noise, np.array([not reason for reason in reasons]))
    is_calibrated = is_measured & (is_measured & has_common_unit).any()
    for index in np.flatnonzero(~has_common_unit & ~is_calibrated):
        ratio = noise[index] / np.median(noise[has_common_unit])
        reason = f"its noise is {ratio:.2g} times the others', and no source gives its flux scale"
        reasons[index] = reasons[index] or reason
    is_used = np.array([not reason for reason in reasons])

    scales, relative_errors = np.ones(len(names)), np.full(len(names), np.nan)
    if is_calibrated.any():
        relative_errors[is_calibrated] = errors[is_calibrated] / ratios[is_calibrated]
        scales[is_calibrated] = _scale_to_clear_exposures(
            ratios[is_calibrated], relative_errors[is_calibrated], has_common_unit[is_calibrated]
        )
    weights = np.where(is_used, np.square(scales / noise), 0)
    offset_sizes = _compute_offset_sizes(offsets, grid)
    return ExposureComparison(
        flux_scale=np.where(is_used, scales * time_scales, np.nan),
        flux_scale_error=relative_errors * scales * time_scales,
        weight=weights / weights.sum(),
        offset=offset_sizes,
        exclusion_reasons=tuple(reasons),
        notes=_build_notes(
            names,
            grid,
            reasons=reasons,
            scales=scales,
            offsets=offset_sizes,
            lacks_sources=lacks_sources & is_used,
        ),
    )
