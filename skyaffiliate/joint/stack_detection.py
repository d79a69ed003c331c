"""The sources that the stack of all exposures shows, and the way back to each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from ..core.memmaps import copy_to_memmap
from ..core.spectra import Spectra
from ..numerics.voxels import Voxels
from ..sky.windows import Windows
from ..sources import Inputs, continuum, segments, wings
from ..sources.outskirts import describe_outskirts
from ..sources.search import Emission, find_emission
from ..sources.survey import LinePlanes
from .comparison import ExposureComparison, compare_exposures
from .detection_images import WhiteLight, stack_line_planes, stack_white_light
from .exposure_summary import ExposureSummary, assign_planes
from .grid import StackGrid
from .superflat import Superflat, coadd_images, fit_superflat

COHERENT_FRACTION = 0.15  # of a plane's sigma, which may be the sky's and not average down
LINE_WING_RADII = 1.0  # a nebula at the limit of detection shows only its core
CELLS_PER_DETECTION = 15  # that a faint line masks with those wings, in every exposure
MIN_TOLERANCE = 0.1  # of the white light's noise, by which blank sky may be uneven


@dataclass(frozen=True, eq=False, kw_only=True)
class StackDetection:
    """What all exposures show together.

    Attributes
    ----------
    grid : StackGrid
    comparison : ExposureComparison
    mask : ndarray of bool
        The sources, on the grid.
    lines : Voxels
        The samples of the grid that lie on source lines.
    superflat : Superflat
        Its scales bring it to each exposure's own flux scale.
    notes : tuple of str
    """

    grid: StackGrid
    comparison: ExposureComparison
    mask: np.ndarray
    lines: Voxels
    superflat: Superflat
    notes: tuple[str, ...]

    def add_stack_inputs(self, index: int, spectra: Spectra, inputs: Inputs) -> Inputs:
        """Return the inputs of the exposure ``index``, with what the stack has shown."""
        pixels = self.grid.find_nearest_pixels(spectra)
        planes = assign_planes(self.grid, self.grid.convert_wavelengths(spectra))
        lines = Voxels(self.lines.coarse, self.lines.cell[pixels], planes)
        factor = np.median(self.grid.compute_flux_factor(spectra))
        pattern = self.superflat.pattern * (self.superflat.scales[index] / factor)
        return replace(
            inputs,
            stack_mask=self.mask.flat[pixels].reshape(spectra.shape),
            lines=lines if inputs.lines is None else inputs.lines.compute_union(lines),
            superflat=pattern.astype(np.float32) if pattern.any() else None,
        )


def _find_stack_emission(
    summaries: Sequence[ExposureSummary],
    grid: StackGrid,
    false_alarm_rate: float,
    n_threads: int | None,
) -> Emission:
    source_fraction, count = coadd_images(
        summaries,
        lambda i: (~summaries[i].blank, np.isfinite(summaries[i].colours[0])),
        grid.shape[0] * grid.shape[1],
    )
    planes = stack_line_planes(summaries, grid)
    index = np.arange(len(planes))
    return find_emission(
        LinePlanes(planes, np.full(len(planes), COHERENT_FRACTION)),
        Windows(index, index),
        is_searched=count.reshape(grid.shape) > 0,
        has_continuum=source_fraction.reshape(grid.shape) > 0.5,
        false_alarm_rate=false_alarm_rate / CELLS_PER_DETECTION,
        n_threads=n_threads,
    )


def _extrapolate_mask(mask: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Return ``mask``, continued from the nearest known pixel into the others."""
    nearest = ndimage.distance_transform_edt(~is_known, return_distances=False, return_indices=True)
    return mask[tuple(nearest)]


def _mask_sources(
    white: WhiteLight, emission: Emission, sky_level: float
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return the sources with their wings, and a warning if their light reaches the edge."""
    is_covered, is_deep = np.isfinite(white.destriped), np.isfinite(white.diffuse)
    tolerance = max(np.hypot(*white.flat_field_error), MIN_TOLERANCE * white.noise)
    sources = continuum.find_image_sources(white.destriped, white.noise, tolerance)
    mask = segments.mask_sources_and_lines(
        sources.distance, emission.significance, is_covered, LINE_WING_RADII
    )
    blank, notes = is_deep & ~mask, []
    if wings.can_grow_mask(blank):
        grown = wings.grow_mask(white.diffuse, blank, *white.flat_field_error)
        mask |= _extrapolate_mask(blank & ~grown.blank, is_deep)
        if sky_level > 0 and grown.fall > continuum.MAX_LOST_FRACTION * grown.brightness:
            notes.append(describe_outskirts("edge of the stack", grown.fall / sky_level))
    return mask & is_covered, tuple(notes)


def detect_stack_sources(
    summaries: Sequence[ExposureSummary],
    names: Sequence[str],
    grid: StackGrid,
    *,
    false_alarm_rate: float,
    n_threads: int | None,
) -> StackDetection:
    """Compare the exposures, and search the stack of those that are fit for it."""
    comparison = compare_exposures(summaries, names, grid)
    indices = np.flatnonzero(comparison.is_used)
    summaries = [
        copy_to_memmap(summaries[int(i)].apply_flux_scale(comparison.flux_scale[i]))
        for i in indices
    ]
    emission = _find_stack_emission(summaries, grid, false_alarm_rate, n_threads)

    # A line that one exposure does not show passes there for throughput, and so for a flat.
    is_line_free = segments.compute_source_distance(emission.significance, 1).ravel() > 1
    summaries = [
        replace(x, blank=copy_to_memmap(x.blank & is_line_free[x.pixels].reshape(x.blank.shape)))
        for x in summaries
    ]
    superflat = fit_superflat(summaries, is_line_free.size)
    white = stack_white_light(summaries, superflat, grid)
    mask, notes = _mask_sources(white, emission, float(np.mean([x.level for x in summaries])))
    scales = np.zeros(len(names))
    scales[indices] = superflat.scales * comparison.flux_scale[indices]
    return StackDetection(
        grid=grid,
        comparison=comparison,
        mask=mask,
        lines=emission.voxels,
        superflat=superflat._replace(scales=scales),
        notes=(*comparison.notes, *notes),
    )
