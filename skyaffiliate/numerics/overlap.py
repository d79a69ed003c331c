"""The exact overlap of cells with a grid, for resampling that conserves flux."""

from itertools import product

import numpy as np
from scipy import sparse

MIN_OVERLAP = 1e-4  # of a cell; less is a rounding error
MIN_RISE = 1e-6  # pixels, below which an edge counts as horizontal


def compute_interval_overlaps(edges: np.ndarray, output_edges: np.ndarray) -> sparse.csr_array:
    """Return the (output, input) fractions of each output interval that the input ones cover."""
    cuts = np.union1d(edges, output_edges)
    centres = (cuts[1:] + cuts[:-1]) / 2
    rows, columns = np.searchsorted(output_edges, centres) - 1, np.searchsorted(edges, centres) - 1
    shape = output_edges.size - 1, edges.size - 1
    is_inside = (rows >= 0) & (rows < shape[0]) & (columns >= 0) & (columns < shape[1])
    rows, columns = rows[is_inside], columns[is_inside]
    fractions = np.diff(cuts)[is_inside] / np.diff(output_edges)[rows]
    return sparse.csr_array((fractions.astype(np.float32), (rows, columns)), shape)


def _integrate_clipped_height(y: np.ndarray) -> np.ndarray:
    """Return the integral of ``clip(t, 0, 1)`` for ``t`` from 0 to ``y``."""
    return np.square(y.clip(0, 1)) / 2 + (y - 1).clip(0)


def _compute_unit_square_overlap(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return the area of each (vertices, polygons) polygon within the unit square.

    By Green's theorem it is the integral of ``clip(y, 0, 1)`` over ``clip(x, 0, 1)`` along the
    polygon's edges.
    """
    next_y, next_x = np.roll(y, -1, axis=0), np.roll(x, -1, axis=0)
    slope = (next_y - y) / np.where(next_x == x, 1, next_x - x)
    start_x, stop_x = x.clip(0, 1), next_x.clip(0, 1)
    start_y, stop_y = y + slope * (start_x - x), y + slope * (stop_x - x)
    rise = stop_y - start_y
    is_horizontal = np.abs(rise) < MIN_RISE
    integral = _integrate_clipped_height(stop_y) - _integrate_clipped_height(start_y)
    mean_height = np.where(is_horizontal, start_y.clip(0, 1), integral / (rise + is_horizontal))
    return np.abs(np.sum((stop_x - start_x) * mean_height, axis=0))


def compute_cell_overlaps(corners: np.ndarray, shape: tuple[int, ...]) -> sparse.csr_array:
    """Return the (pixels, cells) areas that quadrilateral cells share with a grid's pixels.

    ``corners`` is (2, ny + 1, nx + 1): the y and x of the cells' corners, on a grid of the given
    ``shape`` whose pixel centres are at whole numbers.
    """
    rings = [corners[:, :-1, :-1], corners[:, :-1, 1:], corners[:, 1:, 1:], corners[:, 1:, :-1]]
    vertices = np.stack(rings, axis=1).reshape(2, 4, -1) + 0.5
    first_pixel = np.floor(vertices.min(axis=1)).astype(int)
    spans = np.ceil(vertices.max(axis=1) - first_pixel).max(axis=1).astype(int)
    areas, pixels, cells = [], [], []
    for offset in product(*map(range, spans)):
        pixel = first_pixel + np.array(offset)[:, None]
        area = _compute_unit_square_overlap(*(vertices - pixel[:, None]))
        is_inside = np.all((pixel >= 0) & (pixel < np.array(shape)[:, None]), axis=0)
        index = np.flatnonzero(is_inside & (area > MIN_OVERLAP))
        areas.append(area[index].astype(np.float32))
        pixels.append(np.ravel_multi_index(tuple(pixel[:, index]), shape).astype(np.int32))
        cells.append(index.astype(np.int32))
    return sparse.csr_array(
        (np.concatenate(areas), (np.concatenate(pixels), np.concatenate(cells))),
        (shape[0] * shape[1], vertices.shape[-1]),
    )


def compute_correlation_factor(overlaps: sparse.csr_array) -> float:
    """Return the variance of a sum of many resampled values, over the sum of their variances."""
    return float(np.square(overlaps.sum(axis=0, dtype=float)).sum() / overlaps.power(2).sum())
