"""Segments, and the choice of continuum filter."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy import ndimage

from ...numerics import continuum, medians
from ...numerics.arrays import gather_rows, zero_missing
from ...sky import Overview

CONTINUA = ("blocks", "weighted", "median", "polynomial", "none")
# zap 2.2 leaves the last 2.2 % of a spectrum, where MUSE is noisiest, out of the polynomial.
POLYNOMIAL_RANGE = 3600 / 3681


def split_segments(edges: Sequence[float], wavelength: np.ndarray) -> list[slice]:
    """Return the channels between the ``edges`` that lie within the data."""
    cuts = np.searchsorted(wavelength, np.sort(np.atleast_1d(edges)), "right")
    cuts = np.unique(cuts[(cuts >= 4) & (cuts <= wavelength.size - 4)])
    return [slice(a, b) for a, b in pairwise([0, *cuts.tolist(), wavelength.size])]


class Filter:
    """The continuum of spectra without their zero ``level``.

    Channels that hold no data, or that are to be ignored, are skipped.
    """

    def __init__(
        self,
        kind: str,
        segments: list[slice],
        widths: np.ndarray | None,
        boxcar: int,
        level: np.ndarray,
        overview: Overview,
        ignore: np.ndarray | None,
    ) -> None:
        self.kind, self.segments, self.boxcar, self.size = kind, segments, boxcar, level.size
        default_width = overview.block_width * (1 if kind == "blocks" else 8)
        self.widths = np.full(len(segments), default_width) if widths is None else widths
        self.blocks = {
            int(w): overview.continuum(ignore, int(w)) for w in self.widths if kind == "blocks"
        }
        self.is_default = kind == "blocks" and widths is None
        self.rough = overview.continuum(ignore)
        usable = overview.valid_channels if ignore is None else overview.valid_channels & ~ignore
        self.usable = np.flatnonzero(usable if usable.sum() > 6 else overview.valid_channels)
        size = np.abs(level[self.usable])
        self.weights = 1 / np.maximum(size, 1e-2 * np.median(size) or 1.0)

    def __call__(
        self, x: np.ndarray, missing: np.ndarray | None, channels: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the continuum in ``channels`` of ``x``, which is zero where ``missing``."""
        selection = slice(None) if channels is None else channels
        if len(set(self.widths)) == 1:
            return self._filter_with_width(x, missing, int(self.widths[0]), selection)
        by_width = {
            w: self._filter_with_width(x, missing, int(w), slice(None)) for w in set(self.widths)
        }
        return np.hstack(
            [by_width[w][:, part] for w, part in zip(self.widths, self.segments, strict=True)]
        )[:, selection]

    def get_unless_default(self) -> Filter | None:
        """Return this filter, or None if it equals the estimator's default."""
        return None if self.is_default else self

    def is_like(self, other: Filter) -> bool:
        """Return whether two filters of one subtractor give the same result."""
        return np.array_equal(self.widths, other.widths) and np.array_equal(
            self.usable, other.usable
        )

    def remove(self, x: np.ndarray) -> np.ndarray:
        """Subtract the continuum from ``x``, which may hold NaNs, in place; return it."""
        missing = zero_missing(x)
        x -= (smooth := self(x, missing))
        if missing is not None:
            np.copyto(x, np.nan, where=missing)
        return smooth

    def _filter_with_width(
        self, x: np.ndarray, missing: np.ndarray | None, width: int, channels: slice | np.ndarray
    ) -> np.ndarray:
        if self.kind == "none":
            return np.zeros_like(x[:, channels])
        if self.kind == "blocks":
            return self.blocks[width].compute_continuum(x, missing, channels)
        rows = np.ascontiguousarray(x if self.usable.size == self.size else x[:, self.usable])
        if (
            missing is not None
            and (incomplete_rows := np.flatnonzero(missing[:, self.usable].any(axis=1))).size
        ):
            gaps, rows = gather_rows(missing, incomplete_rows), rows.copy()
            interpolated = self.rough.compute_continuum(gather_rows(x, incomplete_rows), gaps)
            rows[incomplete_rows] += (interpolated * gaps)[:, self.usable]
        if self.kind == "polynomial":
            is_fitted = self.usable < POLYNOMIAL_RANGE * self.size - 1e-6
            return continuum.fit_polynomial(rows, 5, self.usable, is_fitted, self.size)[:, channels]
        if self.boxcar > 1:
            rows = ndimage.uniform_filter1d(rows, self.boxcar, axis=1)
        if self.kind == "median":
            smooth = medians.compute_running_median(rows, width)
        else:
            smooth = medians.compute_weighted_running_median(rows, self.weights, width)
        if self.usable.size < self.size:
            smooth = smooth[
                :, np.searchsorted(self.usable, np.arange(self.size)).clip(max=self.usable.size - 1)
            ]
        return np.asfortranarray(smooth[:, channels])
