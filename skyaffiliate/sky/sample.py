"""The one bounded sample of spectra, which every step shares."""

from dataclasses import dataclass, field, replace

import numpy as np

from ..core.spectra import Spectra
from ..numerics import robust
from ..numerics.arrays import select_rows, subsample

SAMPLE_SIZE = 1600  # spectra; their mean then has 2.5 % of the noise of one
MIN_OTHER_COUNT = 300  # spectra that are no candidates for sky, such as the objects of a frame
RUN_LENGTH = 8  # adjacent spectra, whose differences show the noise


@dataclass(frozen=True, eq=False)
class SpectrumSample:
    """Some of an exposure's spectra. They are read once, when first used.

    Attributes
    ----------
    spectra : Spectra
    index : ndarray of int
        Ascending indices into the flattened field.
    """

    spectra: Spectra
    index: np.ndarray
    _cache: dict[str, np.ndarray] = field(default_factory=dict, init=False, repr=False)

    @property
    def flux(self) -> np.ndarray:
        """The read-only (spectra, channels) flux, with NaN for no data."""
        if "flux" not in self._cache:
            self._cache["flux"] = self.spectra.flux(self.index)
            self._cache["flux"].flags.writeable = False
        return self._cache["flux"]

    def select_indices(
        self, allowed: np.ndarray, max_count: int, run_length: int = 1
    ) -> np.ndarray:
        """Return at most about ``max_count`` of the indices ``allowed`` that are in the sample.

        The choice is made before ``allowed`` is applied, so that one more or one fewer allowed
        spectrum does not change the rest of it.
        """
        is_allowed = np.isin(self.index, allowed)
        if (count := np.count_nonzero(is_allowed)) <= max_count:
            return self.index[is_allowed]
        allowed_fraction = 2 ** np.round(np.log2(count / self.index.size))
        rows = subsample(np.arange(self.index.size), int(max_count / allowed_fraction), run_length)
        return self.index[rows[is_allowed[rows]]]

    def read_flux(self, index: np.ndarray, throughput: np.ndarray | None = None) -> np.ndarray:
        """Return a copy of the sampled spectra ``index``, divided by their ``throughput``."""
        flux = select_rows(self.flux, np.searchsorted(self.index, index))
        if throughput is not None:
            return flux / throughput[index, None].astype(np.float32)
        return flux.copy(order="F") if flux is self.flux else flux

    def ensure_count(self, allowed: np.ndarray, min_count: int) -> SpectrumSample:
        """Return a sample with at least about ``min_count`` of ``allowed``, or with all."""
        if np.count_nonzero(np.isin(self.index, allowed)) >= min(min_count, allowed.size):
            return self
        added = _select_patches(self.spectra, allowed)
        return SpectrumSample(self.spectra, np.union1d(self.index, added))

    def release_flux(self) -> SpectrumSample:
        """Return the same sample without its flux in memory."""
        return replace(self)


def _select_patches(spectra: Spectra, candidates: np.ndarray) -> np.ndarray:
    """Return up to `SAMPLE_SIZE` of ``candidates``, most with a neighbour along each axis."""
    if not spectra.is_cube or candidates.size <= SAMPLE_SIZE:
        return subsample(candidates, SAMPLE_SIZE, RUN_LENGTH)
    lower_rows = subsample(candidates, SAMPLE_SIZE // 2, RUN_LENGTH)
    upper_rows = lower_rows + spectra.shape[1]
    return np.union1d(lower_rows, upper_rows[np.isin(upper_rows, candidates)])


def sample_spectra(spectra: Spectra, candidates: np.ndarray) -> SpectrumSample:
    """Return a sample of the ``candidates`` for sky, together with some of the other spectra."""
    others = np.setdiff1d(np.arange(spectra.n_spectra), candidates, assume_unique=True)
    others = subsample(others, max(SAMPLE_SIZE - candidates.size, MIN_OTHER_COUNT), RUN_LENGTH)
    index = _select_patches(spectra, candidates)
    sample = SpectrumSample(spectra, np.union1d(index, others))
    if index.size == candidates.size:
        return sample
    has_data = robust.count_valid(sample.flux.T)[np.isin(sample.index, index)] > 0
    if has_data.mean() >= 0.5:
        return sample
    # Most of the field is padding, so one pass finds the spectra that have data.
    blocks = spectra.map(lambda block: ~np.isnan(block.read()).all(axis=1), only=candidates)
    index = _select_patches(spectra, candidates[np.concatenate(list(blocks))])
    return SpectrumSample(spectra, np.union1d(index, others))
