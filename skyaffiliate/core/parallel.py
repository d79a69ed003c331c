"""Threads and progress."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache
from typing import Any

import numpy as np
from astropy.utils.console import isatty
from threadpoolctl import ThreadpoolController
lazy from tqdm import tqdm

CHUNK_SIZE = 500_000  # samples
MIN_SPLIT_SIZE = 250_000  # samples, from which a second thread gains more than it costs
_worker = threading.local()  # marks the threads of `run`, whose own work shows no second bar


def count_available_cores() -> int:
    """Return the number of cores that this process may use, as under a batch system."""
    return os.process_cpu_count() or 1


@cache
def _get_controller() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (SciPy has its own BLAS, which must be loaded to be found)

    return ThreadpoolController()


class _OneBlasThread:
    """A context in which BLAS uses one thread. The last caller to leave restores the number."""

    def __init__(self) -> None:
        self._lock, self._inside = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._limit = _get_controller().limit(limits=1, user_api="blas")
            self._inside += 1

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._limit.restore_original_limits()


one_blas_thread = _OneBlasThread()


@contextmanager
def limit_blas_threads(n_threads: int | None) -> Generator[None]:
    """Let BLAS use this many threads for a while; None means all cores."""
    with (
        one_blas_thread,
        _get_controller().limit(limits=n_threads or count_available_cores(), user_api="blas"),
    ):
        yield


def show_progress[R](results: Iterator[R], label: str, total: int) -> Iterable[R]:
    """Add a bar, which shows in a terminal or notebook once the work has taken a while."""
    # A notebook's streams are no terminals, and it paints the error stream red.
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    if not label or hasattr(_worker, "is_busy") or not (in_notebook or isatty(sys.stderr)):
        return results
    return tqdm(
        results,
        desc=label,
        total=total,
        file=sys.stdout if in_notebook else sys.stderr,
        delay=0.3,
        leave=False,
        bar_format="{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}",
    )


def map_columns(
    function: Callable[[np.ndarray], np.ndarray], x: np.ndarray, n_threads: int | None
) -> np.ndarray:
    """Return ``function(x)``, which treats each column alone, from pieces that fit the cache."""
    pieces = np.array_split(x, min(x.size // CHUNK_SIZE + 1, x.shape[1]), axis=1)
    return np.concatenate(list(map_in_threads(function, pieces, n_threads)))


def _map_with_prefetch[T, R](
    function: Callable[[T], R], items: Sequence[T], n_threads: int
) -> Generator[R]:
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(n_threads, initializer=setattr, initargs=(_worker, "is_busy", True))
    try:
        for i in range(len(items) + 2 * n_threads):
            if i < len(items):
                pending.append(pool.submit(function, items[i]))
            if i >= 2 * n_threads:
                yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_threads[T, R](
    function: Callable[[T], R], items: Sequence[T], n_threads: int | None, label: str = ""
) -> Iterator[R]:
    """Yield ``function(item)`` in order, computed on threads that stay a few items ahead."""
    with one_blas_thread:
        if len(items) < 2:
            yield from map(function, items)
            return
        results = _map_with_prefetch(
            function, items, min(n_threads or count_available_cores(), len(items))
        )
        with closing(results):
            yield from show_progress(results, label, len(items))
