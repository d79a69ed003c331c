"""ZAP as published: each spectrum over its variance, and a plain projection."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import ndimage, sparse

from ...core import parallel
from ...core.blocks import Block
from ...core.estimate import SkyEstimate, Table
from ...fitting import Field
from ...numerics import eigen, gaussian, robust
from ...numerics.arrays import fill_nan, gather_rows, subsample, zero_missing
from ..learned import Learned, build_segment_values
from .filters import Filter

MAX_MISSING_FRACTION = 0.25  # of a spectrum, for its NaNs to be filled


def _interpolate_nans(field: Field) -> sparse.csr_array:
    """Return the mean of the 26 neighbours of each NaN, in spectra that have only a few."""
    spectra, valid_channels = field.spectra, field.overview.valid_channels

    def find_nans(block: Block) -> np.ndarray:
        missing = np.isnan(block.read()) & valid_channels
        missing[missing.sum(axis=1) > MAX_MISSING_FRACTION * valid_channels.size] = False
        rows, channels = np.divmod(np.flatnonzero(missing.T), len(missing))[::-1]
        return np.stack([block.index[rows], channels])

    index, channel = np.hstack(list(spectra.map(find_nans)))
    shape = spectra.shape if spectra.is_cube else (1, spectra.n_spectra)
    has_nans = np.isin(np.arange(spectra.n_spectra), index).reshape(shape)
    neighbour_index = np.flatnonzero(ndimage.binary_dilation(has_nans, np.ones((3, 3))))
    flux, (y, x) = spectra.flux(neighbour_index), np.divmod(index, shape[1])
    total, count = np.zeros((2, index.size), np.float32)
    for dy, dx, dz in product((-1, 0, 1), repeat=3):
        neighbours = np.stack([y + dy, x + dx, channel + dz])
        inside = np.flatnonzero(
            ((neighbours >= 0) & ((*shape, valid_channels.size) > neighbours.T).T).all(axis=0)
        )
        values = flux[
            np.searchsorted(
                neighbour_index, neighbours[0, inside] * shape[1] + neighbours[1, inside]
            ),
            neighbours[2, inside],
        ]
        total[inside] += np.nan_to_num(values)
        count[inside] += np.isfinite(values)
    has_neighbour = count > 0
    samples = (index[has_neighbour], channel[has_neighbour])
    return sparse.csr_array(
        (total[has_neighbour] / count[has_neighbour], samples),
        (spectra.n_spectra, valid_channels.size),
    )


@dataclass(frozen=True, eq=False)
class Reader:
    """Reads blocks at unit throughput, with isolated NaNs filled from their neighbours."""

    patch: sparse.csr_array | None
    throughput: np.ndarray | None

    @classmethod
    def from_field(cls, field: Field, fill_nans: bool) -> Reader:
        """Find the NaNs, if they are to be filled."""
        return cls(_interpolate_nans(field) if fill_nans else None, field.inputs.throughput)

    def __call__(self, block: Block) -> np.ndarray:
        """Return a new (spectra, channels) array."""
        flux = block.read()
        if self.patch is not None:
            values = self.patch[block.index].tocoo()
            flux[values.row, values.col] = values.data
        return flux if self.throughput is None else flux / self.throughput[block.index, None]


@dataclass(frozen=True, eq=False)
class _Filtered:
    """The sample without level and continuum. Filtering is most of the work, so it is reused."""

    read: Reader
    continuum: Filter
    index: np.ndarray
    sample: np.ndarray


def read_sky_sample(
    field: Field, read: Reader, max_count: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and flux of the complete sky spectra, or else the most complete."""
    index = subsample(field.sources.sky_index, max_count or field.sources.sky_index.size)
    sample = field.spectra.gather(read, index)
    if np.isnan(sample).any():
        valid_counts = robust.count_valid(sample)
        missing_counts = np.isnan(sample[:, valid_counts > 0.5 * valid_counts.max()]).sum(axis=1)
        candidates = (
            missing_counts[missing_counts < missing_counts.max()]
            if missing_counts.min() < missing_counts.max()
            else missing_counts
        )
        rows = np.flatnonzero(missing_counts <= np.quantile(candidates, 0.25, method="lower"))
        index, sample = index[rows], gather_rows(sample, rows)
    return index, sample


def _compute_row_variances(x: np.ndarray, valid_count: np.ndarray | int) -> np.ndarray:
    """Return the variance of each row, which is zero in all but ``valid_count`` channels."""
    count = np.maximum(valid_count, 1)
    return (np.einsum("ij,ij->i", x, x) / count - (x.sum(axis=1) / count) ** 2).astype(np.float32)


def fit_eigenspectra(
    field: Field,
    read: Reader,
    index: np.ndarray,
    sample: np.ndarray,
    level: np.ndarray,
    continuum: Filter,
    count_rule: Callable[[int, np.ndarray], int],
    max_count: int,
) -> Learned:
    """Filter and normalise the sample, from which ``level`` is gone, and decompose each segment."""
    n_threads, step = field.spectra.n_threads, max(field.spectra.block_size // level.size, 1)
    parts = [sample[i : i + step] for i in range(0, len(sample), step)]
    list(
        parallel.map_in_threads(
            lambda part: continuum.remove(part).size, parts, n_threads, "Filtering"
        )
    )
    cache = (
        _Filtered(read, continuum, index, sample.copy(order="F"))
        if field.spectra.is_local
        else None
    )
    sample[:, ~field.overview.valid_channels] = 0
    missing = zero_missing(sample)
    mean, rms = np.zeros((2, level.size), np.float32)
    components, variances, counts = [], [], []
    for i, segment in enumerate(continuum.segments):
        x = sample[:, segment]
        variance = _compute_row_variances(
            x,
            field.overview.valid_channels[segment].sum()
            - (0 if missing is None else missing[:, segment].sum(axis=1)),
        )
        typical = float(np.median(variance)) or 1.0
        x *= (typical / np.where(variance > 0, variance, np.inf))[:, None]
        mean[segment], rms[segment] = x.mean(axis=0), np.sqrt(typical)
        x -= mean[segment]
        with parallel.limit_blas_threads(n_threads):
            values, axes = eigen.compute_principal_axes(
                x, min(2 * max_count, len(x) - 1) or 1, min(x.shape)
            )
        counts.append(min(count_rule(i, values), len(axes)))
        components.append(np.zeros((len(axes), level.size), np.float32))
        components[-1][:, segment] = axes * np.sqrt(
            np.maximum(values[: len(axes), None], 1e-12 * typical)
        )
        variances.append(values / typical)
    curves = {"components": np.vstack(components), "mean": mean, "rms": rms}
    return Learned(
        field.spectra.wavelength,
        level,
        curves,
        build_segment_values(components, variances, counts),
        cache,
    )


def _build_block_filter(
    field: Field, learned: Learned, continuum: Filter, fill_nans: bool
) -> Callable[[Block], np.ndarray]:
    """Return the function that gives a block's spectra without zero level and continuum."""
    level, cache = learned.level, learned.cache
    read = cache.read if cache else Reader.from_field(field, fill_nans)
    index, sample = np.zeros(0, int), np.zeros((0, level.size), np.float32)
    if cache and continuum.is_like(cache.continuum):
        index, sample = cache.index, cache.sample

    def filter_block(block: Block) -> np.ndarray:
        x, is_cached = read(block) - level, np.isin(block.index, index)
        if not is_cached.all():
            uncached = gather_rows(x, np.flatnonzero(~is_cached))
            continuum.remove(uncached)
            x[~is_cached] = uncached
        x[is_cached] = gather_rows(sample, np.searchsorted(index, block.index[is_cached]))
        return x

    return filter_block


def project_spectra(
    field: Field, learned: Learned, selected: np.ndarray, continuum: Filter, fill_nans: bool
) -> SkyEstimate:
    """Project every filtered spectrum onto the chosen eigenspectra."""
    basis, mean, rms = (
        learned.curves["components"][selected],
        learned.curves["mean"],
        learned.curves["rms"],
    )
    is_fitted = field.overview.valid_channels & ~field.protected()
    level, segments = learned.level, continuum.segments
    filtered = _build_block_filter(field, learned, continuum, fill_nans)
    solver = np.linalg.pinv((basis * is_fitted).astype(float), 1e-7).astype(np.float32)
    means = np.zeros((len(segments), level.size), np.float32)
    for i, segment in enumerate(segments):
        means[i, segment] = mean[segment]
    mean_coefficients = means @ solver

    def fit_block(block: Block) -> np.ndarray:
        x = filtered(block)
        x[:, np.flatnonzero(~is_fitted)] = 0
        missing = zero_missing(x)
        valid_counts = [
            is_fitted[s].sum() - (0 if missing is None else missing[:, s].sum(axis=1))
            for s in segments
        ]
        variances = [
            _compute_row_variances(x[:, s], n) / rms[s].mean() ** 2
            for s, n in zip(segments, valid_counts, strict=True)
        ]
        scales = np.column_stack(variances)
        coefficients = x @ solver - scales @ mean_coefficients
        if missing is not None and selected.size:
            # A dot product would take the missing channels for zeros.
            rows = np.flatnonzero(missing.any(axis=1))
            weights = is_fitted * ~missing[rows] / rms**2
            for i in np.unique(segment_index := learned.values["segment"][selected]):
                s, columns = segments[min(i, len(segments) - 1)], np.flatnonzero(segment_index == i)
                residual = (fill_nan(x[rows]) - scales[rows] @ means)[:, s]
                coefficients[np.ix_(rows, columns)] = gaussian.solve_posterior_mean(
                    basis[columns][:, s], residual, weights[:, s]
                )
        return np.hstack([coefficients, scales])

    fitted = np.vstack(list(field.spectra.map(fit_block, "Fitting")))
    # The projection takes some of the noise with it, and spreads it over other channels.
    variance = field.overview.noise**2
    leverage = np.einsum("ck,kc->c", solver, basis)
    absorbed_variance = np.einsum("kc,kc->c", (solver.T * variance) @ solver @ basis, basis)
    n = field.spectra.n_spectra
    sky = Table.of(n, level, (fitted, np.vstack([basis, means]))).scale_rows(
        field.inputs.throughput
    )
    return SkyEstimate(
        sky,
        Table.of(n, 1 - 2 * leverage + absorbed_variance / variance),
        None,
        fitted[:, : selected.size],
    )
