"""Arrays in temporary files, so that memory does not grow with the field or the exposures."""

import ctypes
import mmap
import pickle
import tempfile
from contextlib import suppress
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from ..exceptions import wrap_errors

ALIGNMENT, CHUNK_SIZE = 64, 2**20  # bytes
MAX_IN_MEMORY_SPECTRA = (
    150_000  # whose maps are held in memory: more than one pointing of any spectrograph
)


def release_freed_memory() -> None:
    """Have glibc return the freed arrays of the last step to the system."""
    with suppress(AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def allocate_maps(shape: tuple[int, ...], dtype: type, n_spectra: int) -> np.ndarray:
    """Return zeros for the maps of a field; those of a mosaic are backed by a temporary file."""
    if n_spectra <= MAX_IN_MEMORY_SPECTRA:
        return np.zeros(shape, dtype)
    release_freed_memory()
    return allocate_memmap(shape, dtype)


def allocate_memmap(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return zeros that are backed by a temporary file, which goes when they do."""
    with wrap_errors("Cannot write a temporary file"), tempfile.TemporaryFile() as file:
        # Written out, since a full disk would otherwise kill the process at a later access.
        for _ in range(prod(shape) * np.dtype(dtype).itemsize // CHUNK_SIZE + 1):
            file.write(bytes(CHUNK_SIZE))
        file.flush()
        return np.ndarray(shape, dtype, mmap.mmap(file.fileno(), 0, trackfd=False))


def move_to_memmap(array: np.ndarray, n_spectra: int) -> np.ndarray:
    """Return ``array``, or for a mosaic a copy of it in `maps`."""
    if n_spectra <= MAX_IN_MEMORY_SPECTRA:
        return array
    copy = allocate_maps(array.shape, array.dtype.type, n_spectra)
    copy[...] = array
    return copy


def copy_to_memmap[T](value: T) -> T:
    """Return a copy of ``value`` whose arrays are mapped from a temporary file."""
    buffers: list[pickle.PickleBuffer] = []
    skeleton, spans = pickle.dumps(value, 5, buffer_callback=buffers.append), []
    with wrap_errors("Cannot write a temporary file"), tempfile.TemporaryFile() as file:
        for buffer in buffers:
            spans.append(slice(file.tell(), file.tell() + file.write(buffer.raw())))
            file.write(bytes(-file.tell() % ALIGNMENT))
        file.write(bytes(1))  # an empty file cannot be mapped
        file.flush()
        mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY, trackfd=False))
    return pickle.loads(skeleton, buffers=[mapped[span] for span in spans])
