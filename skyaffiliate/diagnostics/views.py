"""Small parts of a result, computed without making the whole cleaned cube."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage

from ..exceptions import SkySubtractionError
from ..numerics import robust
from ..numerics.arrays import subsample
from ..subtractors import SkyResult

SHARED_SKY_SAMPLE_SIZE = 100  # spectra whose median is the sky that all share
MIN_APERTURE_RADIUS = 0.5  # spaxels; includes the central one


@dataclass(frozen=True, eq=False)
class View:
    """Some spectra on one grid, as (spectra, channels) in the data's unit.

    ``before`` lacks only the sky that all spectra share, so that it shows what the method adds.
    """

    wavelength: np.ndarray
    before: np.ndarray
    after: np.ndarray
    sky: np.ndarray
    noise: np.ndarray
    has_sky_lines: bool

    def get_flux(self, stage: str) -> np.ndarray:
        """Return the spectra at a ``stage``."""
        if stage not in ("before", "after"):
            raise SkySubtractionError(f"stage must be 'before' or 'after'; got {stage!r}.")
        return self.before if stage == "before" else self.after

    def get_title(self, stage: str) -> str:
        """Return a title for a ``stage``."""
        if stage == "after":
            return "Cleaned"
        return "One sky for all" if self.has_sky_lines else "Input"


def _compute_shared_sky(result: SkyResult) -> np.ndarray:
    index = subsample(np.arange(result.source_mask.size), SHARED_SKY_SAMPLE_SIZE)
    return robust.compute_median(result._subtraction.read_sky(index))


def read_view(result: SkyResult, index: np.ndarray) -> View:
    """Return the spectra ``index``, ascending, before and after the subtraction."""
    spectra, overview = result._field.spectra, result._field.overview
    scale = np.float64(result._field.native.encoding.scale)
    flux, sky = spectra.flux(index), result._subtraction.read_sky(index)
    noise = np.broadcast_to(overview.get_noise(spectra.variance(index)), flux.shape)
    return View(
        wavelength=spectra.wavelength,
        before=(flux - _compute_shared_sky(result) * overview.has_sky_lines) * scale,
        after=(flux - sky) * scale,
        sky=sky * scale,
        noise=noise * scale,
        has_sky_lines=overview.has_sky_lines,
    )


def select_blank_spectra(result: SkyResult, max_count: int) -> np.ndarray:
    """Return some spectra without sources, or any where there are none. None is a rejected one."""
    rejected = list(result._field.sources.rejected)
    index = np.setdiff1d(np.flatnonzero(~result.source_mask), rejected)
    return subsample(index if index.size else np.arange(result.source_mask.size), max_count, 4)


def _find_faint_position(result: SkyResult, radius: float) -> Any:
    """Return the faintest object of a frame, or the spaxel that is farthest from any source."""
    mask, white_light = result.source_mask, compute_white_light(result)
    if mask.ndim == 1:
        is_candidate = (mask | ~mask.any()) & np.isfinite(white_light)
        return np.argmin(np.where(is_candidate, white_light, np.inf))
    is_allowed = np.isfinite(white_light) & (~mask | mask.all())
    clearance = ndimage.distance_transform_edt(np.pad(is_allowed, 1))[1:-1, 1:-1]
    score = clearance
    if mask.all():
        score = np.where(clearance >= min(radius + 1, clearance.max()), -white_light, -np.inf)
    return np.unravel_index(np.argmax(score), mask.shape)


def select_aperture(result: SkyResult, where: Any, radius: float) -> np.ndarray:
    """Return the spectrum ``where``, or the spaxels around (y, x); by default a faint one."""
    shape = result.source_mask.shape
    position = np.atleast_1d(_find_faint_position(result, radius) if where is None else where)
    if position.shape != (len(shape),) or np.any(position < 0) or np.any(position >= shape):
        raise SkySubtractionError(f"{where!r} is not a position in a field of shape {shape}.")
    if len(shape) == 1:
        return position.astype(int)
    y, x = np.indices(shape)
    distance = np.hypot(y - position[0], x - position[1])
    return np.flatnonzero(distance <= max(radius, MIN_APERTURE_RADIUS))


def compute_white_light(result: SkyResult) -> np.ndarray:
    """Return the mean flux of each spectrum, less that of the sky."""
    field, overview = result._field, result._field.overview
    weights = overview.continuum_weights / overview.continuum_weights.sum()
    if field.detection and field.spectra.is_cube:
        offset = weights @ (overview.median_spectrum - _compute_shared_sky(result))
        return (field.detection.white + offset) * np.float64(field.native.encoding.scale)
    return robust.compute_mean(
        read_view(result, np.arange(field.native.n_spectra)).after.T, weights
    )


def find_worst_position(result: SkyResult) -> list[int]:
    """Return the (y, x), or the index alone, of the spectrum with the largest residual."""
    index = np.argmax(np.nan_to_num(np.asarray(result.assessment.quality["residual"])))
    return [int(value) for value in np.unravel_index(index, result.source_mask.shape)]
