"""One pass over an exposure, which gathers what the detection of sources needs.

A frame is an image with one column. A *cell* is 2x2 spaxels of a cube, or one row of a frame.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ..core import memmaps
from ..core.blocks import Block
from ..core.spectra import Spectra
from ..numerics import crossfit, lines, robust
from ..numerics.arrays import subsample, sum_products, zero_missing
from ..sky import Overview

BLOCK_SIZE_FACTOR = 2  # blocks are read in slabs of channels, whose rows are faster if long
CUBE_CELL_SIZE = 2
STEPS_PER_SIGMA = 6  # of the 8-bit planes
COLOUR_COUNT = 3
MIN_VALID_WEIGHT = 0.01  # of the white light's weights, for a spectrum to have data

# A sample is an outlier beyond this many sigma, plus this multiple of its spectrum's continuum.
OUTLIER_SIGMA, OUTLIER_CONTINUUM_RATIO = 5, 3
PROBE_COUNT = 9  # channels on which that continuum is measured
# The seeing and the line profile give a source's neighbours at least this fraction of its peak.
MIN_NEIGHBOUR_FRACTION = 0.1

MAX_PREDICTOR_COUNT = 150  # windows, from which the sky lines of each cell are predicted
# The priors of the relative changes of the sky lines, and their fall with the polynomial degree.
THROUGHPUT_PRIOR, SHIFT_PRIOR, WIDTH_PRIOR = 0.02, 0.1, 0.03
DEGREE_FACTORS = np.array([[1], [0.5], [0.3], [0.2]])
# Relative changes of the sky that nothing predicts. Fibres differ more than spaxels do.
CUBE_LINE_ERROR, FRAME_LINE_ERROR, CONTINUUM_ERROR = 0.003, 0.005, 0.005
PRIOR_CLIP_SIGMA, RESIDUAL_CLIP_SIGMA = 4, 3  # keep a source's line out of the prediction

THROUGHPUT_LINE_COUNT = 15  # the strongest windows, on which the throughput is measured
THROUGHPUT_LINE_ERROR = 0.03  # of each, so that no single line dominates
MIN_THROUGHPUT_LINE_SIGMA = 5  # of a window's flux over its prior scatter, to count as a line
MAX_THROUGHPUT_ERROR = 0.1
SCALING_ERROR = 0.15  # of a change of throughput, which differs from line to line
MIN_PREDICTING_LINES = 3  # with fewer, a source's line could pass for throughput


@dataclass(frozen=True, eq=False)
class Throughput:
    """The strength of each spectrum's sky lines, over that of the median spectrum's.

    Attributes
    ----------
    values : ndarray, (ny, nx)
    error : float
        That of a faint spectrum. It is infinite, and the values are 1, without sky lines.
    """

    values: np.ndarray
    error: float

    @property
    def is_measured(self) -> bool:
        """Whether the sky lines are strong enough to show a dark spectrum."""
        return self.error < MAX_THROUGHPUT_ERROR


@dataclass(frozen=True, eq=False)
class LinePlanes:
    """Narrow-band images of cells, in steps of 1 / `STEPS_PER_SIGMA` sigma.

    Attributes
    ----------
    values : ndarray of int8, (windows + blocks, rows of cells, columns of cells)
        The flux of each window without continuum and sky, then the continuum of each block
        less its mean.
    coherent_fraction : ndarray, (windows + blocks,)
        The part of each plane's sigma that is the sky's, and so need not average down.
    cell_size : int
    """

    values: np.ndarray
    coherent_fraction: np.ndarray
    cell_size: int = CUBE_CELL_SIZE


@dataclass(frozen=True, eq=False)
class Survey:
    """Small summaries of a whole exposure.

    Attributes
    ----------
    white : ndarray, (ny, nx)
        The white-light image, relative to the median spectrum. NaN where there is no data.
    colours : ndarray, (colours, ny, nx)
        The same without outliers, and then its slope and curvature in wavelength.
    throughput : Throughput
    planes : LinePlanes
    """

    white: np.ndarray
    colours: np.ndarray
    throughput: Throughput
    planes: LinePlanes


class ColourBasis(NamedTuple):
    """(colours, channels) changes of the sky's continuum, and the ``filters`` that measure them."""

    spectra: np.ndarray
    filters: np.ndarray


def build_colour_basis(overview: Overview) -> ColourBasis:
    """Return polynomials times the sky's continuum. The first filter gives the white light."""
    weights = overview.continuum_weights.astype(float) * ~overview.source_lines.mask
    weights /= weights.sum()
    # Once the sky is gone, the variance still traces its continuum.
    shape = overview.continuum()(
        overview.median_spectrum if overview.state == "present" else overview.noise**2
    )
    shape = np.maximum(shape / (weights @ shape or 1), 0.1) * overview.valid_channels
    polynomials = lines.build_legendre_basis(shape.size, COLOUR_COUNT)
    gram = (polynomials * shape * weights) @ polynomials.T + 1e-9 * np.eye(COLOUR_COUNT)
    polynomials = np.linalg.solve(np.linalg.cholesky(gram), polynomials)
    return ColourBasis(
        spectra=(polynomials * shape * polynomials[0, 0]).astype(np.float32),
        filters=(polynomials * weights / polynomials[0, 0]).astype(np.float32),
    )


def sum_cells(x: np.ndarray, column_count: int) -> np.ndarray:
    """Return the sums over cells of 2x2 spaxels, for spectra in rows of ``column_count``."""
    planes = x.T.reshape(x.shape[1], -1, column_count)
    if planes.shape[1] % 2 or column_count % 2:
        padding = (0, 0), (0, planes.shape[1] % 2), (0, column_count % 2)
        planes = np.pad(planes, padding, mode="edge")
    pairs = planes[:, ::2] + planes[:, 1::2]
    return (pairs[..., ::2] + pairs[..., 1::2]).reshape(x.shape[1], -1).T


def expand_cells(image: np.ndarray, cell_size: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return an image of ``shape`` in which each pixel has the value of its cell."""
    expanded = image.repeat(cell_size, axis=-2).repeat(cell_size, axis=-1)
    return expanded[..., : shape[0], : shape[1]]


def _measure_neighbours(
    x: np.ndarray, spectra: np.ndarray, channels: np.ndarray, column_count: int | None
) -> np.ndarray:
    """Return how high the neighbours of some samples are, along the axis on which they are lowest.

    The axes are the two of a cube's field, or the wavelength if ``column_count`` is None.
    """

    def mirror_index(index: np.ndarray, length: int) -> np.ndarray:
        return (length - 1 - np.abs(length - 1 - np.abs(index))).clip(0)

    if column_count is None:
        left, right = (x[spectra, mirror_index(channels + i, x.shape[1])] for i in (-1, 1))
        return np.maximum(left, right)
    rows, columns = np.divmod(spectra, column_count)
    left, right = (
        x[rows * column_count + mirror_index(columns + i, column_count), channels] for i in (-1, 1)
    )
    # A block holds whole cells, so the other row of the same cell is always at hand.
    other_rows = np.minimum(rows ^ 1, len(x) // column_count - 1)
    return np.minimum(np.maximum(left, right), x[other_rows * column_count + columns, channels])


class _Outliers(NamedTuple):
    """The ``indices`` of some samples, and their ``values`` in the search for lines."""

    indices: tuple[np.ndarray, np.ndarray]
    values: np.ndarray


def _find_outliers(
    x: np.ndarray, limit: np.ndarray, sky: np.ndarray, column_count: int | None
) -> _Outliers:
    """Return the samples beyond ``limit``, cut down to it; a cosmic ray to its neighbours.

    ``x`` is the flux less the spectrum ``sky``, so a dark spectrum may be lower by that much.
    """
    channels, spectra = np.divmod(np.flatnonzero((np.abs(x) > limit).T), len(x))
    values, upper = x[spectra, channels], limit[spectra, channels]
    lower = -upper - np.abs(sky[channels])
    neighbours = _measure_neighbours(x, spectra, channels, column_count)
    is_cosmic_ray = neighbours < MIN_NEIGHBOUR_FRACTION * values
    upper = np.where(is_cosmic_ray, neighbours.clip(0, upper), upper)
    return _Outliers((spectra, channels), values.clip(lower, upper))


class _SkyLinePredictor:
    """Predicts the flux that the sky lines of a cell have beyond the median spectrum's.

    Attributes
    ----------
    windows : ndarray of int
        The windows with the strongest sky lines.
    sigma : ndarray, (all windows,)
        The error of a cell's flux, once the prediction is subtracted.
    throughput_error : float
    """

    def __init__(self, overview: Overview, noise: np.ndarray, line_error: float) -> None:
        sky, continuum = overview.lines, overview.continuum()
        sums = overview.windows.build_sum_matrix(overview.valid_channels)
        slope, curvature = lines.compute_derivatives(sky, overview.line_width)[:2]
        polynomials = lines.build_legendre_basis(sky.size, len(DEGREE_FACTORS)) * DEGREE_FACTORS
        terms = np.vstack(
            [
                THROUGHPUT_PRIOR * sky * polynomials,
                SHIFT_PRIOR * slope * polynomials[:2],
                WIDTH_PRIOR * curvature,
            ]
        )
        terms = (sums @ (terms - continuum.filter_linear(terms)).T).T
        height = sums @ sky
        self.sigma = np.hypot(noise, line_error * ndimage.maximum_filter1d(height, 3))
        self.windows = lines.select_strongest(height / noise, height > noise, MAX_PREDICTOR_COUNT)
        terms = terms[:, self.windows]
        gain, variance = crossfit.predict_held_out(
            terms,
            terms,
            (~overview.is_nebular / self.sigma**2)[None, self.windows],
            np.eye(self.windows.size),
            crossfit.build_guard_indices(self.windows),
        )
        self._gain = gain[0].astype(np.float32)
        prior_sigma = np.hypot(self.sigma[self.windows], np.linalg.norm(terms, axis=0))
        self._prior_sigma = prior_sigma[:, None].astype(np.float32)
        self.sigma[self.windows] = np.sqrt(self.sigma[self.windows] ** 2 + variance[0])

        self._unit_flux = (terms[0] / THROUGHPUT_PRIOR * overview.has_sky_lines).astype(np.float32)
        significance = self._unit_flux / np.hypot(
            noise[self.windows], np.linalg.norm(terms[1:], axis=0)
        )
        is_usable = (significance > MIN_THROUGHPUT_LINE_SIGMA) & ~overview.is_nebular[self.windows]
        self._strong = lines.select_strongest(significance, is_usable, THROUGHPUT_LINE_COUNT)
        errors = np.hypot(1 / significance[self._strong], THROUGHPUT_LINE_ERROR)
        self._ratio_errors = errors[:, None].astype(np.float32)
        self.throughput_error = float(np.sum(errors**-2) ** -0.5) if errors.size else np.inf

    def measure_throughput(self, flux: np.ndarray, has_data: np.ndarray) -> np.ndarray:
        """Return the throughput less 1 of each cell, from (`windows`, cells) arrays."""
        if not self._strong.size:
            return np.zeros(flux.shape[1], np.float32)
        ratios = flux[self._strong] / self._unit_flux[self._strong, None]
        has_data = has_data[self._strong]
        median = np.nan_to_num(robust.compute_median(np.where(has_data, ratios, np.nan)))
        scores = (ratios - median) / (RESIDUAL_CLIP_SIGMA * self._ratio_errors)
        weights = has_data * robust.compute_robust_weights(scores**2) / self._ratio_errors**2
        return median + sum_products(weights, ratios - median) / (weights.sum(axis=0) + 1)

    def compute_error_factor(self, throughput_change: np.ndarray) -> np.ndarray:
        """Return by how much an unusual throughput raises the (`windows`, cells) errors."""
        error = np.outer(self._unit_flux / self.sigma[self.windows], throughput_change)
        return np.sqrt(1 + np.square(SCALING_ERROR * error, dtype=np.float32))

    def predict_flux(self, flux: np.ndarray, throughput_change: np.ndarray) -> np.ndarray:
        """Return the sky's part of the (`windows`, cells) ``flux``, each from the other windows."""
        # What the prior of the terms does not cover is taken out first.
        covered = throughput_change.clip(-2 * THROUGHPUT_PRIOR, 2 * THROUGHPUT_PRIOR)
        excess = (throughput_change - covered) * (self._strong.size >= MIN_PREDICTING_LINES)
        scaled = np.outer(self._unit_flux, excess)
        flux = flux - scaled
        limit = PRIOR_CLIP_SIGMA * self._prior_sigma
        sky = self._gain @ flux.clip(-limit, limit)
        limit = (RESIDUAL_CLIP_SIGMA * self.sigma[self.windows, None]).astype(np.float32)
        for _ in range(2):
            sky = self._gain @ (sky + (flux - sky).clip(-limit, limit))
        return sky + scaled


class _BlockSummary(NamedTuple):
    """The (1 + colours, spectra) ``images``, and the cells' ``throughput`` and ``planes``."""

    images: np.ndarray
    throughput: np.ndarray
    planes: np.ndarray


class _BlockScanner:
    """Reduces a block. A window's sum is all but blind to shifts and broadening of the sky."""

    def __init__(
        self, overview: Overview, column_count: int | None, throughput: np.ndarray | None
    ) -> None:
        self.column_count = column_count
        self.throughput = throughput
        self.cell_size = 1 if column_count is None else CUBE_CELL_SIZE
        self.median_spectrum = overview.median_spectrum
        self.continuum = overview.continuum(tolerance=4)
        self.white_weights = overview.continuum_weights / overview.continuum_weights.sum()
        self.limit = OUTLIER_SIGMA * overview.scatter
        self.colour_filters = build_colour_basis(overview).filters
        is_quiet = self.white_weights >= np.median(self.white_weights)
        self.probes = subsample(np.flatnonzero(is_quiet), PROBE_COUNT)
        self.sums = overview.windows.build_sum_matrix(overview.valid_channels)
        self.continuum_sums = self.sums @ self.continuum.interpolation_matrix

        variance = np.square(overview.noise / self.cell_size)
        window_noise = np.sqrt(self.sums @ variance) + 1e-6 * np.median(overview.noise)
        line_error = FRAME_LINE_ERROR if column_count is None else CUBE_LINE_ERROR
        self.predictor = _SkyLinePredictor(overview, window_noise, line_error)
        averaging_matrix = self.continuum.averaging_matrix
        node_noise = np.sqrt(averaging_matrix.power(2) @ variance)
        node_sky = averaging_matrix @ (overview.lines + np.abs(self.median_spectrum))
        node_sigma = np.hypot(node_noise, CONTINUUM_ERROR * node_sky)
        self.node_weights = (node_sigma**-2 / np.sum(node_sigma**-2)).astype(np.float32)
        self.sigma = np.r_[self.predictor.sigma, node_sigma].astype(np.float32)[:, None]
        noise_fraction = (np.r_[window_noise, node_noise] / self.sigma[:, 0]).clip(max=1)
        self.coherent_fraction = np.sqrt(1 - noise_fraction**2)

    def _read_deviations(
        self, block: Block, channels: slice | np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the flux less the median spectrum, with zeros for no data, and where those are."""
        x = block.read(channels)
        if self.throughput is not None:
            x /= self.throughput[block.index, None]
        x -= self.median_spectrum[channels]
        return x, zero_missing(x)

    def _sum_cells(self, x: np.ndarray) -> np.ndarray:
        return x if self.column_count is None else sum_cells(x, self.column_count)

    def _bin_spectra(self, block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the images, and each cell's sum and number of missing samples."""
        spectrum_count = block.index.size
        shape = len(self._sum_cells(np.empty((spectrum_count, 1), bool))), self.limit.size
        cells, missing_counts = np.empty(shape, np.float32, "F"), np.zeros(shape, np.uint8, "F")
        images = np.zeros((1 + COLOUR_COUNT, spectrum_count), np.float32)
        valid_weight = np.ones(spectrum_count, np.float32)
        continuum = robust.compute_median(self._read_deviations(block, self.probes)[0].T)
        for channels in block.split_channels():
            x, missing = self._read_deviations(block, channels)
            images[0] += x @ self.white_weights[channels]
            limit = np.add.outer(
                self.limit[channels], OUTLIER_CONTINUUM_RATIO * np.abs(continuum)
            ).T
            outliers = _find_outliers(x, limit, self.median_spectrum[channels], self.column_count)
            x[outliers.indices] = continuum[outliers.indices[0]]
            images[1:] += self.colour_filters[:, channels] @ x.T
            x[outliers.indices] = outliers.values
            cells[:, channels] = self._sum_cells(x)
            if missing is not None:
                valid_weight -= missing.astype(np.float32) @ self.white_weights[channels]
                missing_counts[:, channels] = self._sum_cells(missing.view(np.uint8))
        images /= np.where(valid_weight > MIN_VALID_WEIGHT, valid_weight, np.nan)
        return images, cells, missing_counts

    def __call__(self, block: Block) -> _BlockSummary:
        images, cells, missing_counts = self._bin_spectra(block)
        cell_area = self.cell_size**2
        is_empty = None
        if missing_counts.any():
            counts = cell_area - missing_counts
            cells /= np.maximum(counts, 1)
            is_empty = counts == 0
        else:
            cells *= 1 / cell_area
        nodes = self.continuum.compute_nodes(cells, is_empty)
        flux = self.sums @ cells.T - self.continuum_sums @ nodes
        # A window with missing samples is noisier, and one with an empty channel is unusable.
        weights = np.ones((len(flux), 1), np.float32)
        if is_empty is not None:
            full_counts = np.maximum(cell_area * self.sums.sum(axis=1), 1)[:, None]
            weights = np.sqrt(self.sums @ counts.T / full_counts, dtype=np.float32)
            weights *= self.sums @ is_empty.T.view(np.uint8) == 0

        windows = self.predictor.windows
        change = self.predictor.measure_throughput(flux[windows], weights[windows] > 0)
        scaled = np.where(weights[windows] > 0, flux[windows], 0)
        flux[windows] -= self.predictor.predict_flux(scaled, change)
        flux[windows] /= self.predictor.compute_error_factor(change)
        z = np.vstack([flux * weights, nodes - self.node_weights @ nodes]) / self.sigma
        # Bright sources and shallow edges have more noise than the overview's.
        magnitude = np.abs(z[: len(flux)])
        noise = 1.25 * np.minimum(magnitude, 2.5 * magnitude.mean(axis=0)).mean(axis=0)
        z *= STEPS_PER_SIGMA / np.maximum(noise * (1 - 2 / np.sqrt(len(flux) + 4)), 1)
        planes = np.rint(z.clip(-127, 127, out=z), out=z).astype(np.int8)
        return _BlockSummary(images, 1 + change, planes)


def survey_exposure(spectra: Spectra, overview: Overview, throughput: np.ndarray | None) -> Survey:
    """Read all spectra once, divided by the ``throughput`` that the user has given."""
    spectra = replace(spectra, block_size=BLOCK_SIZE_FACTOR * spectra.block_size)
    shape = (*spectra.shape, 1)[:2]
    scanner = _BlockScanner(overview, shape[1] if spectra.is_cube else None, throughput)
    cell_size = scanner.cell_size
    cell_shape = tuple(-(-length // cell_size) for length in shape)
    planes = memmaps.allocate_maps((len(scanner.sigma), *cell_shape), np.int8, spectra.n_spectra)
    images = memmaps.allocate_maps((1 + COLOUR_COUNT, *shape), np.float32, spectra.n_spectra)
    cell_throughput = np.empty(cell_shape, np.float32)
    summaries = spectra.map(scanner, "Finding sources")
    for band, summary in zip(spectra.split_bands(), summaries, strict=True):
        cell_rows = slice(band.start // cell_size, -(-band.stop // cell_size))
        planes[:, cell_rows] = summary.planes.reshape(len(planes), -1, cell_shape[1])
        cell_throughput[cell_rows] = summary.throughput.reshape(-1, cell_shape[1])
        images[:, band] = summary.images.reshape(len(images), -1, shape[1])
    return Survey(
        white=images[0],
        colours=images[1:],
        throughput=Throughput(
            expand_cells(cell_throughput, cell_size, shape), scanner.predictor.throughput_error
        ),
        planes=LinePlanes(planes, scanner.coherent_fraction, cell_size),
    )
