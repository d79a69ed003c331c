"""Partition of a spectrum into windows, each of which contains whole sky lines."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

MIN_WINDOW_WIDTH = 2.5  # FWHM; contains over 99 % of a centred Gaussian line
MAX_WINDOW_WIDTH = 6.0  # FWHM; trades the choice of boundaries against the number of windows
WIDTH_PENALTY = 0.7  # cost of the widest window; of two equal minima, it selects the nearer
MAX_OPTIONAL_BOUNDARY_COST = 1  # a boundary that is not required must lie within the noise


@dataclass(frozen=True, eq=False)
class Windows:
    """Contiguous ranges of channels that partition a spectrum.

    A shift or broadening of the sky lines moves little flux from one window to the next.

    Attributes
    ----------
    starts : ndarray of int, (windows,)
        The first channel of each window.
    window_index : ndarray of int, (channels,)
        The window of each channel.
    """

    starts: np.ndarray
    window_index: np.ndarray

    @classmethod
    def from_line_minima(cls, lines: np.ndarray, width: float) -> Windows:
        """Return windows whose boundaries lie at minima of ``lines``.

        The boundaries are selected greedily from the first channel. A boundary before channel
        ``i`` costs ``sqrt(lines[i - 1] + lines[i])``, plus a penalty on the window's width.

        Parameters
        ----------
        lines : ndarray, (channels,)
            The sky lines, in units of the noise.
        width : float
            Their FWHM in channels.
        """
        channel_count = lines.size
        min_width = round(MIN_WINDOW_WIDTH * width)
        max_width = round(MAX_WINDOW_WIDTH * width)
        boundary_cost = np.r_[0, np.sqrt((lines[1:] + lines[:-1]).clip(0))]
        width_penalty = np.linspace(0, WIDTH_PENALTY, max_width - min_width + 1)

        starts = [0]
        while True:
            first_candidate = starts[-1] + min_width
            last_candidate = min(starts[-1] + max_width, channel_count - min_width)
            cost = boundary_cost[first_candidate : last_candidate + 1]
            if not cost.size:
                break
            is_optional = channel_count - starts[-1] <= max_width
            if is_optional and cost.min() > MAX_OPTIONAL_BOUNDARY_COST:
                break
            starts.append(first_candidate + int(np.argmin(cost + width_penalty[: cost.size])))

        window_index = np.searchsorted(starts, np.arange(channel_count), "right") - 1
        return cls(np.array(starts), window_index)

    def __len__(self) -> int:
        return self.starts.size

    def reduce_sum(self, x: np.ndarray) -> np.ndarray:
        """Return the sum of ``x`` over each window, along the last axis. NaNs propagate."""
        if x.ndim == 2 and not x.flags.c_contiguous:
            # In this memory order, a sparse product is much faster than reduceat.
            return (self.build_sum_matrix(np.ones(x.shape[1])) @ x.T).T
        return np.add.reduceat(x, self.starts, axis=-1, dtype=np.result_type(x, np.float32))

    def reduce_max(self, x: np.ndarray) -> np.ndarray:
        """Return the maximum of ``x`` in each window, along the last axis."""
        return np.maximum.reduceat(x, self.starts, axis=-1)

    def build_sum_matrix(self, weights: np.ndarray) -> sparse.csr_array:
        """Return the (windows, channels) matrix that sums each window with these ``weights``."""
        channels = np.flatnonzero(weights)
        entries = weights[channels].astype(np.float32)
        shape = (len(self), weights.size)
        return sparse.csr_array((entries, (self.window_index[channels], channels)), shape)

    def normalize_profiles(self, lines: np.ndarray, valid_channels: np.ndarray) -> np.ndarray:
        """Return ``lines``, scaled to a sum of 1 over the ``valid_channels`` of each window.

        A window without lines gets a flat profile.
        """
        profiles = (lines + 1e-9 * lines.max() + 1e-30) * valid_channels
        window_sums = np.maximum(self.reduce_sum(profiles), 1e-35)
        return (profiles / window_sums[self.window_index]).astype(np.float32)
