"""One cleaned exposure, resampled onto the stack's grid a few channels at a time."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from ..core.blocks import Block
from ..core.estimate import Product, Renderer
from ..core.memmaps import copy_to_memmap
from ..core.spectra import Spectra
from ..numerics import robust
from ..numerics.arrays import subsample, zero_missing
from ..numerics.overlap import compute_correlation_factor
from .grid import Box, SpatialOverlaps, StackGrid

NOISE_SAMPLE_SIZE = 1000  # spaxels
# A sample loses weight once its variance exceeds this multiple of the typical one, unless it has
# the signal-to-noise ratio of a source, whose photons explain that.
MAX_VARIANCE_RATIO, SOURCE_SIGNAL_TO_NOISE = 30, 10
MIN_COVERAGE = 1e-12  # keeps a divisor positive


@dataclass(frozen=True, eq=False, kw_only=True)
class Slab:
    """Some channels of one exposure on the grid.

    Attributes
    ----------
    box : (slice, slice)
    flux, variance, coverage : ndarray, (y, x, channels)
        ``coverage`` is the fraction of a voxel that has data. The others are 0 where it is.
    typical_variance : ndarray, (channels,)
        What a blank voxel adds to the variance of a large aperture. NaN in a plane without data.
    """

    box: Box
    flux: np.ndarray
    variance: np.ndarray
    coverage: np.ndarray
    typical_variance: np.ndarray


def _measure_variance(flux: np.ndarray) -> np.ndarray:
    """Return the variance in each channel, from the differences between adjacent spaxels."""
    index = subsample(np.arange(len(flux) - 1), 2 * NOISE_SAMPLE_SIZE)
    return robust.compute_rms(flux[index + 1] - flux[index]) ** 2 / 2


def _compute_sample_weights(
    flux: np.ndarray, variance: np.ndarray, typical_variance: np.ndarray
) -> np.ndarray:
    """Return 1 for ordinary samples, and 0 for those without data or with infinite variance.

    Weights that followed each sample's variance would follow its noise too, and dim the sources.
    """
    weights = (np.isfinite(flux) & (typical_variance > 0)).astype(np.float32)
    rows, channels = np.nonzero(variance > MAX_VARIANCE_RATIO * typical_variance)
    explained = np.square(np.nan_to_num(flux[rows, channels]) / SOURCE_SIGNAL_TO_NOISE)
    explained += MAX_VARIANCE_RATIO * typical_variance[channels]
    weights[rows, channels] *= np.minimum(explained / variance[rows, channels], 1)
    return weights


@dataclass(frozen=True, eq=False, kw_only=True)
class StackInput:
    """One exposure of the stack.

    Attributes
    ----------
    spectra : Spectra
    renderer : Renderer or None
        None if the spectra are already clean.
    spatial : SpatialOverlaps
    spectral : sparse array, (channels of the grid, channels)
    factor : ndarray, (channels,)
        From the internal unit to that of the stack, with the exposure's flux scale.
    volume : ndarray, (channels,)
        Of a sample, in voxels of the grid.
    """

    spectra: Spectra
    renderer: Renderer | None
    spatial: SpatialOverlaps
    spectral: sparse.csr_array
    factor: np.ndarray
    volume: np.ndarray

    @classmethod
    def from_spectra(
        cls, spectra: Spectra, renderer: Renderer | None, grid: StackGrid, flux_scale: float
    ) -> StackInput:
        """Find how the exposure covers ``grid``."""
        renderer, spatial = copy_to_memmap(
            (renderer, grid.compute_spatial_overlaps(spectra, snap=True))
        )
        return cls(
            spectra=spectra,
            renderer=renderer,
            spatial=spatial,
            spectral=grid.compute_spectral_overlaps(spectra),
            factor=grid.compute_flux_factor(spectra) / flux_scale,
            volume=grid.compute_area_ratio(spectra) * grid.compute_width_ratio(spectra),
        )

    @property
    def correlation_factors(self) -> tuple[float, float]:
        """By how much resampling raises the variance of a sum over pixels, and over channels."""
        return compute_correlation_factor(self.spatial.areas), compute_correlation_factor(
            self.spectral
        )

    def _read_block(self, channels: slice) -> Block:
        spectra, encoding = self.spectra, self.spectra.encoding
        if encoding.descending:
            count = spectra.n_channels
            channels = slice(count - channels.stop, count - channels.start)
        stored = spectra.stored.select_part((slice(None), ..., channels))
        if self.renderer is not None:
            products: tuple[Product, ...] = ("clean",)
            products += () if stored.uncertainty is None else ("uncertainty",)
            flux, *uncertainty = self.renderer(products, stored, slice(None), channels)
            stored = replace(stored, flux=flux, uncertainty=next(iter(uncertainty), None))
        dead = None if encoding.dead is None else encoding.dead[channels]
        return Block(np.arange(spectra.n_spectra), stored, replace(encoding, dead=dead))

    def resample(self, grid_channels: slice, unit: float) -> Slab | None:
        """Return the ``grid_channels`` in multiples of ``unit``; None if the exposure lacks all."""
        spectral = self.spectral[grid_channels]
        if not spectral.nnz:
            return None
        channels = slice(int(spectral.indices.min()), int(spectral.indices.max()) + 1)
        block, factor = self._read_block(channels), (self.factor[channels] / unit).astype("f4")
        flux = np.multiply(block.read(), factor, order="C")
        if (variance := block.read_variance()) is None:
            typical = _measure_variance(flux)
            variance = np.tile(typical, (len(flux), 1))
        else:
            variance = np.multiply(variance, factor**2, order="C")
            index = subsample(np.arange(len(flux)), NOISE_SAMPLE_SIZE)
            is_measured = np.isfinite(flux[index] + variance[index])
            typical = robust.compute_median(np.where(is_measured, variance[index], np.nan))
            typical = np.where(typical > 0, typical, _measure_variance(flux))
            np.copyto(variance, typical, where=np.isnan(variance))
        weights = _compute_sample_weights(flux, variance, typical)
        np.copyto(variance, 0, where=weights == 0)
        zero_missing(flux)

        channel_shares = spectral[:, channels].toarray().T
        is_identity = np.array_equal(channel_shares, np.eye(len(channel_shares)))

        def split_flux(values: np.ndarray, power: int) -> np.ndarray:
            values = values if is_identity else values @ channel_shares**power
            return (self.spatial.areas.power(power) @ values).reshape(*self.spatial.shape, -1)

        coverage = split_flux(weights, 1)
        divisor = np.maximum(coverage, np.float32(MIN_COVERAGE))
        with np.errstate(invalid="ignore"):
            typical_sum = np.nan_to_num(typical * self.volume[channels]) @ channel_shares
            typical = typical_sum / ((typical > 0) @ channel_shares)
        return Slab(
            box=self.spatial.box,
            flux=split_flux(flux * weights, 1) / divisor,
            variance=split_flux(variance * weights**2, 2) / divisor**2,
            coverage=coverage,
            typical_variance=typical.astype(np.float32),
        )
