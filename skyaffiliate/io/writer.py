"""Rewriting a FITS file with some arrays replaced, a tile at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..core.estimate import Product, Renderer, get_float_type
from ..core.memmaps import release_freed_memory
from ..core.spectra import Spectra, Tile
from . import headers, output_hdus
from .array_locations import ArrayLocation
from .checksums import CHUNK, add_checksums, sum_words
from .file_layout import FileLayout
from .fitsfile import RECORD, TYPES, FitsFile
from .headers import Card
from .output_hdus import OutputHDU, Patch


class ProductSource(NamedTuple):
    """The input ``spectra``, and the ``renderer`` that computes products from them."""

    spectra: Spectra
    renderer: Renderer

    def render(self, product: Product) -> np.ndarray:
        """Return a whole product."""
        return self.spectra.render(self.renderer, product)


@dataclass(frozen=True, eq=False, kw_only=True)
class ArrayUpdate:
    """The new values of one set of spectra.

    Attributes
    ----------
    layout : FileLayout
    loaded : dict
        Arrays in memory, by ``"flux"`` or ``"uncertainty"``, with the spectral axis last.
    product : str or None
        What the flux now is; None if it is the input's.
    cards : sequence
    pending : dict
        By the same keys, the products that ``source`` computes.
    """

    layout: FileLayout
    loaded: dict[str, np.ndarray]
    product: Product | None = None
    cards: Sequence[Card] = ()
    pending: dict[str, Product] = field(default_factory=dict)
    source: ProductSource | None = None

    def compute_values(self, key: str, location: ArrayLocation) -> np.ndarray:
        """Return the whole array ``key``, which is stored at ``location``."""
        if key in self.loaded:
            return self.loaded[key]
        if self.source and key in self.pending:
            return self.source.render(self.pending[key])
        return self.layout.read_array(location)


class _OutputPlan:
    """The HDUs of the output, as the updates are added to it.

    Attributes
    ----------
    hdus : list of OutputHDU
    patches : dict
        By the index of an HDU, the arrays in memory that replace parts of it.
    """

    def __init__(self, file: FitsFile) -> None:
        self.file = file
        self.hdus = []
        for index, header in enumerate(file.stored_headers):
            data = file.get_stored_bytes(index)[1]
            self.hdus.append(OutputHDU(header.copy(), data, data.size))
        self.patches: dict[int, list[Patch]] = {}

    def _add_patch(self, location: ArrayLocation, layout: FileLayout, values: np.ndarray) -> None:
        self.patches.setdefault(location.hdu, []).append(Patch(location, layout, values))

    def add_update(self, update: ArrayUpdate) -> tuple[dict[Product, int], list[Card]]:
        """Return the HDU of each product that is to be streamed, and the cards for the flux."""
        layout = update.layout
        streamed: dict[Product, int] = {}
        cards = list(update.cards)
        if layout.sky_model is not None and update.product == "clean":
            sky = layout.read_array(layout.data) - update.compute_values("flux", layout.data)
            self._add_patch(layout.sky_model, layout, np.nan_to_num(sky))
            return streamed, cards
        for key, location in ("flux", layout.data), ("uncertainty", layout.uncertainty):
            if location is None:
                continue
            is_streamed = key in update.pending and key not in update.loaded
            is_streamed &= location.is_whole and len(location.extent) > 1 and not layout.section
            if location.file is not self.file and not layout.section:
                hdu = output_hdus.build_uncertainty_hdu(layout, location)
                cards.append(("ERRDATA", hdu.header["EXTNAME"], "extension with the uncertainty"))
                if is_streamed:
                    streamed[update.pending[key]] = len(self.hdus)
                else:
                    values = np.moveaxis(update.compute_values(key, location), -1, layout.axis)
                    hdu.data = output_hdus.encode_array(values.astype(get_float_type(values.dtype)))
                self.hdus.append(hdu)
            elif is_streamed:
                streamed[update.pending[key]] = location.hdu
                self.hdus[location.hdu] = output_hdus.build_float_hdu(
                    location.header, location.array
                )
            elif location.file is self.file and (key in update.pending or key in update.loaded):
                self._add_patch(location, layout, update.compute_values(key, location))
        return streamed, cards

    def apply_patches(self) -> None:
        """Replace the HDUs that have patches."""
        for index, patches in self.patches.items():
            if patches[0].location.column:
                self.hdus[index] = output_hdus.build_patched_table(self.file, index, patches)
            else:
                self.hdus[index] = output_hdus.build_patched_image(self.file, index, patches)


def _write_bytes(path: Path, offset: int, *chunks: np.ndarray, stride: int = 0) -> None:
    """Write ``chunks`` of bytes, whose starts are ``stride`` apart."""
    with path.open("r+b", buffering=0) as stream:
        for index, chunk in enumerate(chunks):
            stream.seek(offset + index * stride)
            while chunk.size:
                chunk = chunk[stream.write(memoryview(chunk)) :]


class _StripSummary(NamedTuple):
    """The ``data_sum`` of a strip's words, and the ``extremes`` of its tiles if they are needed."""

    data_sum: int
    extremes: list[float]


def _stream_products(path: Path, update: ArrayUpdate, targets: dict[Product, OutputHDU]) -> None:
    """Render products directly into their HDUs in the file."""
    assert update.source is not None
    spectra, renderer = update.source
    axis, hdus = update.layout.axis, list(targets.values())
    needs_range = [hdu.has_range_cards for hdu in hdus]

    def write_strip(rows: slice, channels: slice, tiles: Iterator[Tile]) -> list[_StripSummary]:
        shape = [rows.stop - rows.start, *spectra.shape[1:]]
        shape.insert(axis % (len(shape) + 1), channels.stop - channels.start)
        strips = [np.empty(shape, TYPES[hdu.header["BITPIX"]]) for hdu in hdus]
        data_sums = [0] * len(hdus)
        extremes: list[list[float]] = [[] for _ in hdus]
        for tile_rows, products in tiles:
            strip_rows = slice(tile_rows.start - rows.start, tile_rows.stop - rows.start)
            for index, values in enumerate(products):
                data_sums[index] += int(values.ravel("K").view(np.uint32).sum(dtype=np.uint64))
                np.moveaxis(strips[index], axis, -1)[strip_rows] = values
                if needs_range[index] and (finite := values[np.isfinite(values)]).size:
                    extremes[index] += [finite.min(), finite.max()]
        for hdu, strip in zip(hdus, strips, strict=True):
            row_size = strip.nbytes // shape[0] // (shape[1] if axis == 0 else 1)
            plane_size = spectra.shape[0] * row_size
            is_split = axis == 0 and strip[0].nbytes < plane_size
            chunks = strip.view(np.uint8).reshape(len(strip) if is_split else 1, -1)
            offset = hdu.offset + rows.start * row_size + channels.start * plane_size
            _write_bytes(path, offset, *chunks, stride=plane_size)
        return list(map(_StripSummary, data_sums, extremes, strict=True))

    release_freed_memory()
    strips = spectra.render_strips(
        renderer, tuple(targets), write_strip, "Writing", by_channel=axis == 0
    )
    for hdu, summaries in zip(hdus, zip(*strips, strict=True), strict=True):
        hdu.data_sum += sum(summary.data_sum for summary in summaries)
        hdu.update_range_cards(np.concatenate([summary.extremes for summary in summaries]))


def rewrite_file(path: Path, file: FitsFile, updates: list[ArrayUpdate]) -> None:
    """Write ``file`` to ``path`` with the ``updates``."""
    plan = _OutputPlan(file)
    streams, card_lists = zip(*map(plan.add_update, updates), strict=True)
    plan.apply_patches()
    hdus = plan.hdus
    if len(hdus) > len(file.headers):
        primary = hdus[0].header
        primary.set("EXTEND", True, after=f"NAXIS{primary['NAXIS'] or ''}")
    for update, cards in zip(updates, card_lists, strict=True):
        headers.add_cards(hdus[update.layout.data.hdu].header, cards)
    if all(update.layout.data.hdu for update in updates):
        shared = [card for card in updates[0].cards if all(card in cards for cards in card_lists)]
        headers.add_cards(hdus[0].header, shared)

    file_size = 0
    for hdu in hdus:
        hdu.offset = file_size + add_checksums(hdu.header, 0).size
        file_size = hdu.offset + hdu.size + -hdu.size % RECORD
    with path.open("ab") as stream:  # appending keeps the pages that have been preallocated
        stream.truncate(file_size)
    for hdu in hdus:
        if hdu.data is not None:
            for start in range(0, hdu.data.size, CHUNK):
                _write_bytes(path, hdu.offset + start, hdu.data[start : start + CHUNK])
                hdu.data_sum += sum_words(hdu.data[start : start + CHUNK])
    for update, streamed in zip(updates, streams, strict=True):
        if streamed:
            targets = {product: hdus[index] for product, index in streamed.items()}
            _stream_products(path, update, targets)
    for hdu in hdus:
        header_bytes = add_checksums(hdu.header, hdu.data_sum)
        _write_bytes(path, hdu.offset - header_bytes.size, header_bytes)
