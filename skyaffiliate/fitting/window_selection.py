"""The windows that a fit uses, and the continuum filter on their channels."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ..numerics import crossfit, lines
from ..numerics.arrays import gather_rows, subsample
from ..numerics.continuum import BlockContinuum
from ..sky import Overview

MAX_LINE_WINDOWS = 160  # whose sky lines are fitted; fainter lines follow them through the terms
MAX_EMPTY_WINDOWS = 32  # without sky lines, which show the variance that a source adds
MIN_LINE_SIGNIFICANCE = 0.5  # sigma of a window's flux; a fainter line says nothing of the others
CONTINUUM_TOLERANCE = 4  # mean deviations, within which the continuum filter is linear
CLIPPING_SIGMA = 5  # of the scatter, beyond which a sample is a cosmic ray or a source's line
# A broad source line escapes the continuum filter where the nearest node is far away. In units of
# the noise, it can be (distance / half a block)**2 less the first value, and at most the second.
BROAD_LINE_OFFSET, MAX_BROAD_LINE = 1.5, 4

# Takes spectra that are zero where they are missing, that mask, and the requested channels.
type Continuum = Callable[[np.ndarray, np.ndarray | None, np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class WindowSelection:
    """The selected windows: first those with sky lines, then some empty ones.

    Attributes
    ----------
    windows : ndarray of int
        Their indices among the overview's windows.
    line_window_count : int
    is_usable : ndarray of bool, (windows,)
        The window has data, is not protected, and holds no nebular line.
    is_fitted : ndarray of bool, (windows,)
        It is usable and has sky lines, so the sky is measured from it.
    guard : ndarray of int, (line windows, 3)
        The windows from which each line window's flux is not predicted; -1 is none.
    channels, window_index : ndarray of int
        The valid channels of the selected windows, and the index of the window of each.
    sum_matrix : sparse array, (windows, channels)
    profile : ndarray, (channels,)
        The sky lines, with a sum of 1 in each window.
    sum_noise_variance : ndarray, (windows,)
        The variance that independent noise gives each window's sum, after the continuum filter.
    broad_line_error : ndarray, (windows,)
        The flux that a faint, broad source line can have in each window, where the sky lines are
        too dense for the continuum filter to follow it.
    block_continuum : BlockContinuum
    interpolation_matrix : sparse array, (channels, nodes)
        The rows of that filter's interpolation for ``channels``.
    custom_continuum : callable or None
        The filter that the user has chosen for the data instead.
    clipping_level : ndarray, (all channels,)
        The flux, above twice a spectrum's continuum, beyond which the filter ignores a sample.
    """

    windows: np.ndarray
    line_window_count: int
    is_usable: np.ndarray
    is_fitted: np.ndarray
    guard: np.ndarray
    channels: np.ndarray
    window_index: np.ndarray
    sum_matrix: sparse.csr_array
    profile: np.ndarray
    sum_noise_variance: np.ndarray
    broad_line_error: np.ndarray
    block_continuum: BlockContinuum
    interpolation_matrix: sparse.csr_array
    custom_continuum: Continuum | None
    clipping_level: np.ndarray

    @classmethod
    def from_overview(
        cls, overview: Overview, is_ignored: np.ndarray, custom_continuum: Continuum | None = None
    ) -> WindowSelection:
        """Select the windows. Those that touch a channel with ``is_ignored`` are not usable."""
        all_windows = overview.windows
        valid_channels = overview.valid_channels
        window_noise = np.sqrt(all_windows.reduce_sum(overview.noise**2))
        significance = all_windows.reduce_sum(overview.lines) / window_noise
        line_windows = lines.select_strongest(
            significance, significance > MIN_LINE_SIGNIFICANCE, MAX_LINE_WINDOWS
        )
        is_usable = ~overview.is_nebular & ~all_windows.reduce_max(is_ignored)
        is_usable &= all_windows.reduce_max(valid_channels)
        is_empty = is_usable & (significance <= np.median(significance))
        empty_windows = np.setdiff1d(np.flatnonzero(is_empty), line_windows)
        windows = np.r_[line_windows, subsample(empty_windows, MAX_EMPTY_WINDOWS)].astype(int)

        membership = all_windows.build_sum_matrix(valid_channels)[windows]
        channels = membership.indices
        sum_matrix = sparse.csr_array(
            (membership.data, np.arange(channels.size), membership.indptr),
            (windows.size, channels.size),
        )
        is_nebular_channel = overview.is_nebular[all_windows.window_index]
        continuum = overview.continuum(
            is_ignored | is_nebular_channel, tolerance=CONTINUUM_TOLERANCE
        )
        node_distance = 2 * continuum.get_node_distance() / overview.block_width
        broad_line = (node_distance**2 - BROAD_LINE_OFFSET).clip(0, MAX_BROAD_LINE)
        broad_line *= overview.continuum()(overview.noise)
        continuum_sums = membership @ continuum.interpolation_matrix @ continuum.averaging_matrix
        return cls(
            windows=windows,
            line_window_count=line_windows.size,
            is_usable=is_usable[windows],
            is_fitted=is_usable[windows] & (np.arange(windows.size) < line_windows.size),
            guard=crossfit.build_guard_indices(line_windows),
            channels=channels,
            window_index=np.repeat(np.arange(windows.size), np.diff(membership.indptr)),
            sum_matrix=sum_matrix,
            profile=all_windows.normalize_profiles(overview.lines, valid_channels)[channels],
            sum_noise_variance=(membership - continuum_sums).power(2) @ overview.noise**2,
            broad_line_error=(sum_matrix @ broad_line[channels]).astype(np.float32),
            block_continuum=continuum,
            interpolation_matrix=continuum.interpolation_matrix[channels],
            custom_continuum=custom_continuum,
            clipping_level=CLIPPING_SIGMA * overview.scatter,
        )

    @property
    def channel_counts(self) -> np.ndarray:
        """The number of channels in each window."""
        return np.diff(self.sum_matrix.indptr)

    @property
    def is_fitted_channel(self) -> np.ndarray:
        """Whether each of `channels` is in a fitted window."""
        return self.is_fitted[self.window_index]

    def sum_windows(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of (..., channels) ``values`` over each window."""
        return (self.sum_matrix @ values.T).T

    def expand_windows(self, values: np.ndarray) -> np.ndarray:
        """Repeat (spectra, windows) ``values`` for each channel, in Fortran order."""
        return values.T.repeat(self.channel_counts, axis=0).T

    def estimate_continuum(self, spectra: np.ndarray, missing: np.ndarray | None) -> np.ndarray:
        """Return the continuum in `channels` of ``spectra``, which are zero where ``missing``."""
        if self.custom_continuum is not None:
            return self.custom_continuum(spectra, missing, self.channels)
        nodes = self.block_continuum.compute_nodes(spectra, missing)
        # One cosmic ray can raise a whole block, so spectra with high samples are clipped first.
        rows = np.flatnonzero(np.any(spectra > self.clipping_level, axis=1))
        if rows.size:
            row_missing = None if missing is None else gather_rows(missing, rows)
            row_spectra = gather_rows(spectra, rows)
            for _ in range(2):
                limit = (self.block_continuum.interpolation_matrix @ (2 * nodes[:, rows].clip(0))).T
                limit += self.clipping_level
                np.minimum(row_spectra, limit, out=limit)
                nodes[:, rows] = self.block_continuum.compute_nodes(limit, row_missing)
        return (self.interpolation_matrix @ nodes).T

    def filter_high_pass(self, terms: np.ndarray) -> np.ndarray:
        """Return `channels` of complete spectra, less their continuum. This filter is linear."""
        columns = np.ascontiguousarray(terms.T)
        continuum = self.interpolation_matrix @ (self.block_continuum.averaging_matrix @ columns)
        return (columns[self.channels] - continuum).T.astype(np.float32, copy=False)
