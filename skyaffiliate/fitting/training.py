"""The part of the sample from which the priors and the residual variance are measured."""

from dataclasses import dataclass

import numpy as np

from ..core import parallel
from ..numerics import robust
from ..numerics.arrays import select_rows, subsample, zero_missing
from .field import Field
from .fitter import FitResult, FitSetup, Fitter
from .source_features import MIN_SOURCE_COUNT, SourceFeatures, measure_source_features

# The variance is measured on the sky spectra, and on the faintest objects up to this number or
# this fraction of the sample.
MIN_FAINT_COUNT, MIN_FAINT_FRACTION = 20, 0.25


@dataclass(frozen=True, eq=False)
class TrainingSample:
    """Spectra at unit throughput, with NaN on the source lines of a cube.

    Attributes
    ----------
    index : ndarray of int
    flux : ndarray, (spectra, channels)
    is_sky, is_source : ndarray of bool
        Whether the mean sky is learned from each spectrum, and whether it holds a source.
    brightness : ndarray
        The mean flux of each between the sky lines.
    is_faint : ndarray of bool
        Whether its noise is about that of the sky alone.
    n_threads : int or None
    """

    index: np.ndarray
    flux: np.ndarray
    is_sky: np.ndarray
    is_source: np.ndarray
    brightness: np.ndarray
    is_faint: np.ndarray
    n_threads: int | None

    @classmethod
    def from_field(cls, field: Field, max_sky_count: int, max_source_count: int) -> TrainingSample:
        """Take blank spectra and sources from the field's sample, up to about these numbers."""
        sample, source_mask = field.sample, field.sources.mask.ravel()
        index = sky_index = sample.select_indices(field.sources.sky_index, max_sky_count, 4)
        if max_source_count:
            # A dark spectrum lacks the sky's lines with its continuum, as if they were a source's.
            is_lit = True if field.detection is None else ~field.detection.is_dark.ravel()
            sampled_sources = sample.index[(source_mask & is_lit)[sample.index]]
            index = np.union1d(sky_index, subsample(sampled_sources, max_source_count, 2))
        flux = sample.read_flux(index, field.inputs.throughput)
        if field.detection:
            flux[field.detection.emission.voxels.get_indices(index)] = np.nan
        rows = np.flatnonzero(robust.count_valid(flux.T) > 0)
        index, flux = index[rows], select_rows(flux, rows)
        is_sky = np.isin(index, sky_index)
        brightness = np.nan_to_num(robust.compute_mean(flux.T, field.overview.continuum_weights))
        faint_count = max(is_sky.sum(), int(MIN_FAINT_FRACTION * index.size), MIN_FAINT_COUNT)
        order = np.argsort(np.where(is_sky, -np.inf, brightness), kind="stable")
        return cls(
            index=index,
            flux=flux,
            is_sky=is_sky,
            is_source=source_mask[index],
            brightness=brightness,
            is_faint=np.isin(np.arange(index.size), order[:faint_count]),
            n_threads=field.spectra.n_threads,
        )

    def select_subset(self, index: np.ndarray) -> TrainingSample:
        """Return the spectra among ``index``, with all the sky spectra if those are few."""
        is_selected = np.isin(self.index, index)
        if np.count_nonzero(is_selected & self.is_sky) < MIN_FAINT_COUNT:
            is_selected[subsample(np.flatnonzero(self.is_sky), MIN_FAINT_COUNT)] = True
        rows = np.flatnonzero(is_selected)
        return TrainingSample(
            index=self.index[rows],
            flux=select_rows(self.flux, rows),
            is_sky=self.is_sky[rows],
            is_source=self.is_source[rows],
            brightness=self.brightness[rows],
            is_faint=self.is_faint[rows],
            n_threads=self.n_threads,
        )

    def fit(self, fitter: Fitter, mean: np.ndarray) -> FitResult:
        """Fit all the spectra, less the spectrum ``mean``."""

        def fit_rows(rows: slice) -> FitResult:
            return fitter.fit(self.flux[rows] - mean, self.is_source[rows])

        if self.flux.size <= parallel.MIN_SPLIT_SIZE:
            return fit_rows(slice(None))
        middle = self.index.size // 2
        halves = slice(middle), slice(middle, None)
        first, second = map(vars, parallel.map_in_threads(fit_rows, halves, self.n_threads))
        return FitResult(**{name: np.concatenate([first[name], second[name]]) for name in first})

    def measure_features(self, setup: FitSetup, mean: np.ndarray) -> SourceFeatures:
        """Return the features that the sources have in common, as they are before any fit."""
        selection = setup.selection
        if np.count_nonzero(self.is_source) < MIN_SOURCE_COUNT:
            return SourceFeatures(np.zeros(selection.channels.size, np.float32))
        spectra = self.flux - mean
        selected = spectra[:, selection.channels]
        continuum = selection.estimate_continuum(spectra, zero_missing(spectra))
        return measure_source_features(
            selected - continuum,
            continuum,
            self.is_source,
            overview=setup.overview,
            selection=setup.selection,
        )
