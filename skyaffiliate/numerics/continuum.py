"""Continuum filters."""

import copy

import numpy as np
from scipy import ndimage, sparse

from .arrays import multiply_fortran, zero_missing
from .grids import fill_gaps

STIFFNESS = 0.03  # penalty on second differences, relative to the weight of a well-measured node
MIN_BLOCK_WEIGHT = 0.15  # relative; a block with less weight is noisier than an interpolation
BASELINE_PERCENTILE = 25  # low enough to lie between dense lines
TAIL_PERCENTILE = 8  # in Gaussian noise, about as far below the quartile as the median is above it
BASELINE_CLIP_LIMIT = 3  # in units of that distance, which makes about 2 sigma
MIN_BASELINE_FRACTION = 0.05  # of unclipped channels; bounds the correction where there are few
STIFFNESS_RANGE = 15  # nodes over which the weights and the penalty are normalised
MAX_ERROR = 1e30  # channels with this error have no weight


def build_binning_matrix(weights: np.ndarray, width: int) -> sparse.csr_array:
    """Return the (bins, channels) matrix that sums ``weights`` over runs of ``width``."""
    channel = np.flatnonzero(weights)
    shape = (-(-weights.size // width), weights.size)
    return sparse.csr_array(
        (weights[channel].astype(np.float32), (channel // width, channel)), shape
    )


def _compute_median_of_five(x: np.ndarray) -> np.ndarray:
    """Return the running median of five rows, by a selection network. Edge rows are repeated."""
    padded = x.take(np.arange(-2, len(x) + 2), axis=0, mode="clip")
    a, b, c, d = (padded[offset : offset + len(x)] for offset in (0, 1, 3, 4))
    low = np.maximum(np.minimum(a, b), np.minimum(c, d))
    high = np.minimum(np.maximum(a, b), np.maximum(c, d))
    return np.minimum(np.maximum(x, np.minimum(low, high)), np.maximum(low, high))


def _interpolate_invalid_nodes(nodes: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Return ``nodes`` with the invalid entries of each column interpolated linearly."""
    node_count = len(nodes)
    index = np.arange(node_count)[:, None]
    previous_valid = np.maximum.accumulate(np.where(is_valid, index, -1))
    next_valid = np.minimum.accumulate(np.where(is_valid, index, node_count)[::-1])[::-1]
    start = np.where(previous_valid < 0, next_valid, previous_valid)
    end = np.where(next_valid == node_count, previous_valid, next_valid)
    start_value = np.take_along_axis(nodes, start.clip(0, node_count - 1), 0)
    end_value = np.take_along_axis(nodes, end.clip(0, node_count - 1), 0)
    return start_value + (end_value - start_value) * ((index - start) / np.maximum(end - start, 1))


def _build_interpolation_matrix(node_channels: np.ndarray, channel_count: int) -> sparse.csr_array:
    """Return the (channels, nodes) matrix of linear interpolation between ``node_channels``."""
    node_count = node_channels.size
    position = np.interp(np.arange(channel_count), node_channels, np.arange(node_count))
    lower = position.astype(np.int32)
    columns = np.column_stack([lower, np.minimum(lower + 1, node_count - 1)]).ravel()
    weights = np.column_stack([1 - position + lower, position - lower]).astype(np.float32).ravel()
    row_starts = np.arange(0, columns.size + 1, 2, dtype=np.int32)
    return sparse.csr_array((weights, columns, row_starts), (channel_count, node_count))


class BlockContinuum:
    """Weighted means of blocks of channels, median-filtered and interpolated linearly.

    A running median over five blocks removes those that hold an emission line.

    Parameters
    ----------
    weights : ndarray
        One for each channel; small on sky lines.
    width : int
        Channels in a block.
    tolerance : float
        Blocks keep their own mean if it is within this many mean deviations of that median.
        Above zero, the filter is linear for all spectra without outliers.
    """

    def __init__(self, weights: np.ndarray, width: int, tolerance: float = 0.0) -> None:
        self.size = weights.size
        self.tolerance = tolerance
        weights = weights / weights.max() if weights.any() else np.ones(self.size)
        block_index = np.arange(self.size) // width
        block_weights = np.bincount(block_index, weights)
        median_weights = ndimage.median_filter(block_weights, 9, mode="mirror")
        is_node = (block_weights > 0) & (block_weights >= MIN_BLOCK_WEIGHT * median_weights)

        channels = np.flatnonzero(is_node[block_index] & (weights != 0))
        channel_blocks = block_index[channels]
        row_starts = np.searchsorted(channel_blocks, np.r_[np.flatnonzero(is_node), is_node.size])
        entries = (weights[channels] / block_weights[channel_blocks]).astype(np.float32)
        shape = (row_starts.size - 1, self.size)
        self.averaging_matrix = sparse.csr_array((entries, channels, row_starts), shape)
        node_channels = self.averaging_matrix @ np.arange(self.size)
        self.interpolation_matrix = _build_interpolation_matrix(node_channels, self.size)

    def with_tolerance(self, tolerance: float) -> BlockContinuum:
        """Return the same blocks with another tolerance."""
        other = copy.copy(self)
        other.tolerance = tolerance
        return other

    def compute_nodes(self, x: np.ndarray, missing: np.ndarray | None = None) -> np.ndarray:
        """Return the (blocks, spectra) node values of ``x``, which is zero where ``missing``."""
        nodes = self.averaging_matrix @ x.T
        if missing is not None:
            channels = np.flatnonzero(missing.any(axis=0))
            is_missing = missing.T[channels].astype(np.float32)
            valid_weight = 1 - self.averaging_matrix[:, channels] @ is_missing
            nodes /= np.maximum(valid_weight, 1e-3)
            is_valid = valid_weight >= MIN_BLOCK_WEIGHT
            spectra = np.flatnonzero(~is_valid.all(axis=0))
            nodes[:, spectra] = _interpolate_invalid_nodes(nodes[:, spectra], is_valid[:, spectra])
        median = _compute_median_of_five(nodes)
        if not self.tolerance:
            return median
        deviation = np.abs(nodes - median)
        return np.where(deviation > self.tolerance * deviation.mean(axis=0), median, nodes)

    def get_node_distance(self) -> np.ndarray:
        """Return the distance of each channel from the nearest node, in channels."""
        channel = np.arange(self.size)
        nodes = self.averaging_matrix @ channel
        nearest = np.rint(np.interp(channel, nodes, np.arange(nodes.size))).astype(int)
        return np.abs(channel - nodes[nearest])

    def filter_linear(self, x: np.ndarray) -> np.ndarray:
        """Return the continuum of each complete row of ``x``, with no outlier removed."""
        return (self.interpolation_matrix @ (self.averaging_matrix @ x.T)).T

    def compute_continuum(
        self, x: np.ndarray, missing: np.ndarray | None, channels: slice | np.ndarray | None = None
    ) -> np.ndarray:
        """Return the continuum in ``channels`` of ``x``, which is zero where ``missing``."""
        matrix = (
            self.interpolation_matrix if channels is None else self.interpolation_matrix[channels]
        )
        return (matrix @ self.compute_nodes(x, missing)).T

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Return the continuum of each row of ``x``, which may hold NaNs."""
        rows = np.array(np.atleast_2d(x), np.float32, order="F")
        return self.compute_continuum(rows, zero_missing(rows)).reshape(x.shape)


def estimate_baseline(spectrum: np.ndarray, width: int) -> np.ndarray:
    """Return the level between the emission lines of one spectrum, even where they are dense.

    It is the running lower quartile over ``width`` channels, plus the clipped mean of the
    residuals from it, which removes the quartile's bias.
    """
    spectrum = fill_gaps(spectrum)
    width = min(width, spectrum.size) | 1
    quartile = ndimage.percentile_filter(spectrum, BASELINE_PERCENTILE, width, mode="reflect")
    quartile = ndimage.uniform_filter1d(quartile, width // 4 + 1)
    bias = quartile - ndimage.percentile_filter(spectrum, TAIL_PERCENTILE, width, mode="reflect")
    residual = spectrum - quartile
    weights = (np.abs(residual - bias) <= BASELINE_CLIP_LIMIT * np.abs(bias)).astype(spectrum.dtype)
    mean_weight = np.maximum(ndimage.uniform_filter1d(weights, width), MIN_BASELINE_FRACTION)
    return quartile + ndimage.uniform_filter1d(weights * residual, width) / mean_weight


class PenalizedSplineContinuum:
    """A linear filter that fits a linear spline with a penalty on its second differences.

    It has a node every ``width`` channels, and is straight where ``error`` is large.
    """

    def __init__(self, error: np.ndarray, width: int) -> None:
        error = error.astype(float).clip(1e-30, MAX_ERROR)
        min_error = ndimage.minimum_filter1d(error, STIFFNESS_RANGE * width)
        weights = np.square(min_error / error) * (error < MAX_ERROR) + 1e-9
        self._binning_matrix = build_binning_matrix(weights, width)
        node_weights = self._binning_matrix.sum(axis=1).astype(float)
        node_channels = self._binning_matrix @ np.arange(error.size, dtype=float) / node_weights
        self.interpolation_matrix = _build_interpolation_matrix(node_channels, error.size)

        spacing = np.diff(node_channels).clip(width / 4)[:, None]
        first_difference = np.diff(np.eye(node_channels.size), axis=0) * width / spacing
        second_difference = np.diff(first_difference, axis=0)
        stiffness = STIFFNESS * ndimage.maximum_filter1d(node_weights, STIFFNESS_RANGE)[1:-1, None]
        penalty = second_difference.T @ (stiffness * second_difference)
        self._inverse_normal = np.linalg.inv(np.diag(node_weights) + penalty)

    def compute_nodes(self, x: np.ndarray) -> np.ndarray:
        """Return the (nodes, spectra) levels of the rows of ``x``."""
        return self._inverse_normal @ (self._binning_matrix @ x.T)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Return the continuum of each row of ``x``."""
        return (self.interpolation_matrix @ self.compute_nodes(x)).T


def fit_polynomial(
    x: np.ndarray, degree: int, channels: np.ndarray, is_fitted: np.ndarray, channel_count: int
) -> np.ndarray:
    """Fit a polynomial to each row of ``x``, and evaluate it in ``channel_count`` channels.

    ``channels`` holds the channel of each column, and ``is_fitted`` selects the columns to fit.
    """
    design = np.polynomial.legendre.legvander(np.linspace(-1, 1, channel_count), degree)
    pseudoinverse = np.linalg.pinv(design[channels] * is_fitted[:, None]).astype(np.float32)
    return multiply_fortran(x @ pseudoinverse.T, design.T.astype(np.float32))
