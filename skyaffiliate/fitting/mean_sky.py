"""The mean sky spectrum: cross-fitted in space, and separated from shared source light."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from scipy import ndimage

from ..core.blocks import Block
from ..core.estimate import Table
from ..exceptions import CHECK
from ..numerics import robust
from ..numerics.arrays import subsample
from ..numerics.continuum import BlockContinuum
from ..numerics.denoise import apply_wiener_filter
from ..sky.statistics import Overview
from .field import BlockReader, Field
from .pipeline_residuals import estimate_pipeline_residuals
from .tiling import Tiling, build_image_tiling, build_row_tiling, build_single_tile

MAX_SPECTRUM_COUNT = 20_000  # their mean has 0.007 of the noise of one spectrum
PILOT_SPECTRUM_COUNT = 160  # from which the median and the scatter of the residuals are estimated
MIN_PILOT_SPECTRUM_COUNT = 5  # the scatter of fewer is unreliable, so the noise is used alone
RUN_LENGTH = 16  # adjacent spectra that are sampled together, which is faster to read
OUTLIER_SIGMA = 4  # the robust weight falls from here, and is a half at 5.7 sigma
CONTINUUM_TOLERANCE = 4  # sigma, beyond which the continuum filter ignores a block

CONTINUUM_LINE_WIDTHS = 1.5  # on either side of a source's line, from which its sky is interpolated
EDGE_SIGMA = 3  # by which those channels may differ from the one at the line's edge

SLOPE_RIDGE = 0.003  # squared field widths; keeps a plane stable if the tiles lie on a line
NULL_POWER_MEDIAN = 0.7  # median over mean of a chi-square with the 2 degrees of a plane's slope
GRADIENT_THRESHOLD = 3  # power over that of the noise, at which a gradient begins to count
MAX_GRADIENT = 0.02  # of a line's flux; a larger gradient may be a source's, and is downweighted


def is_all_sky(field: Field) -> bool:
    """Return whether all the light of the blank spectra is sky, their continuum included."""
    return (
        field.sources.declared
        or field.overview.state == "present"
        or (field.overview.is_nodded and not field.sources.filled)
    )


def _measure_edge_level(spectra: np.ndarray, error: np.ndarray, channels: np.ndarray) -> np.ndarray:
    """Return the mean of the ``channels`` that agree with the first, and so hold no sky line."""
    channels = channels.clip(0, error.size - 1)
    values = spectra[:, channels]
    scores = (values - values[:, :1]) / (EDGE_SIGMA * error[channels])
    return np.average(
        values, axis=1, weights=robust.compute_robust_weights(scores.astype(float) ** 2)
    )


def _interpolate_source_lines(
    level: np.ndarray, error: np.ndarray, overview: Overview
) -> np.ndarray:
    """Return ``level`` with a straight line and the catalogue's airglow under each source line."""
    sky = np.atleast_2d(level).copy()
    distance = np.arange(round(CONTINUUM_LINE_WIDTHS * overview.line_width) + 1)
    for (line,) in ndimage.find_objects(ndimage.label(overview.source_lines.mask)[0]):
        blue = _measure_edge_level(sky, error, line.start - distance)
        red = _measure_edge_level(sky, error, line.stop - 1 + distance)
        # A higher edge is more likely on a sky line, or on the source's wing, than on a slope.
        ceiling = np.minimum(blue, red) + error[line].mean()
        first, last = np.minimum([blue, red], ceiling)
        continuum = np.linspace(first, last, line.stop - line.start, axis=1)
        sky[:, line] = continuum + overview.source_lines.airglow[line]
    return sky.reshape(level.shape)


def extract_sky(field: Field, level: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Return the part of ``level``, one or more means of sky spectra, that may be subtracted.

    Once a pipeline has removed the sky, a smooth level may be diffuse source light, and is kept.
    """
    if field.overview.state == "present":
        return _interpolate_source_lines(level, error, field.overview)
    if is_all_sky(field) and not field.inputs.lines_only:
        return level
    has_blank = not (field.sources.filled or field.inputs.lines_only)
    sky = estimate_pipeline_residuals(
        np.atleast_2d(level), error, field.overview, field.protected(), has_blank
    )
    return sky.reshape(level.shape).astype(np.float32)


def denoise_mean_sky(
    field: Field, level: np.ndarray, error: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return ``model + wiener(level - model)`` for the catalogue's model, and its error."""
    # In a cube, the catalogue's strengths come from all spaxels, and so from faint sources too.
    model = field.overview.catalogue_model * (not field.spectra.is_cube)
    residual, residual_error = apply_wiener_filter(
        (level - model).astype(np.float32), error, field.overview.line_width
    )
    return (residual + model).astype(np.float32), residual_error


def check_unsubtracted_continuum(
    field: Field, mean: np.ndarray, sky: np.ndarray
) -> tuple[str, ...]:
    """Return a warning if the blank spectra's ``mean`` has a continuum that ``sky`` lacks."""
    if is_all_sky(field) or field.sources.filled or field.inputs.lines_only:
        return ()
    if field.overview.average_continuum(mean - sky) > field.overview.blank_threshold:
        return (
            f"{CHECK}The blank spaxels share a smooth level that was not shown to be sky, so it "
            "was kept. If it is sky, give sky_state='present' (--sky-state present).",
        )
    return ()


def _apply_robust_weights(residuals: np.ndarray, limit: np.ndarray) -> np.ndarray:
    """Multiply ``residuals`` by their robust weights in place, and return the weights.

    The weight is 1 up to each channel's ``limit``, so it is computed only beyond. It is 0 for a
    missing sample.
    """
    magnitude = np.abs(residuals)
    is_inlier = magnitude <= limit
    is_outlier = magnitude > limit
    weights = is_inlier.astype(np.float32)
    # A flat search in memory order is several times faster than `numpy.nonzero`.
    order: Literal["C", "F"] = "F" if is_outlier.flags.f_contiguous else "C"
    flat_index = np.flatnonzero(is_outlier.ravel(order))
    rows, channels = np.unravel_index(flat_index, residuals.shape, order=order)
    outliers = residuals[rows, channels].astype(float)
    outlier_weights = robust.compute_robust_weights(np.square(outliers / limit[channels]))
    np.copyto(residuals, 0, where=~is_inlier)
    weights[rows, channels] = outlier_weights
    residuals[rows, channels] = outlier_weights * outliers
    return weights


@dataclass(frozen=True, eq=False)
class _TileSums:
    """The (tiles, channels) sums of the residuals in the ``tiles``, and of their weights."""

    tiles: np.ndarray
    total: np.ndarray
    count: np.ndarray


@dataclass(frozen=True, eq=False)
class _ResidualReader:
    """Reads blank spectra minus their sky.

    Attributes
    ----------
    reader : BlockReader
    index : ndarray of int
        The spectra to read, in ascending order.
    sky : Table
        One row for each of ``index``.
    continuum : BlockContinuum or None
        If given, outliers are defined relative to each residual's continuum.
    tile_index : ndarray of int
        The tile of every spectrum of the field.
    """

    reader: BlockReader
    index: np.ndarray
    sky: Table
    continuum: BlockContinuum | None
    tile_index: np.ndarray

    def read_residuals(self, block: Block) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the residuals without their continuum, and that continuum, if any is fitted."""
        residuals = self.reader.read_without_lines(block)
        residuals -= self.sky(np.searchsorted(self.index, block.index))
        if self.continuum is None:
            return residuals, None
        continuum = self.continuum(residuals)
        return residuals - continuum, continuum

    def sum_tiles(self, block: Block, *, centre: np.ndarray, limit: np.ndarray) -> _TileSums:
        """Sum the residuals about ``centre`` in each tile, with robust weights beyond ``limit``."""
        residuals, continuum = self.read_residuals(block)
        residuals -= centre
        weights = _apply_robust_weights(residuals, limit)
        tiles, local_index = np.unique(self.tile_index[block.index], return_inverse=True)
        membership = (local_index == np.arange(tiles.size)[:, None]).astype(np.float32)
        count = membership @ weights
        total = membership @ residuals
        if continuum is not None:
            total = total + membership @ continuum * count / membership.sum(axis=1, keepdims=True)
        return _TileSums(tiles=tiles, total=total, count=count)


def _sum_residuals(
    field: Field, reader: _ResidualReader, *, tile_count: int, centre: np.ndarray, limit: np.ndarray
) -> _TileSums:
    """Return `_ResidualReader.sum_tiles` for all tiles, accumulated over the blocks."""
    tiles = np.arange(tile_count)
    total = np.zeros((tiles.size, centre.size), np.float32)
    count = np.zeros_like(total)
    sum_block = partial(reader.sum_tiles, centre=centre, limit=limit)
    for sums in field.spectra.map(sum_block, "Measuring the level", only=reader.index):
        total[sums.tiles] += sums.total
        count[sums.tiles] += sums.count
    return _TileSums(tiles=tiles, total=total, count=count)


def _estimate_line_gradients(sums: _TileSums, tiling: Tiling, overview: Overview) -> np.ndarray:
    """Return the (tiles, channels) change of the sky lines if a plane replaces the mean.

    The plane is fitted to the same tiles as the mean. Each window's change is multiplied by
    ``max(1 - GRADIENT_THRESHOLD * noise / power, 0)``, with ``power`` its mean square over tiles.
    """
    windows = overview.windows
    weights = tiling.weights * sums.count.max(axis=1)
    weight_sums = weights.sum(axis=1, keepdims=True)
    offsets = tiling.centres - (weights @ tiling.centres / weight_sums)[:, None]
    normal = (offsets * weights[..., None]).mT @ offsets
    normal = normal + SLOPE_RIDGE * weight_sums[..., None] * np.eye(2)
    target_offsets = np.einsum("tti->ti", offsets)
    extrapolation = weights * (offsets @ np.linalg.solve(normal, target_offsets[..., None]))[..., 0]

    means = sums.total / np.maximum(sums.count, 1) * overview.valid_channels
    change = extrapolation @ windows.reduce_sum(means - overview.continuum().filter_linear(means))
    power = np.mean(change**2, axis=0)
    noise_power = windows.reduce_sum(overview.noise**2)
    noise_power *= np.median(power / noise_power) / NULL_POWER_MEDIAN
    gain = (1 - GRADIENT_THRESHOLD * noise_power / np.maximum(power, 1e-30)).clip(0)
    max_power = np.square(MAX_GRADIENT * windows.reduce_sum(overview.lines), dtype=float)
    gain *= robust.compute_robust_weights(power / np.maximum(max_power, 1e-100))
    profiles = windows.normalize_profiles(overview.lines, overview.valid_channels)
    return (change * gain)[:, windows.window_index] * profiles


def estimate_full_mean_sky(field: Field, level: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of up to `MAX_SPECTRUM_COUNT` blank spectra, and its noise.

    ``level`` is a first estimate of that mean, against which outliers are defined.
    """
    overview = field.overview
    index = subsample(field.sources.sky_index, MAX_SPECTRUM_COUNT, RUN_LENGTH)
    reader = _ResidualReader(
        reader=BlockReader(field),
        index=index,
        sky=Table.of(index.size, level),
        continuum=None,
        tile_index=build_single_tile(field.spectra.n_spectra).tile_index,
    )
    limit = OUTLIER_SIGMA * overview.scatter
    sums = _sum_residuals(field, reader, tile_count=1, centre=np.zeros_like(level), limit=limit)
    count = sums.count[0].clip(1)
    mean = level + sums.total[0] / count * overview.valid_channels
    return denoise_mean_sky(field, mean, overview.noise / np.sqrt(count))


def _estimate_inlier_range(field: Field, reader: _ResidualReader) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's median residual, and the distance from it of an outlier."""
    index = subsample(reader.index, PILOT_SPECTRUM_COUNT, RUN_LENGTH)
    sample = field.spectra.gather(lambda block: reader.read_residuals(block)[0], index)
    centre = np.nan_to_num(robust.compute_median(sample))
    sample -= centre
    scatter = robust.limit_rms(robust.compute_rms(sample), sample) * (
        index.size >= MIN_PILOT_SPECTRUM_COUNT
    )
    return centre, OUTLIER_SIGMA * np.fmax(scatter, field.overview.noise)


def estimate_mean_sky(
    field: Field, level: np.ndarray, sky: Table, blank: np.ndarray
) -> tuple[Table, np.ndarray]:
    """Return the correction to the mean sky of each spectrum, and the noise of that mean.

    With ``r_j`` the residual of blank spectrum ``j``, the correction in tile ``T`` is
    ``sum(g_Tj * r_j) / sum(g_Tj)``. The weights ``g`` are those of `~.tiling.Tiling`.

    Parameters
    ----------
    field : Field
    level : ndarray, (channels,)
        The current mean sky.
    sky : Table
        The current sky of every spectrum, which includes ``level``.
    blank : ndarray of int
        The spectra without sources.
    """
    spectra = field.spectra
    overview = field.overview
    index = subsample(blank, MAX_SPECTRUM_COUNT, RUN_LENGTH)
    if spectra.is_cube:
        tiling = build_image_tiling(spectra.shape, index)
    else:
        tiling = build_row_tiling(spectra.n_spectra, index)
    reader = _ResidualReader(
        reader=BlockReader(field),
        index=index,
        sky=sky.select_spectra(index),
        continuum=None if is_all_sky(field) else overview.continuum(tolerance=CONTINUUM_TOLERANCE),
        tile_index=tiling.tile_index,
    )
    centre, limit = _estimate_inlier_range(field, reader)
    sums = _sum_residuals(field, reader, tile_count=len(tiling.weights), centre=centre, limit=limit)

    weight_sum = tiling.weights @ sums.count
    mean_residual = centre + tiling.weights @ sums.total / np.maximum(weight_sum, 1e-30)
    mean = level + mean_residual * overview.valid_channels
    has_data = weight_sum > 0
    weight_norm = np.sqrt(np.where(has_data, tiling.weights**2 @ sums.count, 1))
    error = overview.noise * weight_norm / np.where(has_data, weight_sum, 1)

    mean = extract_sky(field, mean, np.median(error, axis=0))
    mean, error = denoise_mean_sky(field, mean, error)
    if spectra.is_cube:
        mean += _estimate_line_gradients(sums, tiling, overview)
    correction = ((mean - level) * overview.valid_channels).astype(np.float32)
    ones = np.ones((spectra.n_spectra, 1), np.float32)
    return Table(ones, correction, tiling.tile_index), error.mean(axis=0)
