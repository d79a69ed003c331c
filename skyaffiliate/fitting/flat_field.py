"""The flat-field errors of a cube's continuum that the sky lines do not predict.

They are estimated in a few broad-band *colour* images, of which the first is white light.
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ..core import memmaps, parallel
from ..core.estimate import Table
from ..numerics import robust
from ..numerics.stripes import MIN_IMAGE_SIZE, SLICES_PER_GROUP, Slices, convolve_normalized
from ..sources import wings
from ..sources.continuum import MAX_LOST_FRACTION
from ..sources.outskirts import describe_outskirts
from ..sources.survey import build_colour_basis
from .field import Field
from .spatial_smoothing import MAX_PANEL_SIZE

MAX_DIRECTION_COUNT = 2  # of stripes, as in a sum of exposures at two position angles
DIFFUSE_SCALE = 4  # Gaussian sigma in spaxels, above which structure may be diffuse light
OUTLIER_SIGMA = 4  # at which an image is clipped in a regression
SLOPE_MARGIN_SIGMA = 2  # by which a regression slope is shrunk, so that noise gives none
SKY_SLOPE_ERROR = 2e-3  # of the sky: the slope that its lines can leave across the field
INSTRUMENTAL_STRIPE_RMS = 5e-3  # of the sky; fainter stripes are mostly noise of the throughput


@dataclass(frozen=True, eq=False)
class FlatFieldCorrection:
    """The result of `correct_flat_field`.

    Attributes
    ----------
    pattern : Table
        The stripes, and the superflat if there is one.
    blank : ndarray of int
        The spaxels without diffuse light.
    colours : ndarray, (colours, ny, nx)
        The residual continuum before the stripes and the superflat are subtracted.
    warnings : tuple of str
    """

    pattern: Table
    blank: np.ndarray
    colours: np.ndarray
    warnings: tuple[str, ...]


class StripeImages(NamedTuple):
    """The (images, ny, nx) stripes, and the rms of one slice's level in the first image."""

    images: np.ndarray
    slice_rms: float


def _compute_model_colours(field: Field, sky: Table) -> np.ndarray:
    """Return the (colours, ny, nx) images of ``sky`` minus the median spectrum."""
    filters = build_colour_basis(field.overview).filters
    model = sky.map_channels(lambda curves: curves @ filters.T)()
    model -= filters @ field.overview.median_spectrum
    return memmaps.move_to_memmap(
        model.T.reshape(-1, *field.spectra.shape), field.spectra.n_spectra
    )


def measure_residual_colours(field: Field, sky: Table) -> np.ndarray:
    """Return the (colours, ny, nx) images of the data minus ``sky``."""
    assert field.detection is not None
    return field.detection.colours - _compute_model_colours(field, sky)


def _count_image_threads(shape: tuple[int, ...], n_threads: int | None) -> int | None:
    """Return the number of threads over images: 1 in a mosaic, whose panels run in parallel."""
    return n_threads if max(shape) <= MAX_PANEL_SIZE else 1


def estimate_stripes(
    images: np.ndarray, blank: np.ndarray, n_threads: int | None = 1
) -> StripeImages:
    """Return the stripes that the ``blank`` spaxels predict; the first image gives the slices."""
    stripes = memmaps.allocate_maps(images.shape, np.float32, blank.size)
    image_threads = _count_image_threads(blank.shape, n_threads)
    axis_slices = []
    for length in blank.shape:
        edges = np.linspace(0, length, -(-length // MAX_PANEL_SIZE) + 1).astype(int)
        axis_slices.append([slice(start, stop) for start, stop in pairwise(edges)])

    def fit_panel(panel: tuple[slice, ...]) -> float:
        slice_rms = 0.0
        for _ in range(MAX_DIRECTION_COUNT):
            residuals = images[:, *panel] - stripes[:, *panel]
            slices = Slices.find(residuals[0], blank[panel])
            if slices is None:
                break
            predict = partial(slices.predict_stripes, valid=blank[panel])
            predictions = list(parallel.map_in_threads(predict, list(residuals), image_threads))
            stripes[:, *panel] += [prediction.image for prediction in predictions]
            slice_rms = max(slice_rms, predictions[0].slice_rms)
        return slice_rms

    slice_rms = max(parallel.map_in_threads(fit_panel, list(product(*axis_slices)), n_threads))
    return StripeImages(stripes, slice_rms)


def _compute_roughness(image: np.ndarray) -> np.ndarray:
    """Return the mixed second difference, which removes smooth light and axis-aligned stripes."""
    return ndimage.correlate(image, np.outer([-1, 2, -1], [-1, 2, -1]) / 16, mode="reflect")


def _estimate_overcorrection(
    residual: np.ndarray, *, model: np.ndarray, blank: np.ndarray, n_threads: int | None
) -> np.ndarray:
    """Return the part of ``residual`` that is the spaxel-to-spaxel scatter of the sky ``model``.

    The model scales the continuum with the sky lines by the factor that holds for whole slices,
    which can be too large for single spaxels. The roughness of ``residual`` is regressed on that
    of ``model``, and the slope is limited to [-1, 0].
    """
    interior = ndimage.binary_erosion(blank, np.ones((3, 3)))
    model_roughness = _compute_roughness(model)[interior].astype(float)
    if model_roughness.size < MIN_IMAGE_SIZE**2 or not model_roughness.any():
        return np.zeros_like(model)
    roughness = _compute_roughness(np.nan_to_num(residual))[interior]
    scatter = robust.compute_rms(roughness)
    roughness = roughness.clip(-OUTLIER_SIGMA * scatter, OUTLIER_SIGMA * scatter)
    slope = model_roughness @ roughness / (model_roughness @ model_roughness)
    slope_error = scatter / np.linalg.norm(model_roughness)
    slope = np.clip(slope + SLOPE_MARGIN_SIGMA * slope_error, -1, 0)
    if not slope:
        return np.zeros_like(model)
    valid = np.isfinite(residual)
    high_pass = model - convolve_normalized(model, valid, DIFFUSE_SCALE)[0]
    return slope * (high_pass - estimate_stripes(high_pass[None], valid, n_threads).images[0])


def _estimate_stripes_under_sources(
    images: np.ndarray, unmasked: np.ndarray, blank: np.ndarray
) -> np.ndarray:
    """Return the stripes, if the ``unmasked`` spaxels that are not ``blank`` hold diffuse light.

    Under that light, a slice can only be compared with its neighbours, in a high-pass image.
    """
    stripes = estimate_stripes(images, blank).images
    high_pass = np.array(
        [
            residual - convolve_normalized(residual, unmasked, DIFFUSE_SCALE)[0]
            for residual in images - stripes
        ]
    )
    is_covered = ~ndimage.binary_dilation(blank)
    return stripes + estimate_stripes(high_pass, unmasked).images * is_covered


def estimate_flat_field_error(level: float, slice_rms: float) -> np.ndarray:
    """Return ``slope`` and ``bands`` of `wings.grow_mask`, for a sky ``level``."""
    # Faint stripes are independent between slices, so they average down over a group of slices.
    relative_rms = slice_rms / (INSTRUMENTAL_STRIPE_RMS * level + 1e-30)
    correlated_fraction = np.clip(relative_rms, SLICES_PER_GROUP**-0.5, 1)
    return np.array([SKY_SLOPE_ERROR * level, correlated_fraction * slice_rms])


def _check_edge_gradient(field: Field, grown: wings.Wings, level: float) -> tuple[str, ...]:
    """Return a warning if a source's light still falls at the edge of the field."""
    assert field.detection is not None
    is_known = field.inputs.source_mask is not None or field.detection.outskirts
    is_significant = level > 0 and grown.fall > MAX_LOST_FRACTION * grown.brightness
    if field.is_fitted_exposure and is_significant and not is_known:
        return (describe_outskirts("edge of the field", grown.fall / level),)
    return ()


def correct_flat_field(field: Field, sky: Table) -> FlatFieldCorrection:
    """Estimate the continuum pattern that ``sky`` leaves, and mask the sources' faint wings.

    In each colour image, ``pattern = overcorrection + superflat + stripes``.
    """
    assert field.detection is not None
    overview = field.overview
    spectra = field.spectra
    model = _compute_model_colours(field, sky)
    residuals = memmaps.move_to_memmap(field.detection.colours - model, spectra.n_spectra)
    # What a dark spaxel lacks is no error of the flat field, and must not spread to its neighbours.
    is_dark = field.detection.is_dark
    model[:, is_dark] = 0
    residuals[:, is_dark] = np.nan
    blank = np.zeros(spectra.shape, bool)
    blank.flat[field.sources.sky_index] = True
    blank &= np.isfinite(residuals[0])
    pattern = memmaps.allocate_maps(residuals.shape, np.float32, spectra.n_spectra)

    def store_overcorrection(colour: int) -> None:
        pattern[colour] = _estimate_overcorrection(
            residuals[colour], model=model[colour], blank=blank, n_threads=spectra.n_threads
        )

    image_threads = _count_image_threads(spectra.shape, spectra.n_threads)
    list(parallel.map_in_threads(store_overcorrection, range(len(residuals)), image_threads))
    residual_colours = memmaps.move_to_memmap(residuals - pattern, spectra.n_spectra)
    if field.inputs.superflat is not None:
        pattern += field.inputs.superflat
    residuals -= pattern

    stripes, slice_rms = estimate_stripes(residuals, blank, spectra.n_threads)
    warnings: tuple[str, ...] = ()
    if not field.sources.declared and wings.can_grow_mask(blank):
        level = overview.average_continuum(overview.median_spectrum) * (overview.state == "present")
        # The smooth part of the stripes may be diffuse light, so it stays in the searched image.
        narrow_stripes = stripes[0] - ndimage.gaussian_filter(stripes[0], DIFFUSE_SCALE)
        errors = estimate_flat_field_error(level, slice_rms)
        grown = wings.grow_mask(residuals[0] - narrow_stripes, blank, *errors)
        if slice_rms and (grown.blank != blank).any():
            stripes = _estimate_stripes_under_sources(residuals, blank, grown.blank)
        blank = grown.blank
        warnings = _check_edge_gradient(field, grown, level)
    pattern += stripes
    pattern[:, is_dark] = 0
    colour_spectra = build_colour_basis(overview).spectra
    return FlatFieldCorrection(
        pattern=Table(pattern.reshape(len(pattern), -1).T, colour_spectra),
        blank=np.flatnonzero(blank),
        colours=residual_colours,
        warnings=warnings,
    )
