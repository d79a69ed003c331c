"""Dask arrays, driven through the same block functions as arrays in memory."""

import inspect
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import dask
import dask.array as da
import numpy as np
from dask.base import get_scheduler

from ..core import memmaps
from ..core.blocks import Stored
from ..core.estimate import Product, Renderer
from ..core.spectra import Job, Spectra, get_output_type

TASK_SIZE = 8_000_000  # samples that one task reads
MAX_LOADED_SIZE = 64_000_000  # samples, up to which the fit reads a cube once and holds it
MAX_DISK_FRACTION = 0.5  # of the free temporary space, which a copy of a larger cube may take


def convert_to_dask(array: Any, chunks: Any) -> da.Array:
    """Return a NumPy or Dask ``array`` as a Dask array with these ``chunks``."""
    if isinstance(array, da.Array):
        return array.rechunk(chunks)
    return da.from_array(array, chunks, name=f"stored-{uuid.uuid4().hex}")


def _split_chunks(stored: Stored, chunks: Any) -> list[np.ndarray | None]:
    stored = stored.map_arrays(
        lambda a: convert_to_dask(a, chunks).to_delayed(optimize_graph=False)
    )
    return [stored.flux, stored.bad, stored.uncertainty]


def _has_cluster() -> bool:
    """Return whether Dask's scheduler is the method of a ``dask.distributed.Client``."""
    return inspect.ismethod(get_scheduler())


def _fits_in_temporary_directory(stored: Stored) -> bool:
    size = sum(a.nbytes for a in vars(stored).values() if isinstance(a, da.Array))
    return size < MAX_DISK_FRACTION * shutil.disk_usage(tempfile.gettempdir()).free


def _copy_to_memmaps(stored: Stored) -> Stored:
    """Return ``stored`` with its Dask arrays computed into temporary files, plane by plane."""
    sources = {
        name: np.moveaxis(array, -1, 0)
        for name, array in vars(stored).items()
        if isinstance(array, da.Array)
    }
    copies = {name: memmaps.allocate_memmap(a.shape, a.dtype) for name, a in sources.items()}
    # Other processes could not write to these maps.
    da.store(list(sources.values()), list(copies.values()), lock=False, scheduler="threads")
    return replace(stored, **{name: np.moveaxis(copy, 0, -1) for name, copy in copies.items()})


def _run_jobs[R](jobs_by_task: dict[int, list[Job[R]]], task_index: int, *arrays: Any) -> list[R]:
    return [job(Stored(*arrays), band) for band, job in jobs_by_task[task_index]]


def _render_chunk(
    renderer: Renderer,
    product: Product,
    channels: slice,
    dtype: np.dtype,
    *arrays: Any,
) -> np.ndarray:
    assert renderer.held is not None
    [part] = renderer((product,), Stored(*arrays).select_part(...), renderer.held, channels)
    return part.reshape(arrays[0].shape).astype(dtype, copy=False)


@dataclass(frozen=True, eq=False)
class LazySpectra(Spectra):
    """A cube whose blocks are computed wherever Dask's scheduler puts them."""

    is_local: ClassVar[bool] = False

    #: A copy of the cube in this process, in memory or in temporary files.
    loaded: Spectra | None = None
    #: A copy on the workers of a cluster, in the chunks of the tasks.
    persisted: Stored | None = None

    def cache_arrays(self) -> Spectra:
        """Compute the cube once, so that the fit's passes do not each evaluate its graph."""
        stored = self.stored
        if stored.flux.size <= MAX_LOADED_SIZE:
            local = Stored(*dask.compute(stored.flux, stored.bad, stored.uncertainty))
        elif _has_cluster():
            rechunked = stored.map_arrays(
                lambda a: convert_to_dask(a, (self._rows_per_task, -1, -1))
            )
            arrays = dask.persist(rechunked.flux, rechunked.bad, rechunked.uncertainty)
            return replace(self, persisted=Stored(*arrays))
        elif _fits_in_temporary_directory(stored):
            local = _copy_to_memmaps(stored)
        else:
            return self
        return replace(self, loaded=Spectra(local, self.wavelength, n_threads=self.n_threads))

    @property
    def cached(self) -> Stored:
        """The copy that `cache_arrays` has made, if any."""
        return self.loaded.stored if self.loaded else self.persisted or self.stored

    @property
    def _rows_per_task(self) -> int:
        """The rows that one task reads: a whole number of bands."""
        band = self.split_bands()[0].stop
        return band * max(TASK_SIZE // (band * self.shape[1] * self.n_channels), 1)

    @property
    def _max_block_rows(self) -> int:
        return self._rows_per_task if self.loaded is None else super()._max_block_rows

    @cached_property
    def _task_arrays(self) -> list[np.ndarray | None]:
        return _split_chunks(self.cached, (self._rows_per_task, -1, -1))

    def execute[R](self, jobs: list[Job[R]], label: str) -> Iterator[R]:
        """Run each job on its band of rows, as Dask tasks."""
        if self.loaded is not None:
            yield from self.loaded.execute(jobs, label)
            return
        grouped: dict[int, list[Any]] = {}
        for band, job in jobs:
            task_index, first = divmod(band.start, self._rows_per_task)
            grouped.setdefault(task_index, []).append(
                (slice(first, first + band.stop - band.start), job)
            )
        # The jobs share their arrays, so they form one node, which a worker holds only once.
        jobs_node = dask.delayed(grouped, name=f"jobs-{uuid.uuid4().hex}", traverse=False)
        tasks = [
            dask.delayed(_run_jobs)(
                jobs_node,
                task_index,
                *(None if a is None else a[task_index, 0, 0] for a in self._task_arrays),
            )
            for task_index in grouped
        ]
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"}):
            task_results = dask.compute(*tasks)
        for results in task_results:
            yield from results

    def render(self, renderer: Renderer, product: Product) -> Any:
        """Return a product as a Dask array with the chunks of the input."""
        flux = self.stored.flux
        template = self.stored.uncertainty if product == "uncertainty" else flux
        dtype = get_output_type(template.dtype)
        index, renderers = np.arange(self.n_spectra).reshape(self.shape), {}
        arrays = _split_chunks(self.stored, flux.chunks)
        blocks = np.empty(flux.numblocks, object)
        for block_index, slices in zip(
            np.ndindex(blocks.shape), da.core.slices_from_chunks(flux.chunks), strict=True
        ):
            parts = (None if a is None else a[block_index] for a in arrays)
            if block_index[:2] not in renderers:
                # A worker is sent the coefficients of its own spaxels only.
                block_renderer = renderer.select_spectra(index[slices[:2]].ravel())
                renderers[block_index[:2]] = dask.delayed(
                    block_renderer, name=f"sky-{uuid.uuid4().hex}"
                )
            task = dask.delayed(_render_chunk)(
                renderers[block_index[:2]], product, slices[2], dtype, *parts
            )
            blocks[block_index] = da.from_delayed(task, [s.stop - s.start for s in slices], dtype)
        return da.block(blocks.tolist())
