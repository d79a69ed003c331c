"""A set of samples, stored on the coarse grid on which it was detected."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse


@dataclass(frozen=True, eq=False)
class Voxels:
    """A subset of the samples of a (spectra, channels) array.

    Attributes
    ----------
    coarse : sparse array of bool, (cells, bins)
    cell, bin : ndarray of int
        The cell of each spectrum, and the bin of each channel.
    """

    coarse: sparse.csr_array
    cell: np.ndarray
    bin: np.ndarray

    @cached_property
    def _by_bin(self) -> sparse.csr_array:
        """The (bins, spectra) form."""
        return self.coarse[self.cell].T.tocsr()

    def get_indices(
        self, spectra: slice | np.ndarray, channels: slice = slice(None)
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (spectrum, channel) indices of the samples, within this selection."""
        cells = self.cell[spectra]
        bins = self.bin[channels]
        # Apply the more selective index first.
        if cells.size / self.cell.size < bins.size / self.bin.size:
            return self.coarse[cells][:, bins].nonzero()
        first_bin = bins.min()
        planes = self._by_bin[first_bin : bins.max() + 1, spectra][bins - first_bin]
        return planes.indices, np.repeat(np.arange(bins.size), np.diff(planes.indptr))

    def compute_union(self, other: Voxels) -> Voxels:
        """Return the union of this set and ``other``, in the bins of this set."""
        shape = other.coarse.shape[1], self.coarse.shape[1]
        rebin = sparse.csr_array((np.ones(self.bin.size, bool), (other.bin, self.bin)), shape)
        # A cell of the result is a pair of cells that some spectrum has.
        pairs = self.cell.astype(np.int64) * other.coarse.shape[0] + other.cell
        _, first_spectrum, cell = np.unique(pairs, return_index=True, return_inverse=True)
        coarse = (
            self.coarse[self.cell[first_spectrum]]
            + (other.coarse @ rebin)[other.cell[first_spectrum]]
        )
        return Voxels(coarse, cell, self.bin)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays for `from_arrays`. Saved models store their keys."""
        coarse = {"places": np.array(self.coarse.nonzero()), "shape": np.array(self.coarse.shape)}
        return coarse | {"cell": self.cell, "bin": self.bin}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Voxels:
        """Return the set that `arrays` serialised."""
        rows, columns = arrays["places"]
        coarse = sparse.csr_array(
            (np.ones(rows.size, bool), (rows, columns)), tuple(arrays["shape"])
        )
        return cls(coarse, arrays["cell"], arrays["bin"])

    def reorder_channels(self, channels: slice) -> Voxels:
        """Return the set for an array with its channels in another order."""
        return replace(self, bin=self.bin[channels])
