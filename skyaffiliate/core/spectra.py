"""An exposure as the methods see it, and the one loop over its blocks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched, pairwise, starmap
from math import ceil, prod
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from . import parallel
from .blocks import Block, Encoding, Stored
from .estimate import Product, Renderer, SkyEstimate, get_float_type

BLOCK_SIZE = 2_000_000  # samples
TILES_IN_BLOCK, TILES_IN_STRIP = 5, 16
TILE_CHANNELS = 64  # with fewer, the sky is rendered at the speed of memory and not of BLAS
MAX_BLOCK_SPAN = 20  # blocks

type Job[R] = tuple[slice, Callable[[Stored, slice], R]]  # a band, and the work on it
type Tile = tuple[slice, list[np.ndarray]]  # some rows of the field, and their products


def _skip_check() -> None:
    pass


class PartKey(NamedTuple):
    """The words of a part's name, such as ``{"B"}`` for ``B_FLUX``, and its EXTVER."""

    group: frozenset[str]
    version: int


@dataclass(frozen=True, eq=False)
class Backing:
    """The files behind some spectra.

    Attributes
    ----------
    files : tuple of Path
        No output may replace these.
    notes, remarks : tuple of str
        What reading them gave to warn of, and only to record.
    check : callable
        Raises if one has changed under the arrays.
    part : PartKey or None
        Which of its file's IFUs or arms the spectra are.
    """

    files: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    check: Callable[[], None] = _skip_check
    part: PartKey | None = None


class Timing(NamedTuple):
    """An exposure's length in ``seconds``, and the MJD of its ``middle``; NaN if unknown.

    ``may_be_date`` marks a start exactly at midnight, which is how a WCS gives a bare date.
    """

    seconds: float = np.nan
    middle: float = np.nan
    may_be_date: bool = False


@dataclass(frozen=True, eq=False)
class Spectra:
    """Spectra of any origin, read block by block as (spectra, channels) float32.

    Attributes
    ----------
    stored : Stored
        The user's arrays: (ny, nx, channels) for a cube, else (spectra, channels).
    wavelength : ndarray
        In Angstrom and ascending; one row for each spectrum if their grids differ.
    unit : str
        The flux unit, as text, since many files' units do not parse. Empty if unknown.
    medium : str
        ``"air"``, ``"vacuum"``, or empty if unknown.
    is_sky : ndarray of bool or None
        The sky fibres that the data itself names.
    celestial : callable or None
        Returns the celestial WCS of a cube.
    backing : Backing
    is_subtracted : bool
        The file's format is one whose sky has been removed.
    timing : Timing
    positions, groups : ndarray or None
        Where each fibre looks, and the number of its spectrograph, as far as the file says.
    stated : ndarray or None
        The wavelengths that came with the data, if ``wavelength`` has been measured instead.
    fingerprint : str
        Tells this exposure from others.
    """

    stored: Stored
    wavelength: np.ndarray
    encoding: Encoding = field(default_factory=Encoding)
    unit: str = ""
    medium: str = ""
    is_sky: np.ndarray | None = None
    celestial: Callable[[], Any] | None = None
    backing: Backing = field(default_factory=Backing)
    is_subtracted: bool = False
    timing: Timing = field(default_factory=Timing)
    positions: np.ndarray | None = None
    groups: np.ndarray | None = None
    stated: np.ndarray | None = None
    fingerprint: str = ""
    n_threads: int | None = None
    block_size: int = BLOCK_SIZE
    #: Whether blocks are worked on in this process, so that they can share large arrays.
    is_local: ClassVar[bool] = True

    @staticmethod
    def from_arrays(
        template: Spectra, flux: np.ndarray, variance: np.ndarray | None, shape: tuple[int, ...]
    ) -> Spectra:
        """Wrap (spectra, channels) arrays that are in the internal units of ``template``."""
        stored = Stored(flux, None, variance).map_arrays(lambda a: a.reshape(*shape, -1))
        zeros_are_data = Encoding(
            dead=np.zeros(flux.shape[1], bool), empty=np.zeros(len(flux), bool)
        )
        return Spectra(
            stored,
            template.wavelength,
            zeros_are_data,
            unit=template.unit,
            medium=template.medium,
            timing=template.timing,
            n_threads=template.n_threads,
            block_size=template.block_size,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the field: (ny, nx) or (spectra,)."""
        return tuple(self.stored.flux.shape[:-1])

    @property
    def n_spectra(self) -> int:
        """The number of spectra."""
        return prod(self.shape)

    @property
    def n_channels(self) -> int:
        """The number of channels."""
        return int(self.stored.flux.shape[-1])

    @property
    def is_cube(self) -> bool:
        """Whether the spectra form an image."""
        return len(self.shape) == 2

    def split_bands(self) -> list[slice]:
        """Return the rows of the field in each block; an even number, to allow 2x2 binning."""
        per_row = self.n_channels * prod(self.shape[1:])
        step = 2 * max(round(self.block_size / per_row / 2), 1)
        if per_row * self.shape[0] > parallel.MIN_SPLIT_SIZE:
            step = min(step, 2 * ceil(self.shape[0] / 4))  # at least two blocks
        return [slice(i, min(i + step, self.shape[0])) for i in range(0, self.shape[0], step)]

    def get_span(self, band: slice) -> slice:
        """Return the spectra in a band of rows."""
        return slice(band.start * prod(self.shape[1:]), band.stop * prod(self.shape[1:]))

    def map[R](
        self, function: Callable[[Block], R], label: str = "", only: np.ndarray | None = None
    ) -> Iterator[R]:
        """Yield ``function(block)`` for each block in order, computed in parallel.

        Parameters
        ----------
        function : callable
        label : str
            Text for the progress bar.
        only : ndarray of int, optional
            Ascending indices. Blocks hold only these spectra.
        """
        jobs: list[Job[R]] = []
        for band in self.split_bands() if only is None else self._find_bands(only):
            span = self.get_span(band)
            index = np.arange(span.start, span.stop) if only is None else only
            index = index[slice(*np.searchsorted(index, [span.start, span.stop]))]
            jobs.append((band, partial(_process_block, function, self.encoding, index, span)))
        return self.execute(jobs, label)

    @property
    def _max_block_rows(self) -> int:
        """The rows that a block may be drawn from; few enough that threads share a large file."""
        return MAX_BLOCK_SPAN * self.split_bands()[0].stop

    def _find_bands(self, index: np.ndarray) -> list[slice]:
        """Return bands that each hold about a block of the spectra ``index``."""
        row = index // prod(self.shape[1:])
        block = np.searchsorted(row, row) * self.n_channels // self.block_size
        starts = np.flatnonzero(np.diff(block + row // self._max_block_rows, prepend=-1)).tolist()
        return [slice(int(row[a]), int(row[b - 1]) + 1) for a, b in pairwise([*starts, row.size])]

    def execute[R](self, jobs: list[Job[R]], label: str) -> Iterator[R]:
        """Run each job on its band of rows."""
        self.backing.check()
        return parallel.map_in_threads(
            lambda job: job[1](self.stored, job[0]), jobs, self.n_threads, label
        )

    def gather(
        self, function: Callable[[Block], Any], index: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the rows that ``function`` makes of each block, as one float32 array."""
        n = self.n_spectra if index is None else len(index)
        result, row_count = np.empty((n, self.n_channels), np.float32, order="F"), 0
        for rows in self.map(function, only=index):
            result[row_count : row_count + len(rows)] = rows
            row_count += len(rows)
        return result

    def flux(self, index: np.ndarray | None = None) -> np.ndarray:
        """Return the flux of the given spectra (ascending), with NaN for no data."""
        return self.gather(Block.read, index)

    def variance(self, index: np.ndarray | None = None) -> np.ndarray | None:
        """Return the variance of the given spectra, or None if the data has none."""
        if self.stored.uncertainty is None:
            return None
        return self.gather(lambda block: block.variance, index)

    def build_renderer(self, estimate: SkyEstimate) -> Renderer:
        """Return the function that turns ``estimate`` into the user's arrays."""
        return Renderer(estimate, self.encoding, get_float_type(self.stored.flux.dtype))

    def _plan_tiles(self, by_channel: bool | None) -> list[tuple[list[slice], slice]]:
        """Return strips of tiles, as their rows and channels; by default, in the stored order."""
        strides, n_rows = self.stored.flux.strides, self.shape[0]
        if not (abs(strides[-1]) > abs(strides[0]) if by_channel is None else by_channel):
            return [([band], slice(0, self.n_channels)) for band in self.split_bands()]
        size = self.block_size / TILES_IN_BLOCK
        step = max(int(size / self.n_spectra), TILE_CHANNELS)
        count = np.clip(round(step * self.n_spectra / size), 1, n_rows)
        edges = np.linspace(0, n_rows, count + 1).astype(int).tolist()
        rows = list(starmap(slice, pairwise(edges)))
        return [
            (list(strip), slice(i, min(i + step, self.n_channels)))
            for i in range(0, self.n_channels, step)
            for strip in batched(rows, TILES_IN_STRIP, strict=False)
        ]

    def render_strips[R](
        self,
        renderer: Renderer,
        products: tuple[Product, ...],
        sink: Callable[[slice, slice, Iterator[Tile]], R],
        label: str = "",
        by_channel: bool | None = None,
    ) -> list[R]:
        """Hand each strip's rows, channels and tiles to ``sink``, in parallel.

        A strip is long enough to be written quickly, and a tile small enough for the cache.
        """
        self.backing.check()

        def render_tile(rows: slice, channels: slice) -> Tile:
            stored = self.stored.select_part((rows, ..., channels))
            parts = renderer(products, stored, self.get_span(rows), channels)
            return rows, [part.reshape(-1, *self.shape[1:], part.shape[1]) for part in parts]

        def process_strip(tile_range: tuple[list[slice], slice]) -> R:
            rows, channels = tile_range
            tiles = (render_tile(tile_rows, channels) for tile_rows in rows)
            return sink(slice(rows[0].start, rows[-1].stop), channels, tiles)

        return list(
            parallel.map_in_threads(
                process_strip, self._plan_tiles(by_channel), self.n_threads, label
            )
        )

    def render(self, renderer: Renderer, product: Product) -> Any:
        """Return a whole product, with the shape and precision of the stored array."""
        stored = self.stored.uncertainty if product == "uncertainty" else self.stored.flux
        result = np.empty_like(self.stored.flux, get_output_type(stored.dtype), subok=False)

        def store_tiles(_: slice, channels: slice, tiles: Iterator[Tile]) -> None:
            for rows, [part] in tiles:
                result[rows, ..., channels] = part

        self.render_strips(renderer, (product,), store_tiles, "Subtracting")
        return result

    def with_input_files(self, *files: Path) -> Spectra:
        """Return the same data, with more files that no output may replace."""
        return replace(self, backing=replace(self.backing, files=(*self.backing.files, *files)))

    def with_encoding(self, **changes: Any) -> Spectra:
        """Return the same data with parts of the `Encoding` changed."""
        return replace(self, encoding=replace(self.encoding, **changes))

    @property
    def cached(self) -> Stored:
        """The arrays that are fastest to read: those of `cache_arrays`, or else `stored`."""
        return self.stored

    def cache_arrays(self) -> Spectra:
        """Return the same data, ready to be read many times."""
        return self


def get_output_type(dtype: np.dtype) -> np.dtype:
    """Return the floating-point type, in native byte order, of a product of such an array."""
    return dtype.newbyteorder("=") if dtype.kind == "f" else get_float_type(dtype)


def _process_block[R](
    function: Callable[[Block], R],
    encoding: Encoding,
    index: np.ndarray,
    span: slice,
    stored: Stored,
    band: slice,
) -> R:
    """Work on ``index`` of the spectra ``span``, which ``stored`` has in the rows ``band``."""
    if index.size == span.stop - span.start:
        return function(Block(index, stored.select_part(band), encoding))
    first = band.start * prod(stored.flux.shape[1:-1])
    return function(Block.from_stored(stored, encoding, index, index - span.start + first))
